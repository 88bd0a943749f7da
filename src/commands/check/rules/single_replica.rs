//! A webhook that fails closed and has only one ready replica.

use crate::commands::check::evidence::{Evidence, NamespacedWorkload};
use crate::commands::check::finding::{Finding, Findings};
use crate::commands::check::fix::Fix;
use crate::record::FailurePolicy;
use crate::record::finding_code::Fault;
use crate::webhooks::Registration;

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    let endpoints = evidence.endpoints(webhook).unwrap_or_default();
    let ([only], FailurePolicy::Fail) = (&endpoints[..], webhook.policy) else {
        return Findings::default();
    };
    let workload = only.pod.and_then(NamespacedWorkload::of_pod);
    let scalable = workload.filter(|workload| workload.kind != "DaemonSet");
    let message = "it has one ready replica and fails closed, so every restart blocks the requests that it \
         covers";
    let fix = Fix::AddReplica(scalable);
    Finding::warning(Fault::SingleReplica, webhook, message.into(), fix).into()
}
