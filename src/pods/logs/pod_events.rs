//! What happened to a pod, joined to the calls that failed because of it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::pods::spec::CONTAINER;
use crate::pods::status::{PodFields, exits};
use crate::record::{Cause, Record};

/// How far apart an exit and a failure may be and still coincide. The kubelet gives times in whole
/// seconds, and notices an exit a moment after it.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_secs(2);
/// The default of `terminationGracePeriodSeconds`.
const USUAL_GRACE_PERIOD: SignedDuration = SignedDuration::from_secs(30);
/// How many of a pod's latest exits are remembered.
const MAX_EXITS: usize = 32;

/// The end of one run of a container.
struct ContainerExit {
    container: String,
    at: Timestamp,
    /// A verb for it, such as `exited`.
    how: &'static str,
    /// The reason, with the exit code or the memory limit.
    particulars: String,
    restarted: Option<Timestamp>,
}

/// When a pod's containers exited and when it was deleted. The pod's status keeps only the last
/// exit.
#[derive(Default)]
pub struct PodHistory {
    exits: Vec<ContainerExit>,
    deleted: Option<Timestamp>,
}

/// Whether a container's end could be what made this call fail.
pub fn may_explain(record: &Record) -> bool {
    use Cause::{
        ConnectRefused, ConnectionReset, EofBeforeResponse, EofInResponse, TlsHandshakeClosed,
    };
    matches!(
        record.cause,
        Some(
            ConnectRefused
                | ConnectionReset
                | EofBeforeResponse
                | EofInResponse
                | TlsHandshakeClosed
        )
    )
}

/// When the call ended.
fn end_of(record: &Record) -> Option<Timestamp> {
    let took = Duration::try_from_secs_f64(record.timing.total_ms / 1e3).ok()?;
    record.time.checked_add(took).ok()
}

/// When the container's latest run began.
fn start_of(status: &ContainerStatus) -> Option<Timestamp> {
    let state = status.state.as_ref()?;
    let running = state
        .running
        .as_ref()
        .and_then(|state| state.started_at.as_ref());
    Some(
        running
            .or_else(|| state.terminated.as_ref()?.started_at.as_ref())?
            .0,
    )
}

impl PodHistory {
    /// Adds what this version of the pod's status shows.
    pub fn update(&mut self, pod: &Pod) {
        let grace =
            SignedDuration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or(0));
        let deadline = pod.metadata.deletion_timestamp.as_ref();
        self.deleted = self.deleted.or_else(|| deadline?.0.checked_sub(grace).ok());
        for status in pod
            .main_statuses()
            .iter()
            .filter(|status| status.name != CONTAINER)
        {
            for ended in exits(status) {
                self.add_exit(pod, &status.name, ended);
            }
            let started = start_of(status);
            let is_over = |exit: &&mut ContainerExit| {
                exit.container == status.name && started >= Some(exit.at)
            };
            for exit in self.exits.iter_mut().filter(is_over) {
                exit.restarted = exit.restarted.or(started);
            }
        }
        self.exits
            .drain(..self.exits.len().saturating_sub(MAX_EXITS));
    }

    fn add_exit(&mut self, pod: &Pod, container: &str, ended: &ContainerStateTerminated) {
        let Some(Time(at)) = ended.finished_at else {
            return;
        };
        if self
            .exits
            .iter()
            .any(|known| known.container == container && known.at == at)
        {
            return;
        }
        let reason = ended.reason.as_deref().unwrap_or_default();
        let (how, particulars) = match (reason, pod.memory_limit(container)) {
            ("OOMKilled", None) => ("was OOM-killed", "OOMKilled, no memory limit".into()),
            ("OOMKilled", Some(limit)) => {
                ("was OOM-killed", format!("OOMKilled, memory limit {limit}"))
            }
            _ => ("exited", format!("{reason}, exit code {}", ended.exit_code)),
        };
        self.exits.push(ContainerExit {
            container: container.into(),
            at,
            how,
            particulars,
            restarted: None,
        });
    }

    /// As `explain`, for a call that went to any one of a Service's pods, where an old deletion
    /// says nothing.
    pub fn explain_in_service(&self, record: &Record) -> Option<String> {
        let is_long_gone = |deleted| record.time.duration_since(deleted) > USUAL_GRACE_PERIOD;
        if self.deleted.is_some_and(is_long_gone) {
            return None;
        }
        self.explain(record)
    }

    /// Whether a container exited just as this call ended, which is the strongest explanation.
    pub fn exited_during(&self, record: &Record) -> bool {
        end_of(record).is_some_and(|end| self.exit_at(end).is_some())
    }

    fn exit_at(&self, time: Timestamp) -> Option<&ContainerExit> {
        let distance = |exit: &&ContainerExit| time.duration_since(exit.at).abs();
        let close = self
            .exits
            .iter()
            .filter(|exit| distance(exit) <= CLOCK_SLACK);
        close.min_by_key(distance)
    }

    /// What happened to the pod that would have made this call fail, if anything did.
    pub fn explain(&self, record: &Record) -> Option<String> {
        let end = end_of(record)?;
        if let Some(exit) = self.exit_at(end) {
            return Some(exit.describe("that moment"));
        }
        if record.cause == Some(Cause::ConnectRefused)
            && let Some(exit) = self.exits.iter().rfind(|exit| exit.was_down_at(end))
        {
            let exited = exit.describe(&exit.at.strftime("%H:%M:%S").to_string());
            return Some(format!("{exited}, and was not serving again yet"));
        }
        if self.deleted.is_some_and(|deleted| deleted <= end) {
            return Some("the pod was shutting down".into());
        }
        None
    }
}

impl ContainerExit {
    fn was_down_at(&self, time: Timestamp) -> bool {
        let was_starting = |restarted| time.duration_since(restarted) <= CLOCK_SLACK;
        self.at <= time && self.restarted.is_none_or(was_starting)
    }

    fn describe(&self, when: &str) -> String {
        let (container, how, particulars) = (&self.container, self.how, &self.particulars);
        format!("the container {container} {how} at {when} ({particulars})")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_failure_is_explained_by_an_exit_at_that_moment_or_until_the_restart() {
        let exit = json!({
            "exitCode": 137, "reason": "OOMKilled", "finishedAt": "2026-01-01T00:01:00Z",
        });
        let status = json!({
            "name": "app", "image": "a", "imageID": "", "ready": true, "restartCount": 1,
            "lastState": {"terminated": exit},
            "state": {"running": {"startedAt": "2026-01-01T00:01:20Z"}},
        });
        let pod = json!({"status": {"containerStatuses": [status]}});
        let mut history = PodHistory::default();
        history.update(&serde_json::from_value(pod).unwrap());
        let explain = |time: &str, cause| {
            history.explain(&Record {
                time: format!("2026-01-01T00:{time}Z").parse().unwrap(),
                cause: Some(cause),
                ..Record::default()
            })
        };

        let during = explain("01:01", Cause::EofBeforeResponse).unwrap();
        assert!(
            during.contains("app was OOM-killed at that moment"),
            "{during}"
        );
        let after = explain("01:10", Cause::ConnectRefused).unwrap();
        assert!(after.contains("at 00:01:00"), "{after}");
        assert_eq!(explain("01:10", Cause::EofBeforeResponse), None);
        assert_eq!(explain("00:30", Cause::ConnectRefused), None);
        assert_eq!(explain("01:30", Cause::ConnectRefused), None);
    }
}
