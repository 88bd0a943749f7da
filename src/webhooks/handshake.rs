//! One TLS handshake with a webhook's server, and whose limit it is if that fails.

use std::io;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::time::timeout;

use super::Tunnel;
use crate::cluster::{Cluster, Object};
use crate::net::target::Target;
use crate::record::{Cause, Failure};
use crate::tls::{Served, narrowest_taken};
use crate::upstream::{Stream, dial, served_by};
use crate::util::sync::lock;
use crate::util::units::show_duration;

const TIMEOUT: Duration = Duration::from_secs(3);
/// For all the hellos that follow a refusal.
const SECOND_LOOK: Duration = Duration::from_secs(10);
/// A DaemonSet may have thousands.
pub const REPLICAS_TRIED: usize = 20;

#[derive(Clone, Copy)]
pub enum Server<'a> {
    /// Reached through the apiserver's port-forward.
    Pod(&'a Pod, u16),
    Address(&'a Target),
}

pub enum Seen {
    Served(Served),
    /// We cannot speak to it, and the apiserver may. Its certificate can often be read all the same.
    BeyondUs(Failure, Option<Served>),
    Failed(Failure),
    /// Why not, and whether it was for want of a permission.
    NotTried(String, bool),
}

impl Server<'_> {
    pub fn place(self) -> String {
        match self {
            Self::Pod(pod, _) => format!("pod {}", pod.name()),
            Self::Address(target) => target.authority(),
        }
    }
}

impl Cluster {
    /// The 34 of 1.34, on which it depends what the apiserver accepts.
    pub async fn minor_version(&self) -> Option<u32> {
        self.version().await.ok().map(|version| version.1)
    }

    pub async fn handshake(&self, server: Server<'_>, name: &str, minor: Option<u32>) -> Seen {
        let seen = match server {
            Server::Pod(pod, port) => self.through_tunnel(pod, port, name).await,
            Server::Address(target) => self.directly(target, name).await,
        };
        let Seen::Failed(failure) = seen else {
            return seen;
        };
        let is_explained = failure.is_only_ours(minor);
        let may_be_refusal = failure.is_refused_offer()
            || matches!(failure.cause, Cause::TlsHandshakeClosed | Cause::TlsAlert);
        if !is_explained && !may_be_refusal {
            return Seen::Failed(failure);
        }
        let taken = timeout(SECOND_LOOK, narrowest_taken(name, || self.open(server))).await;
        let (failure, chain) = match taken {
            Ok(Ok(Some((_, chain)))) if is_explained => (failure, chain),
            Ok(Ok(Some((Some(limit), chain)))) => (limit, chain),
            Ok(Ok(_)) if failure.is_refused_offer() => {
                return Seen::Failed(Cause::TlsIncompatible.because(
                    "the webhook shares no cipher, group or signature scheme with the apiserver, or with us",
                ));
            }
            _ if failure.is_refused_offer() => return Seen::BeyondUs(failure, None),
            _ => (failure, Vec::new()),
        };
        if failure.is_only_ours(minor) {
            Seen::BeyondUs(failure, Served::of(chain))
        } else {
            Seen::Failed(failure)
        }
    }

    /// Only for a server that has been reached before, and so may be dialled.
    async fn open(&self, server: Server<'_>) -> io::Result<Box<dyn Stream>> {
        match server {
            Server::Pod(pod, port) => {
                let tunnel = self.tunnel(pod, port).await.map_err(io::Error::other)?;
                Ok(Box::new(tunnel.stream))
            }
            Server::Address(target) => {
                let socket = dial(target, &std::sync::Mutex::default()).await;
                Ok(Box::new(socket.map_err(io::Error::other)?))
            }
        }
    }

    async fn through_tunnel(&self, pod: &Pod, port: u16, name: &str) -> Seen {
        let Tunnel { stream, error } = match timeout(TIMEOUT, self.tunnel(pod, port)).await {
            Ok(Ok(tunnel)) => tunnel,
            Ok(Err(error)) => return Seen::NotTried(error.message, error.code == Some(403)),
            Err(_) => {
                return Seen::NotTried(
                    "the apiserver's port-forward did not open in time".into(),
                    false,
                );
            }
        };
        let seen = over(stream, name).await;
        // The container runtime has only prose for this.
        match timeout(if matches!(seen, Seen::Failed(_)) { TIMEOUT / 6 } else { Duration::ZERO }, error).await {
            Ok(Some(error)) if error.contains("connection refused") => {
                Seen::Failed(Cause::ConnectRefused.because(format!("nothing listens on its port {port} (a port-forward cannot see a listener on the pod's own address alone)")))
            }
            _ => seen,
        }
    }

    async fn directly(&self, target: &Target, name: &str) -> Seen {
        if let Some(why) = self.why_not_dial(target).await {
            return Seen::NotTried(why, false);
        }
        let progress = std::sync::Mutex::default();
        match timeout(TIMEOUT, dial(target, &progress)).await {
            Ok(Ok(socket)) => over(socket, name).await,
            Ok(Err(failure)) => Seen::Failed(failure),
            Err(_) => Seen::Failed(
                lock(&progress)
                    .timeout_cause()
                    .because(format!("no connection in {}", show_duration(TIMEOUT))),
            ),
        }
    }
}

async fn over(stream: impl Stream, name: &str) -> Seen {
    match timeout(TIMEOUT, served_by(stream, name)).await {
        Ok(result) => result.map_or_else(Seen::Failed, Seen::Served),
        Err(_) => Seen::Failed(Cause::TlsHandshakeTimeout.because(format!(
            "the TLS handshake did not finish in {}",
            show_duration(TIMEOUT)
        ))),
    }
}
