//! The CEL expressions by which the apiserver reports what it sees.
//!
//! A `matchCondition` that looks up a missing key fails, and the refusal quotes the key. The
//! apiserver also logs it, so the expression encrypts the object first.

use super::pad::{BLOCK_DIGITS, BLOCK_VALUES, PAD_ANNOTATION, PAD_PREFIX, ROW_BLOCKS, ROW_BYTES};
use crate::explain::Refusal;

/// How the missing key starts, which tells it from one that a real condition looked up.
const KEY_PREFIX: &str = "tap=";
/// The levels of an object that can be printed without `format`. A CronJob has up to 15.
const DEEPEST: usize = 20;
/// How many calls of `replace` are chained. The parser limits an expression's depth.
const LONGEST_CHAIN: usize = 16;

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

/// An expression for the encrypted object, as `OneTimePad::decrypt` reads it.
///
/// Without a pad it gives the empty string, at almost no cost. CEL has no `let`, so
/// `[x].map(name, …)[0]` stands for it throughout.
pub fn encrypted_object(has_format: bool) -> String {
    // A webhook may copy the pad into the object, and our own annotation holds it too.
    let text = format!("{}.replace(p[0], '')", object_text(has_format));
    let hex = if has_format {
        format!("'%x'.format([{text}])")
    } else {
        hex_without_format(&text)
    };
    let spaces = "20".repeat(ROW_BYTES);
    let blocks = format!("({hex} + '{spaces}').findAll('.{{{BLOCK_DIGITS}}}')");
    let block = |index| {
        let plain = format!("int(double('0x'+h[o+{index}]+'p0'))");
        format!("string(({plain}+int(r[{}]))%{BLOCK_VALUES})", index + 1)
    };
    let row: Vec<_> = (0..ROW_BLOCKS).map(block).collect();
    let rows = format!(
        "p[0].split('_').map(r, r.split('.')).map(r, size(r) > 1 && \
         int(r[0]) + {ROW_BLOCKS} <= size(h), [int(r[0])].map(o, [{}].join('.'))[0]).join('.')",
        row.join(",")
    );
    format!(
        "[{}].map(p, size(p) == 0 ? '' : \
         [{blocks}].map(h, string(size(h) / {ROW_BLOCKS}) + '.' + {rows})[0])[0]",
        copies_of_pad()
    )
}

/// An expression for the list of the pad's copies in the object.
fn copies_of_pad() -> String {
    let is_pad = format!("k.startsWith('{PAD_PREFIX}')");
    format!(
        "((has(object.metadata.managedFields) ? object.metadata.managedFields.map(m, \
         has(m.fieldsV1), m.fieldsV1.filter(k, {is_pad})).map(l, size(l) > 0, l[0]) : []) + \
         (has(object.metadata.annotations) && '{PAD_ANNOTATION}' in object.metadata.annotations ? \
         [object.metadata.annotations['{PAD_ANNOTATION}']].filter(k, {is_pad}) : []))"
    )
}

/// An expression for the object as text: a list of parts to merge, without `managedFields`.
fn object_text(has_format: bool) -> String {
    let parts = "(object.filter(k, k != 'metadata').map(k, dyn({k: object[k]})) + \
                 object.metadata.filter(k, k != 'managedFields')\
                 .map(k, dyn({'metadata': {k: object.metadata[k]}})))";
    if has_format {
        return format!("'%s'.format([{parts}])");
    }
    let printed = printed_without_format();
    format!("('[' + {parts}.map(v, {printed}).join(',') + ']')")
}

/// An expression for the bytes of a string in hex. Kubernetes 1.29 needs it.
///
/// Each character gets a `_` in front, which tells it from the digits that replace others. What is
/// not ASCII is escaped as the path of a URL.
fn hex_without_format(text: &str) -> String {
    let others = (0..128).filter(|byte| *byte != b'_');
    let replacement = |byte: u8| format!(r".replace('_\x{byte:02x}','{byte:02x}')");
    let replacements: Vec<_> = [b'_'].into_iter().chain(others).map(replacement).collect();
    let mut hex = format!("'_' + {text}.split('').join('_')");
    for chain in replacements.chunks(LONGEST_CHAIN) {
        hex = format!("[{hex}].map(t, t{})[0]", chain.concat());
    }
    format!("url('/' + {hex}).getEscapedPath().substring(1).replace('_', '').replace('%', '')")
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
        for has_format in [true, false] {
            let expression = encrypted_object(has_format);
            assert!(expression.chars().count() < 100_000);
            assert_eq!(expression.contains(".format("), has_format);
        }
    }
}
