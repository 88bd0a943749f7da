//! Waiting for a workload's rollout, and seeing early when a new pod will never be ready.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::api::LogParams;
use serde_json::Value;
use tokio::time::Instant;

use super::write::kind_of;
use crate::cluster::{Cluster, HasMetadata, Polling, kinds};
use crate::commands::inject::live::pods_of;
use crate::commands::inject::plan::editor;
use crate::explain::Refusal;
use crate::manifests::workload_pod::pod_of;
use crate::pods::PodFields;
use crate::pods::spec::CONTAINER;
use crate::util::json::Fields;
use crate::util::text::capped;
use crate::webhooks::dry_run::{DryRun, DryRunOptions};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long the sidecar may stay unready in a pod whose other containers are ready.
const SIDECAR_READY_TIMEOUT: Duration = Duration::from_secs(45);
/// How long old pods are waited for once the rollout is complete.
const OLD_PODS_TIMEOUT: Duration = Duration::from_secs(30);
/// A container may crash once while what it depends on comes up.
const MAX_RESTARTS: i32 = 1;
/// The reasons for which a container waits that no more waiting mends.
const HOPELESS_REASONS: [&str; 4] = [
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
    "CreateContainerConfigError",
];

/// Refuses a workload whose rollout would not start, or could not be told from one under way.
pub fn require_settled(workload: &Value) -> Result<()> {
    let (title, spec) = (workload.title(), &workload["spec"]);
    let is_partitioned = spec.at("/updateStrategy/rollingUpdate/partition").as_u64() > Some(0);
    if spec["paused"] == true || spec.at("/updateStrategy/type") == "OnDelete" || is_partitioned {
        bail!(
            "{title} is paused, or does not replace all its pods by itself; apply what `inject` \
             prints, and replace them yourself"
        );
    }
    let counts = ReplicaCounts::of(workload);
    if counts.wanted == 0 {
        bail!("{title} has no pods, so no call could prove the sidecar; scale it up first");
    }
    // An earlier run may have been killed during its rollout.
    if !counts.is_complete() && !editor::is_marked(workload) {
        bail!(
            "{title} has {} of {} pods up to date and available, so its rollout could not end; \
             wait for it, or run `webhook-tap check`",
            counts.available.min(counts.updated),
            counts.wanted
        );
    }
    Ok(())
}

/// Sends the workload's pod as a dry run, since quotas and policies judge only pods.
pub async fn try_pod(cluster: &Cluster, workload: &Value) -> Result<()> {
    let Some(pod) = pod_of(workload) else {
        return Ok(());
    };
    let options = DryRunOptions {
        may_retry: true,
        ..DryRunOptions::default()
    };
    let result = DryRun::create(kinds::PODS, pod)
        .submit(cluster, options)
        .await;
    match (result.refusal(), &result.object) {
        // A StatefulSet's pod has the name of one that exists, which is seen after admission.
        (Some(Refusal::Conflict), _) | (_, Ok(_)) => Ok(()),
        (Some(Refusal::PermissionDenied { .. }), Err(error)) => {
            tracing::warn!("not checked that a pod with the sidecar is admitted: {error}");
            Ok(())
        }
        (_, Err(error)) => bail!(
            "a pod of {} with the sidecar would be refused: {error}",
            workload.title()
        ),
    }
}

/// How far a workload's controller has come.
#[derive(Debug, PartialEq)]
struct ReplicaCounts {
    /// Whether the controller has seen the newest spec. If not, the counts are of an older one.
    is_observed: bool,
    wanted: u64,
    existing: u64,
    updated: u64,
    available: u64,
}

impl ReplicaCounts {
    fn of(workload: &Value) -> Self {
        let count = |field: &str| workload["status"][field].as_u64().unwrap_or(0);
        let is_observed =
            workload.at("/metadata/generation").as_u64() <= Some(count("observedGeneration"));
        if workload.kind() == "DaemonSet" {
            return Self {
                is_observed,
                wanted: count("desiredNumberScheduled"),
                existing: count("currentNumberScheduled"),
                updated: count("updatedNumberScheduled"),
                available: count("numberAvailable"),
            };
        }
        Self {
            is_observed,
            wanted: workload.at("/spec/replicas").as_u64().unwrap_or(1),
            existing: count("replicas"),
            updated: count("updatedReplicas"),
            available: count("availableReplicas"),
        }
    }

    fn is_complete(&self) -> bool {
        self.is_observed && [self.existing, self.updated, self.available] == [self.wanted; 3]
    }
}

/// The rollout that a write is about to start.
pub struct Rollout<'a> {
    cluster: &'a Cluster,
    workload: &'a Value,
    /// The uids of the pods that were there before, whose faults are not this rollout's.
    old_pods: BTreeSet<String>,
}

impl<'a> Rollout<'a> {
    pub async fn before_write(cluster: &'a Cluster, workload: &'a Value) -> Self {
        let pods = pods_of(cluster, workload).await.unwrap_or_default();
        let old_pods = pods
            .into_iter()
            .filter_map(|pod| pod.metadata.uid)
            .collect();
        Self {
            cluster,
            workload,
            old_pods,
        }
    }

    /// Waits until every pod is new and available. It then gives the old ones a while to go, and
    /// the apiserver's connections with them.
    pub async fn wait(&self, deadline: Instant) -> Result<()> {
        let title = self.workload.title();
        tracing::info!("waiting for the rollout of {title}");
        let time_left = || deadline.saturating_duration_since(Instant::now());
        let mut waiting_for = "its status could not be read".to_owned();
        let complete = Polling::new(POLL_INTERVAL, time_left()).until_some(async || {
            let (workload, pods) = match self.read().await {
                Ok(read) => read,
                Err(error) if error.is_inconclusive() => return Ok(None),
                Err(error) => return Err(anyhow!(error)),
            };
            self.require_no_failure(&workload, &pods).await?;
            let counts = ReplicaCounts::of(&workload);
            waiting_for = progress(&counts, &pods);
            Ok(counts.is_complete().then_some(()))
        });
        if complete.await?.is_none() {
            bail!("the rollout of {title} did not end in the time of --wait: {waiting_for}");
        }
        let have_gone = async || !has_stopping_pods(self.cluster, self.workload).await;
        Polling::new(POLL_INTERVAL, OLD_PODS_TIMEOUT.min(time_left()))
            .until(have_gone)
            .await;
        Ok(())
    }

    async fn read(&self) -> Result<(Value, Vec<Pod>), crate::cluster::ApiError> {
        let kind = kind_of(self.workload).unwrap_or(kinds::DEPLOYMENTS);
        let path = kind.path(self.workload.namespace(), self.workload.name());
        let workload = self.cluster.read(&path).await?;
        Ok((workload, pods_of(self.cluster, self.workload).await?))
    }

    async fn require_no_failure(&self, workload: &Value, pods: &[Pod]) -> Result<()> {
        let is_new = |pod: &&Pod| {
            pod.metadata
                .uid
                .as_ref()
                .is_some_and(|uid| !self.old_pods.contains(uid))
        };
        if !editor::is_marked(self.workload) {
            return self.delete_stuck_pods(pods).await;
        }
        if !editor::is_marked(workload) {
            bail!("someone took the sidecar out of {} again", workload.title());
        }
        for pod in pods
            .iter()
            .filter(is_new)
            .filter(|pod| !pod.is_terminating())
        {
            if let Some((container, fault)) = failed_container(pod, Timestamp::now()) {
                let said = last_log_line(self.cluster, pod, container).await;
                let said = said
                    .map(|line| format!("; its last log line is: {line}"))
                    .unwrap_or_default();
                bail!(
                    "the container {} of the new pod {} {fault}{said}",
                    container.name,
                    pod.name()
                );
            }
        }
        Ok(())
    }

    /// A StatefulSet does not replace a pod that never became ready, even when its spec is mended.
    async fn delete_stuck_pods(&self, pods: &[Pod]) -> Result<()> {
        if self.workload.kind() != "StatefulSet" {
            return Ok(());
        }
        for pod in pods {
            if let Some(uid) = &pod.metadata.uid
                && pod.has_sidecar()
                && !pod.is_ready()
                && !pod.is_terminating()
            {
                self.cluster
                    .delete_exactly(&kinds::PODS.path(pod.namespace(), pod.name()), uid)
                    .await?;
            }
        }
        Ok(())
    }
}

/// Whether an old pod is still there, to which the apiserver may hold a connection.
pub async fn has_stopping_pods(cluster: &Cluster, workload: &Value) -> bool {
    let pods = pods_of(cluster, workload).await.unwrap_or_default();
    pods.iter().any(HasMetadata::is_terminating)
}

fn progress(counts: &ReplicaCounts, pods: &[Pod]) -> String {
    let mut text = format!(
        "{} of {} pods are up to date",
        counts.updated, counts.wanted
    );
    if let Some(pod) = pods
        .iter()
        .find(|pod| !pod.is_ready() && !pod.is_terminating())
    {
        let why = pod
            .unmet_conditions()
            .next()
            .unwrap_or("it has not started");
        text += &format!(", and pod {} is not ready: {why}", pod.name());
    }
    text
}

/// A container that keeps the pod from ever becoming ready, and what it does.
fn failed_container(pod: &Pod, now: Timestamp) -> Option<(&ContainerStatus, String)> {
    for status in pod.statuses() {
        let waiting = status
            .state
            .as_ref()
            .and_then(|state| state.waiting.as_ref());
        if let Some(reason) = waiting.and_then(|waiting| waiting.reason.as_deref())
            && HOPELESS_REASONS.contains(&reason)
        {
            let message = waiting
                .and_then(|waiting| waiting.message.as_deref())
                .unwrap_or_default();
            return Some((status, format!("cannot start: {reason}: {message}")));
        }
        if status.restart_count > MAX_RESTARTS {
            return Some((status, "keeps exiting".into()));
        }
    }
    let sidecar = pod
        .statuses()
        .find(|status| status.name == CONTAINER && !status.ready)?;
    let others = pod
        .main_statuses()
        .iter()
        .filter(|status| status.name != CONTAINER);
    let mut last_start = Timestamp::MIN;
    for status in others {
        let started = status
            .state
            .as_ref()?
            .running
            .as_ref()?
            .started_at
            .as_ref()?;
        if !status.ready {
            return None;
        }
        last_start = last_start.max(started.0);
    }
    let is_overdue = last_start != Timestamp::MIN && now >= last_start + SIDECAR_READY_TIMEOUT;
    is_overdue.then(|| {
        (
            sidecar,
            "does not become ready, though the webhook is".into(),
        )
    })
}

/// The pod goes when the change is taken back, and its log with it.
async fn last_log_line(
    cluster: &Cluster,
    pod: &Pod,
    container: &ContainerStatus,
) -> Option<String> {
    let is_running = container
        .state
        .as_ref()
        .is_some_and(|state| state.running.is_some());
    let params = LogParams {
        container: Some(container.name.clone()),
        previous: is_running && container.restart_count > 0,
        tail_lines: Some(1),
        ..LogParams::default()
    };
    let log = cluster
        .api::<Pod>(pod.namespace())
        .logs(pod.name(), &params)
        .await
        .ok()?;
    Some(capped(log.lines().next()?, 500).to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_rollout_is_complete_only_when_no_old_pod_is_left_and_the_new_spec_was_seen() {
        let is_complete = |generation, [existing, updated, available]: [u8; 3]| {
            let status = json!({
                "observedGeneration": 2,
                "replicas": existing,
                "updatedReplicas": updated,
                "availableReplicas": available,
            });
            let workload = json!({"metadata": {"generation": generation}, "spec": {"replicas": 2}, "status": status});
            ReplicaCounts::of(&workload).is_complete()
        };
        assert!(is_complete(2, [2, 2, 2]));
        assert!(!is_complete(3, [2, 2, 2]));
        assert!(!is_complete(2, [3, 2, 2]));
        assert!(!is_complete(2, [2, 2, 1]));
    }

    #[test]
    fn a_sidecar_fails_only_once_the_webhook_has_been_ready_for_long() {
        let start: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let failed = |is_ready: bool, restarts: i32, seconds: u64| {
            let status = |name: &str, ready: bool, restarts: i32| {
                json!({
                    "name": name,
                    "ready": ready,
                    "restartCount": restarts,
                    "image": "",
                    "imageID": "",
                    "state": {"running": {"startedAt": start}},
                })
            };
            let statuses = [
                status("server", is_ready, restarts),
                status(CONTAINER, false, 0),
            ];
            let pod: Pod =
                serde_json::from_value(json!({"status": {"containerStatuses": statuses}})).unwrap();
            let found = failed_container(&pod, start + Duration::from_secs(seconds));
            found.map(|(status, _)| status.name.clone())
        };
        assert_eq!(failed(true, 1, 10), None);
        assert_eq!(failed(false, 0, 100), None);
        assert_eq!(failed(true, 0, 100).as_deref(), Some(CONTAINER));
        assert_eq!(failed(false, 2, 10).as_deref(), Some("server"));
    }
}
