//! How a pod is doing, and waiting for one to start.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::Value;
use tokio::time::sleep;

use super::Cluster;
use super::pod_spec::CONTAINER;
use crate::util::json::Fields;

pub const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);

pub fn is_ready(pod: &Value) -> bool {
    let is_ready =
        |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    pod.at("/metadata/deletionTimestamp").is_null()
        && pod.list("/status/conditions").iter().any(is_ready)
}

pub fn statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    pod.list("/status/containerStatuses")
        .iter()
        .chain(pod.list("/status/initContainerStatuses"))
}

pub fn has_sidecar(pod: &Value) -> bool {
    ["/spec/containers", "/spec/initContainers"]
        .iter()
        .flat_map(|list| pod.list(list))
        .any(|container| container["name"] == CONTAINER)
}

pub async fn wait_until_ready(cluster: &Cluster, path: &str, start: Instant) -> Result<()> {
    wait_until(is_ready, cluster, path, start).await
}

/// For a pod that may finish before anyone looks.
pub async fn wait_until_started(cluster: &Cluster, path: &str, start: Instant) -> Result<()> {
    wait_until(
        |pod| {
            ["running", "terminated"]
                .iter()
                .any(|state| pod.at("/status/containerStatuses/0/state")[state].is_object())
        },
        cluster,
        path,
        start,
    )
    .await
}

async fn wait_until(
    is_done: fn(&Value) -> bool,
    cluster: &Cluster,
    path: &str,
    start: Instant,
) -> Result<()> {
    loop {
        let pod = cluster.read(path).await?;
        let state = pod.at("/status/containerStatuses/0/state");
        let scheduling = pod
            .list("/status/conditions")
            .iter()
            .find(|condition| condition["status"] == "False")
            .unwrap_or(&Value::Null);
        match (state.text("/waiting/reason"), &state["terminated"]) {
            _ if is_done(&pod) => return Ok(()),
            (
                reason @ ("ErrImagePull" | "ImagePullBackOff" | "InvalidImageName"
                | "ErrImageNeverPull"),
                _,
            ) => {
                bail!(
                    "{} cannot start ({reason}): {}; check --image and --pull-secret",
                    pod.title(),
                    state.text("/waiting/message")
                );
            }
            (reason @ ("CreateContainerConfigError" | "CrashLoopBackOff"), _) => {
                bail!(
                    "{} cannot start ({reason}): {}",
                    pod.title(),
                    state.text("/waiting/message")
                )
            }
            (_, ended @ Value::Object(_)) => {
                bail!(
                    "{} exited with code {}: {}",
                    pod.title(),
                    ended["exitCode"],
                    ended.text("/message").trim()
                )
            }
            _ if start.elapsed() > START_TIMEOUT || pod.at("/status/phase") == "Failed" => {
                bail!(
                    "{} is not ready: {}{}; see `kubectl describe`, and --toleration",
                    pod.title(),
                    pod.text("/status/message"),
                    scheduling.text("/message")
                );
            }
            _ => sleep(POLL).await,
        }
    }
}
