//! What `kubectl apply` would make of an object that exists.

use serde_json::{Map, Value};

use crate::redact::LAST_APPLIED;
use crate::util::json::Fields;

/// The members by which Kubernetes merges the items of a list.
const MERGE_KEYS: [&str; 5] = ["mountPath", "devicePath", "containerPort", "name", "uid"];

/// The live object after `kubectl apply` of the manifest. Its last-applied annotation is not
/// brought up to date.
pub fn applied(live: &Value, manifest: &Value) -> Value {
    let last = live.at("/metadata/annotations")[LAST_APPLIED].as_str();
    let last = last.and_then(|text| serde_json::from_str(text).ok());
    let (group, _) = live
        .text("/apiVersion")
        .rsplit_once('/')
        .unwrap_or_default();
    let is_custom_resource = group.contains('.') && !group.ends_with(".k8s.io");
    // kubectl always sends an annotation of its own, so the map never goes as a whole.
    let mut manifest = manifest.clone();
    if let Some(metadata) = manifest.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|key, value| key != "annotations" || !value.is_null());
        metadata.entry("annotations").or_insert(Map::new().into());
    }
    let mut applied = merged(
        live,
        &last.unwrap_or_default(),
        &manifest,
        !is_custom_resource,
    );
    if let Some(metadata) = applied.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|_, value| value.as_object().is_none_or(|map| !map.is_empty()));
    }
    applied
}

/// The three-way merge. What was applied last and is now left out goes, and what others have added
/// stays. `merges_lists` is false for custom resources, whose lists kubectl replaces.
fn merged(live: &Value, last: &Value, wanted: &Value, merges_lists: bool) -> Value {
    match (live, wanted) {
        (Value::Object(members), Value::Object(wanted)) => {
            let mut members = members.clone();
            members.retain(|key, _| wanted.contains_key(key) || last.get(key).is_none());
            for (key, value) in wanted {
                members.insert(
                    key.clone(),
                    merged(&live[key], &last[key], value, merges_lists),
                );
            }
            members.retain(|_, value| !value.is_null());
            members.into()
        }
        // The apiserver's defaults and others' additions are in the live list.
        (Value::Array(_), Value::Array(_)) if last == wanted => live.clone(),
        (Value::Array(live), Value::Array(wanted)) if merges_lists && !wanted.is_empty() => {
            merged_list(live, last.list(""), wanted).into()
        }
        _ => wanted.clone(),
    }
}

/// The three-way merge of a list, item by item. A list without a merge key is replaced.
fn merged_list(live: &[Value], last: &[Value], wanted: &[Value]) -> Vec<Value> {
    let is_in_all = |key: &&str| {
        live.iter()
            .chain(wanted)
            .all(|item| item.get(key).is_some())
    };
    let Some(key) = MERGE_KEYS.into_iter().find(is_in_all) else {
        return wanted.to_vec();
    };
    let find = |list: &[Value], item: &Value| {
        let found = list.iter().find(|other| other[key] == item[key]);
        found.cloned().unwrap_or_default()
    };
    let mut result: Vec<_> = wanted
        .iter()
        .map(|item| merged(&find(live, item), &find(last, item), item, true))
        .collect();
    for (index, item) in live.iter().enumerate() {
        if find(wanted, item).is_null() && find(last, item).is_null() {
            result.insert(index.min(result.len()), item.clone());
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::util::json_diff::merge_patch;

    #[test]
    fn null_in_a_manifest_deletes_a_list_as_kubectl_does() {
        let live = json!({"apiVersion": "v1", "spec": {"tolerations": [{"key": "k"}]}});
        let manifest = json!({"spec": {"tolerations": null}});
        assert_eq!(applied(&live, &manifest)["spec"], json!({}));
    }

    #[test]
    fn what_left_the_manifest_goes_and_what_others_added_stays() {
        let last = json!({
            "metadata": {"labels": {"a": "1", "owner": "x"}},
            "containers": [{"name": "app", "image": "1"}, {"name": "old"}],
        });
        let live = json!({
            "apiVersion": "v1",
            "metadata": {
                "labels": {"a": "1", "owner": "x", "theirs": "y"},
                "annotations": {LAST_APPLIED: last.to_string()},
            },
            "containers": [
                {"name": "proxy"},
                {"name": "app", "image": "1", "default": true},
                {"name": "old"},
            ],
        });
        let manifest = json!({
            "metadata": {"labels": {"a": "1"}},
            "containers": [{"name": "app", "image": "2"}],
        });
        assert_eq!(
            merge_patch(&live, &applied(&live, &manifest)),
            json!({
                "metadata": {"labels": {"owner": null}},
                "containers": [{"name": "proxy"}, {"name": "app", "image": "2", "default": true}],
            })
        );
    }
}
