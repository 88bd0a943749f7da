//! Whether a pod of ours still lives.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::cluster::{ApiError, Cluster};
use crate::pods::PodFields;

/// A proxy counts as dead after this many failed connections in a row.
const MAX_FAILED_DIALS: u8 = 3;
/// How long one of those connections may take.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);

/// The janitor pod's liveness check of the proxies. For each pod that has ever accepted its
/// connection, it holds how many have failed since.
#[derive(Default)]
pub struct ProxyLiveness(HashMap<String, u8>);

/// Whether the pod at this API path is Ready. An apiserver that does not answer is no evidence that
/// it has died.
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

impl ProxyLiveness {
    /// Whether any of these pods lives. A pod on a dead node stays Ready for a minute, so it is
    /// dialled too, which works only from inside the cluster.
    pub async fn any_alive(&mut self, cluster: &Cluster, proxies: &[String]) -> bool {
        for path in proxies {
            let found = cluster.read(path).await;
            if !seems_alive(&found) {
                continue;
            }
            let Some(address) = found.as_ref().ok().and_then(address_of) else {
                return true;
            };
            let dialled = timeout(DIAL_TIMEOUT, TcpStream::connect(address)).await;
            if matches!(dialled, Ok(Ok(_))) {
                self.0.insert(path.clone(), 0);
            } else if let Some(failed_dials) = self.0.get_mut(path) {
                *failed_dials = failed_dials.saturating_add(1);
            }
            if self
                .0
                .get(path)
                .is_none_or(|failed_dials| *failed_dials < MAX_FAILED_DIALS)
            {
                return true;
            }
        }
        false
    }
}
