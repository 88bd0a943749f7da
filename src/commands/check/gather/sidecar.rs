//! Asking sidecars for `/readyz`, since a pod that is not ready is no endpoint and gets no
//! handshake. And reading their logs, to see whether calls pass them.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cluster::{ApiError, Cluster, HasMetadata};
use crate::commands::check::evidence::{
    Evidence, SidecarReadiness, SidecarTraffic, has_ended, sidecar_container,
    sidecar_passes_readyz, sidecar_port, why_sidecar_is_stopped,
};
use crate::pods::logs::has_recent_review;
use crate::proxy::WAITING_FOR_CERTIFICATE;
use crate::webhooks::handshake::REPLICAS_TRIED;

/// How long a sidecar has to answer, with the port-forward.
const TIMEOUT: Duration = Duration::from_secs(3);
/// How old a recorded call may be, and still show that calls pass the sidecar.
const RECENT: Duration = Duration::from_secs(300);
/// How long a call's record may take to reach the log.
const LOG_DELAY: Duration = Duration::from_millis(500);
/// The most that is read of an answer.
const MAX_ANSWER: u64 = 4096;

/// Asks the running sidecars whose status does not tell. The result is by the pod's title.
#[tracing::instrument(skip_all)]
pub async fn ask_readiness(
    cluster: &Cluster,
    evidence: &Evidence,
) -> HashMap<String, SidecarReadiness> {
    let mut in_doubt = HashMap::new();
    for webhook in &evidence.chosen {
        let pods = evidence.pods(webhook).iter();
        let pods =
            pods.filter(|pod| !sidecar_passes_readyz(pod) && why_sidecar_is_stopped(pod).is_none());
        let with_port = pods.filter_map(|pod| Some((pod, sidecar_port(pod, "--admin-listen")?)));
        for (pod, port) in with_port.take(REPLICAS_TRIED) {
            in_doubt.insert(pod.title(), (pod, port));
        }
    }
    let ask = async |(title, (pod, port))| {
        let readiness = match tokio::time::timeout(TIMEOUT, get_readyz(cluster, pod, port)).await {
            Ok(Ok(response)) => readiness_in(&response),
            Ok(Err(error)) => SidecarReadiness::Unanswered(error),
            Err(_) => unanswered("in time"),
        };
        (title, readiness)
    };
    stream::iter(in_doubt)
        .map(ask)
        .buffer_unordered(REPLICAS_TRIED)
        .collect()
        .await
}

/// Comes after the probe, whose call then counts.
#[tracing::instrument(skip_all)]
pub async fn read_traffic(cluster: &Cluster, evidence: &Evidence) -> SidecarTraffic {
    let mut pods = HashMap::new();
    for webhook in &evidence.chosen {
        let running = evidence.pods(webhook).iter().filter(|pod| !has_ended(pod));
        let with_sidecar = running.filter(|pod| sidecar_container(pod).is_some());
        pods.extend(
            with_sidecar
                .take(REPLICAS_TRIED)
                .map(|pod| (pod.title(), pod)),
        );
    }
    if pods.is_empty() {
        return SidecarTraffic::default();
    }
    let mut counted = None;
    if let Some(earlier) = &evidence.metrics
        && let Ok(now) = cluster.metrics_snapshot().await
    {
        counted = now.since(earlier);
    }
    tokio::time::sleep(LOG_DELAY).await;
    let read = async |(title, pod)| (title, has_recent_review(cluster, pod, RECENT).await);
    let logs = stream::iter(pods)
        .map(read)
        .buffer_unordered(REPLICAS_TRIED);
    SidecarTraffic {
        has_recent_review: logs.collect().await,
        counted,
    }
}

/// As much of the HTTP response as came.
async fn get_readyz(cluster: &Cluster, pod: &Pod, port: u16) -> Result<String, ApiError> {
    let mut stream = cluster.port_forward(pod, port).await?.stream;
    let mut response = String::new();
    let exchange = async {
        stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await?;
        stream.take(MAX_ANSWER).read_to_string(&mut response).await
    };
    // A port-forward may end in an error after the whole response.
    if let Err(error) = exchange.await {
        tracing::debug!("reading /readyz of {}: {error}", pod.title());
    }
    Ok(response)
}

fn readiness_in(response: &str) -> SidecarReadiness {
    let Some((head, body)) = response.split_once("\r\n\r\n") else {
        return unanswered("through the port-forward");
    };
    let body = body.trim();
    if head.split(' ').nth(1) == Some("200") {
        SidecarReadiness::Ready
    } else if let Some(missing) = body.strip_prefix(WAITING_FOR_CERTIFICATE) {
        SidecarReadiness::NoCertificate(missing.into())
    } else {
        SidecarReadiness::OtherwiseUnready(body.into())
    }
}

fn unanswered(how: &str) -> SidecarReadiness {
    SidecarReadiness::Unanswered(ApiError::unanswered(format!(
        "its /readyz did not answer {how}"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sidecar_that_is_unready_lacks_its_certificate_only_if_it_says_so() {
        let read =
            |status, body: &str| readiness_in(&format!("HTTP/1.0 {status} X\r\n\r\n{body}\n"));
        assert!(matches!(read(200, "ready"), SidecarReadiness::Ready));
        let waiting = read(503, &format!("{WAITING_FOR_CERTIFICATE}no file"));
        assert!(matches!(waiting, SidecarReadiness::NoCertificate(why) if why == "no file"));
        let leaving = read(503, "shutting down");
        assert!(matches!(leaving, SidecarReadiness::OtherwiseUnready(_)));
        assert!(matches!(readiness_in(""), SidecarReadiness::Unanswered(_)));
    }
}
