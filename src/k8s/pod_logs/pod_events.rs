//! What happened to a pod, joined to the calls that failed because of it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::k8s::pod_spec::CONTAINER;
use crate::record::{Cause, Record};
use crate::util::json::Fields;

/// The kubelet gives times in whole seconds, and notices an exit a moment after it.
const SLACK: SignedDuration = SignedDuration::from_secs(2);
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

pub fn time_at(object: &Value, pointer: &str) -> Option<Timestamp> {
    object.text(pointer).parse().ok()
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

impl History {
    pub fn update(&mut self, pod: &Value) {
        let grace = SignedDuration::from_secs(
            pod.at("/metadata/deletionGracePeriodSeconds")
                .as_i64()
                .unwrap_or(0),
        );
        self.deleted = self.deleted.or_else(|| {
            time_at(pod, "/metadata/deletionTimestamp")?
                .checked_sub(grace)
                .ok()
        });
        for status in pod
            .list("/status/containerStatuses")
            .iter()
            .filter(|status| status["name"] != CONTAINER)
        {
            let container = status.text("/name");
            for ended in [
                status.at("/lastState/terminated"),
                status.at("/state/terminated"),
            ] {
                let Some(at) = time_at(ended, "/finishedAt") else {
                    continue;
                };
                if self
                    .exits
                    .iter()
                    .any(|known| known.container == container && known.at == at)
                {
                    continue;
                }
                let spec = pod
                    .list("/spec/containers")
                    .iter()
                    .find(|spec| spec["name"] == container)
                    .unwrap_or(&Value::Null);
                let (how, particulars) =
                    match (ended.text("/reason"), spec.text("/resources/limits/memory")) {
                        ("OOMKilled", "") => {
                            ("was OOM-killed", "OOMKilled, no memory limit".into())
                        }
                        ("OOMKilled", limit) => {
                            ("was OOM-killed", format!("OOMKilled, memory limit {limit}"))
                        }
                        (reason, _) => (
                            "exited",
                            format!("{reason}, exit code {}", ended["exitCode"]),
                        ),
                    };
                self.exits.push(Exit {
                    container: container.into(),
                    at,
                    how,
                    particulars,
                    restarted: None,
                });
            }
            let started = ["/state/running/startedAt", "/state/terminated/startedAt"]
                .iter()
                .find_map(|pointer| time_at(status, pointer));
            for exit in self
                .exits
                .iter_mut()
                .filter(|exit| exit.container == container && started >= Some(exit.at))
            {
                exit.restarted = exit.restarted.or(started);
            }
        }
        self.exits
            .drain(..self.exits.len().saturating_sub(REMEMBERED));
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
