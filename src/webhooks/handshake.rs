//! One TLS handshake with a webhook's server. If it fails, whether the apiserver's would too.

use std::time::Duration;
use std::{fmt, io};

use k8s_openapi::api::core::v1::Pod;
use tokio::time::timeout;

use crate::cluster::{Cluster, HasMetadata};
use crate::explain::{CallError, CallErrorKind};
use crate::net::Origin;
use crate::record::{Cause, Failure, KubeVersion};
use crate::tls::{ServedChain, narrowest_accepted_hello};
use crate::upstream::{Stream, dial, served_by};
use crate::util::sync::lock;
use crate::util::units::show_duration;

/// The limit on each step: opening the port-forward, connecting, and the handshake.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// The limit on all the legacy ClientHellos that follow a refused handshake.
const LEGACY_HELLOS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the kubelet may take to say why a port-forward broke.
const KUBELET_ERROR_TIMEOUT: Duration = Duration::from_millis(500);
/// The most pods of one webhook that are tried, since a DaemonSet may have thousands.
pub const REPLICAS_TRIED: usize = 20;

/// One server of a webhook.
#[derive(Clone, Copy)]
pub enum WebhookEndpoint<'a> {
    /// A pod and its port, reached through the apiserver's port-forward.
    Pod(&'a Pod, u16),
    /// A host and port, dialled from this machine.
    Address(&'a Origin),
}

impl fmt::Display for WebhookEndpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(pod, _) => write!(f, "pod {}", pod.name()),
            Self::Address(target) => f.write_str(&target.authority()),
        }
    }
}

/// How a TLS handshake with one endpoint ended. The chain has not been verified.
pub enum HandshakeResult {
    Completed(ServedChain),
    /// The server needs something that we lack and that the apiserver may have. Its certificates
    /// can often be read all the same.
    UnsupportedByUs(Failure, Option<ServedChain>),
    Failed(Failure),
    NotTried {
        reason: String,
        /// Whether RBAC forbade the port-forward.
        is_forbidden: bool,
    },
}

impl HandshakeResult {
    fn not_tried(reason: impl Into<String>) -> Self {
        Self::NotTried {
            reason: reason.into(),
            is_forbidden: false,
        }
    }
}

impl Cluster {
    /// Shakes hands with `endpoint`, asking for `server_name`. What the apiserver would accept
    /// depends on its version.
    pub async fn tls_handshake(
        &self,
        endpoint: WebhookEndpoint<'_>,
        server_name: &str,
        apiserver: Option<KubeVersion>,
    ) -> HandshakeResult {
        let result = match endpoint {
            WebhookEndpoint::Pod(pod, port) => {
                self.handshake_with_pod(pod, port, server_name).await
            }
            WebhookEndpoint::Address(target) => self.handshake_with_host(target, server_name).await,
        };
        let HandshakeResult::Failed(failure) = result else {
            return result;
        };
        let is_known_limit = failure.apiserver_may_accept(apiserver);
        let may_be_refusal = failure.is_refused_hello()
            || matches!(failure.cause, Cause::TlsHandshakeClosed | Cause::TlsAlert);
        if !is_known_limit && !may_be_refusal {
            return HandshakeResult::Failed(failure);
        }
        let hellos = narrowest_accepted_hello(server_name, || self.reconnect(endpoint));
        let (failure, chain) = match timeout(LEGACY_HELLOS_TIMEOUT, hellos).await {
            Ok(Ok(Some((_, chain)))) if is_known_limit => (failure, chain),
            Ok(Ok(Some((Some(limit), chain)))) => (limit, chain),
            Ok(Ok(_)) if failure.is_refused_hello() => {
                return HandshakeResult::Failed(Cause::TlsIncompatible.because(
                    "the webhook shares no cipher, group or signature scheme with the apiserver, \
                     or with us",
                ));
            }
            _ if failure.is_refused_hello() => {
                return HandshakeResult::UnsupportedByUs(failure, None);
            }
            _ => (failure, Vec::new()),
        };
        if failure.apiserver_may_accept(apiserver) {
            HandshakeResult::UnsupportedByUs(failure, ServedChain::of(chain))
        } else {
            HandshakeResult::Failed(failure)
        }
    }

    /// Another connection to an endpoint that has been reached, and so may be dialled.
    async fn reconnect(&self, endpoint: WebhookEndpoint<'_>) -> io::Result<Box<dyn Stream>> {
        match endpoint {
            WebhookEndpoint::Pod(pod, port) => {
                let forward = self.port_forward(pod, port).await;
                Ok(Box::new(forward.map_err(io::Error::other)?.stream))
            }
            WebhookEndpoint::Address(target) => {
                let socket = dial(target, &std::sync::Mutex::default()).await;
                Ok(Box::new(socket.map_err(io::Error::other)?))
            }
        }
    }

    async fn handshake_with_pod(&self, pod: &Pod, port: u16, server_name: &str) -> HandshakeResult {
        let forward = match timeout(STEP_TIMEOUT, self.port_forward(pod, port)).await {
            Ok(Ok(forward)) => forward,
            Ok(Err(error)) => {
                return HandshakeResult::NotTried {
                    is_forbidden: error.code == Some(403),
                    reason: error.message,
                };
            }
            Err(_) => {
                return HandshakeResult::not_tried(
                    "the apiserver's port-forward did not open in time",
                );
            }
        };
        let result = handshake_over(forward.stream, server_name).await;
        // The container runtime reports a refused connection only as text.
        if matches!(result, HandshakeResult::Failed(_))
            && let Ok(Some(error)) = timeout(KUBELET_ERROR_TIMEOUT, forward.error).await
            && CallError::of_transport(&error).kind == CallErrorKind::ConnectionRefused
        {
            return HandshakeResult::Failed(Cause::ConnectRefused.because(format!(
                "nothing listens on its port {port} (a port-forward cannot see a listener on the \
                 pod's own address alone)"
            )));
        }
        result
    }

    async fn handshake_with_host(&self, target: &Origin, server_name: &str) -> HandshakeResult {
        if let Some(reason) = self.why_not_dial(target).await {
            return HandshakeResult::not_tried(reason);
        }
        let progress = std::sync::Mutex::default();
        match timeout(STEP_TIMEOUT, dial(target, &progress)).await {
            Ok(Ok(socket)) => handshake_over(socket, server_name).await,
            Ok(Err(failure)) => HandshakeResult::Failed(failure),
            Err(_) => {
                let detail = format!("no connection in {}", show_duration(STEP_TIMEOUT));
                HandshakeResult::Failed(lock(&progress).timeout_cause().because(detail))
            }
        }
    }
}

async fn handshake_over(stream: impl Stream, server_name: &str) -> HandshakeResult {
    match timeout(STEP_TIMEOUT, served_by(stream, server_name)).await {
        Ok(Ok(chain)) => HandshakeResult::Completed(chain),
        Ok(Err(failure)) => HandshakeResult::Failed(failure),
        Err(_) => HandshakeResult::Failed(Cause::TlsHandshakeTimeout.because(format!(
            "the TLS handshake did not finish in {}",
            show_duration(STEP_TIMEOUT)
        ))),
    }
}
