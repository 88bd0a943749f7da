//! A sound injector, which each test gives one trait or one bug.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::http::{Message, with_length};
use crate::support::webhook::{Act, OK_JSON, Webhook, respond};

pub fn object(request: &Message) -> Value {
    request.json()["request"]["object"].take()
}

pub fn add(path: &str, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

pub fn remove(path: &str) -> Value {
    json!({"op": "remove", "path": path})
}

pub fn annotate(object: &Value, key: &str, value: String) -> Value {
    if object["metadata"]["annotations"].is_object() {
        add(&format!("/metadata/annotations/{key}"), value.into())
    } else {
        add("/metadata/annotations", json!({key: value}))
    }
}

pub fn patched(operations: &[Value]) -> Value {
    if operations.is_empty() {
        return json!({"allowed": true});
    }
    let patch = BASE64_STANDARD.encode(json!(operations).to_string());
    json!({"allowed": true, "patchType": "JSONPatch", "patch": patch})
}

pub fn denial(request: &Message, code: u16, message: &str) -> Act {
    respond(
        request,
        json!({"allowed": false, "status": {"code": code, "message": message}}),
    )
}

pub fn status(code: u16, text: &str) -> Act {
    Act::Send(with_length(&format!("HTTP/1.1 {code} No"), text.as_bytes()))
}

pub fn raw(version: &str, response: Value) -> Act {
    let api_version = format!("admission.k8s.io/{version}");
    let review =
        json!({"apiVersion": api_version, "kind": "AdmissionReview", "response": response});
    Act::Send(with_length(OK_JSON, review.to_string().as_bytes()))
}

/// Puts a container first, unless one of its kind is there.
pub fn sidecar(pod: &Value, name: &str) -> Vec<Value> {
    let mut containers = pod["spec"]["containers"].as_array().unwrap().iter();
    if containers.any(|container| container["image"] == "proxy") {
        Vec::new()
    } else {
        vec![add(
            "/spec/containers/0",
            json!({"name": name, "image": "proxy"}),
        )]
    }
}

fn is_mirror(pod: &Value) -> bool {
    pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()
}

/// `change` makes the patch of each readable Pod.
pub fn answer(request: &Message, change: impl Fn(&Value) -> Vec<Value>) -> Act {
    let pod = object(request);
    if pod["kind"] != "Pod" || is_mirror(&pod) {
        respond(request, json!({"allowed": true}))
    } else if !pod["spec"]["containers"].is_array() {
        denial(request, 400, "cannot decode the Pod")
    } else {
        respond(request, patched(&change(&pod)))
    }
}

pub fn mutator(change: impl Fn(&Value) -> Vec<Value> + Send + Sync + 'static) -> Webhook {
    Webhook::start(move |request| vec![answer(request, &change)])
}

/// It is sound wherever `exception` gives nothing.
pub fn injector_but(
    exception: impl Fn(&Message, &Value) -> Option<Act> + Send + Sync + 'static,
) -> Webhook {
    Webhook::start(move |request| {
        let sound = || answer(request, |pod| sidecar(pod, "proxy"));
        let object = object(request);
        let excepted = if is_mirror(&object) {
            None
        } else {
            exception(request, &object)
        };
        vec![excepted.unwrap_or_else(sound)]
    })
}

/// A container as the types of 2022 write it back.
pub fn in_old_types(container: &Value) -> Value {
    let known = [
        "name",
        "image",
        "ports",
        "env",
        "resources",
        "securityContext",
        "volumeMounts",
        "terminationMessagePath",
    ];
    let mut container = container.clone();
    (container.as_object_mut().unwrap()).retain(|key, _| known.contains(&key.as_str()));
    container
}

/// As controller-runtime does: the difference between the raw request and the typed object.
pub fn old_types_diff(pod: &Value) -> Vec<Value> {
    let mut operations = Vec::new();
    for list in ["initContainers", "containers"] {
        for (index, container) in pod["spec"][list]
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
        {
            let kept = in_old_types(container);
            let lost = container
                .as_object()
                .unwrap()
                .keys()
                .filter(|key| kept.get(key).is_none());
            operations.extend(lost.map(|key| remove(&format!("/spec/{list}/{index}/{key}"))));
        }
    }
    operations.extend(sidecar(pod, "proxy"));
    operations
}
