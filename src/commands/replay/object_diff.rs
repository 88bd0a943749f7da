//! Where two redacted objects differ, apart from what is ignored and what cannot be compared.

use serde_json::Value;

use crate::admission::is_json_container;
use crate::capture::{Checksummer, Placeholder, REDACTED, may_stand_for};
use crate::redact::{SHORTEST_VALUE, shown_start};
use crate::util::json_diff::{ValueChange, changes, each_changed_leaf};
use crate::util::json_pointer::{JsonPointer, PointerPattern};

/// The most paths that are listed for one call.
const MAX_PATHS: usize = 20;

/// The differences between the objects that a captured answer and a replayed one leave.
#[derive(Default)]
pub struct ObjectDiff {
    /// The paths of the first few changes.
    pub paths: Vec<JsonPointer>,
    pub changes: Vec<ValueChange>,
    /// Whether redaction kept two values from being compared.
    pub has_uncompared: bool,
}

/// What comparing two values leaf by leaf showed.
#[derive(Default)]
struct LeafComparison {
    differs: bool,
    has_uncompared: bool,
}

/// What it takes to compare the redacted objects of one call.
pub struct ValueComparer<'a> {
    pub ignored: &'a [PointerPattern],
    pub checksummer: Option<&'a Checksummer>,
}

impl ValueComparer<'_> {
    pub fn diff(&self, before: &Value, after: &Value) -> ObjectDiff {
        let whole = self.compare_leaves(&JsonPointer::default(), before, after);
        let mut diff = ObjectDiff {
            has_uncompared: whole.has_uncompared,
            ..ObjectDiff::default()
        };
        // Items are paired by name, which can go wrong if the names are what is ignored.
        if whole.differs {
            diff.changes = changes(before, after);
            diff.changes.retain(|change| {
                let leaves = self.compare_leaves(&change.path, &change.before, &change.after);
                leaves.differs
            });
        }
        let first = diff.changes.iter().take(MAX_PATHS);
        diff.paths = first.map(|change| change.path.clone()).collect();
        diff
    }

    fn compare_leaves(&self, at: &JsonPointer, before: &Value, after: &Value) -> LeafComparison {
        let mut found = LeafComparison::default();
        each_changed_leaf(at, before, after, &mut |pointer, captured, replayed| {
            if !PointerPattern::any_covers(self.ignored, pointer) {
                match self.is_same_value(captured, replayed) {
                    Some(is_same) => found.differs |= !is_same,
                    None => found.has_uncompared = true,
                }
            }
        });
        found
    }

    /// Whether two unequal leaves stand for the same value, if that can be told.
    fn is_same_value(&self, captured: &Value, replayed: &Value) -> Option<bool> {
        let (Value::String(captured), Value::String(replayed)) = (captured, replayed) else {
            return Some(false);
        };
        // One answer may hide a value that the other shows, since it held one of the request's.
        let hidden = |text: &str| Some(Placeholder::of(text, text, self.checksummer?));
        match (Placeholder::parse(captured), Placeholder::parse(replayed)) {
            (Some(Placeholder::Plain), Some(_))
                if shown_start(captured) != shown_start(replayed) =>
            {
                Some(false)
            }
            (Some(old), Some(new)) => old.is_same_as(&new),
            (None, Some(Placeholder::Plain)) => Some(false),
            (None, Some(new)) => hidden(captured)?.is_same_as(&new),
            (Some(old), None) if old != Placeholder::Plain => old.is_same_as(&hidden(replayed)?),
            _ if is_json_container(captured) && captured.contains(REDACTED) => {
                self.is_same_json(captured, replayed)
            }
            _ if may_stand_for(captured, replayed, SHORTEST_VALUE) => None,
            _ => Some(false),
        }
    }

    /// The same for two annotations that hold JSON with placeholders in it.
    fn is_same_json(&self, captured: &str, replayed: &str) -> Option<bool> {
        let [Ok(old), Ok(new)] = [captured, replayed].map(serde_json::from_str::<Value>) else {
            return Some(false);
        };
        let inside = Self {
            ignored: &[],
            checksummer: self.checksummer,
        };
        let found = inside.compare_leaves(&JsonPointer::default(), &old, &new);
        (found.differs || !found.has_uncompared).then_some(!found.differs)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_ignored_field_hides_what_is_in_it_and_nothing_else() {
        for (before, after, ignored, expected) in [
            (
                json!({"a": 1, "ab": 1}),
                json!({"a": 2, "ab": 2}),
                "/a",
                "/ab",
            ),
            (json!({"a": {"b": 1}}), json!({"a": {"b": 2}}), "/a", ""),
            (json!({}), json!({"a": {"x/at": 1}}), "/a/x~1at", ""),
            (json!({}), json!({"a": {"at": 1, "b": 1}}), "/a/at", "/a/b"),
            (
                json!([{"n": 1, "v": 1}]),
                json!([{"n": 2, "v": 2}]),
                "/*/n",
                "/0/v",
            ),
            (json!({"a": [[1]]}), json!({"a": [[2]]}), "/*/1", "/a/0/0"),
        ] {
            let comparer = ValueComparer {
                ignored: &[ignored.parse().unwrap()],
                checksummer: None,
            };
            let found = comparer.diff(&before, &after);
            let paths: Vec<_> = found
                .changes
                .into_iter()
                .map(|change| change.path.to_string())
                .collect();
            assert_eq!(paths.join(" "), expected, "{before} {after}");
            assert_eq!(found.paths.is_empty(), expected.is_empty());
        }
    }

    #[test]
    fn a_value_that_was_captured_in_the_clear_is_compared_with_a_checksum() {
        let comparer = ValueComparer {
            ignored: &[],
            checksummer: Some(&Checksummer::Version2),
        };
        let replayed = json!(Placeholder::of("info", "info", &Checksummer::Version2).to_string());
        assert_eq!(
            comparer.is_same_value(&json!("info"), &replayed),
            Some(true)
        );
        assert_eq!(
            comparer.is_same_value(&json!("debug"), &replayed),
            Some(false)
        );
    }
}
