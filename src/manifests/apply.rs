//! What `kubectl apply` would make of an object that exists.
//!
//! kubectl sends a three-way patch, and takes from the apiserver's OpenAPI document how each field
//! is merged. This does the same merge from the same document.

use serde_json::{Map, Value};

use crate::redact::LAST_APPLIED;
use crate::util::json::Fields;

const STRATEGIC_MERGE_PATCH: &str = "application/strategic-merge-patch+json";

/// The schema of one field. It is null for a custom resource, whose lists are all replaced.
#[derive(Clone, Copy)]
struct FieldSchema<'a> {
    /// The whole OpenAPI v3 document, for references.
    document: &'a Value,
    schema: &'a Value,
}

impl<'a> FieldSchema<'a> {
    /// The schema of an object of this kind, if the apiserver takes strategic merge patches for it.
    fn of_kind(document: &'a Value, kind: &str) -> Self {
        let mut patches = document["paths"].as_object().into_iter().flatten();
        let found = patches.find_map(|(_, path)| {
            let patch = &path["patch"];
            let is_it = patch["x-kubernetes-group-version-kind"]["kind"] == kind
                && patch["requestBody"]["content"][STRATEGIC_MERGE_PATCH].is_object();
            is_it.then(|| patch.at("/responses/200/content/application~1json/schema"))
        });
        Self {
            document,
            schema: found.unwrap_or(&Value::Null),
        }
    }

    /// The part of its type's schema at these keys.
    fn part(self, keys: &[&str]) -> Self {
        let reference = self.schema.pointer("/allOf/0").unwrap_or(self.schema)["$ref"].as_str();
        let of_type = match reference {
            Some(reference) => self.document.at(reference.trim_start_matches('#')),
            None => self.schema,
        };
        let schema = keys.iter().fold(of_type, |schema, key| &schema[key]);
        Self { schema, ..self }
    }

    fn has_strategy(self, wanted: &str) -> bool {
        let strategies = self.schema.text("/x-kubernetes-patch-strategy");
        strategies.split(',').any(|strategy| strategy == wanted)
    }
}

/// The manifest that `kubectl apply` last applied to an object, or null.
pub fn last_applied(live: &Value) -> Value {
    let text = live.at("/metadata/annotations")[LAST_APPLIED].text("");
    serde_json::from_str(text).unwrap_or_default()
}

/// The live object after `kubectl apply` of the manifest. `openapi` is the apiserver's document for
/// its group and version. The last-applied annotation is not brought up to date.
pub fn applied(live: &Value, manifest: &Value, openapi: &Value) -> Value {
    // kubectl always sends an annotation of its own, so the map never goes as a whole.
    let mut manifest = manifest.clone();
    if let Some(metadata) = manifest.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|key, value| key != "annotations" || !value.is_null());
        metadata.entry("annotations").or_insert(Map::new().into());
    }
    let schema = FieldSchema::of_kind(openapi, live.kind());
    let mut applied = merged(live, &last_applied(live), &manifest, schema, false);
    if let Some(metadata) = applied.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|_, value| value.as_object().is_none_or(|map| !map.is_empty()));
    }
    applied
}

/// The three-way merge. What was applied last and is now left out goes, and what others have added
/// stays, unless the object is a union, such as a volume, which `retains_only_wanted` members.
fn merged(
    live: &Value,
    last: &Value,
    wanted: &Value,
    schema: FieldSchema<'_>,
    retains_only_wanted: bool,
) -> Value {
    match (live, wanted) {
        _ if schema.has_strategy("replace") => wanted.clone(),
        (Value::Object(members), Value::Object(wanted)) => {
            let keeps_others = !retains_only_wanted || wanted.is_empty();
            let mut members = members.clone();
            members.retain(|key, _| {
                wanted.contains_key(key) || (keeps_others && last.get(key).is_none())
            });
            for (key, value) in wanted {
                let field = schema.part(&["properties", key]);
                let is_union = field.has_strategy("retainKeys");
                members.insert(
                    key.clone(),
                    merged(&live[key], &last[key], value, field, is_union),
                );
            }
            members.retain(|_, value| !value.is_null());
            members.into()
        }
        (Value::Array(live), Value::Array(wanted)) if schema.has_strategy("merge") => {
            merged_list(live, last.list(""), wanted, schema).into()
        }
        _ => wanted.clone(),
    }
}

/// What tells each item from the others: its merge key, and how many items before it share that,
/// as two ports do that differ only in their protocol.
fn identities<'v>(items: &'v [Value], merge_key: &str) -> Vec<(&'v Value, usize)> {
    let mut found: Vec<(&Value, usize)> = Vec::new();
    for item in items {
        let key = item.get(merge_key).unwrap_or(item);
        let earlier = found.iter().filter(|(other, _)| *other == key).count();
        found.push((key, earlier));
    }
    found
}

/// The three-way merge of a list, item by item. The manifest's items come in its order, and each of
/// the others stays before the items that it was before.
fn merged_list(
    live: &[Value],
    last: &[Value],
    wanted: &[Value],
    schema: FieldSchema<'_>,
) -> Vec<Value> {
    let merge_key = schema.schema.text("/x-kubernetes-patch-merge-key");
    let [in_live, in_last, in_wanted] =
        [live, last, wanted].map(|list| identities(list, merge_key));
    let is_others = |index: &usize| {
        !in_wanted.contains(&in_live[*index]) && !in_last.contains(&in_live[*index])
    };
    let mut others = (0..live.len()).filter(is_others).peekable();
    // The apiserver deletes in place, so the first new items take the freed places at the list's end.
    let is_deleted =
        |identity: &&(&Value, usize)| in_last.contains(identity) && !in_wanted.contains(identity);
    let mut freed = if merge_key.is_empty() {
        0
    } else {
        in_live.iter().filter(is_deleted).count()
    };
    let mut result = Vec::new();
    for (item, identity) in wanted.iter().zip(&in_wanted) {
        let Some(position) = in_live.iter().position(|other| other == identity) else {
            if freed > 0 {
                freed -= 1;
                result.extend(others.by_ref().map(|other| live[other].clone()));
            }
            result.push(item.clone());
            continue;
        };
        while let Some(other) = others.next_if(|other| *other < position) {
            result.push(live[other].clone());
        }
        let applied_last = in_last.iter().position(|other| other == identity);
        result.push(merged(
            &live[position],
            applied_last.map_or(&Value::Null, |index| &last[index]),
            item,
            schema.part(&["items"]),
            schema.has_strategy("retainKeys"),
        ));
    }
    result.extend(others.map(|other| live[other].clone()));
    result
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::util::json_diff::merge_patch;

    /// A document for the kind Thing, whose `containers` are merged by name.
    fn openapi() -> Value {
        let thing = json!({"$ref": "#/components/schemas/Thing"});
        let patch = json!({
            "x-kubernetes-group-version-kind": {"kind": "Thing"},
            "requestBody": {"content": {STRATEGIC_MERGE_PATCH: {}}},
            "responses": {"200": {"content": {"application/json": {"schema": thing}}}},
        });
        let properties = json!({
            "containers": {
                "x-kubernetes-patch-strategy": "merge",
                "x-kubernetes-patch-merge-key": "name",
            },
            "strategy": {"x-kubernetes-patch-strategy": "retainKeys"},
        });
        json!({
            "paths": {"/things/{name}": {"patch": patch}},
            "components": {"schemas": {"Thing": {"properties": properties}}},
        })
    }

    #[test]
    fn null_in_a_manifest_deletes_a_list_as_kubectl_does() {
        let live = json!({"kind": "Thing", "spec": {"tolerations": [{"key": "k"}]}});
        let manifest = json!({"spec": {"tolerations": null}});
        assert_eq!(applied(&live, &manifest, &openapi())["spec"], json!({}));
    }

    #[test]
    fn a_union_loses_its_other_members_and_a_list_without_a_strategy_is_replaced() {
        let live = json!({
            "kind": "Thing",
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {}},
            "subjects": [{"name": "a"}, {"name": "b"}],
        });
        let manifest =
            json!({"kind": "Thing", "strategy": {"type": "Recreate"}, "subjects": [{"name": "b"}]});
        assert_eq!(applied(&live, &manifest, &openapi()), manifest);
    }

    #[test]
    fn what_left_the_manifest_goes_and_what_others_added_stays() {
        let last = json!({
            "metadata": {"labels": {"a": "1", "owner": "x"}},
            "containers": [{"name": "app", "image": "1"}, {"name": "old"}],
        });
        let live = json!({
            "kind": "Thing",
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
            merge_patch(&live, &applied(&live, &manifest, &openapi())),
            json!({
                "metadata": {"labels": {"owner": null}},
                "containers": [{"name": "proxy"}, {"name": "app", "image": "2", "default": true}],
            })
        );
    }
}
