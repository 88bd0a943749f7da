//! The proxy pods: starting them, and fetching what they capture.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio::time::sleep;

use super::objects;
use super::plan::AttachPlan;
use super::proxy_pod::CAPTURE_PORT;
use crate::capture::CaptureWriter;
use crate::cluster::kinds::{self, Kind};
use crate::cluster::{Cluster, HasMetadata, Polling};
use crate::pods::status::{START_TIMEOUT, wait_until_ready};
use crate::session::guard::SessionGuard;
use crate::session::liveness::is_alive;
use crate::session::undo_record::JANITOR_ANNOTATION;
use crate::util::json::{Fields, typed};

/// How the record is read until the janitor pod has annotated it.
const JANITOR_POLLING: Polling = Polling::new(Duration::from_millis(200), START_TIMEOUT);
/// The pause before a port-forward that has ended is opened again.
const RECONNECT_DELAY: Duration = Duration::from_secs(2);

/// Creates the plan's objects, and waits until the proxies are ready and the janitor is watching.
#[tracing::instrument(name = "start pods", skip_all)]
pub async fn start(guard: &SessionGuard, plan: &AttachPlan) -> Result<()> {
    let cluster = &guard.cluster;
    let create = async |(kind, mut object): (Kind, Value)| {
        object["metadata"]["ownerReferences"] = json!([guard.record.owner_reference()]);
        let created = cluster.create(kind, &object).await;
        created.with_context(|| format!("cannot create {}", object.title()))
    };
    let mut upstream_address = String::new();
    let upstream_service = objects::upstream_service(plan);
    if let Some(service) = &upstream_service {
        let created = create((kinds::SERVICES, service.clone())).await?;
        upstream_address = created.text("/spec/clusterIP").into();
    }
    let mut rest = objects::all(plan, &upstream_address);
    rest.retain(|(_, object)| Some(object) != upstream_service.as_ref());
    for (secret, copy) in objects::pull_secret_copies(plan) {
        let original = cluster
            .get_json(kinds::SECRETS, &plan.namespace, secret)
            .await;
        let original = original.with_context(|| {
            format!("cannot copy the pull secret {secret} to the janitor's namespace")
        })?;
        for (_, object) in rest.iter_mut().filter(|(_, object)| object.name() == copy) {
            object["type"] = original["type"].clone();
            object["data"] = original["data"].clone();
        }
    }
    // As many at once as can be, since a webhook that hangs may hold each one up for 30 s.
    let pods: Vec<_> = rest
        .extract_if(.., |(kind, _)| *kind == kinds::PODS)
        .collect();
    let bindings: Vec<_> = rest
        .extract_if(.., |(kind, _)| objects::is_binding(*kind))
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

    for pod in &pods {
        wait_until_ready(cluster, pod).await?;
    }
    let janitor_is_watching = async || {
        let record = guard
            .current_record()
            .await?
            .context("the session was ended")?;
        anyhow::Ok(record.annotation(JANITOR_ANNOTATION).map(String::from))
    };
    if JANITOR_POLLING
        .until_some(janitor_is_watching)
        .await?
        .is_none()
    {
        bail!(
            "the janitor pod runs but cannot reach the apiserver; look for a NetworkPolicy in {}, \
             or choose another --janitor-namespace",
            plan.janitor_namespace()
        );
    }
    Ok(())
}

/// Copies what a proxy pod captures, for as long as the pod runs.
pub async fn fetch_capture(cluster: Cluster, path: String, capture: CaptureWriter) {
    while is_alive(&cluster, &path).await {
        let port_forward = async {
            cluster
                .port_forward(&cluster.read(&path).await?, CAPTURE_PORT)
                .await
        };
        match port_forward.await {
            Ok(port_forward) => {
                let mut lines = tokio::io::BufReader::new(port_forward.stream);
                let mut line = Vec::new();
                while lines.read_until(b'\n', &mut line).await.is_ok() && line.ends_with(b"\n") {
                    capture.add_line(std::mem::take(&mut line));
                }
            }
            Err(error) => tracing::warn!("calls may be missing from the capture: {error}"),
        }
        sleep(RECONNECT_DELAY).await;
    }
}
