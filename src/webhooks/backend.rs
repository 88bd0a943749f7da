//! The pods behind a Service port, and the way to them through the apiserver's port-forward.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{Pod, Service, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;

use kube::api::ListParams;
use tokio::io::DuplexStream;

use super::ServiceReference;
use crate::cluster::{ApiError, Cluster, HasMetadata, ServiceFields, kinds, ports};
use crate::net::listen::Address;
use crate::net::target::Target;
use crate::pods::PodFields;

/// A Service port and the pods that it selects. Any part may be missing in a broken webhook.
#[derive(Clone, Default)]
pub struct ServiceBackend {
    pub service: Option<Service>,
    pub port: Option<ServicePort>,
    pub pods: Vec<Pod>,
}

impl ServiceBackend {
    pub fn pod_port(&self) -> Option<u16> {
        self.port_behind(self.port.as_ref()?)
    }

    /// For any port of the Service.
    pub fn port_behind(&self, offered: &ServicePort) -> Option<u16> {
        let declared = self.pods.iter().flat_map(PodFields::declared_ports);
        ports::target_number(offered, declared)
    }

    /// Each ready pod, with the port on it.
    pub fn ready(&self) -> impl Iterator<Item = (&Pod, u16)> {
        let ready = self.pods.iter().filter(|pod| pod.is_ready());
        ready.filter_map(|pod| Some((pod, pod.port_behind(self.port.as_ref()?)?)))
    }

    pub fn external_name(&self) -> Option<&str> {
        self.service.as_ref()?.external_name()
    }
}

/// An open port-forward. If the pod refuses the connection, the kubelet says so on `error`.
pub struct PortForward {
    pub stream: DuplexStream,
    pub error: futures_util::future::BoxFuture<'static, Option<String>>,
}

enum Destination {
    Service(ServiceReference),
    Pod(Box<Pod>, u16),
}

impl Cluster {
    pub async fn backend(&self, reference: &ServiceReference) -> Result<ServiceBackend, ApiError> {
        let name = &reference.service;
        let Some(service) = self.get::<Service>(&name.namespace, &name.name).await? else {
            return Ok(ServiceBackend::default());
        };
        Ok(ServiceBackend {
            pods: self.pods_of(&service).await?,
            port: service.tcp_port(reference.port).cloned(),
            service: Some(service),
        })
    }

    pub async fn slices_of(&self, service: &Service) -> Result<Vec<EndpointSlice>, ApiError> {
        let selector = format!("{}={}", ports::SERVICE_NAME_LABEL, service.name());
        self.list(service.namespace(), &selector).await
    }

    pub async fn pods_of(&self, service: &Service) -> Result<Vec<Pod>, ApiError> {
        match service.pod_selector() {
            Some(selector) => self.list(service.namespace(), &selector.to_string()).await,
            None => Ok(Vec::new()),
        }
    }

    pub async fn port_forward(&self, pod: &Pod, port: u16) -> Result<PortForward, ApiError> {
        let (namespace, name) = (pod.namespace(), pod.name());
        let broken = |why: String| ApiError {
            code: None,
            message: format!("cannot port-forward to {namespace}/{name}: {why}"),
        };
        let mut forward = self
            .api::<Pod>(namespace)
            .portforward(name, &[port])
            .await
            .map_err(|error| match error {
                kube::Error::UpgradeConnection(
                    kube::client::UpgradeConnectionError::ProtocolSwitch(
                        http::StatusCode::FORBIDDEN,
                    ),
                ) => kinds::PORT_FORWARDS.describe_error(
                    "get and create",
                    namespace,
                    ApiError {
                        code: Some(403),
                        message: String::new(),
                    },
                ),
                kube::Error::Api(status) => kinds::PORT_FORWARDS.describe_error(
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
        Ok(PortForward {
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
                    Target::parse_url(self.server()).is_ok_and(|(server, _)| server.is_loopback());
                return (!is_same_machine)
                    .then(|| format!("{host} is the control plane's own loopback"));
            }
            Err(_) => {
                host.ends_with(".svc") || host.contains(".svc.") || host.ends_with(".cluster.local")
            }
            Ok(_) => match self.is_cluster_ip(host).await {
                Ok(answer) => answer,
                Err(_) => {
                    return Some(format!(
                        "{host} may be a cluster address; listing pods and services in all namespaces would tell"
                    ));
                }
            },
        };
        is_cluster_address
            .then(|| format!("{host} is a cluster address, which is never dialled from here"))
    }

    async fn is_cluster_ip(&self, ip: &str) -> Result<bool, ApiError> {
        let with_that_ip = ListParams::default()
            .fields(&format!("status.podIP={ip}"))
            .limit(1);
        let (pods, services) = tokio::try_join!(
            self.list_page::<Pod>(kinds::PODS, "", &with_that_ip),
            self.list::<Service>("", "")
        )?;
        let specs = services.into_iter().filter_map(|service| service.spec);
        let mut service_ips = specs.filter_map(|spec| spec.cluster_ips).flatten();
        Ok(!pods.items.is_empty() || service_ips.any(|found| found == ip))
    }

    /// A loopback port that leads to a ready pod, chosen anew for each connection.
    pub fn forward(&self, reference: &ServiceReference) -> Result<Target> {
        self.listen_for(Destination::Service(reference.clone()))
    }

    pub fn forward_to_pod(&self, pod: &Pod, port: u16) -> Result<Target> {
        self.listen_for(Destination::Pod(pod.clone().into(), port))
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
            Destination::Pod(pod, port) => (Pod::clone(pod), *port),
            Destination::Service(reference) => {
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
            Some(error) = error => Err(anyhow!("the port-forward to {} failed: {error}", pod.name())),
        }
    }
}
