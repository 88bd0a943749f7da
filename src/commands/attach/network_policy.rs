//! The NetworkPolicy of the proxy pods. Whoever reaches a proxy reaches the webhook, so they admit
//! only those whom the webhook's own pods admit.

use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyIngressRule};
use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::cluster_state::ClusterState;
use super::objects::{JANITOR_LABEL, metadata, other_ports};
use super::plan::AttachPlan;
use crate::cluster::labels::{self, NAMESPACE_NAME};
use crate::cluster::ports::is_admitted;
use crate::cluster::{HasMetadata, ServiceFields, kinds};
use crate::pods::PodFields;
use crate::session::undo_record::SESSION_LABEL;
use crate::util::json::{Fields, typed};

/// The ingress rules of the policies that isolate the webhook's pods. `None` if none does.
pub fn ingress_rules(state: &ClusterState) -> Option<Vec<&NetworkPolicyIngressRule>> {
    let mut pod_labels: Vec<_> = state.backend.pods.iter().map(HasMetadata::labels).collect();
    pod_labels.extend(state.service().and_then(ServiceFields::pod_labels));
    let isolates = |policy: &&NetworkPolicy| {
        let spec = json!(policy.spec);
        let selector = labels::parse(typed(&spec["podSelector"]));
        let types = spec.list("/policyTypes");
        (types.is_empty() || types.contains(&json!("Ingress")))
            && pod_labels.iter().any(|labels| selector.matches(labels))
    };
    let mut policies = state.network_policies.iter().filter(isolates).peekable();
    policies.peek()?;
    let rules = policies.filter_map(|policy| policy.spec.as_ref()?.ingress.as_ref());
    Some(rules.flatten().collect())
}

/// The policy for the proxy pods, if the webhook's pods have any.
pub fn of_proxy(plan: &AttachPlan) -> Option<Value> {
    let theirs = ingress_rules(&plan.state)?;
    let backend = &plan.state.backend;
    let in_namespace = |name: &str| json!({"matchLabels": {NAMESPACE_NAME: name}});
    let webhook_namespace = in_namespace(plan.state.service()?.namespace());

    // Each port of the webhook's pods, with the proxy's port that leads to it.
    let mut ports = vec![(
        backend.pod_port().unwrap_or(plan.pod_port()),
        plan.pod_port(),
    )];
    ports.extend(other_ports(plan).iter().map(|(_, port)| (*port, *port)));
    let mut ingress = Vec::new();
    for (their_port, our_port) in ports {
        let mut declared = backend.pods.iter().flat_map(PodFields::declared_ports);
        let declared = declared.find(|port| port.container_port == i32::from(their_port));
        let name = declared.and_then(|port| port.name.as_deref());
        for rule in theirs
            .iter()
            .filter(|rule| is_admitted(rule, their_port, name))
        {
            let mut peers: Vec<Value> = typed(&json!(rule.from));
            for peer in &mut peers {
                // A lone pod selector means the policy's own namespace, and ours may be another.
                if peer["ipBlock"].is_null() && peer["namespaceSelector"].is_null() {
                    peer["namespaceSelector"] = webhook_namespace.clone();
                }
            }
            ingress.push(json!({"from": peers, "ports": [{"port": our_port}]}));
        }
    }
    let session = &plan.undo.session;
    // The janitor dials the proxies, to see that they live.
    let janitor = json!({
        "namespaceSelector": in_namespace(plan.janitor_namespace()),
        "podSelector": {"matchLabels": {JANITOR_LABEL: session}},
    });
    ingress.push(json!({"from": [janitor], "ports": [{"port": plan.pod_port()}]}));
    Some(kinds::NETWORK_POLICIES.with_type_meta(json!({
        "metadata": metadata(&plan.name(), &plan.namespace),
        "spec": {
            "podSelector": {"matchLabels": {SESSION_LABEL: session}},
            "policyTypes": ["Ingress"],
            "ingress": ingress,
        },
    })))
}
