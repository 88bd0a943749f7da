//! The pods behind a Service port, and the way to them through the apiserver's port-forward.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde_json::Value;
use tokio::io::DuplexStream;

use super::pod_status::is_ready;
use super::{ApiError, Cluster, ServiceReference, kinds, labels};
use crate::net::listen::Address;
use crate::net::target::Target;
use crate::util::json::Fields;

/// A Service port and the pods that it selects. Any part may be missing in a broken webhook.
#[derive(Clone, Default)]
pub struct Backend {
    pub service: Value,
    pub port: Value,
    pub pods: Vec<Value>,
}

pub fn containers(pod_spec: &Value) -> impl Iterator<Item = &Value> {
    pod_spec
        .list("/containers")
        .iter()
        .chain(pod_spec.list("/initContainers"))
}

pub fn is_tcp(port: &Value) -> bool {
    matches!(port.text("/protocol"), "" | "TCP")
}

pub fn service_port(service: &Value, port: u16) -> Option<&Value> {
    service
        .list("/spec/ports")
        .iter()
        .find(|offered| offered.port("/port") == Some(port) && is_tcp(offered))
}

/// The number of the pod port behind a Service port, and the container that declares it if one does.
pub fn resolve_port<'a>(
    pod_spec: &'a Value,
    service_port: &Value,
) -> Option<(Option<&'a Value>, u16)> {
    let declared = || {
        containers(pod_spec).flat_map(|container| {
            container
                .list("/ports")
                .iter()
                .filter(|port| is_tcp(port))
                .map(move |port| (container, port))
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
        self.pods
            .iter()
            .chain([&Value::Null])
            .find_map(|pod| self.port_of(pod))
    }

    pub fn external_name(&self) -> Option<&str> {
        self.service
            .at("/spec/externalName")
            .as_str()
            .filter(|_| self.service.at("/spec/type") == "ExternalName")
    }
}

/// An open port-forward. If the pod refuses the connection, the kubelet says so on `error`.
pub struct Tunnel {
    pub stream: DuplexStream,
    pub error: futures_util::future::BoxFuture<'static, Option<String>>,
}

enum Destination {
    Service(ServiceReference),
    Pod(Value, u16),
}

impl Cluster {
    pub async fn backend(&self, reference: &ServiceReference) -> Result<Backend, ApiError> {
        let name = &reference.service;
        let service = self
            .get(kinds::SERVICES, &name.namespace, &name.name)
            .await?
            .unwrap_or_default();
        let pods = match labels::service_query(&service) {
            Some(query) => self.list(kinds::PODS, &name.namespace, &query).await?,
            None => Vec::new(),
        };
        Ok(Backend {
            port: service_port(&service, reference.port)
                .cloned()
                .unwrap_or_default(),
            service,
            pods,
        })
    }

    pub async fn tunnel(&self, pod: &Value, port: u16) -> Result<Tunnel, ApiError> {
        let (namespace, name) = (pod.namespace(), pod.name());
        let broken = |why: String| ApiError {
            code: None,
            message: format!("cannot port-forward to {namespace}/{name}: {why}"),
        };
        let mut forward = Api::<Pod>::namespaced(self.client.clone(), namespace)
            .portforward(name, &[port])
            .await
            .map_err(|error| match error {
                kube::Error::UpgradeConnection(
                    kube::client::UpgradeConnectionError::ProtocolSwitch(
                        http::StatusCode::FORBIDDEN,
                    ),
                ) => kinds::PORT_FORWARDS.refused(
                    "get and create",
                    namespace,
                    ApiError {
                        code: Some(403),
                        message: String::new(),
                    },
                ),
                kube::Error::Api(status) => kinds::PORT_FORWARDS.refused(
                    "get and create",
                    namespace,
                    ApiError {
                        code: Some(status.code),
                        message: status.message,
                    },
                ),
                other => broken(crate::tls::root_cause(&other)),
            })?;
        let (stream, error) = forward
            .take_stream(port)
            .zip(forward.take_error(port))
            .ok_or_else(|| broken("it has no stream".into()))?;
        Ok(Tunnel {
            stream,
            error: Box::pin(error),
        })
    }

    /// Why this machine must not dial an address: it would mean something else here.
    pub async fn why_not_dial(&self, target: &Target) -> Option<String> {
        let host = target.host.trim_end_matches('.');
        let is_cluster_address = match host.parse::<std::net::IpAddr>() {
            _ if target.is_loopback() => {
                let is_same_machine =
                    Target::parse_url(&self.server).is_ok_and(|(server, _)| server.is_loopback());
                return (!is_same_machine)
                    .then(|| format!("{host} is the control plane's own loopback"));
            }
            Err(_) => {
                host.ends_with(".svc") || host.contains(".svc.") || host.ends_with(".cluster.local")
            }
            Ok(_) => {
                let pods = format!(
                    "/api/v1/pods?limit=1&fieldSelector=status.podIP={}",
                    super::escaped(host)
                );
                let (pods, services) =
                    tokio::join!(self.read(&pods), self.list(kinds::SERVICES, "", ""));
                let (Ok(pods), Ok(services)) = (pods, services) else {
                    return Some(format!(
                        "{host} may be a cluster address; listing pods and services in all namespaces would tell"
                    ));
                };
                !pods.list("/items").is_empty()
                    || services
                        .iter()
                        .any(|service| service.list("/spec/clusterIPs").contains(&host.into()))
            }
        };
        is_cluster_address
            .then(|| format!("{host} is a cluster address, which is never dialled from here"))
    }

    /// A loopback port that leads to a ready pod, chosen anew for each connection.
    pub fn forward(&self, reference: &ServiceReference) -> Result<Target> {
        self.listen_for(Destination::Service(reference.clone()))
    }

    pub fn forward_to_pod(&self, pod: &Value, port: u16) -> Result<Target> {
        self.listen_for(Destination::Pod(pod.clone(), port))
    }

    fn listen_for(&self, destination: Destination) -> Result<Target> {
        let listener = Address::LOOPBACK.reserve("the port-forward")?.listen()?;
        let target = Target {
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
                    crate::upstream::tune(&socket);
                    if let Err(error) = cluster.carry(destination, &mut socket).await {
                        tracing::warn!("{error}");
                    }
                });
            }
        });
        Ok(target)
    }

    async fn carry(
        &self,
        destination: &Destination,
        socket: &mut tokio::net::TcpStream,
    ) -> Result<()> {
        let (pod, port) = match destination {
            Destination::Pod(pod, port) => (pod.clone(), *port),
            Destination::Service(reference) => {
                let backend = self.backend(reference).await?;
                let chosen = backend
                    .pods
                    .iter()
                    .filter(|pod| is_ready(pod))
                    .find_map(|pod| Some((pod.clone(), backend.port_of(pod)?)));
                chosen.ok_or_else(|| {
                    anyhow!(
                        "the Service {} has no ready pod on its port {}",
                        reference.service,
                        reference.port
                    )
                })?
            }
        };
        let Tunnel { mut stream, error } = self.tunnel(&pod, port).await?;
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
