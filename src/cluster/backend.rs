//! The pods behind a Service port, and the way to them through the apiserver's port-forward.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde_json::Value;
use tokio::io::DuplexStream;

use super::{Cluster, ServiceReference, kinds, labels};
use crate::json::Fields;
use crate::listen::Address;
use crate::target::Target;

/// A Service port and the pods that it selects. Any part may be missing in a broken webhook.
#[derive(Clone, Default)]
pub struct Backend {
    pub service: Value,
    pub port: Value,
    pub pods: Vec<Value>,
}

pub fn is_ready(pod: &Value) -> bool {
    let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    pod.at("/metadata/deletionTimestamp").is_null() && pod.list("/status/conditions").iter().any(is_ready)
}

pub fn containers(pod_spec: &Value) -> impl Iterator<Item = &Value> {
    pod_spec.list("/containers").iter().chain(pod_spec.list("/initContainers"))
}

pub fn is_tcp(port: &Value) -> bool {
    matches!(port.text("/protocol"), "" | "TCP")
}

pub fn service_port(service: &Value, port: u16) -> Option<&Value> {
    service.list("/spec/ports").iter().find(|offered| offered.port("/port") == Some(port) && is_tcp(offered))
}

/// The number of the pod port behind a Service port, and the container that declares it if one does.
pub fn resolve_port<'a>(pod_spec: &'a Value, service_port: &Value) -> Option<(Option<&'a Value>, u16)> {
    let declared = || {
        containers(pod_spec).flat_map(|container| {
            container.list("/ports").iter().filter(|port| is_tcp(port)).map(move |port| (container, port))
        })
    };
    match &service_port["targetPort"] {
        _ if !is_tcp(service_port) => None,
        Value::String(name) if name.parse::<u16>().is_err() => declared()
            .find(|(_, port)| port["name"] == *name)
            .and_then(|(container, port)| Some((Some(container), port.port("/containerPort")?))),
        other => {
            let number = other
                .port("")
                .or(other.text("").parse().ok())
                .filter(|port| *port > 0)
                .or(service_port.port("/port"))?;
            Some((
                declared()
                    .find(|(_, port)| port.port("/containerPort") == Some(number))
                    .map(|(container, _)| container),
                number,
            ))
        }
    }
}

impl Backend {
    pub fn port_of(&self, pod: &Value) -> Option<u16> {
        resolve_port(&pod["spec"], &self.port).map(|(_, port)| port)
    }

    pub fn pod_port(&self) -> Option<u16> {
        self.pods.iter().chain([&Value::Null]).find_map(|pod| self.port_of(pod))
    }

    pub fn external_name(&self) -> Option<&str> {
        self.service.at("/spec/externalName").as_str().filter(|_| self.service.at("/spec/type") == "ExternalName")
    }
}

/// An open port-forward. If the pod refuses the connection, the kubelet says so on `error`.
pub struct Tunnel {
    pub stream: DuplexStream,
    pub error: futures_util::future::BoxFuture<'static, Option<String>>,
}

impl Cluster {
    pub async fn backend(&self, reference: &ServiceReference) -> Result<Backend, super::ApiError> {
        let name = &reference.service;
        let service = self.get(kinds::SERVICES, &name.namespace, &name.name).await?.unwrap_or_default();
        let pods = match labels::service_query(&service) {
            Some(query) => self.list(kinds::PODS, &name.namespace, &query).await?,
            None => Vec::new(),
        };
        Ok(Backend { port: service_port(&service, reference.port).cloned().unwrap_or_default(), service, pods })
    }

    pub async fn tunnel(&self, pod: &Value, port: u16) -> Result<Tunnel> {
        let (namespace, name) = (pod.namespace(), pod.name());
        let mut forward = Api::<Pod>::namespaced(self.client.clone(), namespace).portforward(name, &[port]).await.map_err(|error| match error {
            kube::Error::UpgradeConnection(kube::client::UpgradeConnectionError::ProtocolSwitch(http::StatusCode::FORBIDDEN)) => {
                anyhow!("permission denied: grant the verbs get and create on pods/portforward in the namespace {namespace}")
            }
            other => anyhow!("cannot port-forward to {namespace}/{name}: {}", crate::tls::root_cause(&other)),
        })?;
        let (stream, error) = forward
            .take_stream(port)
            .zip(forward.take_error(port))
            .ok_or_else(|| anyhow!("the port-forward has no stream"))?;
        Ok(Tunnel { stream, error: Box::pin(error) })
    }

    /// A loopback port that leads to a ready pod, chosen anew for each connection.
    pub fn forward(&self, reference: &ServiceReference) -> Result<Target> {
        let listener = Address::LOOPBACK.reserve("the port-forward")?.listen()?;
        let target = Target { tls: true, host: "127.0.0.1".into(), port: listener.local_addr()?.port() };
        let shared = Arc::new((self.clone(), reference.clone()));
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                let shared = shared.clone();
                tokio::spawn(async move {
                    let (cluster, reference) = &*shared;
                    crate::upstream::tune(&socket);
                    if let Err(error) = cluster.carry(reference, &mut socket).await {
                        tracing::warn!("{error}");
                    }
                });
            }
        });
        Ok(target)
    }

    async fn carry(&self, reference: &ServiceReference, socket: &mut tokio::net::TcpStream) -> Result<()> {
        let backend = self.backend(reference).await?;
        let chosen = backend.pods.iter().filter(|pod| is_ready(pod)).find_map(|pod| Some((pod, backend.port_of(pod)?)));
        let (pod, port) = chosen.ok_or_else(|| {
            anyhow!("the Service {} has no ready pod on its port {}", reference.service, reference.port)
        })?;
        let Tunnel { mut stream, error } = self.tunnel(pod, port).await?;
        let (mut from_caller, mut to_caller) = socket.split();
        let (mut from_pod, mut to_pod) = tokio::io::split(&mut stream);
        // The first end closes both ways, so that a hang-up reaches the webhook.
        tokio::select! {
            _ = tokio::io::copy(&mut from_caller, &mut to_pod) => Ok(()),
            _ = tokio::io::copy(&mut from_pod, &mut to_caller) => Ok(()),
            Some(error) = error => Err(anyhow!("the port-forward to {} failed: {error}", pod.name())),
        }
    }
}
