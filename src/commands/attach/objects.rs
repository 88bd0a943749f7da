//! The objects that an attach creates in the cluster.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1::ServicePort;
use serde_json::{Value, json};

use super::options::RedirectMethod;
use super::plan::AttachPlan;
use super::{endpoints, network_policy, proxy_pod, rbac};
use crate::cluster::ServiceFields;
use crate::cluster::kinds::{self, Kind};
use crate::session::undo_record::SESSION_LABEL;
use crate::util::json::Fields;

/// The key, in the session's Secret, of the proxy's generated certificate and private key.
pub const CERTIFICATE_KEY: &str = "tls.pem";
/// The key, in the session's Secret, of the certificates in the webhook's `caBundle`.
pub const UPSTREAM_CA_KEY: &str = "upstream-ca.crt";
/// The end of the janitor pod's name.
pub const JANITOR_POD_SUFFIX: &str = "-janitor";
/// The label of the janitor pod, whose value is the session's id.
pub const JANITOR_LABEL: &str = "webhook-tap/janitor";

pub fn is_binding(kind: Kind) -> bool {
    kind == kinds::ROLE_BINDINGS || kind == kinds::CLUSTER_ROLE_BINDINGS
}

pub fn is_proxy(object: &Value) -> bool {
    object.kind() == "Pod" && object.at("/metadata/labels")[SESSION_LABEL].is_string()
}

pub fn metadata(name: &str, namespace: &str) -> Value {
    json!({
        "name": name,
        "namespace": namespace,
        "labels": {"app.kubernetes.io/managed-by": "webhook-tap"},
    })
}

/// The metadata of a pod, with the user's labels under ours.
pub fn pod_metadata(plan: &AttachPlan, name: &str, namespace: &str) -> Value {
    let mut metadata = metadata(name, namespace);
    for (key, value) in &plan.options.pods.labels {
        if metadata["labels"][key].is_null() {
            metadata["labels"][key] = value.as_str().into();
        }
    }
    metadata
}

/// Each pull secret that the janitor needs a copy of in its own namespace, with that copy's name.
pub fn pull_secret_copies(plan: &AttachPlan) -> Vec<(&str, String)> {
    if plan.janitor_namespace() == plan.namespace {
        return Vec::new();
    }
    let secrets = plan.options.pods.placement.pull_secrets.iter().enumerate();
    secrets
        .map(|(index, secret)| (secret.as_str(), format!("{}-pull-{index}", plan.name())))
        .collect()
}

/// The upstream Service, which keeps the webhook's pods within reach while their own Service points
/// at us.
pub fn upstream_service(plan: &AttachPlan) -> Option<Value> {
    let service = plan.repointed_service()?;
    let inside_only = |port: &ServicePort| ServicePort {
        node_port: None,
        ..port.clone()
    };
    let ports: Vec<_> = service.ports().iter().map(inside_only).collect();
    Some(kinds::SERVICES.with_type_meta(json!({
        "metadata": metadata(&format!("{}-origin", plan.name()), &plan.namespace),
        "spec": {"selector": service.pod_labels(), "ports": ports},
    })))
}

/// The ports of a repointed Service that are not the webhook's, each with its pod port.
pub fn other_ports(plan: &AttachPlan) -> Vec<(&ServicePort, u16)> {
    let backend = &plan.state.backend;
    let service = plan.repointed_service();
    let offered = service.into_iter().flat_map(ServiceFields::ports);
    let mut others: Vec<_> = offered
        .filter_map(|port| Some((port, backend.port_behind(port)?)))
        .collect();
    others.retain(|(_, pod_port)| Some(*pod_port) != backend.pod_port());
    others
}

/// Every object that runs the proxy in the cluster. `upstream_address` is the cluster IP of the
/// [`upstream_service`], or empty if that has not been created.
pub fn all(plan: &AttachPlan, upstream_address: &str) -> Vec<(Kind, Value)> {
    if plan.options.local.is_some() {
        return Vec::new();
    }
    let name = plan.name();
    let namespace = &plan.namespace;
    let named = |kind: Kind, mut object: Value| {
        object["metadata"] = metadata(&name, namespace);
        (kind, kind.with_type_meta(object))
    };
    let ours = format!("{}{}", plan.generated.certificate, plan.generated.key);
    let data = json!({
        CERTIFICATE_KEY: BASE64_STANDARD.encode(ours),
        UPSTREAM_CA_KEY: BASE64_STANDARD.encode(&plan.upstream_ca),
    });
    let mut objects = Vec::new();
    objects.extend(upstream_service(plan).map(|service| (kinds::SERVICES, service)));
    objects.push(named(kinds::SECRETS, json!({"data": data})));
    objects.push(match plan.redirect.method {
        RedirectMethod::Port => (kinds::ENDPOINT_SLICES, endpoints::slice(plan)),
        _ => {
            let port = json!({"port": plan.service_port(), "targetPort": plan.pod_port()});
            let spec = json!({"selector": {SESSION_LABEL: plan.undo.session}, "ports": [port]});
            named(kinds::SERVICES, json!({"spec": spec}))
        }
    });
    objects.extend(network_policy::of_proxy(plan).map(|policy| (kinds::NETWORK_POLICIES, policy)));
    for (_, copy) in pull_secret_copies(plan) {
        // It is filled when it is created.
        let secret = json!({"metadata": metadata(&copy, plan.janitor_namespace())});
        objects.push((kinds::SECRETS, kinds::SECRETS.with_type_meta(secret)));
    }
    let proxies = plan.proxy_pod_names();
    objects.extend(rbac::of_janitor(plan, &proxies));
    objects.extend(rbac::of_proxy(plan));
    for name in &proxies {
        objects.push((kinds::PODS, proxy_pod::pod(plan, name, upstream_address)));
    }
    objects.push((kinds::PODS, janitor(plan)));
    objects
}

fn janitor(plan: &AttachPlan) -> Value {
    let args = [
        "janitor",
        "--in-cluster",
        "--record",
        &plan.undo.record_name(),
        "--session",
        &plan.undo.session,
    ]
    .map(String::from);
    let name = format!("{}{JANITOR_POD_SUFFIX}", plan.name());
    let mut metadata = pod_metadata(plan, &name, plan.janitor_namespace());
    metadata["labels"][JANITOR_LABEL] = plan.undo.session.as_str().into();
    let mut pod = plan.options.pods.placement.pod(metadata, args.into(), &[]);
    let spec = &mut pod["spec"];
    for (index, (_, copy)) in pull_secret_copies(plan).into_iter().enumerate() {
        spec["imagePullSecrets"][index]["name"] = copy.into();
    }
    spec["serviceAccountName"] = plan.name().into();
    spec["automountServiceAccountToken"] = true.into();
    spec["restartPolicy"] = "OnFailure".into();
    // It keeps off the proxies' nodes, so that one node's death does not take both.
    let apart = json!({
        "labelSelector": {"matchLabels": {SESSION_LABEL: plan.undo.session}},
        "namespaces": [plan.namespace],
        "topologyKey": "kubernetes.io/hostname",
    });
    spec["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"] =
        json!([{"weight": 100, "podAffinityTerm": apart}]);
    pod
}
