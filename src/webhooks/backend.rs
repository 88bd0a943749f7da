//! The pods behind a Service port.

use k8s_openapi::api::core::v1::{Pod, Service, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;

use super::ServiceReference;
use crate::cluster::{ApiError, Cluster, HasMetadata, ServiceFields, ports};
use crate::pods::PodFields;

/// A Service port and the pods that it selects. Any part may be missing in a broken webhook.
#[derive(Clone, Default)]
pub struct ServiceBackend {
    pub service: Option<Service>,
    pub port: Option<ServicePort>,
    pub pods: Vec<Pod>,
}

impl ServiceBackend {
    /// The port on the pods to which the webhook's Service port leads.
    pub fn pod_port(&self) -> Option<u16> {
        self.port_behind(self.port.as_ref()?)
    }

    /// As `pod_port`, for any port of the Service.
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

impl Cluster {
    /// Reads the Service and its pods. A Service that does not exist gives an empty result.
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
}
