//! The proxy pods: starting them, and telling whether they live.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::guard::Guard;
use super::objects;

use super::plan::Plan;
use crate::capture::Capture;
use crate::k8s::kinds::{self, Kind};
use crate::k8s::pod_status::{START_TIMEOUT, wait_until_ready};
use crate::k8s::undo_record::JANITOR;
use crate::k8s::{ApiError, Cluster, Object, PodFields};
use crate::util::json::{Fields, typed};

const POLL: Duration = Duration::from_millis(200);
const MISSED_BEATS: u8 = 3;

#[tracing::instrument(name = "start pods", skip_all)]
pub async fn start(guard: &Guard, plan: &Plan) -> Result<()> {
    let cluster = &guard.cluster;
    let create = async |kind: Kind, mut object: Value| {
        object["metadata"]["ownerReferences"] = json!([guard.entry.owner_reference()]);
        cluster
            .create(kind, &object)
            .await
            .with_context(|| format!("cannot create {}", object.title()))
    };
    let origin = match objects::origin(plan) {
        Some(service) => create(kinds::SERVICES, service).await?,
        None => Value::Null,
    };
    let mut pods: Vec<Pod> = Vec::new();
    let objects = objects::all(plan, origin.text("/spec/clusterIP"));
    for (kind, object) in objects.into_iter().skip(usize::from(!origin.is_null())) {
        let created = create(kind, object).await?;
        pods.extend((kind == kinds::PODS).then(|| Pod {
            metadata: typed(&created["metadata"]),
            ..Pod::default()
        }));
    }
    tracing::info!("created the pods in the namespace {}", plan.namespace);

    let start = Instant::now();
    for pod in &pods {
        wait_until_ready(cluster, pod).await?;
    }
    while guard
        .current()
        .await?
        .context("the session was ended")?
        .annotation(JANITOR)
        .is_none()
    {
        if start.elapsed() > START_TIMEOUT {
            bail!(
                "the janitor pod runs but cannot reach the apiserver; look for a NetworkPolicy in {}, or choose another --namespace",
                plan.namespace
            );
        }
        sleep(POLL).await;
    }
    Ok(())
}

/// Copies what a proxy pod captures, for as long as the pod runs.
pub async fn fetch_capture(cluster: Cluster, path: String, capture: Capture) {
    while is_alive(&cluster, &path).await {
        let tunnel = async {
            cluster
                .tunnel(&cluster.read(&path).await?, objects::CAPTURE_PORT)
                .await
        };
        match tunnel.await {
            Ok(tunnel) => {
                let (mut lines, mut line) = (tokio::io::BufReader::new(tunnel.stream), Vec::new());
                while lines.read_until(b'\n', &mut line).await.is_ok() && line.ends_with(b"\n") {
                    capture.add_line(std::mem::take(&mut line));
                }
            }
            Err(error) => tracing::warn!("calls may be missing from the capture: {error}"),
        }
        sleep(Duration::from_secs(2)).await;
    }
}

/// For each proxy pod that has ever taken our connection, how many it has missed since.
#[derive(Default)]
pub struct Pulse(HashMap<String, u8>);

/// Whether the API takes the pod for ready. An API that does not answer is no evidence of death.
pub async fn is_alive(cluster: &Cluster, path: &str) -> bool {
    seems_alive(&cluster.read(path).await)
}

fn seems_alive(found: &Result<Pod, ApiError>) -> bool {
    found
        .as_ref()
        .map_or_else(|error| error.code != Some(404), Pod::is_ready)
}

fn address_of(pod: &Pod) -> Option<(&str, u16)> {
    let port = pod.declared_ports().next()?.container_port;
    Some((pod.ip()?, port.try_into().ok()?))
}

impl Pulse {
    /// From inside the cluster. A pod on a dead node stays Ready for a minute, so it is dialled too.
    pub async fn any_alive(&mut self, cluster: &Cluster, proxies: &[String]) -> bool {
        for path in proxies {
            let found = cluster.read(path).await;
            if !seems_alive(&found) {
                continue;
            }
            let Some(address) = found.as_ref().ok().and_then(address_of) else {
                return true;
            };
            let dialled = timeout(Duration::from_secs(1), TcpStream::connect(address)).await;
            if matches!(dialled, Ok(Ok(_))) {
                self.0.insert(path.clone(), 0);
            } else if let Some(missed) = self.0.get_mut(path) {
                *missed = missed.saturating_add(1);
            }
            if self.0.get(path).is_none_or(|missed| *missed < MISSED_BEATS) {
                return true;
            }
        }
        false
    }
}
