//! A change to an object as a line of a diff, and many changes as one line.

use serde_json::Value;

use super::terminal::{Colour, GREEN, RED, YELLOW};
use crate::util::json_diff::{Op, ValueChange, item_by_item};
use crate::util::text::{capped, some_of};

/// The bytes of a value that a line shows.
const MAX_VALUE_BYTES: usize = 240;

/// The maps whose members are counted in a summary.
const MAPS: [&str; 5] = ["labels", "annotations", "data", "requests", "limits"];

/// One line of a diff, such as `~ /spec/replicas: 1 → 2`, in parts for a terminal or a page.
pub struct DiffLine {
    /// The colour of the sign.
    pub colour: Colour,
    /// `+ `, `- ` or `~ `.
    pub sign: &'static str,
    /// The path and the values, which are not yet made printable.
    pub text: String,
}

impl DiffLine {
    pub fn of(change: &ValueChange) -> Self {
        let path = &change.path;
        let (before, after) = (show_value(&change.before), show_value(&change.after));
        let (colour, sign, text) = match change.op {
            Op::Add => (GREEN, "+ ", format!("{path}: {after}")),
            Op::Remove => (RED, "- ", format!("{path}: {before}")),
            Op::Replace => (YELLOW, "~ ", format!("{path}: {before} → {after}")),
        };
        Self { colour, sign, text }
    }
}

/// A value as JSON that is cut to fit a line or two, or `unset` for null.
pub fn show_value(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        value => capped(&value.to_string(), MAX_VALUE_BYTES),
    }
}

/// The changes of one sort: to the items of one list, or the members of one map.
struct ChangeGroup {
    op: Op,
    /// The list's or the map's key, such as `containers`. It is empty for other fields.
    collection: String,
    /// What each change is to: the item's name, or the key. It is empty for an item without a name.
    names: Vec<String>,
}

impl ChangeGroup {
    fn of(change: &ValueChange) -> Self {
        let keys = change.path.keys();
        let is_index = |key: &String| key.parse::<usize>().is_ok();
        let item = if change.op == Op::Remove {
            &change.before
        } else {
            &change.after
        };
        let (collection, name) = match &keys[..] {
            [.., list, index] if is_index(index) => {
                (&**list, item["name"].as_str().unwrap_or_default())
            }
            [.., map, key] if MAPS.contains(&&**map) => (&**map, &**key),
            [.., key] => ("", &**key),
            [] => ("", ""),
        };
        Self {
            op: change.op,
            collection: collection.into(),
            names: vec![name.into()],
        }
    }

    /// For example `container istio-proxy`, or `5 volumes`.
    fn phrase(&self) -> String {
        let (collection, count) = (&*self.collection, self.names.len());
        let singular = collection.strip_suffix('s').unwrap_or(collection);
        let mut names = self.names.clone();
        names.sort();
        names.dedup();
        let has_names = !names[0].is_empty();
        let is_worth_naming = singular.ends_with("ontainer") || collection == "env" || count == 1;
        match count {
            _ if collection.is_empty() => some_of(&names, 4),
            _ if has_names && is_worth_naming => format!("{singular} {}", some_of(&names, 3)),
            1 => format!("1 {singular}"),
            _ => format!("{count} {collection}"),
        }
    }
}

/// Many changes in a few words, such as `+ container istio-proxy, 5 volumes; ~ image`.
pub fn summary(changes: &[ValueChange]) -> String {
    let mut groups = Vec::<ChangeGroup>::new();
    for one in item_by_item(changes).iter().map(ChangeGroup::of) {
        let is_same =
            |group: &&mut ChangeGroup| (group.op, &group.collection) == (one.op, &one.collection);
        match groups.iter_mut().find(is_same) {
            Some(group) => group.names.extend(one.names),
            None => groups.push(one),
        }
    }
    groups.sort_by_key(|group| {
        let rank = ["containers", "initContainers", "env", "volumes"]
            .iter()
            .position(|key| *key == group.collection);
        rank.unwrap_or(usize::MAX)
    });
    let part = |(op, sign)| {
        let of_op = groups.iter().filter(|group| group.op == op);
        let phrases: Vec<_> = of_op.map(ChangeGroup::phrase).collect();
        (!phrases.is_empty()).then(|| format!("{sign} {}", phrases.join(", ")))
    };
    let parts = [(Op::Add, '+'), (Op::Replace, '~'), (Op::Remove, '-')];
    parts
        .into_iter()
        .filter_map(part)
        .collect::<Vec<_>>()
        .join("; ")
}

/// Whether the changes are too many or too long to be read at a glance.
pub fn is_large(changes: &[ValueChange]) -> bool {
    let size =
        |change: &ValueChange| change.before.to_string().len() + change.after.to_string().len();
    changes.len() > 3 || changes.iter().map(size).sum::<usize>() > MAX_VALUE_BYTES
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::util::json_diff::changes;

    #[test]
    fn a_sidecars_patch_folds_to_a_line() {
        let before = json!({"containers": [{"name": "app", "image": "1"}], "paused": true});
        let after = json!({
            "annotations": {"a": "", "b": ""},
            "containers": [{"name": "proxy"}, {"name": "app", "image": "2"}],
            "tolerations": [{"key": "k"}],
            "volumes": [{"name": "x"}, {"name": "y"}],
        });
        assert_eq!(
            summary(&changes(&before, &after)),
            "+ container proxy, 2 volumes, 2 annotations, 1 toleration; ~ image; - paused"
        );
    }
}
