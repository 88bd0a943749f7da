//! A webhook that fails closed on what it needs in order to run.

use kube::core::Expression;

use super::gating::{Gating, RecoveryWrite, gating};
use super::no_pods;
use crate::cluster::{HasMetadata, Labels, ServiceFields, labels};
use crate::commands::check::evidence::{Evidence, has_ended};
use crate::commands::check::finding::{Finding, Findings, Severity};
use crate::commands::check::fix::Fix;
use crate::pods::PodFields;
use crate::record::FailurePolicy;
use crate::record::finding_code::Fault;
use crate::util::text::some_of;
use crate::webhooks::Registration;

/// The namespaces of the nodes' heartbeats and of the controllers' leader election.
const LEASE_NAMESPACES: [&str; 2] = ["kube-node-lease", "kube-system"];

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    if webhook.policy != FailurePolicy::Fail || evidence.is_service_missing(webhook) {
        return Findings::default();
    }
    let found = [
        own_pods(evidence, webhook),
        nodes(evidence, webhook),
        leases(evidence, webhook),
    ];
    found.into_iter().flatten().collect::<Vec<_>>().into()
}

/// The labels of the webhook's pods. With no pod left, the Service's selector is all that is known.
fn pod_labels<'a>(evidence: &'a Evidence, webhook: &Registration) -> Option<&'a Labels> {
    match evidence.pods(webhook).first() {
        Some(pod) => Some(pod.labels()),
        None => evidence.service(webhook)?.pod_labels(),
    }
}

fn caveat(gating: Gating) -> &'static str {
    match gating {
        Gating::UnlessConditionsExempt => {
            " (unless its matchConditions exempt them, which is not evaluated)"
        }
        _ => "",
    }
}

fn own_pods(evidence: &Evidence, webhook: &Registration) -> Option<Finding> {
    let namespace = evidence.service(webhook)?.namespace();
    let labels = pod_labels(evidence, webhook)?;
    let is_down = evidence.is_down(webhook);
    let is_proven = is_down && no_pods::is_refused_by_itself(evidence, webhook);
    let gating = if is_proven {
        Gating::Yes
    } else {
        gating(
            webhook,
            RecoveryWrite::CreatePod { namespace, labels },
            &evidence.catalog,
        )
    };
    if !gating.is_matched() {
        return None;
    }
    let has_no_pod = is_down && evidence.pods(webhook).iter().all(has_ended);
    let (severity, state) = if is_proven || (has_no_pod && gating == Gating::Yes) {
        (Severity::Error, "it has none now, so it cannot come back")
    } else {
        (Severity::Warning, "if all of them go, it cannot come back")
    };
    let message = format!(
        "it fails closed and must approve its own pods in {namespace}{}; {state}",
        caveat(gating)
    );
    let fix = exemption(webhook, &[namespace]);
    Some(Finding::new(
        severity,
        Fault::SelfDeadlock,
        webhook,
        message,
        fix,
    ))
}

fn nodes(evidence: &Evidence, webhook: &Registration) -> Option<Finding> {
    let gating = gating(webhook, RecoveryWrite::WriteNode, &evidence.catalog);
    let first_pod = evidence.pods(webhook).first();
    if !gating.is_matched() || first_pod.is_some_and(PodFields::is_on_host_network) {
        return None;
    }
    let consequence = match pod_labels(evidence, webhook) {
        Some(_) => {
            " and runs on the pod network, so a node that joins or reboots may be unable to bring \
             that network up"
        }
        None => {
            ", so while it cannot be reached, a node that joins or reboots cannot bring its pod \
             network up"
        }
    };
    let mut message = format!("it fails closed on Nodes{}{consequence}", caveat(gating));
    let mut severity = Severity::Warning;
    let unready = evidence.nodes.iter().filter(|node| node.is_unready);
    let unready: Vec<_> = unready.map(|node| &node.name).collect();
    if evidence.is_down(webhook) && !unready.is_empty() && gating == Gating::Yes {
        severity = Severity::Error;
        message += &format!(
            "; it is down now, and these nodes are not ready: {}",
            some_of(&unready, 3)
        );
    }
    let fix = Fix::StopGatingNodes(webhook.into());
    Some(Finding::new(
        severity,
        Fault::SelfDeadlock,
        webhook,
        message,
        fix,
    ))
}

fn leases(evidence: &Evidence, webhook: &Registration) -> Option<Finding> {
    // A webhook that runs outside the cluster needs no controller to come back.
    pod_labels(evidence, webhook)?;
    let gating_in = |namespace| {
        gating(
            webhook,
            RecoveryWrite::RenewLease { namespace },
            &evidence.catalog,
        )
    };
    let mut gated = LEASE_NAMESPACES.to_vec();
    gated.retain(|namespace| gating_in(*namespace).is_matched());
    let caveat = caveat(gating_in(*gated.first()?));
    let message = format!(
        "it fails closed on Leases in {}{caveat}, so when it is down, nodes stop reporting or the \
         controllers that would restart it lose their lead",
        gated.join(" and ")
    );
    let fix = exemption(webhook, &gated);
    Some(Finding::warning(Fault::SelfDeadlock, webhook, message, fix))
}

fn exemption(webhook: &Registration, namespaces: &[&str]) -> Fix {
    let namespaces: Vec<String> = namespaces.iter().map(ToString::to_string).collect();
    let names = namespaces.iter().cloned().collect();
    let mut selector = webhook.namespace_selector.clone();
    selector.extend(Expression::NotIn(labels::NAMESPACE_NAME.into(), names));
    Fix::ExemptNamespaces {
        webhook: webhook.into(),
        namespaces,
        selector: selector.into(),
    }
}
