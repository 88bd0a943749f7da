//! The objects that an attach creates in the cluster.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1::ServicePort;
use serde_json::{Value, json};

use super::options::Via;
use super::plan::Plan;
use super::{endpoints, proxy_pod, rbac};
use crate::cluster::ServiceFields;
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::session::undo_record::SESSION_LABEL;
use crate::util::json::Fields;

/// The keys of the session's Secret.
pub const OUR_CERTIFICATE: &str = "tls.pem";
pub const UPSTREAM_CA: &str = "upstream-ca.crt";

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

/// Keeps the webhook's pods within reach while their own Service points at us.
pub fn origin(plan: &Plan) -> Option<Value> {
    let service = plan
        .situation
        .backend
        .service
        .as_ref()
        .filter(|_| plan.way.via == Via::Service)?;
    let inside_only = |port: &ServicePort| ServicePort {
        node_port: None,
        ..port.clone()
    };
    let ports: Vec<_> = service.ports().iter().map(inside_only).collect();
    Some(kinds::SERVICES.labelled(json!({
        "metadata": metadata(&format!("{}-origin", plan.name()), &plan.namespace),
        "spec": {"selector": service.pod_labels(), "ports": ports},
    })))
}

/// The ports of a repointed Service that are not the webhook's, each with its pod port.
pub fn other_ports(plan: &Plan) -> Vec<(&ServicePort, u16)> {
    let backend = &plan.situation.backend;
    let service = backend
        .service
        .as_ref()
        .filter(|_| plan.way.via == Via::Service);
    let offered = service.into_iter().flat_map(ServiceFields::ports);
    let mut others: Vec<_> = offered
        .filter_map(|port| Some((port, backend.port_behind(port)?)))
        .collect();
    others.retain(|(_, pod_port)| Some(*pod_port) != backend.pod_port());
    others
}

/// `origin_address` is the cluster IP of the first, if it is made.
pub fn all(plan: &Plan, origin_address: &str) -> Vec<(Kind, Value)> {
    if plan.options.local.is_some() {
        return Vec::new();
    }
    let (name, namespace) = (plan.name(), &plan.namespace);
    let named = |kind: Kind, mut object: Value| {
        object["metadata"] = metadata(&name, namespace);
        (kind, kind.labelled(object))
    };
    let ours = format!("{}{}", plan.generated.certificate, plan.generated.key);
    let data = json!({
        OUR_CERTIFICATE: BASE64_STANDARD.encode(ours),
        UPSTREAM_CA: BASE64_STANDARD.encode(plan.bundle()),
    });
    let mut objects = Vec::from_iter(origin(plan).map(|service| (kinds::SERVICES, service)));
    objects.push(named(kinds::SECRETS, json!({"data": data})));
    objects.push(match plan.way.via {
        Via::Port => (kinds::ENDPOINT_SLICES, endpoints::slice(plan)),
        _ => {
            let port = json!({"port": plan.front_port(), "targetPort": plan.pod_port()});
            let spec = json!({"selector": {SESSION_LABEL: plan.undo.session}, "ports": [port]});
            named(kinds::SERVICES, json!({"spec": spec}))
        }
    });
    let replicas = 0..plan.options.pods.replicas;
    let proxies: Vec<String> = replicas.map(|index| format!("{name}-{index}")).collect();
    objects.extend(rbac::of_janitor(plan, &proxies));
    objects.extend(rbac::of_proxy(plan));
    for name in &proxies {
        objects.push((kinds::PODS, proxy_pod::pod(plan, name, origin_address)));
    }
    objects.push((kinds::PODS, janitor(plan, namespace)));
    objects
}

fn janitor(plan: &Plan, namespace: &str) -> Value {
    let args = [
        "janitor",
        "--in-cluster",
        "--record",
        &plan.undo.record_name(),
        "--session",
        &plan.undo.session,
    ]
    .map(String::from);
    let mut pod = plan.options.pods.placement.pod(
        metadata(&format!("{}-janitor", plan.name()), namespace),
        args.into(),
        &[],
    );
    let spec = &mut pod["spec"];
    spec["serviceAccountName"] = plan.name().into();
    spec["automountServiceAccountToken"] = true.into();
    spec["restartPolicy"] = "OnFailure".into();
    // So that one node's death does not take both.
    let apart = json!({
        "labelSelector": {"matchLabels": {SESSION_LABEL: plan.undo.session}},
        "topologyKey": "kubernetes.io/hostname",
    });
    spec["affinity"]["podAntiAffinity"] = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]});
    pod
}
