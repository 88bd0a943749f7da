//! Containers of a webhook that were killed for want of memory.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

use crate::cluster::HasMetadata;
use crate::commands::check::evidence::{Evidence, NamespacedWorkload, has_ended};
use crate::commands::check::finding::{Finding, Findings, Severity};
use crate::commands::check::fix::Fix;
use crate::pods::PodFields;
use crate::pods::status::exits;
use crate::record::finding_code::Fault;
use crate::util::text::counted;
use crate::util::units::show_duration;
use crate::webhooks::Registration;
use crate::webhooks::handshake::HandshakeResult;

/// A kill this recent may be part of a crash loop: twice the kubelet's longest back-off.
const CRASH_LOOP_AGE: SignedDuration = SignedDuration::from_mins(10);
/// A kill this recent may be the cause of failures that were seen, which needs less evidence.
const SUSPECT_AGE: SignedDuration = SignedDuration::from_mins(15);
/// From this many restarts on, a container counts as restarting again and again.
const MANY_RESTARTS: i32 = 3;

/// The latest OOM kill of one container.
struct OomKill<'a> {
    pod: &'a Pod,
    status: &'a ContainerStatus,
    /// `None` if the kubelet does not say.
    at: Option<Timestamp>,
    is_ongoing: bool,
}

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    // Without the port no call gets as far as a pod.
    if evidence.service_port(webhook).is_none() {
        return Findings::default();
    }
    let kills = latest_kills(evidence, webhook);
    let Some(kill) = kills.iter().max_by_key(|kill| (kill.is_ongoing, kill.at)) else {
        return Findings::default();
    };
    let when = match kill.at {
        Some(at) => {
            let age = evidence.now.duration_since(at).unsigned_abs();
            format!("{at}, {} ago", show_duration(age))
        }
        None => "an unknown time".into(),
    };
    let container = &kill.status.name;
    let message = format!(
        "the container {container} of {} was OOM-killed at {when} (memory limit {}, {}); calls in \
         flight then fail with EOF",
        kill.pod.title(),
        kill.pod.memory_limit(container).unwrap_or("none"),
        counted(kill.status.restart_count, "restart"),
    );
    let fix = Fix::RaiseMemoryLimit {
        workload: NamespacedWorkload::of_pod(kill.pod),
        container: container.clone(),
    };
    let severity = if kill.is_ongoing {
        Severity::Error
    } else {
        Severity::Warning
    };
    let is_suspect = |kill: &OomKill<'_>| {
        kill.at
            .is_none_or(|at| evidence.now.duration_since(at) < SUSPECT_AGE)
    };
    Finding {
        is_suspected_cause: kills.iter().any(is_suspect),
        ..Finding::new(severity, Fault::PodOomKilled, webhook, message, fix)
    }
    .into()
}

fn latest_kills<'a>(evidence: &'a Evidence, webhook: &Registration) -> Vec<OomKill<'a>> {
    let endpoints = evidence.endpoints(webhook).unwrap_or_default();
    let fails_handshake = |pod: &Pod| {
        endpoints.iter().any(|endpoint| {
            endpoint.pod.is_some_and(|found| found.name() == pod.name())
                && matches!(
                    evidence.handshake(webhook, endpoint),
                    Some(HandshakeResult::Failed(_))
                )
        })
    };
    let mut kills = Vec::new();
    for pod in evidence.pods(webhook) {
        for status in pod.statuses() {
            let by_oom = exits(status).filter(|exit| exit.reason.as_deref() == Some("OOMKilled"));
            let Some(exit) = by_oom.last() else {
                continue;
            };
            let at = exit.finished_at.as_ref().map(|time| time.0);
            let age = at.map(|at| evidence.now.duration_since(at));
            let is_replaced = has_ended(pod) && !endpoints.is_empty();
            let is_ongoing = !is_replaced && is_ongoing(status, age, !fails_handshake(pod));
            kills.push(OomKill {
                pod,
                status,
                at,
                is_ongoing,
            });
        }
    }
    kills
}

/// Whether a kill is why calls fail now, and not a fault that is over.
fn is_ongoing(status: &ContainerStatus, age: Option<SignedDuration>, is_answering: bool) -> bool {
    let is_recent = age.is_some_and(|age| age < CRASH_LOOP_AGE);
    let state = status.state.as_ref();
    let is_stopped =
        state.is_some_and(|state| state.waiting.is_some() || state.terminated.is_some());
    let is_repeating = status.restart_count >= MANY_RESTARTS;
    if status.ready && is_answering {
        is_recent && is_repeating
    } else {
        is_recent || (is_stopped && is_repeating)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::util::json::typed;

    #[test]
    fn a_kill_is_ongoing_only_while_the_container_is_down_or_keeps_restarting() {
        // Ready, restarts, its state, the kill's age in minutes.
        for (ready, restarts, state, minutes, expected) in [
            (true, 1, "running", 1, false),
            (true, 4, "running", 1, true),
            (true, 9, "running", 600, false),
            (false, 1, "waiting", 1, true),
            (false, 9, "waiting", 20, true),
            (false, 9, "running", 600, false),
        ] {
            let status =
                typed(&json!({"ready": ready, "restartCount": restarts, "state": {state: {}}}));
            let age = Some(SignedDuration::from_mins(minutes));
            assert_eq!(is_ongoing(&status, age, true), expected, "{status:?}");
        }
    }
}
