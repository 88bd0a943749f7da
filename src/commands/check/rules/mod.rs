//! The second step: each rule is a pure function from the evidence to findings.
//!
//! A rule does no I/O and never sees another rule's findings. It says all that its own evidence
//! shows, even where other evidence may supersede that: `reconcile` weighs them against each other.

mod aggregated_apis;
mod ca_bundle;
mod certificate_causes;
mod certificates;
mod contested;
mod deadlock;
pub mod matches;
mod metrics;
mod network_policy;
mod never_matches;
mod no_pods;
mod oom_kills;
mod orphaned;
mod overdue;
mod pod_status;
mod probe;
mod route;
mod service;
mod service_proxy;
pub mod sidecar;
mod single_replica;
#[cfg(test)]
pub mod tests;
mod throttling;
mod timeout_budget;
mod wrong_server;

use super::evidence::Evidence;
use super::finding::Findings;
use super::fix::Fix;
use crate::webhooks::Registration;

/// Why something is wrong and what mends it, before a rule makes a finding of it.
struct MessageAndFix {
    message: String,
    fix: Fix,
}

/// Every rule. Findings that `reconcile` cannot otherwise order stay in this order.
const RULES: &[fn(&Evidence) -> Findings] = &[
    deadlock::check,
    |evidence| for_each_webhook(evidence, sidecar::check),
    |evidence| for_each_webhook(evidence, oom_kills::check),
    |evidence| for_each_webhook(evidence, service::check),
    |evidence| for_each_webhook(evidence, ca_bundle::check),
    |evidence| for_each_webhook(evidence, certificates::check),
    |evidence| for_each_webhook(evidence, service_proxy::check),
    |evidence| for_each_webhook(evidence, metrics::check),
    |evidence| for_each_webhook(evidence, single_replica::check),
    |evidence| for_each_webhook(evidence, network_policy::check),
    |evidence| for_each_webhook(evidence, never_matches::check),
    timeout_budget::check,
    overdue::check,
    aggregated_apis::check,
    contested::check,
    |evidence| for_each_webhook(evidence, probe::check),
    |evidence| for_each_webhook(evidence, throttling::check),
];

/// Runs every rule.
pub fn run(evidence: &Evidence) -> Findings {
    let mut findings = Findings::default();
    for rule in RULES {
        findings.append(rule(evidence));
    }
    findings
}

/// Runs a rule about one webhook on each that was chosen.
fn for_each_webhook(
    evidence: &Evidence,
    rule: fn(&Evidence, &Registration) -> Findings,
) -> Findings {
    let mut findings = Findings::default();
    for webhook in &evidence.chosen {
        findings.append(rule(evidence, webhook));
    }
    findings
}
