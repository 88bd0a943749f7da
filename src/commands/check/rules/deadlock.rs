//! A webhook that fails closed on what it needs in order to run.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Expression;
use serde_json::json;

use super::report::{Report, Severity};
use super::survey::Survey;
use super::{no_pods, pods};
use crate::cluster::{Labels, NO_LABELS, Object, ServiceFields, kinds, labels};
use crate::pods::PodFields;
use crate::record::FailurePolicy;
use crate::record::finding_code::Fault;
use crate::util::text::some_of;
use crate::webhooks::{Attributes, Registration};

/// Where a network plugin says that its node is up.
const NODE_STATUS: kinds::Kind = kinds::Kind {
    plural: "nodes/status",
    ..kinds::NODES
};

pub fn check(survey: &Survey, webhook: &Registration, report: &mut Report) {
    if webhook.policy != FailurePolicy::Fail
        || survey
            .wiring(webhook)
            .is_some_and(|wiring| wiring.is_missing)
    {
        return;
    }
    let (service, pod) = (survey.service(webhook), survey.pods(webhook).first());
    // With no pod left, the Service's selector is what is known of their labels.
    let pod_labels = pod
        .map(Object::labels)
        .or(service.and_then(ServiceFields::pod_labels));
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
    let is_down = survey.is_down(webhook);
    let is_proven = is_down && no_pods::is_refused_by_itself(survey, webhook);
    if let Some((own, pod_labels)) = service.map(Object::namespace).zip(pod_labels)
        && (is_proven || (is_known && gates("CREATE", kinds::PODS, Some(own), pod_labels)))
    {
        let caveat = if is_proven { "" } else { caveat };
        let has_none = is_down && survey.pods(webhook).iter().all(pods::is_gone);
        let (severity, state) = if is_proven || (has_none && caveat.is_empty()) {
            (Severity::Error, "it has none now, so it cannot come back")
        } else {
            (Severity::Warning, "if all of them go, it cannot come back")
        };
        let message =
            format!("it fails closed and must approve its own pods in {own}{caveat}; {state}");
        let fix = exemption(webhook, &[own]);
        report.add(severity, Fault::SelfDeadlock, Some(webhook), message, fix);
    }
    let gates_nodes = |(operation, kind)| gates(operation, kind, None, &NO_LABELS);
    let node_writes = [
        ("CREATE", kinds::NODES),
        ("UPDATE", kinds::NODES),
        ("UPDATE", NODE_STATUS),
    ];
    if !pod.is_some_and(PodFields::is_on_host_network) && node_writes.into_iter().any(gates_nodes) {
        let place = match pod_labels {
            Some(_) => {
                " and runs on the pod network, so a node that joins or reboots may be unable to bring that network up"
            }
            None => {
                ", so while it cannot be reached, a node that joins or reboots cannot bring its pod network up"
            }
        };
        let unready = survey
            .neighbours
            .nodes
            .iter()
            .filter(|node| node.is_unready);
        let unready: Vec<_> = unready.map(|node| &node.name).collect();
        let (severity, state) = if is_down && !unready.is_empty() && caveat.is_empty() {
            (
                Severity::Error,
                format!(
                    "; it is down now, and these nodes are not ready: {}",
                    some_of(&unready, 3)
                ),
            )
        } else {
            (Severity::Warning, String::new())
        };
        let message = format!("it fails closed on Nodes{caveat}{place}{state}");
        let fail_open = webhook.patch_command(json!({"failurePolicy": "Ignore"}));
        let fix = format!("remove or narrow the rule that covers nodes; or {fail_open}");
        report.add(severity, Fault::SelfDeadlock, Some(webhook), message, fix);
    }
    let mut gated = vec!["kube-node-lease", "kube-system"];
    gated.retain(|namespace| {
        is_known && gates("UPDATE", kinds::LEASES, Some(namespace), &NO_LABELS)
    });
    if !gated.is_empty() && pod_labels.is_some() {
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
