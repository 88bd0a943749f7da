//! Where two redacted objects differ, apart from what is ignored and what cannot be compared.

use serde_json::Value;

use crate::capture::{Placeholder, may_stand_for};
use crate::util::json_diff::{Change, changes, each_changed_leaf};
use crate::util::json_pointer::{JsonPointer, PointerPattern};

/// The most paths that are listed for one call.
const MAX_PATHS: usize = 20;

/// The differences between the objects that a captured answer and a replayed one leave.
#[derive(Default)]
pub struct ObjectDiff {
    /// The paths of the first few changes.
    pub paths: Vec<JsonPointer>,
    pub changes: Vec<Change>,
    /// Whether redaction kept two values from being compared.
    pub has_uncompared: bool,
}

/// What comparing two values leaf by leaf showed.
#[derive(Default)]
struct LeafComparison {
    differs: bool,
    has_uncompared: bool,
}

impl ObjectDiff {
    pub fn between(before: &Value, after: &Value, ignored: &[PointerPattern]) -> Self {
        let whole = compare_leaves(&JsonPointer::default(), before, after, ignored);
        let mut diff = Self {
            has_uncompared: whole.has_uncompared,
            ..Self::default()
        };
        // Items are paired by name, which can go wrong if the names are what is ignored.
        if whole.differs {
            diff.changes = changes(before, after);
            diff.changes.retain(|change| {
                compare_leaves(&change.path, &change.before, &change.after, ignored).differs
            });
        }
        let first = diff.changes.iter().take(MAX_PATHS);
        diff.paths = first.map(|change| change.path.clone()).collect();
        diff
    }
}

fn compare_leaves(
    at: &JsonPointer,
    before: &Value,
    after: &Value,
    ignored: &[PointerPattern],
) -> LeafComparison {
    let mut found = LeafComparison::default();
    each_changed_leaf(at, before, after, &mut |pointer, captured, replayed| {
        if !PointerPattern::any_covers(ignored, pointer) {
            match is_same_value(captured, replayed) {
                Some(is_same) => found.differs |= !is_same,
                None => found.has_uncompared = true,
            }
        }
    });
    found
}

/// Whether two unequal leaves stand for the same value, if that can be told.
fn is_same_value(captured: &Value, replayed: &Value) -> Option<bool> {
    let (Value::String(captured), Value::String(replayed)) = (captured, replayed) else {
        return Some(false);
    };
    match (Placeholder::parse(captured), Placeholder::parse(replayed)) {
        (Some(captured), Some(replayed)) => captured.is_same_as(replayed),
        // An earlier release kept the values of an `env` that is a map.
        (None, Some(replayed @ Placeholder::Checksum { .. })) => {
            Placeholder::of(captured).is_same_as(replayed)
        }
        _ if may_stand_for(captured, replayed) => None,
        _ => Some(false),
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
            let found = ObjectDiff::between(&before, &after, &[ignored.parse().unwrap()]);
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
        let replayed = json!(Placeholder::of("info").to_string());
        assert_eq!(is_same_value(&json!("info"), &replayed), Some(true));
        assert_eq!(is_same_value(&json!("debug"), &replayed), Some(false));
    }
}
