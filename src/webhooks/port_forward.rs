//! Reaching a webhook's pods through the apiserver's port-forward.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use http::StatusCode;
use k8s_openapi::api::core::v1::Pod;
use kube::client::UpgradeConnectionError::ProtocolSwitch;
use tokio::io::DuplexStream;

use super::ServiceReference;
use crate::cluster::{ApiError, Cluster, HasMetadata, kinds};
use crate::net::Origin;
use crate::net::listen::ListenAddress;

/// An open port-forward. If the pod refuses the connection, the kubelet says so on `error`.
pub struct PortForward {
    pub stream: DuplexStream,
    pub error: futures_util::future::BoxFuture<'static, Option<String>>,
}

/// Where the connections to a local port are forwarded.
enum ForwardTarget {
    Service(ServiceReference),
    Pod(Box<Pod>, u16),
}

impl Cluster {
    /// Opens one connection to a port of a pod.
    pub async fn port_forward(&self, pod: &Pod, port: u16) -> Result<PortForward, ApiError> {
        let (namespace, name) = (pod.namespace(), pod.name());
        let broken = |why: &str| {
            ApiError::unanswered(format!("cannot port-forward to {namespace}/{name}: {why}"))
        };
        let refused = |code: u16, message: String| {
            let error = ApiError {
                code: Some(code),
                message,
            };
            kinds::PORT_FORWARDS.describe_error("get and create", namespace, error)
        };
        let opened = self.api::<Pod>(namespace).portforward(name, &[port]).await;
        let mut forward = opened.map_err(|error| match error {
            kube::Error::UpgradeConnection(ProtocolSwitch(StatusCode::FORBIDDEN)) => {
                refused(403, String::new())
            }
            kube::Error::Api(status) => refused(status.code, status.message),
            other => broken(&crate::tls::root_cause(&other)),
        })?;
        let (stream, error) = forward
            .take_stream(port)
            .zip(forward.take_error(port))
            .ok_or_else(|| broken("it has no stream"))?;
        Ok(PortForward {
            stream,
            error: Box::pin(error),
        })
    }

    /// Listens on a loopback port, and forwards each connection to a pod of the Service that is
    /// ready then.
    pub fn forward(&self, reference: &ServiceReference) -> Result<Origin> {
        self.listen_for(ForwardTarget::Service(reference.clone()))
    }

    /// Listens on a loopback port, and forwards each connection to this pod.
    pub fn forward_to_pod(&self, pod: &Pod, port: u16) -> Result<Origin> {
        self.listen_for(ForwardTarget::Pod(pod.clone().into(), port))
    }

    fn listen_for(&self, destination: ForwardTarget) -> Result<Origin> {
        let listener = ListenAddress::LOOPBACK
            .reserve("the port-forward")?
            .listen()?;
        let target = Origin {
            tls: true,
            host: "127.0.0.1".into(),
            port: listener.local_addr()?.port(),
        };
        let shared = Arc::new((self.clone(), destination));
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                let shared = shared.clone();
                tokio::spawn(async move {
                    let (cluster, destination) = &*shared;
                    crate::net::set_socket_options(&socket);
                    if let Err(error) = cluster.forward_connection(destination, &mut socket).await {
                        tracing::warn!("{error}");
                    }
                });
            }
        });
        Ok(target)
    }

    async fn forward_connection(
        &self,
        destination: &ForwardTarget,
        socket: &mut tokio::net::TcpStream,
    ) -> Result<()> {
        let (pod, port) = match destination {
            ForwardTarget::Pod(pod, port) => (Pod::clone(pod), *port),
            ForwardTarget::Service(reference) => {
                let backend = self.backend(reference).await?;
                let (pod, port) = backend.ready().next().with_context(|| {
                    format!(
                        "the Service {} has no ready pod on its port {}",
                        reference.service, reference.port
                    )
                })?;
                (pod.clone(), port)
            }
        };
        let PortForward { mut stream, error } = self.port_forward(&pod, port).await?;
        let (mut from_caller, mut to_caller) = socket.split();
        let (mut from_pod, mut to_pod) = tokio::io::split(&mut stream);
        // The first end closes both ways, so that a hang-up reaches the webhook.
        tokio::select! {
            _ = tokio::io::copy(&mut from_caller, &mut to_pod) => Ok(()),
            _ = tokio::io::copy(&mut from_pod, &mut to_caller) => Ok(()),
            Some(error) = error => {
                Err(anyhow!("the port-forward to {} failed: {error}", pod.name()))
            }
        }
    }
}
