//! A manifest with the apiserver's defaults, and nothing that a mutator added.
//!
//! A dry run's result has both. But the apiserver writes `managedFields` after it has filled in
//! defaults and before it calls admission, so that lists just the fields that came first.

use serde_json::{Map, Value};

use crate::cluster::MANAGER;
use crate::util::json::{Fields, includes};

/// The manifest with the defaults that a dry run's result shows, or `None` if the result has no
/// `managedFields` of ours.
pub fn before_mutation(manifest: &Value, result: &Value) -> Option<Value> {
    let entries = result.list("/metadata/managedFields");
    let ours = entries.iter().find(|entry| entry["manager"] == MANAGER)?;
    let mut object = manifest.clone();
    fill(&mut object, result, &ours["fieldsV1"]);
    object["metadata"]["managedFields"] = vec![ours.clone()].into();
    if object.kind() == "Secret" {
        object.as_object_mut()?.shift_remove("stringData");
    }
    Some(object)
}

/// Copies from `result` each field that `fields` lists and `given` lacks. `fields` names members as
/// `f:NAME`, and the items of a list as `k:{THEIR KEYS}`.
fn fill(given: &mut Value, result: &Value, fields: &Value) {
    let named = |prefix: &'static str| {
        let all = fields.as_object().into_iter().flatten();
        all.filter_map(move |(name, inner)| Some((name.strip_prefix(prefix)?, inner)))
    };
    if given.is_null() && result.is_object() {
        *given = Map::new().into();
    }
    match given {
        Value::Object(members) => {
            for (name, inner) in named("f:").filter(|(name, _)| !result[name].is_null()) {
                fill(
                    members.entry(name).or_insert(Value::Null),
                    &result[name],
                    inner,
                );
            }
        }
        Value::Array(items) => {
            for (keys, inner) in named("k:") {
                let keys: Map<String, Value> = serde_json::from_str(keys).unwrap_or_default();
                // A key may itself be a default, as a port's protocol is.
                let fits = |item: &&mut Value| {
                    keys.iter()
                        .all(|(key, value)| item.get(key).is_none_or(|own| own == value))
                };
                let item = items.iter_mut().find(fits);
                let keys = Value::from(keys);
                let same = result.list("").iter().find(|item| includes(item, &keys));
                if let Some((item, same)) = item.zip(same) {
                    fill(item, same, inner);
                }
            }
        }
        Value::Null => *given = result.clone(),
        // A quantity is always sent as a string.
        Value::Number(_) if result.is_string() => *given = result.clone(),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn defaults_are_taken_and_a_mutators_work_is_not() {
        let container = json!({"name": "app", "image": "a", "ports": [{"containerPort": 80}]});
        let manifest = json!({"metadata": {}, "spec": {"containers": [container]}});
        let fields = json!({"f:spec": {"f:dnsPolicy": {}, "f:containers": {r#"k:{"name":"app"}"#: {
            ".": {}, "f:image": {}, "f:resources": {},
            "f:ports": {r#"k:{"containerPort":80,"protocol":"TCP"}"#: {"f:protocol": {}}},
        }}}});
        let ports = json!([{"containerPort": 80, "protocol": "TCP"}]);
        let result = json!({
            "metadata": {
                "annotations": {"injected": "yes"},
                "managedFields": [{"manager": MANAGER, "fieldsV1": fields}],
            },
            "spec": {"dnsPolicy": "ClusterFirst", "priority": 1, "containers": [
                {"name": "proxy"},
                {"name": "app", "image": "mirror/a", "ports": ports, "resources": {"limits": {"cpu": "1"}}},
            ]},
        });
        let object = before_mutation(&manifest, &result).unwrap();
        let app = json!({"name": "app", "image": "a", "ports": ports, "resources": {}});
        assert_eq!(
            object["spec"],
            json!({"containers": [app], "dnsPolicy": "ClusterFirst"})
        );
        assert!(object["metadata"]["annotations"].is_null());
        assert_eq!(before_mutation(&manifest, &manifest), None);
    }
}
