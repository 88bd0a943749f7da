//! The CEL expressions by which the apiserver reports what it sees.
//!
//! A `matchCondition` that looks up a missing key fails, and the refusal quotes the key. The
//! apiserver also logs it, so secret values are replaced inside the expression.

use std::collections::BTreeSet;

use serde_json::json;

use super::checksum_marker::{CHECKSUM_MODULUS, COUNTED_AT_EACH_END, MARKER_START};
use crate::explain::Refusal;
use crate::redact::OBJECT_COPY_PATTERN;

/// How the missing key starts, which tells it from one that a real condition looked up.
const KEY_PREFIX: &str = "tap=";
/// The most `env` values times bytes that are searched for repeats, within CEL's cost limit.
const SEARCH_BUDGET: usize = 600_000;
/// The levels of an object that can be printed without `format`. A CronJob has up to 15.
const DEEPEST: usize = 20;
/// A regular expression for a quoted string.
const STRING: &str = r#""(?:[^"\\]|\\.)*""#;
/// The keys inside an `env` list that hold a name or a reference, and no value.
const ENV_NAME_KEYS: &str = "name|key|fieldPath|apiVersion|resource|containerName|divisor";

/// An expression that is false unless `condition` holds, and then fails with the string `value` in
/// its error. `tag` ends it, as a comment.
pub fn failing_expression(condition: &str, value: &str, tag: &str) -> String {
    format!("{condition} && {{'':true}}['{KEY_PREFIX}' + {value}] // {tag}")
}

/// The value that the failing expression with this tag put in a refusal's message, or else the
/// error that computing it met. The errors of later expressions may follow the value.
pub fn value_from_error<'a>(message: &'a str, tag: &str) -> Option<Result<&'a str, &'a str>> {
    let Refusal::MatchConditionFailed(errors) = Refusal::quoted_in(message) else {
        return None;
    };
    let ending = format!("// {tag}");
    let key = errors.missing_key(&ending);
    match key.and_then(|key| key.strip_prefix(KEY_PREFIX)) {
        Some(value) => Some(Ok(value)),
        None => errors.error(&ending).map(Err),
    }
}

/// An expression for the object as text: a list of parts to merge, without `managedFields`, and
/// with a checksum marker for each secret string.
///
/// It works on the object's text, since CEL cannot recurse. `holds_credentials` withholds every
/// string but those of the metadata, and the annotations too. `secret_annotations` are withheld in
/// any case. CEL has no `let`, so `[x].map(name, …)[0]` stands for it throughout.
pub fn object_without_secrets(
    holds_credentials: bool,
    secret_annotations: &BTreeSet<String>,
    has_format: bool,
) -> String {
    let parts = "(object.filter(k, k != 'metadata').map(k, dyn({k: object[k]})) + \
                 object.metadata.filter(k, k != 'managedFields')\
                 .map(k, dyn({'metadata': {k: object.metadata[k]}})))";
    // If strings were ever printed unquoted, no value would be found.
    let (is_unreadable, printed) = if has_format {
        (
            r#"'%s'.format([{'a': 'b'}]) != '{"a":"b"}'"#,
            "'%s'.format([v])".into(),
        )
    } else {
        ("false", printed_without_format())
    };
    // Other strings may repeat these.
    let env_values = format!(
        "parts.join(',').findAll({}).filter(v, size(v) >= 16).map(v, v.substring(9, size(v) - 1))",
        json!(format!(r#""value":{STRING}"#))
    );
    let redacted = redacted_part(holds_credentials, secret_annotations);
    format!(
        "({is_unreadable} ? 'an unknown format' : [{parts}.map(v, {printed})].map(parts, \
         [{env_values}].map(values, '[' + parts.map(p, {redacted}).join(',') + ']')[0])[0])"
    )
}

/// An expression for the printed part `p` without its secrets. `values` are the `env` values.
///
/// `all` says that the whole part is secret, and `free` that it is the labels or the annotations.
fn redacted_part(holds_credentials: bool, secret_annotations: &BTreeSet<String>) -> String {
    let all = if holds_credentials {
        concat!(
            r#"p.startsWith('{"metadata":{"annotations"') || "#,
            r#"!p.matches('^."(metadata|apiVersion|kind|type)"')"#
        )
    } else {
        "false"
    };
    let free = r#"p.matches('^..metadata....(annotations|labels)"')"#;
    let nested = (0..4).fold(format!(r#"(?:{STRING}|[^"\[\]{{}}])*"#), |inner, _| {
        format!(r#"(?:{STRING}|[^"\[\]{{}}]|[\[{{]{inner}[\]}}])*"#)
    });
    // A token is a whole `env`, or a pair. An `env` that is nested deeper than `nested` goes takes
    // the rest of the text with it.
    let tokens = json!(format!(
        r#""env":[\[{{](?:{nested}[\]}}]|.*)|{}"#,
        pair_pattern()
    ));
    let copy = json!(OBJECT_COPY_PATTERN);
    let is_secret = is_secret_token(secret_annotations);
    let withheld = withheld_token();
    format!(
        "[{all}].map(all, [{free}].map(free, !all && !free && !p.matches({copy}) ? p : \
         (all ? [p] : p.findAll({tokens})).map(t, {is_secret} ? {withheld} : t).join(''))[0])[0]"
    )
}

/// A regular expression for a key with its string, a lone string, or the text between strings.
fn pair_pattern() -> String {
    format!(r#"{STRING}(?::(?:{STRING})?)?|[^"]+"#)
}

/// An expression for the key and colon at the start of the string with this name, or for `''`.
fn key_of(name: &str) -> String {
    format!("{name}.find({})", json!(format!("^{STRING}:")))
}

/// An expression for whether the token `t` holds a secret.
fn is_secret_token(secret_annotations: &BTreeSet<String>) -> String {
    let is_env = r#"t.matches('^"env":[\\[{]')"#;
    let is_copy = format!(
        "t.substring(size({})).matches({})",
        key_of("t"),
        json!(OBJECT_COPY_PATTERN)
    );
    let repeats_a_value = format!(
        "(free || (size(values) * size(p) < {SEARCH_BUDGET} && !t.startsWith('\"name\":'))) && \
         values.exists(v, t.contains(v))"
    );
    let keys: Vec<_> = secret_annotations
        .iter()
        .map(|key| format!("\"{key}\":"))
        .collect();
    let is_listed = format!("{}.exists(k, t.startsWith(k))", json!(keys));
    format!(
        "all || {is_env} || (t.endsWith('\"') && ({is_copy} || ({repeats_a_value}) || {is_listed}))"
    )
}

/// An expression for the token `t` with a checksum marker for each string value. It computes what
/// `checksum_marker::marker_for` does.
fn withheld_token() -> String {
    let alphabet = json!((' '..='~').collect::<String>());
    let end = COUNTED_AT_EACH_END;
    let counted = format!(
        "size(v) > {} ? v.substring(0, {end}) + v.substring(size(v) - {end}) : v",
        2 * end
    );
    let sum = format!("s.split('').map(c, ({alphabet}.indexOf(c) + 2) * (s.indexOf(c) + 1)).sum()");
    let checksum = format!("([{counted}].map(s, {sum})[0] + size(v)) % {CHECKSUM_MODULUS}");
    let is_env_name =
        format!(r#"!all && t.startsWith('"env":[') && u.matches('^"({ENV_NAME_KEYS})":')"#);
    format!(
        "t.findAll({}).map(u, !u.endsWith('\"') || ({is_env_name}) ? u : \
         [{}].map(k, [u.substring(size(k))].map(v, \
         k + '\"{MARKER_START}' + string({checksum}) + ']\"')[0])[0]).join('')",
        json!(pair_pattern()),
        key_of("u")
    )
}

/// An expression for the value `v` as `format` would print it, but in any order of keys, and with
/// rare characters unescaped. Kubernetes 1.29 needs it.
fn printed_without_format() -> String {
    let quoted = |name: &str| {
        let escapes = concat!(
            r#".replace('\\', '\\\\').replace('"', '\\"')"#,
            r".replace('\n', '\\n').replace('\r', '\\r').replace('\t', '\\t')"
        );
        format!(r#"'"' + {name}{escapes} + '"'"#)
    };
    let (key, string) = (quoted("k"), quoted("v"));
    let level = |nested: &str| {
        format!(
            "type(v) == map || type(v) == list ? {nested} : type(v) == string ? {string} : \
             v == null ? 'null' : string(v)"
        )
    };
    // `k` is a map's key or a list's item, so that each level holds the next only once.
    (0..DEEPEST).fold(level("{'': ''}['it is nested too deeply']"), |inner, _| {
        level(&format!(
            "(type(v) == map ? '{{' : '[') + v.map(k, (type(v) == map ? {key} + ':' : '') + \
             [type(v) == map ? v[k] : k].map(v, {inner})[0]).join(',') + \
             (type(v) == map ? '}}' : ']')"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::trace::fixtures::failed_conditions;

    #[test]
    fn the_value_that_an_expression_fails_with_is_read_back_by_its_tag() {
        let expression = failing_expression("true", "'a'", "t 0");
        assert_eq!(expression, "true && {'':true}['tap=' + 'a'] // t 0");
        let value = r#"[{"a":"admission webhook \"x\" denied, expression 'y'"}]"#;
        let error = failed_conditions(&[("t 0", &format!("no such key: tap={value}"))]);
        assert_eq!(value_from_error(&error.message, "t 0"), Some(Ok(value)));
        assert_eq!(value_from_error(&error.message, "t 1"), None);
    }

    #[test]
    fn a_key_that_a_real_condition_misses_is_an_error_and_no_value() {
        let error = failed_conditions(&[("t 0", "no such key: spec"), ("t 1", "overflow")]);
        assert_eq!(
            value_from_error(&error.message, "t 0"),
            Some(Err("no such key: spec"))
        );
        assert_eq!(
            value_from_error(&error.message, "t 1"),
            Some(Err("overflow"))
        );
    }

    #[test]
    fn a_denial_that_quotes_our_expression_reports_nothing() {
        let quoted = failed_conditions(&[("t 0", "no such key: tap=x")]).message;
        let denial = format!("admission webhook \"a\" denied the request: {quoted}");
        assert_eq!(value_from_error(&denial, "t 0"), None);
    }

    #[test]
    fn the_expression_for_the_object_fits_cels_size_limit_and_uses_format_only_if_it_may() {
        let annotations = ["url".to_owned()].into();
        for has_format in [true, false] {
            let expression = object_without_secrets(true, &annotations, has_format);
            assert!(expression.chars().count() < 100_000);
            assert!(expression.contains(r#"["\"url\":"].exists("#));
            assert_eq!(expression.contains(".format("), has_format);
        }
    }
}
