//! The difference between two objects, as a patch for Kustomize.

use serde_json::{Map, Value, json};

use crate::util::json::Fields;

pub fn strategic_merge_patch(old: &Value, new: &Value) -> Value {
    let mut patch = json!({"apiVersion": old["apiVersion"], "kind": old.kind(), "metadata": {"name": old.name()}});
    if !old.namespace().is_empty() {
        patch["metadata"]["namespace"] = old.namespace().into();
    }
    // Kustomize knows the merge keys of built-in kinds only, and replaces the lists of any other.
    let built_in = matches!(old.text("/apiVersion"), "v1" | "apps/v1");
    for (key, change) in difference(old, new, built_in) {
        match (&mut patch[&key], change) {
            (Value::Object(identity), Value::Object(members)) => identity.extend(members),
            (slot, change) => *slot = change,
        }
    }
    patch
}

fn difference(old: &Value, new: &Value, keyed: bool) -> Map<String, Value> {
    let members = |value: &Value| value.as_object().cloned().unwrap_or_default();
    let gone = members(old)
        .into_iter()
        .filter(|(key, _)| new.get(key).is_none())
        .map(|(key, _)| (key, Value::Null));
    let changed = members(new)
        .into_iter()
        .filter(|(key, value)| old[key] != *value)
        .map(|(key, value)| {
            let change = match (&old[&key], &value) {
                (before @ Value::Object(_), Value::Object(_)) => {
                    difference(before, &value, keyed).into()
                }
                (Value::Array(before), Value::Array(after))
                    if keyed
                        && matches!(
                            key.as_str(),
                            "containers" | "initContainers" | "volumes" | "ports"
                        ) =>
                {
                    merged_list(before, after)
                }
                _ => value,
            };
            (key, change)
        });
    changed.chain(gone).collect()
}

/// Every item is listed, since Kustomize would move the listed ones to the front.
fn merged_list(before: &[Value], after: &[Value]) -> Value {
    let identity = |item: &Value| -> Map<String, Value> {
        let is_port = item.get("port").or(item.get("containerPort")).is_some();
        let keys = if is_port {
            &["port", "containerPort", "protocol"][..]
        } else {
            &["name"]
        };
        keys.iter()
            .filter_map(|key| Some((key.to_string(), item.get(key)?.clone())))
            .collect()
    };
    let staying =
        after.iter().map(
            |item| match before.iter().find(|old| identity(old) == identity(item)) {
                Some(old) => identity(item)
                    .into_iter()
                    .chain(difference(old, item, true))
                    .collect(),
                None => item.clone(),
            },
        );
    let gone = before
        .iter()
        .map(identity)
        .filter(|old| after.iter().all(|item| identity(item) != *old));
    staying
        .chain(gone.map(|old| {
            old.into_iter()
                .chain([("$patch".into(), "delete".into())])
                .collect()
        }))
        .collect()
}
