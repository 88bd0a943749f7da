//! Reading the object that an object reporter put in a refusal.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Value, json};

use super::cel::value_from_error;
use super::checksum_marker::{is_checksum_marker, marker_for};
use super::entry::TemporaryEntry;
use super::error::StepsUnavailable;
use super::temporary_webhooks::TRACE_LABEL;
use crate::util::json_diff::origins;
use crate::webhooks::dry_run::without_bookkeeping;

/// The object in a refusal's message, without our label. `None` if this reporter did not refuse.
pub fn reported_object(
    message: &str,
    reporter: TemporaryEntry,
) -> Option<Result<Value, StepsUnavailable>> {
    let object = value_from_error(message, &reporter.tag(0))?
        .and_then(|text| parse_object(text).ok_or("its text could not be read"));
    Some(match object {
        Ok(object) => Ok(without_bookkeeping(without_our_label(object))),
        Err(why) => Err(StepsUnavailable::ObjectUnreadable(why.into())),
    })
}

fn without_our_label(mut object: Value) -> Value {
    if let Some(labels) = object["metadata"]["labels"].as_object_mut() {
        labels.shift_remove(TRACE_LABEL);
        if labels.is_empty() {
            object["metadata"]["labels"] = Value::Null;
        }
    }
    object
}

/// Merges the list of parts that the expression printed. The text is JSON, but for Go's escapes and
/// bare control characters.
pub fn parse_object(text: &str) -> Option<Value> {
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

/// Puts back what the expression withheld or rounded, where `known` has a value that fits.
pub fn restore_known_values(reported: &mut Value, known: &Value) {
    match (reported, known) {
        (Value::Object(members), _) => {
            for (key, member) in members {
                restore_known_values(member, &known[key]);
            }
        }
        (Value::Array(items), Value::Array(known)) => {
            let origins = origins(known, items);
            for (item, origin) in items.iter_mut().zip(origins) {
                if let Some(origin) = origin {
                    restore_known_values(item, &known[origin]);
                }
            }
        }
        (Value::String(marker), Value::String(text))
            if is_checksum_marker(marker) && *marker == marker_for(text) =>
        {
            marker.clone_from(text);
        }
        (Value::Number(rounded), Value::Number(exact)) if rounded.is_f64() => {
            let both = rounded.as_f64().zip(exact.as_f64());
            if both.is_some_and(|(a, b)| (a - b).abs() < 1e-6) {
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
    fn gos_escapes_are_read_and_the_parts_are_merged() {
        let quoted = r#""é\a\x1b\u2028😀\U000e0001\"\\x41\n""#;
        let text = "é\x07\x1b\u{2028}😀\u{e0001}\"\\x41\n";
        let parts = format!(
            r#"[{{"a":{quoted}}},{{"metadata":{{"b":1}}}},{{"metadata":{{"c":0.500000}}}}]"#
        );
        let expected = json!({"a": text, "metadata": {"b": 1, "c": 0.5}});
        assert_eq!(parse_object(&parts), Some(expected));
        assert_eq!(parse_object("[{\"a\":\"\x1b\"}]").unwrap()["a"], "\x1b");
    }

    #[test]
    fn only_a_value_that_fits_is_put_back() {
        let env = |a: &str, b: &str| json!([{"name": "A", "value": a}, {"name": "B", "value": b}]);
        let mut reported = env(&marker_for("v1"), &marker_for("ba"));
        restore_known_values(&mut reported, &env("v1", "ab"));
        assert_eq!(reported, env("v1", &marker_for("ba")));
    }
}
