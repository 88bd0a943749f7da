//! What a webhook's pods show of why it is slow: a CPU limit, or restarts.

use crate::cluster::HasMetadata;
use crate::commands::check::evidence::{Evidence, cpu_limit, restarts};
use crate::commands::check::finding::{Finding, Findings};
use crate::commands::check::fix::Fix;
use crate::output::NotChecked;
use crate::record::finding_code::Fault;
use crate::util::text::counted;
use crate::webhooks::Registration;

/// A container counts as throttled if it was in this share of its CPU periods.
const THROTTLED_SHARE: f64 = 0.25;

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    let mut findings = Findings::default();
    let Some(throttling) = evidence.throttling(webhook) else {
        return findings;
    };
    if let Some(why) = &throttling.unread
        && evidence.first_cpu_limit(webhook).is_some()
        && evidence.seems_slow(webhook)
    {
        findings.skip(NotChecked::new(format!("CPU throttling of {webhook}"), why));
    }
    if let Some(worst) = &throttling.worst
        && worst.share >= THROTTLED_SHARE
    {
        let message = format!(
            "the container {} of {} was throttled in {:.0}% of its CPU periods since it started \
             (limit {})",
            worst.container,
            worst.pod.title(),
            100.0 * worst.share,
            cpu_limit(&worst.pod, &worst.container).unwrap_or("not known")
        );
        findings.push(Finding {
            is_suspected_cause: true,
            ..Finding::warning(Fault::CpuThrottled, webhook, message, Fix::RaiseCpuLimit)
        });
    }
    findings
}

/// The clauses that end the message of a `slow_webhook`, each after a semicolon.
pub fn notes_on_slowness(evidence: &Evidence, webhook: &Registration) -> String {
    let mut notes = String::new();
    let restarts = restarts(evidence.pods(webhook));
    if restarts > 0 {
        notes += &format!(
            "; its pods have had {}, and one that starts cold is slow",
            counted(restarts, "restart")
        );
    }
    let worst = evidence
        .throttling(webhook)
        .and_then(|throttling| throttling.worst.as_ref());
    match (worst, evidence.first_cpu_limit(webhook)) {
        (None, Some(limit)) => {
            notes +=
                &format!("; throttling by its CPU limit of {limit} is possible, but was not seen")
        }
        (Some(worst), _) if worst.share < THROTTLED_SHARE => {
            notes += "; it is not throttled by a CPU limit"
        }
        _ => {}
    }
    notes
}
