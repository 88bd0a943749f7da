//! What differs between two JSON documents: as a list of changes, leaf by leaf, or as a patch.
//!
//! A member that is null counts as absent, as it does in Kubernetes.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use serde::Serialize;
use serde_json::{Map, Value};

use super::json_pointer::JsonPointer;
use super::string_enum;

string_enum! {
    /// What a change does, in the words of JSON Patch.
    Op {
        Add = "add",
        Remove = "remove",
        Replace = "replace",
    }
}

/// One value that was added, removed or replaced.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ValueChange {
    pub op: Op,
    /// A list's item is named by its index afterwards, or if it was removed, by its old one.
    pub path: JsonPointer,
    pub before: Value,
    pub after: Value,
}

impl ValueChange {
    pub fn new(path: JsonPointer, before: &Value, after: &Value) -> Self {
        let op = match (before, after) {
            (Value::Null, _) => Op::Add,
            (_, Value::Null) => Op::Remove,
            _ => Op::Replace,
        };
        Self {
            op,
            path,
            before: before.clone(),
            after: after.clone(),
        }
    }
}

/// The changes with each list that is added whole as one change for each of its items.
pub fn item_by_item(changes: &[ValueChange]) -> Vec<ValueChange> {
    let mut split = Vec::new();
    for change in changes {
        match (&change.after, change.op) {
            (Value::Array(items), Op::Add) => {
                let added =
                    |(index, item)| ValueChange::new(change.path.child(index), &Value::Null, item);
                split.extend(items.iter().enumerate().map(added));
            }
            _ => split.push(change.clone()),
        }
    }
    split
}

/// The changes from one document to the other, for a person to read.
///
/// The items of a list are paired by `origins`, so a container that is put first is one change. A
/// list whose items were reordered is replaced whole.
pub fn changes(before: &Value, after: &Value) -> Vec<ValueChange> {
    let mut found = Vec::new();
    compare(JsonPointer::default(), before, after, &mut found);
    found
}

fn compare(path: JsonPointer, before: &Value, after: &Value, found: &mut Vec<ValueChange>) {
    if before == after {
        return;
    }
    let keys = keys_of_maps(before, after);
    for key in &keys {
        compare(path.child(*key), &before[key], &after[key], found);
    }
    if !keys.is_empty() {
        return;
    }
    if let (Value::Array(old), Value::Array(new)) = (before, after) {
        let origins = origins(old, new);
        if origins.iter().flatten().is_sorted() {
            return compare_items(&path, old, new, &origins, found);
        }
    }
    found.push(ValueChange::new(path, before, after));
}

fn compare_items(
    path: &JsonPointer,
    old: &[Value],
    new: &[Value],
    origins: &[Option<usize>],
    found: &mut Vec<ValueChange>,
) {
    let kept: BTreeSet<usize> = origins.iter().flatten().copied().collect();
    for (index, item) in old.iter().enumerate() {
        if !kept.contains(&index) {
            found.push(ValueChange::new(path.child(index), item, &Value::Null));
        }
    }
    for (index, item) in new.iter().enumerate() {
        match origins[index] {
            Some(origin) => compare(path.child(index), &old[origin], item, found),
            None => found.push(ValueChange::new(path.child(index), &Value::Null, item)),
        }
    }
}

/// The keys of both values, if each is an object or null. Otherwise there are none.
fn keys_of_maps<'v>(before: &'v Value, after: &'v Value) -> BTreeSet<&'v str> {
    let both = [before, after];
    if !both
        .iter()
        .all(|value| value.is_object() || value.is_null())
    {
        return BTreeSet::new();
    }
    let maps = both.into_iter().filter_map(Value::as_object);
    maps.flat_map(Map::keys).map(String::as_str).collect()
}

/// The length of the longer value, if each is a list or null. Otherwise it is 0.
fn length_of_lists(before: &Value, after: &Value) -> usize {
    match (before, after) {
        (Value::Array(old), Value::Array(new)) => old.len().max(new.len()),
        (Value::Array(items), Value::Null) | (Value::Null, Value::Array(items)) => items.len(),
        _ => 0,
    }
}

/// Calls `visit` with the pointer and both values of each leaf that differs, for a program that
/// judges them one by one. `at` is the pointer of the two values.
///
/// Lists are compared index by index. An empty list or map is a leaf.
pub fn each_changed_leaf<'v>(
    at: &JsonPointer,
    before: &'v Value,
    after: &'v Value,
    visit: &mut impl FnMut(&JsonPointer, &'v Value, &'v Value),
) {
    if before == after {
        return;
    }
    let keys = keys_of_maps(before, after);
    let length = length_of_lists(before, after);
    if keys.is_empty() && length == 0 {
        visit(at, before, after);
    }
    for key in keys {
        each_changed_leaf(&at.child(key), &before[key], &after[key], visit);
    }
    for index in 0..length {
        each_changed_leaf(&at.child(index), &before[index], &after[index], visit);
    }
}

/// Every string, number and boolean in a document, by its pointer.
pub fn scalars(document: &Value) -> BTreeMap<JsonPointer, &Value> {
    let mut found = BTreeMap::new();
    let root = JsonPointer::default();
    each_changed_leaf(&root, &Value::Null, document, &mut |pointer, _, value| {
        if !value.is_object() && !value.is_array() {
            found.insert(pointer.clone(), value);
        }
    });
    found
}

/// The JSON Merge Patch (RFC 7386) that turns `before` into `after`.
pub fn merge_patch(before: &Value, after: &Value) -> Value {
    merge_patch_with_lists(before, after, &|_, _, _| None)
}

/// Gives the patch for a list that changed, from its key and its old and new items. With `None`,
/// the list is replaced whole.
pub type ListPatcher<'a> = dyn Fn(&str, &[Value], &[Value]) -> Option<Value> + 'a;

/// A merge patch in which some lists have patches of their own, as in a strategic merge patch.
pub fn merge_patch_with_lists(before: &Value, after: &Value, lists: &ListPatcher<'_>) -> Value {
    let (Value::Object(old), Value::Object(new)) = (before, after) else {
        return after.clone();
    };
    let removed = old.keys().filter(|key| !new.contains_key(*key));
    let mut patch = Map::new();
    for key in new.keys().chain(removed) {
        let member = match (&before[key], &after[key]) {
            (old, new) if old == new => continue,
            (Value::Array(old), Value::Array(new)) => {
                lists(key, old, new).unwrap_or_else(|| after[key].clone())
            }
            (old, new) => merge_patch_with_lists(old, new, lists),
        };
        patch.insert(key.clone(), member);
    }
    patch.into()
}

/// For each item of `new`, the index of the item of `old` that it came from: an equal one, else one
/// with the same `name`, else the one that had the same index.
pub fn origins(old: &[Value], new: &[Value]) -> Vec<Option<usize>> {
    let identities: [fn(usize, &Value) -> Option<String>; 3] = [
        |_, item| {
            let mut item = item.clone();
            item.sort_all_objects();
            Some(item.to_string())
        },
        |_, item| Some(item.get("name")?.as_str()?.into()),
        |index, _| Some(index.to_string()),
    ];
    let mut origins = vec![None; new.len()];
    let mut is_taken = vec![false; old.len()];
    for identity in identities {
        let mut free = HashMap::<_, VecDeque<usize>>::new();
        for index in (0..old.len()).filter(|index| !is_taken[*index]) {
            if let Some(identity) = identity(index, &old[index]) {
                free.entry(identity).or_default().push_back(index);
            }
        }
        for (index, origin) in origins.iter_mut().enumerate() {
            if origin.is_none()
                && !free.is_empty()
                && let Some(identity) = identity(index, &new[index])
                && let Some(taken) = free.get_mut(&identity).and_then(VecDeque::pop_front)
            {
                *origin = Some(taken);
                is_taken[taken] = true;
            }
        }
    }
    origins
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_is_named_where_it_was_made() {
        let named = |name: &str, image: u8| json!({"name": name, "image": image});
        for (before, after, expected) in [
            (json!({"a": null}), json!({}), ""),
            (json!({}), json!({"a": {"b/c": 1}}), "add /a/b~1c"),
            (json!({}), json!({"a": {}}), "add /a"),
            (json!({"a": [1]}), json!({"a": "1"}), "replace /a"),
            (json!([1, 2, 3]), json!([1, 3]), "remove /1"),
            (json!([1, 2]), json!([1, 3]), "replace /1"),
            (json!([1, 2]), json!([2, 1]), "replace "),
            (
                json!([named("app", 1)]),
                json!([named("proxy", 1), named("app", 2)]),
                "add /0, replace /1/image",
            ),
        ] {
            let found = changes(&before, &after).into_iter();
            let found: Vec<_> = found
                .map(|one| format!("{} {}", one.op, one.path))
                .collect();
            assert_eq!(found.join(", "), expected, "{before} {after}");
        }
    }

    #[test]
    fn leaves_are_compared_by_index_and_an_empty_map_is_one() {
        let before = json!({"a": [1, 2], "same": {"b": 1}, "unset": null});
        let after = json!({"a": [2], "same": {"b": 1}, "new": [{"emptyDir": {}}]});
        let mut found = Vec::new();
        let root = JsonPointer::default();
        each_changed_leaf(&root, &before, &after, &mut |pointer, old, new| {
            found.push(format!("{pointer} {old} {new}"));
        });
        assert_eq!(
            found,
            ["/a/0 1 2", "/a/1 2 null", "/new/0/emptyDir null {}"]
        );
    }

    #[test]
    fn a_merge_patch_has_what_changed_and_does_not_remove_a_null() {
        let before = json!({"gone": 1, "unset": null, "map": {"same": 1, "list": [1]}});
        let after = json!({"map": {"same": 1, "list": [1, 2]}, "new": {"a": 1}});
        let expected = json!({"map": {"list": [1, 2]}, "new": {"a": 1}, "gone": null});
        assert_eq!(merge_patch(&before, &after), expected);
        let patch = merge_patch_with_lists(&before, &after, &|key, _, _| Some(key.into()));
        assert_eq!(patch["map"], json!({"list": "list"}));
    }
}
