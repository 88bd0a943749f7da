//! What happened to a pod, joined to the calls that failed because of it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::pods::spec::CONTAINER;
use crate::pods::status::{PodFields, exits};
use crate::record::{Cause, Record};

/// The kubelet gives times in whole seconds, and notices an exit a moment after it.
const SLACK: SignedDuration = SignedDuration::from_secs(2);
const USUAL_GRACE_PERIOD: SignedDuration = SignedDuration::from_secs(30);
const REMEMBERED: usize = 32;

struct Exit {
    container: String,
    at: Timestamp,
    how: &'static str,
    particulars: String,
    restarted: Option<Timestamp>,
}

#[derive(Default)]
pub struct History {
    exits: Vec<Exit>,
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

impl History {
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
            let is_over =
                |exit: &&mut Exit| exit.container == status.name && started >= Some(exit.at);
            for exit in self.exits.iter_mut().filter(is_over) {
                exit.restarted = exit.restarted.or(started);
            }
        }
        self.exits
            .drain(..self.exits.len().saturating_sub(REMEMBERED));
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
        self.exits.push(Exit {
            container: container.into(),
            at,
            how,
            particulars,
            restarted: None,
        });
    }

    /// For a call that went to any one of a Service's pods, where an old deletion says nothing.
    pub fn explain_in_service(&self, record: &Record) -> Option<String> {
        let is_long_gone = |deleted| record.time.duration_since(deleted) > USUAL_GRACE_PERIOD;
        self.explain(record)
            .filter(|_| !self.deleted.is_some_and(is_long_gone))
    }

    pub fn explain(&self, record: &Record) -> Option<String> {
        let end = record
            .time
            .checked_add(Duration::try_from_secs_f64(record.timing.total_ms / 1e3).ok()?)
            .ok()?;
        let close = self
            .exits
            .iter()
            .filter(|exit| end.duration_since(exit.at).abs() <= SLACK)
            .min_by_key(|exit| end.duration_since(exit.at).abs());
        if let Some(Exit {
            container,
            how,
            particulars,
            ..
        }) = close
        {
            return Some(format!(
                "the container {container} {how} at that moment ({particulars})"
            ));
        }
        let was_down = |exit: &&Exit| {
            exit.at <= end
                && exit
                    .restarted
                    .is_none_or(|restarted| end.duration_since(restarted) <= SLACK)
        };
        if let Some(Exit {
            container,
            how,
            particulars,
            at,
            ..
        }) = self
            .exits
            .iter()
            .rfind(was_down)
            .filter(|_| record.cause == Some(Cause::ConnectRefused))
        {
            return Some(format!(
                "the container {container} {how} at {} ({particulars}), and was not serving again yet",
                at.strftime("%H:%M:%S")
            ));
        }
        self.deleted
            .filter(|deleted| *deleted <= end)
            .map(|_| "the pod was shutting down".into())
    }
}
