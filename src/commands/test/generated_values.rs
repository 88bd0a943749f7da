//! Telling a time or a random name, which a sound webhook may write, from a result that varies.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::util::json_diff::{ValueChange, scalars};
use crate::util::json_pointer::{JsonPointer, PointerPattern};

/// A number of seconds since 1970 is taken for the present if it is within this of it.
const DAY: u64 = 86_400;
/// A number with fewer digits is more likely a count of calls than an identifier.
const SHORTEST_NUMBER: usize = 5;

/// The fields in which the results of sending one review several times differ.
#[derive(Default)]
pub struct VaryingFields {
    /// Those that look like a time or a random name.
    pub generated: BTreeSet<JsonPointer>,
    /// All others.
    pub unexplained: Vec<JsonPointer>,
}

impl VaryingFields {
    /// Compares the objects that the calls left.
    pub fn among(results: &[&Value], ignored: &[PointerPattern]) -> Self {
        let results: Vec<_> = results.iter().map(|result| scalars(result)).collect();
        let mut pointers: BTreeSet<_> = results.iter().flat_map(BTreeMap::keys).collect();
        pointers.retain(|pointer| {
            let first = results[0].get(*pointer);
            results.iter().any(|leaves| leaves.get(*pointer) != first)
                && !PointerPattern::any_covers(ignored, pointer)
        });
        // In how many results each value occurs, so that a shuffle is not taken for new values.
        let mut occurrences = BTreeMap::<Vec<u8>, usize>::new();
        for leaves in &results {
            let values = pointers.iter().filter_map(|pointer| leaves.get(*pointer));
            for letters in values
                .map(|value| letters_of(value))
                .collect::<BTreeSet<_>>()
            {
                *occurrences.entry(letters).or_default() += 1;
            }
        }
        let is_new =
            |value: &Value| could_be_name(value) && occurrences.get(&letters_of(value)) == Some(&1);
        let mut varying = Self::default();
        for pointer in pointers {
            let values: Vec<_> = results
                .iter()
                .filter_map(|leaves| leaves.get(pointer).copied())
                .collect();
            let new = values.iter().filter(|value| is_new(value)).count();
            let is_generated = values.iter().all(|value| is_time(value)) || new * 2 > values.len();
            if values.len() == results.len() && is_generated {
                varying.generated.insert(pointer.clone());
            } else {
                varying.unexplained.push(pointer.clone());
            }
        }
        varying
    }

    /// Whether the change only puts one time or random name in the place of another.
    pub fn explains(&self, change: &ValueChange) -> bool {
        let (before, after) = (&change.before, &change.after);
        let has_grown =
            (before.as_str().zip(after.as_str())).is_some_and(|(old, new)| new.contains(old));
        let is_renamed =
            self.generated.contains(&change.path) && could_be_name(before) && could_be_name(after);
        !has_grown && (is_renamed || (is_time(before) && is_time(after)))
    }
}

/// The differences that Kubernetes would keep, and that the user did not ask to ignore.
pub fn changes(before: &Value, after: &Value, ignored: &[PointerPattern]) -> Vec<ValueChange> {
    let mut changes = crate::util::json_diff::changes(before, after);
    let is_empty = |value: &Value| scalars(value).is_empty();
    changes.retain(|change| {
        let is_real = !is_empty(&change.before) || !is_empty(&change.after);
        is_real && !PointerPattern::any_covers(ignored, &change.path)
    });
    changes
}

fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    }
}

/// The value's bytes in sorted order, since words that were joined in a map's order are no new
/// value.
fn letters_of(value: &Value) -> Vec<u8> {
    let mut letters = text_of(value).into_bytes();
    letters.sort_unstable();
    letters
}

fn could_be_name(value: &Value) -> bool {
    let text = text_of(value);
    text.len() >= SHORTEST_NUMBER || text.contains(char::is_alphabetic)
}

/// Whether the value holds a time of day, or the present in seconds or finer since 1970.
fn is_time(value: &Value) -> bool {
    static CLOCK: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\d\d:\d\d:\d\d|20\d\d-?[01]\d-?[0-3]\d[T _-]?[0-2]\d[-.:]?[0-5]\d")
            .expect("it is valid")
    });
    let (text, now) = (text_of(value), jiff::Timestamp::now().as_second());
    let mut seconds = (text.split(|c: char| !c.is_ascii_digit()))
        .filter_map(|digits| digits.get(..10)?.parse::<i64>().ok());
    CLOCK.is_match(&text) || seconds.any(|seconds| seconds.abs_diff(now) < DAY)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sorted(result: impl Fn(usize) -> Value) -> &'static str {
        let results: Vec<_> = (0..8).map(result).collect();
        let varying = VaryingFields::among(
            &results.iter().collect::<Vec<_>>(),
            &["/ignored/*".parse().unwrap()],
        );
        match (varying.unexplained.len(), varying.generated.len()) {
            (0, 0) => "same",
            (0, _) => "generated",
            _ => "varies",
        }
    }

    #[test]
    fn times_and_new_names_are_told_from_choices_counts_and_shuffles() {
        let now = jiff::Timestamp::now().as_second() as usize;
        assert_eq!(sorted(|n| json!({"ignored": {"a": [n]}})), "same");
        assert_eq!(
            sorted(|n| json!([format!("2026-01-01T00:00:0{}Z", n / 7)])),
            "generated"
        );
        assert_eq!(sorted(|n| json!([now + n / 7])), "generated");
        assert_eq!(
            sorted(|n| json!([format!("proxy-x{n}"), format!("proxy-x{n}")])),
            "generated"
        );
        assert_eq!(sorted(|n| json!([format!("mirror-{}", n % 3)])), "varies");
        assert_eq!(sorted(|n| json!([n.to_string()])), "varies");
        assert_eq!(sorted(|n| json!(vec![1; n % 2])), "varies");
        let rotated = |n: usize| {
            (0..8)
                .map(|item| format!("VAR_{}", (item + n) % 8))
                .collect::<Vec<_>>()
        };
        assert_eq!(sorted(|n| json!(rotated(n))), "varies");
        assert_eq!(sorted(|n| json!([rotated(n).join(",")])), "varies");
    }

    #[test]
    fn a_time_that_is_appended_is_a_change() {
        let is_explained = |after: &str| {
            let found = changes(&json!(["10:00:00"]), &json!([after]), &[]);
            VaryingFields::default().explains(&found[0])
        };
        assert!(is_explained("10:00:01"));
        assert!(!is_explained("10:00:00,10:00:01"));
    }
}
