//! NetworkPolicies that keep the apiserver from a webhook's pods.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyIngressRule};
use kube::core::SelectorExt;

use crate::cluster::{HasMetadata, ServiceFields, labels, ports};
use crate::commands::check::evidence::Evidence;
use crate::commands::check::finding::{Finding, Findings};
use crate::commands::check::fix::Fix;
use crate::pods::PodFields;
use crate::record::finding_code::Fault;
use crate::util::text::some_of;
use crate::webhooks::Registration;

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    let mut pods = evidence.pods(webhook).iter();
    pods.find_map(|pod| check_pod(evidence, webhook, pod))
        .into()
}

fn check_pod(evidence: &Evidence, webhook: &Registration, pod: &Pod) -> Option<Finding> {
    if pod.is_on_host_network() {
        return None;
    }
    let port = pod.port_behind(evidence.service_port(webhook)?)?;
    let in_namespace = evidence.network_policies.get(pod.namespace())?.iter();
    let policies: Vec<_> = in_namespace
        .filter(|policy| isolates(policy, pod))
        .collect();
    let how = how_blocked(&policies, pod, port)?;
    let names: Vec<&str> = policies.iter().map(|policy| policy.name()).collect();
    let message = format!(
        "the NetworkPolicy {} selects its pods and {how} port {port}; where policies are \
         enforced, calls time out",
        some_of(&names, 4)
    );
    let fix = Fix::AdmitPort {
        namespace: pod.namespace().into(),
        pod_labels: evidence.service(webhook)?.pod_labels().cloned(),
        port,
    };
    Some(Finding {
        is_suspected_cause: true,
        ..Finding::warning(Fault::NetworkPolicy, webhook, message, fix)
    })
}

/// How the policies that isolate a pod keep the apiserver from its port, unless they admit it.
fn how_blocked(policies: &[&NetworkPolicy], pod: &Pod, port: u16) -> Option<&'static str> {
    if policies.is_empty() {
        return None;
    }
    let specs = policies.iter().filter_map(|policy| policy.spec.as_ref());
    let rules: Vec<_> = specs
        .flat_map(|spec| spec.ingress.iter().flatten())
        .collect();
    let rules_admitting = |name| {
        let rules = rules.iter().copied();
        rules.filter(move |rule| ports::is_admitted(rule, port, name))
    };
    let name = pod
        .declared_port(port)
        .and_then(|declared| declared.name.as_deref());
    let resolved_name = name.filter(|name| is_port_of_main_container(pod, name));
    if rules_admitting(resolved_name).any(admits_hosts) {
        None
    } else if rules_admitting(name).any(admits_hosts) {
        Some(
            "relies on the name of a native sidecar's port, which most network plugins do not \
             resolve, to admit",
        )
    } else if rules_admitting(resolved_name).next().is_none() {
        Some("admits nothing to")
    } else {
        Some("admits only other pods, which the apiserver usually is not, to")
    }
}

/// Most network plugins resolve the port names of these alone, and not those of a native sidecar.
fn is_port_of_main_container(pod: &Pod, name: &str) -> bool {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let mut ports = containers.flat_map(|container| container.ports.iter().flatten());
    ports.any(|declared| declared.name.as_deref() == Some(name))
}

fn isolates(policy: &NetworkPolicy, pod: &Pod) -> bool {
    let Some(spec) = &policy.spec else {
        return false;
    };
    let selector = labels::parse(spec.pod_selector.clone().unwrap_or_default());
    let mut types = spec.policy_types.iter().flatten();
    types.any(|kind| kind == "Ingress") && selector.matches(pod.labels())
}

/// The apiserver is no pod, so no selector of pods or namespaces is sure to let it in.
fn admits_hosts(rule: &NetworkPolicyIngressRule) -> bool {
    let peers = rule.from.as_deref().unwrap_or_default();
    peers.is_empty() || peers.iter().any(|peer| peer.ip_block.is_some())
}
