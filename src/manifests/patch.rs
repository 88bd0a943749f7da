//! The difference between two objects, as a patch for Kustomize.

use serde_json::{Map, Value, json};

use crate::util::json::Fields;
use crate::util::json_diff::{merge_patch, merge_patch_with_lists};

/// The lists that `inject` edits and that Kustomize merges item by item.
const MERGED_LISTS: [&str; 5] = ["containers", "initContainers", "volumes", "ports", "env"];

/// The strategic merge patch that turns `old` into `new`, with the fields that name its object.
pub fn strategic_merge_patch(old: &Value, new: &Value) -> Value {
    let mut patch = json!({
        "apiVersion": old["apiVersion"],
        "kind": old.kind(),
        "metadata": {"name": old.name()},
    });
    if !old.namespace().is_empty() {
        patch["metadata"]["namespace"] = old.namespace().into();
    }
    // Kustomize knows the merge keys of built-in kinds only, and replaces the lists of any other.
    let changes = if matches!(old.text("/apiVersion"), "v1" | "apps/v1") {
        merge_patch_with_lists(old, new, &merged_list)
    } else {
        merge_patch(old, new)
    };
    for (key, change) in members(changes) {
        match (&mut patch[&key], change) {
            (Value::Object(identity), Value::Object(members)) => identity.extend(members),
            (slot, change) => *slot = change,
        }
    }
    patch
}

fn members(object: Value) -> Map<String, Value> {
    match object {
        Value::Object(members) => members,
        _ => Map::new(),
    }
}

/// The fields by which a list's item is merged.
fn merge_key(item: &Value) -> Map<String, Value> {
    let is_port = item.get("port").or(item.get("containerPort")).is_some();
    let keys: &[&str] = if is_port {
        &["port", "containerPort", "protocol"]
    } else {
        &["name"]
    };
    keys.iter()
        .filter_map(|key| Some((key.to_string(), item.get(key)?.clone())))
        .collect()
}

/// The patch for a list. It has every item, since Kustomize moves the listed ones to the front.
fn merged_list(key: &str, before: &[Value], after: &[Value]) -> Option<Value> {
    if !MERGED_LISTS.contains(&key) {
        return None;
    }
    let mut items = Vec::new();
    for item in after {
        let mut patch = merge_key(item);
        match before.iter().find(|old| merge_key(old) == patch) {
            Some(old) => patch.extend(members(merge_patch_with_lists(old, item, &merged_list))),
            None => patch = members(item.clone()),
        }
        items.push(patch);
    }
    for mut gone in before.iter().map(merge_key) {
        if after.iter().all(|item| merge_key(item) != gone) {
            gone.insert("$patch".into(), "delete".into());
            items.push(gone);
        }
    }
    Some(items.into_iter().map(Value::Object).collect())
}
