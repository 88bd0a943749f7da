//! A webhook that fails closed on what it needs in order to run.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Expression;
use serde_json::json;

use super::report::{Report, Severity};
use super::survey::Survey;
use crate::k8s::{
    Attributes, Labels, NO_LABELS, Object, PodFields, Registration, ServiceFields, kinds, labels,
};
use crate::record::FailurePolicy;
use crate::record::finding_code::Fault;

pub fn check(survey: &Survey, webhook: &Registration, report: &mut Report) {
    let Some(service) = survey.service(webhook) else {
        return;
    };
    let pod = survey.pods(webhook).first();
    // With no pod left, the Service's selector is what is known of their labels.
    let pod_labels = pod.map(Object::labels).or(service.pod_labels());
    let Some(pod_labels) = pod_labels.filter(|_| webhook.policy == FailurePolicy::Fail) else {
        return;
    };
    let caveat = match webhook.match_conditions[..] {
        [] => "",
        _ => " (unless its matchConditions exempt them, which is not evaluated)",
    };
    let gates = |operation, kind, namespace: Option<&str>, labels: &Labels| {
        let namespace_labels = namespace.map(|name| survey.catalog.namespace_labels(name));
        webhook.is_called_for(&Attributes::new(
            operation,
            kind,
            namespace_labels.as_ref(),
            labels,
        ))
    };
    let is_known = survey.catalog.namespaces.is_some() || webhook.namespace_selector.selects_all();
    let own = service.namespace();
    if is_known && gates("CREATE", kinds::PODS, Some(own), pod_labels) {
        let has_no_replica = survey
            .replicas(webhook)
            .is_some_and(|replicas| replicas.is_empty());
        let (severity, state) = match has_no_replica && pod.is_none() && caveat.is_empty() {
            true => (Severity::Error, "it has none now, so it cannot come back"),
            false => (Severity::Warning, "if all of them go, it cannot come back"),
        };
        let message =
            format!("it fails closed and must approve its own pods in {own}{caveat}; {state}");
        let fix = exemption(webhook, &[own]);
        report.add(severity, Fault::SelfDeadlock, Some(webhook), message, fix);
    }
    let gates_nodes = |operation| gates(operation, kinds::NODES, None, &NO_LABELS);
    if !pod.is_some_and(PodFields::is_on_host_network)
        && (gates_nodes("CREATE") || gates_nodes("UPDATE"))
    {
        let message = format!(
            "it fails closed on Nodes{caveat} and runs on the pod network, so a node that joins or reboots may be unable to bring that network up"
        );
        let fail_open = webhook.patch_command(json!({"failurePolicy": "Ignore"}));
        let fix = format!("remove or narrow the rule that covers nodes; or {fail_open}");
        report.warn(Fault::SelfDeadlock, webhook, message, fix);
    }
    let mut gated = vec!["kube-node-lease", "kube-system"];
    gated.retain(|namespace| {
        is_known && gates("UPDATE", kinds::LEASES, Some(namespace), &NO_LABELS)
    });
    if !gated.is_empty() {
        let message = format!(
            "it fails closed on Leases in {}{caveat}, so when it is down, nodes stop reporting or the controllers that would restart it lose their lead",
            gated.join(" and ")
        );
        report.warn(
            Fault::SelfDeadlock,
            webhook,
            message,
            exemption(webhook, &gated),
        );
    }
}

/// A selector is replaced as a whole, so the patch repeats its other terms.
fn exemption(webhook: &Registration, namespaces: &[&str]) -> String {
    let names = namespaces.iter().map(ToString::to_string).collect();
    let mut selector = webhook.namespace_selector.clone();
    selector.extend(Expression::NotIn(labels::NAMESPACE_NAME.into(), names));
    let patch = webhook.patch_command(json!({"namespaceSelector": LabelSelector::from(selector)}));
    format!("exempt {}: {patch}", namespaces.join(" and "))
}
