//! A webhook that fails closed on what it needs in order to run.

use serde_json::{Value, json};

use super::report::{Report, Severity};
use super::survey::Survey;
use crate::k8s::{Attributes, Registration, kinds, labels};
use crate::record::FailurePolicy;
use crate::record::finding_code::Fault;
use crate::util::json::Fields;

pub fn check(survey: &Survey, webhook: &Registration, report: &mut Report) {
    let Some(service) = survey
        .wiring(webhook)
        .and_then(|wiring| wiring.service.as_ref())
        .filter(|_| webhook.policy() == FailurePolicy::Fail)
    else {
        return;
    };
    // With no pod left, the Service's selector is what is known of their labels.
    let stand_in = json!({"metadata": {"labels": service.at("/spec/selector")}});
    let pod = survey.pods(webhook).first().unwrap_or(&stand_in);
    if pod.at("/metadata/labels").is_null() {
        return;
    }
    let caveat = if webhook.spec.list("/matchConditions").is_empty() {
        ""
    } else {
        " (unless its matchConditions exempt them, which is not evaluated)"
    };
    let gates = |operation, kind, namespace: Option<&str>, object: &Value| {
        webhook.is_called_for(&Attributes::new(
            operation,
            kind,
            namespace
                .map(|name| survey.catalog.namespace(name))
                .as_ref(),
            object,
        ))
    };
    let is_known =
        survey.catalog.namespaces.is_some() || webhook.spec["namespaceSelector"] == json!({});
    let own = service.namespace();

    if is_known && gates("CREATE", kinds::PODS, Some(own), pod) {
        let is_stuck = survey
            .replicas(webhook)
            .is_some_and(|replicas| replicas.is_empty())
            && survey.pods(webhook).is_empty()
            && caveat.is_empty();
        let state = if is_stuck {
            "it has none now, so it cannot come back"
        } else {
            "if all of them go, it cannot come back"
        };
        let message =
            format!("it fails closed and must approve its own pods in {own}{caveat}; {state}");
        report.add(
            if is_stuck {
                Severity::Error
            } else {
                Severity::Warning
            },
            Fault::SelfDeadlock,
            Some(webhook),
            message,
            exemption(webhook, &[own]),
        );
    }
    if *pod.at("/spec/hostNetwork") != true
        && ["CREATE", "UPDATE"]
            .into_iter()
            .any(|operation| gates(operation, kinds::NODES, None, &Value::Null))
    {
        let message = format!(
            "it fails closed on Nodes{caveat} and runs on the pod network, so a node that joins or reboots may be unable to bring that network up"
        );
        report.warn(
            Fault::SelfDeadlock,
            webhook,
            message,
            format!(
                "remove or narrow the rule that covers nodes; or {}",
                webhook.patch_command(json!({"failurePolicy": "Ignore"}))
            ),
        );
    }
    let mut gated = vec!["kube-node-lease", "kube-system"];
    gated.retain(|namespace| {
        is_known && gates("UPDATE", kinds::LEASES, Some(namespace), &Value::Null)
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
    let mut selector = webhook.spec["namespaceSelector"].clone();
    let term = json!({"key": labels::NAMESPACE_NAME, "operator": "NotIn", "values": namespaces});
    selector["matchExpressions"] = selector
        .list("/matchExpressions")
        .iter()
        .cloned()
        .chain([term])
        .collect();
    format!(
        "exempt {}: {}",
        namespaces.join(" and "),
        webhook.patch_command(json!({"namespaceSelector": selector}))
    )
}
