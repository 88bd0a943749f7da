//! What differs between two JSON documents, by JSON Pointer.

use std::collections::{HashMap, VecDeque};

use serde::Serialize;
use serde_json::Value;

use super::string_enum;

string_enum! {
    Op {
        Add = "add",
        Remove = "remove",
        Replace = "replace",
    }
}

/// A list's item is named by its index afterwards, or if it was removed, by the one that it had.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub op: Op,
    pub path: String,
    pub before: Value,
    pub after: Value,
}

pub fn steps(pointer: &str) -> Vec<String> {
    let unescaped = |step: &str| step.replace("~1", "/").replace("~0", "~");
    pointer.split('/').skip(1).map(unescaped).collect()
}

pub fn child(pointer: &str, key: &str) -> String {
    format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// Whether `pointer` is `outer`, or lies within it.
pub fn is_within(pointer: &str, outer: &str) -> bool {
    let rest = pointer.strip_prefix(outer);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A member that is null counts as absent, as it does in Kubernetes.
pub fn changes(before: &Value, after: &Value) -> Vec<Change> {
    let mut found = Vec::new();
    compare("", before, after, &mut found);
    found
}

fn compare(path: &str, before: &Value, after: &Value, found: &mut Vec<Change>) {
    if before == after {
        return;
    }
    let keys = |value: &'_ Value| {
        let members = value.as_object().into_iter().flatten();
        members.map(|(key, _)| key.clone()).collect::<Vec<_>>()
    };
    let is_map = |value: &Value| value.is_object() || value.is_null();
    let mut all_keys = [keys(before), keys(after)].concat();
    all_keys.sort();
    all_keys.dedup();
    match (before, after) {
        _ if is_map(before) && is_map(after) && !all_keys.is_empty() => {
            for key in all_keys {
                compare(&child(path, &key), &before[&key], &after[&key], found);
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            let origins = origins(old, new);
            if !origins.iter().flatten().is_sorted() {
                return found.push(whole(path.into(), before, after));
            }
            let mut is_kept = vec![false; old.len()];
            origins.iter().flatten().for_each(|at| is_kept[*at] = true);
            for index in (0..old.len()).filter(|index| !is_kept[*index]) {
                found.push(whole(format!("{path}/{index}"), &old[index], &Value::Null));
            }
            for (index, origin) in origins.into_iter().enumerate() {
                let path = format!("{path}/{index}");
                match origin {
                    Some(origin) => compare(&path, &old[origin], &new[index], found),
                    None => found.push(whole(path, &Value::Null, &new[index])),
                }
            }
        }
        _ => found.push(whole(path.into(), before, after)),
    }
}

fn whole(path: String, before: &Value, after: &Value) -> Change {
    Change {
        op: match (before, after) {
            (Value::Null, _) => Op::Add,
            (_, Value::Null) => Op::Remove,
            _ => Op::Replace,
        },
        path,
        before: before.clone(),
        after: after.clone(),
    }
}

/// For each item of `new`, the item of `old` that it came from: an equal one, else one of its
/// name, else the one that stood in its place.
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
    let (mut origins, mut is_taken) = (vec![None; new.len()], vec![false; old.len()]);
    for identity in identities {
        let mut free = HashMap::<_, VecDeque<usize>>::new();
        for index in (0..old.len()).filter(|index| !is_taken[*index]) {
            if let Some(identity) = identity(index, &old[index]) {
                free.entry(identity).or_default().push_back(index);
            }
        }
        for (index, origin) in origins.iter_mut().enumerate() {
            if origin.is_none() && !free.is_empty() {
                *origin = identity(index, &new[index])
                    .and_then(|identity| free.get_mut(&identity)?.pop_front());
                origin.inspect(|taken| is_taken[*taken] = true);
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
}
