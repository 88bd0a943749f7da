//! Whether the apiserver can reach a port of a pod, seen with no write.
//!
//! A GET through `pods/proxy` takes the same way as a call to a webhook. Where nothing listens yet,
//! an open route gives `connection refused` at once, and a firewall gives no answer.

use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use k8s_openapi::api::core::v1::Pod;

use crate::cluster::{Cluster, HasMetadata, kinds};
use crate::explain::{CallErrorKind, Refusal};
use crate::webhooks::handshake::REPLICAS_TRIED;

/// How long the apiserver may take to reach the pod, before its port counts as blocked.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// What is known of the apiserver's route to a port, with the reason if it is not open.
pub enum PortRoute {
    Open,
    Blocked(String),
    Unknown(String),
}

/// `Open` only if each apiserver that can be told apart reaches each pod that is tried.
pub async fn probe(cluster: &Cluster, pods: &[Pod], port: u16) -> PortRoute {
    if pods.is_empty() {
        return PortRoute::Unknown(
            "no pod is ready on which to test the apiserver's route to it".into(),
        );
    }
    let apiservers = crate::webhooks::Apiservers::connect(cluster).await;
    let connections: Vec<&Cluster> = match &apiservers {
        Ok(apiservers) => apiservers.connections().collect(),
        Err(_) => vec![cluster],
    };
    let pods = &pods[..pods.len().min(REPLICAS_TRIED)];
    let probes = connections
        .iter()
        .flat_map(|apiserver| pods.iter().map(|pod| probe_one(apiserver, pod, port)));
    let mut route = PortRoute::Open;
    for found in join_all(probes).await {
        match found {
            PortRoute::Open => {}
            PortRoute::Blocked(_) => return found,
            PortRoute::Unknown(_) => route = found,
        }
    }
    route
}

async fn probe_one(cluster: &Cluster, pod: &Pod, port: u16) -> PortRoute {
    let target = format!("https:{}:{port}", pod.name());
    let path = format!("{}/proxy/", kinds::PODS.path(pod.namespace(), &target));
    let once = cluster.without_retries();
    let Ok(answer) = tokio::time::timeout(DIAL_TIMEOUT, once.send(Method::GET, &path, None)).await
    else {
        return PortRoute::Blocked(format!(
            "the apiserver gets no answer from port {port} of pod {}, so a firewall or a policy \
             drops its connections",
            pod.name()
        ));
    };
    let Err(error) = answer else {
        return PortRoute::Unknown(format!(
            "something in pod {} already listens there",
            pod.name()
        ));
    };
    match error.refusal() {
        Refusal::ServiceUnreachable(dial) if dial.kind == CallErrorKind::ConnectionRefused => {
            PortRoute::Open
        }
        _ => PortRoute::Unknown(format!(
            "the apiserver's route to it cannot be tested: {error}"
        )),
    }
}
