//! Giving the fields that we write to whoever manages the object, such as Helm.
//!
//! A field that stayed ours would be a conflict for its next server-side apply. A forced one would
//! then restore the webhook's port and leave the sidecar on it. As the owner of all our fields, it
//! takes the sidecar out whole, and after our own removal it owns just what it did before.

use serde_json::Value;

use crate::cluster::MANAGER;
use crate::util::json::Fields;

/// The entry of `managedFields` that made the object: the one with most of its spec.
pub fn owner(object: &Value) -> Option<&Value> {
    let entries = object.list("/metadata/managedFields").iter();
    let of_spec = entries.filter(|entry| {
        entry["manager"] != MANAGER
            && entry["subresource"].is_null()
            && entry["fieldsV1"]["f:spec"].is_object()
    });
    let size = |entry: &Value| entry["fieldsV1"]["f:spec"].to_string().len();
    of_spec.max_by_key(|entry| size(entry))
}

/// The object with our entry merged into the owner's, or `None` if there is nothing to merge.
pub fn hand_over(object: &Value, owner: &Value) -> Option<Value> {
    let mut object = object.clone();
    let entries = object
        .pointer_mut("/metadata/managedFields")?
        .as_array_mut()?;
    let ours = entries
        .iter()
        .position(|entry| entry["manager"] == MANAGER)?;
    let ours = entries.remove(ours);
    let is_owner = |entry: &&mut Value| {
        ["manager", "operation", "subresource"]
            .iter()
            .all(|key| entry[key] == owner[key])
    };
    merge(
        &mut entries.iter_mut().find(is_owner)?["fieldsV1"],
        &ours["fieldsV1"],
    );
    Some(object)
}

/// The union of two sets of fields. An empty map is a member, and `.` marks a member with children.
fn merge(fields: &mut Value, more: &Value) {
    let (Some(fields), Some(more)) = (fields.as_object_mut(), more.as_object()) else {
        return;
    };
    if fields.is_empty() != more.is_empty() {
        fields.insert(".".into(), Value::Object(Default::default()));
    }
    for (key, children) in more {
        match fields.get_mut(key) {
            Some(existing) => merge(existing, children),
            None => {
                fields.insert(key.clone(), children.clone());
            }
        }
    }
}

/// What the workload's owner will do to the sidecar, if it has one that renders it anew.
pub fn advice(workload: &Value) -> Option<String> {
    let metadata = &workload["metadata"];
    let title = workload.title();
    if let Some(operator) = metadata.list("/ownerReferences").first() {
        let kind = operator.kind();
        return Some(format!(
            "{title} belongs to a {kind}, whose controller may take the sidecar out again."
        ));
    }
    let release = metadata["annotations"]["meta.helm.sh/release-name"].as_str()?;
    let owner = owner(workload)?;
    Some(if owner["operation"] == "Apply" {
        format!(
            "The next upgrade of the Helm release {release} takes the sidecar out again, unless it \
             has our post-renderer."
        )
    } else {
        format!(
            "Give the next upgrade of the Helm release {release} our post-renderer, or first use \
             --remove --apply. Helm patches it client-side, so that rollout would stall."
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entry(manager: &str, operation: &str, spec: Value) -> Value {
        json!({"manager": manager, "operation": operation, "fieldsV1": {"f:spec": spec}})
    }

    #[test]
    fn our_fields_go_to_the_manager_of_most_of_the_spec() {
        let scaler = entry("hpa", "Update", json!({"f:replicas": {}}));
        let helm = entry(
            "helm",
            "Apply",
            json!({"f:selector": {}, "f:template": {"f:a": {}}}),
        );
        let ours = entry(MANAGER, "Update", json!({"f:template": {"f:args": {}}}));
        let object = json!({"metadata": {"managedFields": [scaler, helm, ours]}});
        let handed_over = hand_over(&object, owner(&object).unwrap()).unwrap();
        let both = json!({"f:selector": {}, "f:template": {"f:a": {}, "f:args": {}}});
        assert_eq!(
            handed_over["metadata"]["managedFields"],
            json!([scaler, entry("helm", "Apply", both)])
        );
        assert_eq!(hand_over(&handed_over, &helm), None);
    }
}
