//! The proxy pods: starting them, and fetching what they capture.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio::time::sleep;

use super::objects;
use super::plan::Plan;
use super::proxy_pod::CAPTURE_PORT;
use crate::capture::Capture;
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::{Cluster, Object};
use crate::pods::status::{START_TIMEOUT, wait_until_ready};
use crate::session::guard::Guard;
use crate::session::liveness::is_alive;
use crate::session::undo_record::JANITOR;
use crate::util::json::{Fields, typed};

const POLL: Duration = Duration::from_millis(200);

#[tracing::instrument(name = "start pods", skip_all)]
pub async fn start(guard: &Guard, plan: &Plan) -> Result<()> {
    let cluster = &guard.cluster;
    let create = async |(kind, mut object): (Kind, Value)| {
        object["metadata"]["ownerReferences"] = json!([guard.entry.owner_reference()]);
        let created = cluster.create(kind, &object).await;
        created.with_context(|| format!("cannot create {}", object.title()))
    };
    let origin = match objects::origin(plan) {
        Some(service) => create((kinds::SERVICES, service)).await?,
        None => Value::Null,
    };
    let mut rest = objects::all(plan, origin.text("/spec/clusterIP"));
    rest.drain(..usize::from(!origin.is_null()));
    // As many at once as can be, since a webhook that hangs may hold each one up for 30 s.
    let pods: Vec<_> = rest
        .extract_if(.., |(kind, _)| *kind == kinds::PODS)
        .collect();
    let bindings: Vec<_> = rest
        .extract_if(.., |(kind, _)| kind.kind.ends_with("Binding"))
        .collect();
    let mut created = Vec::new();
    for round in [rest, bindings, pods] {
        // Every request runs to its end, so that none lands after the cleaning up.
        let results = join_all(round.into_iter().map(create)).await;
        created = results.into_iter().collect::<Result<_>>()?;
    }
    let by_name = |pod: &Value| Pod {
        metadata: typed(&pod["metadata"]),
        ..Pod::default()
    };
    let pods: Vec<Pod> = created.iter().map(by_name).collect();
    tracing::info!("created the pods in the namespace {}", plan.namespace);
    if let Some(upload) = &plan.options.pods.placement.upload {
        try_join_all(pods.iter().map(|pod| upload.deliver(cluster, pod))).await?;
    }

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
                .tunnel(&cluster.read(&path).await?, CAPTURE_PORT)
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
