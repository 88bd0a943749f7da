//! Whether a pod of ours still lives.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::cluster::{ApiError, Cluster};
use crate::pods::PodFields;

const MISSED_BEATS: u8 = 3;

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
