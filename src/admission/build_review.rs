//! A review around an object, with its fields in the apiserver's order.

use serde_json::{Value, json};

use crate::util::json::Fields;

/// A random uid in the form that the apiserver gives a request.
pub fn new_uid() -> String {
    let id = format!("{:032x}", fastrand::u128(..));
    [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-")
}

/// A dry run's review of this object. `version` is the review's own: `v1` or `v1beta1`.
pub fn wrap(object: &Value, operation: &str, plural: &str, version: &str) -> Value {
    let (group, object_version) = object
        .text("/apiVersion")
        .rsplit_once('/')
        .unwrap_or(("", object.text("/apiVersion")));
    let kind = json!({"group": group, "version": object_version, "kind": object.kind()});
    let resource = json!({"group": group, "version": object_version, "resource": plural});
    let options = match operation {
        "CREATE" => "CreateOptions",
        "UPDATE" => "UpdateOptions",
        _ => "DeleteOptions",
    };
    let mut request = json!({
        "uid": new_uid(), "kind": kind, "resource": resource,
        "requestKind": kind, "requestResource": resource,
        "name": object.name(), "namespace": object.namespace(), "operation": operation,
        "userInfo": {"username": "webhook-tap", "groups": ["system:authenticated"]},
        "object": (operation != "DELETE").then_some(object),
        "oldObject": (operation != "CREATE").then_some(object),
        "dryRun": true,
        "options": {"kind": options, "apiVersion": "meta.k8s.io/v1", "dryRun": ["All"]},
    });
    if let Some(members) = request.as_object_mut() {
        members.retain(|_, value| value != "");
    }
    let api_version = format!("admission.k8s.io/{version}");
    json!({"kind": "AdmissionReview", "apiVersion": api_version, "request": request})
}
