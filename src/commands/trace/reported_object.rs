//! Reading the object that an object reporter put in a refusal.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Value, json};

use super::cel::value_from_error;
use super::entry::TemporaryEntry;
use super::pad::{DecryptionError, OneTimePad, PAD_ANNOTATION};
use super::temporary_webhooks::TRACE_LABEL;
use crate::util::json_diff::origins;
use crate::webhooks::dry_run::without_bookkeeping;

/// Why a reporter's refusal gave no object.
#[derive(Debug, PartialEq)]
pub enum ReportError {
    /// The apiserver's error for our expression, such as that it costs too much.
    Expression(String),
    Decryption(DecryptionError),
}

/// Whether this reporter gave the refusal.
pub fn is_report(message: &str, reporter: TemporaryEntry) -> bool {
    value_from_error(message, &reporter.tag(0)).is_some()
}

/// The object in this reporter's refusal, without what we added to it.
pub fn reported_object(
    message: &str,
    reporter: TemporaryEntry,
    pad: &OneTimePad,
) -> Result<Value, ReportError> {
    let report = value_from_error(message, &reporter.tag(0)).unwrap_or(Err(message));
    let report = report.map_err(|error| ReportError::Expression(error.into()))?;
    let text = pad.decrypt(report).map_err(ReportError::Decryption)?;
    let malformed = ReportError::Decryption(DecryptionError::Malformed);
    let mut object = without_bookkeeping(parse_object(&text).ok_or(malformed)?);
    for (field, key) in [("labels", TRACE_LABEL), ("annotations", PAD_ANNOTATION)] {
        if let Some(map) = object["metadata"].get_mut(field)
            && let Some(members) = map.as_object_mut()
            && members.shift_remove(key).is_some()
            && members.is_empty()
        {
            *map = Value::Null;
        }
    }
    Ok(object)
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

/// Puts back the numbers that the expression rounded, where `known` has one that fits.
pub fn restore_rounded_numbers(reported: &mut Value, known: &Value) {
    match (reported, known) {
        (Value::Object(members), _) => {
            for (key, member) in members {
                restore_rounded_numbers(member, &known[key]);
            }
        }
        (Value::Array(items), Value::Array(known)) => {
            let origins = origins(known, items);
            for (item, origin) in items.iter_mut().zip(origins) {
                if let Some(origin) = origin {
                    restore_rounded_numbers(item, &known[origin]);
                }
            }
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
    use crate::commands::trace::fixtures::failed_conditions;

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
    fn only_a_number_that_fits_is_put_back() {
        let mut reported = json!([0.123_457, 0.5]);
        restore_rounded_numbers(&mut reported, &json!([0.123_456_789, 0.6]));
        assert_eq!(reported, json!([0.123_456_789, 0.5]));
    }

    #[test]
    fn a_reported_object_loses_what_we_added_and_one_that_is_too_costly_is_an_error() {
        let (reporter, pad) = (TemporaryEntry::ObjectReporter, OneTimePad::random(2));
        let read = |error: &str| {
            let error = failed_conditions(&[(&reporter.tag(0), error)]);
            reported_object(&error.message, reporter, &pad)
        };
        let annotations = json!({PAD_ANNOTATION: "", "a": "b"});
        let parts =
            json!([{"metadata": {"labels": {TRACE_LABEL: "s"}, "annotations": annotations}}]);
        let report = format!("no such key: tap={}", pad.encrypt(&parts.to_string()));
        let expected = json!({"metadata": {"labels": null, "annotations": {"a": "b"}}});
        assert_eq!(read(&report), Ok(expected));
        let expected = ReportError::Expression("cost limit exceeded".into());
        assert_eq!(read("cost limit exceeded"), Err(expected));
    }
}
