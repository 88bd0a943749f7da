//! Where two redacted objects differ, apart from what is ignored and what cannot be told.

use serde_json::Value;

use crate::capture::{FieldPath, Mark, may_stand_for};
use crate::util::json_diff::{Change, changes, child, steps};

const MOST_PATHS: usize = 20;

#[derive(Default)]
pub struct Differences {
    /// With lists compared index by index.
    pub paths: Vec<String>,
    pub changes: Vec<Change>,
    /// Two values could not be compared.
    pub has_unseen: bool,
}

impl Differences {
    pub fn between(before: &Value, after: &Value, ignored: &[FieldPath]) -> Self {
        let mut found = Self::default();
        found.walk(before, after, "", ignored);
        if !found.paths.is_empty() {
            found.changes = changes(before, after);
            found
                .changes
                .retain(|change| Self::exist(&change.before, &change.after, &change.path, ignored));
        }
        if found.changes.is_empty() {
            found.paths.clear();
        }
        found
    }

    fn exist(before: &Value, after: &Value, at: &str, ignored: &[FieldPath]) -> bool {
        let mut found = Self::default();
        found.walk(before, after, at, ignored);
        !found.paths.is_empty()
    }

    fn walk(&mut self, before: &Value, after: &Value, at: &str, ignored: &[FieldPath]) {
        if before == after || self.paths.len() >= MOST_PATHS {
            return;
        }
        let path = steps(at);
        if ignored.iter().any(|place| place.covers(&path)) {
            return;
        }
        let mark = |value: &Value| Mark::parse(value.as_str()?);
        if let Some((old, new)) = mark(before).zip(mark(after)) {
            match old.is_same_as(new) {
                Some(true) => {}
                Some(false) => self.paths.push(at.into()),
                None => self.has_unseen = true,
            }
            return;
        }
        match (before, after) {
            (Value::String(old), Value::String(new)) if may_stand_for(old, new) => {
                self.has_unseen = true
            }
            (Value::Object(old), Value::Object(new)) => {
                for key in old
                    .keys()
                    .chain(new.keys().filter(|key| !old.contains_key(*key)))
                {
                    self.walk(&before[key], &after[key], &child(at, key), ignored);
                }
            }
            (Value::Array(old), Value::Array(new)) => {
                for index in 0..old.len().max(new.len()) {
                    self.walk(
                        &before[index],
                        &after[index],
                        &format!("{at}/{index}"),
                        ignored,
                    );
                }
            }
            (Value::Null, whole) | (whole, Value::Null)
                if holds_only_ignored(whole, at, ignored) => {}
            _ => self.paths.push(at.into()),
        }
    }
}

/// As does a map of annotations that was made for one that is ignored.
fn holds_only_ignored(whole: &Value, at: &str, ignored: &[FieldPath]) -> bool {
    let empty = match whole {
        Value::Object(members) if !members.is_empty() => Value::Object(Default::default()),
        Value::Array(items) if !items.is_empty() => Value::Array(Vec::new()),
        _ => return false,
    };
    !ignored.is_empty() && !Differences::exist(&empty, whole, at, ignored)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_ignored_place_hides_what_is_in_it_and_nothing_else() {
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
            let found = Differences::between(&before, &after, &[ignored.parse().unwrap()]);
            let paths: Vec<_> = found
                .changes
                .into_iter()
                .map(|change| change.path)
                .collect();
            assert_eq!(paths.join(" "), expected, "{before} {after}");
            assert_eq!(found.paths.is_empty(), expected.is_empty());
        }
    }
}
