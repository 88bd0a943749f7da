//! The CEL expressions by which the apiserver tells what it sees, and reading what it told.
//!
//! A condition that looks up a missing key fails, and the refusal quotes the key. The apiserver
//! also logs it, so secret values are replaced inside the expression.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Value, json};

use crate::util::json_diff::origins;

const FAILED: &str = "' resulted in error: ";
const TOLD: &str = "no such key: tap=";
/// How the mark that stands for a withheld string starts. It holds one byte of checksum, which
/// shows a change without giving the value away.
const MARK: &str = "[withheld:";
const MODULUS: usize = 251;
/// Of a longer string, this much at each end counts.
const END: usize = 64;
/// Looking for each `env` value in each string must fit the cost that CEL allows.
const ECHO_BUDGET: usize = 600_000;
/// The levels of an object that can be printed without `format`. A CronJob has up to 15.
const DEEPEST: usize = 20;
const STRING: &str = r#""(?:[^"\\]|\\.)*""#;
/// The members of an `env` list that hold no value.
pub const ENV_NAMES: &str = "name|key|fieldPath|apiVersion|resource|containerName|divisor";
/// A string that is a copy of an object: as JSON, as YAML, or packed.
pub const COPY: &str = r#"(?:"|\s|\\n)(?:env|stringData)\\*"?:|(?:^|")(?:H4sI|UEsDB)"#;

/// Fails with `value` as its message, in a dry run that `selected` holds for.
pub fn telling(selected: &str, value: &str, tag: &str) -> String {
    format!("{selected} && {{'':true}}['tap=' + {value}] // {tag}")
}

/// What the expression with this tag told, or else the error that it met.
pub fn told<'a>(refusal: &'a str, tag: &str) -> Option<Result<&'a str, &'a str>> {
    let (_, rest) = refusal.split_once(&format!("// {tag}{FAILED}"))?;
    Some(rest.strip_prefix(TOLD).ok_or_else(|| {
        // The failures of several conditions come as a list.
        let end = rest.find(", expression '");
        end.map_or(rest.strip_suffix(']').unwrap_or(rest), |end| &rest[..end])
    }))
}

/// The object as a list of parts to merge, without `managedFields`.
///
/// It works on the object's text, since CEL cannot recurse. `holds_credentials` withholds every
/// string but those of the metadata, and the annotations too. The annotations under
/// `echoing_keys` are withheld in any case.
pub fn object_without_secrets(
    holds_credentials: bool,
    echoing_keys: &BTreeSet<String>,
    has_format: bool,
) -> String {
    let nested = (0..4).fold(format!(r#"(?:{STRING}|[^"\[\]{{}}])*"#), |inner, _| {
        format!(r#"(?:{STRING}|[^"\[\]{{}}]|[\[{{]{inner}[\]}}])*"#)
    });
    let pairs = format!(r#"{STRING}(?::(?:{STRING})?)?|[^"]+"#);
    // An `env` that is nested deeper than that takes the rest of the text with it.
    let tokens = json!(format!(r#""env":[\[{{](?:{nested}[\]}}]|.*)|{pairs}"#));
    let (pairs, key, copy) = (json!(pairs), json!(format!("^{STRING}:")), json!(COPY));
    let env_value = json!(format!(r#""value":{STRING}"#));
    let echoing = json!(
        echoing_keys
            .iter()
            .map(|key| format!("\"{key}\":"))
            .collect::<Vec<_>>()
    );
    let alphabet = json!((' '..='~').collect::<String>());
    let checksum = format!(
        "([size(v) > {} ? v.substring(0, {END}) + v.substring(size(v) - {END}) : v].map(s, \
         s.split('').map(c, ({alphabet}.indexOf(c) + 2) * (s.indexOf(c) + 1)).sum())[0] + size(v)) % {MODULUS}",
        2 * END
    );
    let withhold = format!(
        "t.findAll({pairs}).map(u, !u.endsWith('\"') || \
         (!all && t.startsWith('\"env\":[') && u.matches('^\"({ENV_NAMES})\":')) ? u : \
         [u.find({key})].map(k, [u.substring(size(k))].map(v, k + '\"{MARK}' + string({checksum}) + ']\"')[0])[0]).join('')"
    );
    let is_all_secret = if holds_credentials {
        r#"p.startsWith('{"metadata":{"annotations"') || !p.matches('^."(metadata|apiVersion|kind|type)"')"#
    } else {
        "false"
    };
    let cleaned = format!(
        "parts.map(p, [{is_all_secret}].map(all, [p.matches('^..metadata....(annotations|labels)\"')].map(free, \
         !all && !free && !p.matches({copy}) ? p : (all ? [p] : p.findAll({tokens})).map(t, \
         all || t.matches('^\"env\":[\\\\[{{]') || (t.endsWith('\"') && (t.substring(size(t.find({key}))).matches({copy}) || \
         ((free || (size(values) * size(p) < {ECHO_BUDGET} && !t.startsWith('\"name\":'))) && values.exists(v, t.contains(v))) || {echoing}.exists(k, t.startsWith(k)))) ? {withhold} : t).join(''))[0])[0]).join(',')"
    );
    let parts = "(object.filter(k, k != 'metadata').map(k, dyn({k: object[k]})) + \
         object.metadata.filter(k, k != 'managedFields').map(k, dyn({'metadata': {k: object.metadata[k]}})))";
    // If strings were ever printed unquoted, no value would be found.
    let (is_unreadable, printed) = if has_format {
        (
            r#"'%s'.format([{'a': 'b'}]) != '{"a":"b"}'"#,
            "'%s'.format([v])".into(),
        )
    } else {
        ("false", printed_without_format())
    };
    // Other strings may repeat a value.
    format!(
        "({is_unreadable} ? 'an unknown format' : [{parts}.map(v, {printed})].map(parts, \
         [parts.join(',').findAll({env_value}).filter(v, size(v) >= 16).map(v, v.substring(9, size(v) - 1))]\
         .map(values, '[' + {cleaned} + ']')[0])[0])"
    )
}

/// The value `v` as `format` would print it, but in any order of keys, and with rare characters unescaped.
fn printed_without_format() -> String {
    let quoted = |name: &str| {
        format!(
            r#"'"' + {name}.replace('\\', '\\\\').replace('"', '\\"').replace('\n', '\\n').replace('\r', '\\r').replace('\t', '\\t') + '"'"#
        )
    };
    let (key, string) = (quoted("k"), quoted("v"));
    let level = |nested: &str| {
        format!(
            "type(v) == map || type(v) == list ? {nested} : type(v) == string ? {string} : v == null ? 'null' : string(v)"
        )
    };
    // `k` is a map's key or a list's item, so that each level holds the next only once.
    (0..DEEPEST).fold(level("{'': ''}['it is nested too deeply']"), |inner, _| {
        level(&format!(
            "(type(v) == map ? '{{' : '[') + v.map(k, (type(v) == map ? {key} + ':' : '') + \
             [type(v) == map ? v[k] : k].map(v, {inner})[0]).join(',') + (type(v) == map ? '}}' : ']')"
        ))
    })
}

/// The text is JSON, but for Go's escapes and bare control characters.
pub fn read_object(text: &str) -> Option<Value> {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\\(?:x([0-9a-f]{2})|U([0-9a-f]{8})|.)|([\x00-\x1f])")
            .expect("the pattern is valid")
    });
    let json = ESCAPE.replace_all(text, |escape: &Captures<'_>| {
        let digits = escape.get(1).or(escape.get(2));
        let code = digits.and_then(|digits| u32::from_str_radix(digits.as_str(), 16).ok());
        let bare = escape.get(3).and_then(|bare| bare.as_str().chars().next());
        match (&escape[0], code.and_then(char::from_u32).or(bare)) {
            (_, Some(c)) => json!(c).to_string().trim_matches('"').into(),
            (r"\a", _) => r"\u0007".into(),
            (r"\v", _) => r"\u000b".into(),
            (other, _) => other.to_owned(),
        }
    });
    let mut object = json!({"metadata": {}});
    let parts: Vec<serde_json::Map<String, Value>> = serde_json::from_str(&json).ok()?;
    for (key, value) in parts.into_iter().flatten() {
        match (key.as_str(), value) {
            ("metadata", Value::Object(members)) => object[key].as_object_mut()?.extend(members),
            (_, value) => object[key] = value,
        }
    }
    object.sort_all_objects();
    Some(object)
}

pub fn is_mark(text: &str) -> bool {
    text.starts_with(MARK)
}

/// As Go's `%q` writes it.
fn go_quoted(text: &str) -> Vec<char> {
    let escaped = |c: char| match (c, "\x07\x08\x0c\n\r\t\x0b\"\\".find(c)) {
        (_, Some(at)) => format!("\\{}", &"abfnrtv\"\\"[at..=at]),
        (' '..='~', _) => c.into(),
        (..='\x7f', _) => format!("\\x{:02x}", c as u32),
        _ if format!("a{c}").escape_debug().count() == 2 => c.into(),
        (..='\u{ffff}', _) => format!("\\u{:04x}", c as u32),
        _ => format!("\\U{:08x}", c as u32),
    };
    let quoted = format!("\"{}\"", text.chars().map(escaped).collect::<String>());
    quoted.chars().collect()
}

pub fn mark_of(text: &str) -> String {
    let mut counted = go_quoted(text);
    let size = counted.len();
    if size > 2 * END {
        counted.drain(END..size - END);
    }
    let weight = |c: &char| {
        let in_alphabet = (' '..='~').position(|letter| letter == *c);
        let first = counted.iter().take_while(|other| *other != c).count();
        in_alphabet.map_or(1, |at| at + 2) * (first + 1)
    };
    let sum: usize = counted.iter().map(weight).sum();
    format!("{MARK}{}]", (sum + size) % MODULUS)
}

/// Puts back what the witness withheld or rounded, where `known` has a value that fits.
pub fn restore(seen: &mut Value, known: &Value) {
    match (&mut *seen, known) {
        (Value::Object(members), _) => {
            members
                .iter_mut()
                .for_each(|(key, member)| restore(member, &known[key]));
        }
        (Value::Array(items), Value::Array(known)) => {
            for (index, origin) in origins(known, items).into_iter().enumerate() {
                origin.inspect(|origin| restore(&mut items[index], &known[*origin]));
            }
        }
        (Value::String(mark), Value::String(text)) if is_mark(mark) && *mark == mark_of(text) => {
            mark.clone_from(text);
        }
        (Value::Number(rounded), Value::Number(exact)) if rounded.is_f64() => {
            let distance = rounded.as_f64().zip(exact.as_f64());
            if distance.is_some_and(|(a, b)| (a - b).abs() < 1e-6) {
                rounded.clone_from(exact);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gos_escapes_are_read_and_written() {
        let (quoted, text) = (
            r#""é\a\x1b\u2028😀\U000e0001\"\\x41\n""#,
            "é\x07\x1b\u{2028}😀\u{e0001}\"\\x41\n",
        );
        let told = format!(
            r#"[{{"a":{quoted}}},{{"metadata":{{"b":1}}}},{{"metadata":{{"c":0.500000}}}}]"#
        );
        let expected = json!({"a": text, "metadata": {"b": 1, "c": 0.5}});
        assert_eq!(read_object(&told), Some(expected));
        assert_eq!(String::from_iter(go_quoted(text)), quoted);
        assert_eq!(read_object("[{\"a\":\"\x1b\"}]").unwrap()["a"], "\x1b");
    }

    #[test]
    fn only_a_value_that_fits_is_put_back() {
        let env = |a: &str, b: &str| json!([{"name": "A", "value": a}, {"name": "B", "value": b}]);
        let mut seen = env(&mark_of("v1"), &mark_of("ba"));
        restore(&mut seen, &env("v1", "ab"));
        assert_eq!(seen, env("v1", &mark_of("ba")));
    }
}
