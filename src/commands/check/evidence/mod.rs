//! All that was read from a cluster and seen of its webhooks. `gather` fills it in, and nothing
//! changes it afterwards. Its methods do no I/O.

mod handshakes;
mod harm;
mod metrics;
mod objects;
mod pods;
mod probe;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, Service, ServicePort};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use crate::cluster::ports::ready_endpoints;
use crate::cluster::{HasMetadata, ObjectName, ServiceFields};
use crate::net::Origin;
use crate::output::NotChecked;
use crate::pods::PodFields;
use crate::record::KubeVersion;
use crate::session::undo_record::UndoRecord;
use crate::webhooks::{
    MetricsSnapshot, Registration, ResourcesAndNamespaces, ServiceReference, WebhookConfiguration,
};
pub use handshakes::{
    HandshakeKey, Handshakes, SecretCertificate, ServerHandshake, ServiceProxyResult,
};
pub use harm::UncheckedPods;
pub use metrics::{CpuThrottling, ThrottledContainer, WatchedCallCounts, is_slow};
pub use objects::{
    ALLOW_INJECTION, AggregatedApi, ApiListing, INJECT_CA_FROM, INJECT_CA_FROM_SECRET,
    InjectedSecret, LiveObject, ManifestWrite, NamespaceObjects, NodeSummary, RECENT_WRITE,
    ReadyEndpoint, ServiceObjects, injected_certificate, injected_secret, object_name,
    recent_writers, target_name,
};
pub use pods::{
    NamespacedWorkload, PodOwner, SidecarReadiness, SidecarTraffic, cpu_limit, has_ended, restarts,
    sidecar_container, sidecar_passes_readyz, sidecar_port, why_sidecar_is_stopped,
};
pub use probe::{CallsViaApiserver, DirectCall, DirectCalls, ProbeResult, ShownError};

/// How long the apiservers' counts and the configurations are watched for changes.
pub const WATCH_TIME: Duration = Duration::from_secs(2);

/// What the rules are told. An `Option` is `None` where something could not be read.
#[derive(Default)]
pub struct Evidence {
    /// The apiserver's clock, which is the one that certificates are held to.
    pub now: Timestamp,
    /// How far this machine's clock is ahead of the apiserver's.
    pub clock_lead: SignedDuration,
    pub apiserver_version: Option<KubeVersion>,
    pub catalog: ResourcesAndNamespaces,

    pub configurations: Vec<WebhookConfiguration>,
    /// Every webhook of the cluster.
    pub registered: Vec<Registration>,
    /// Those that are being checked.
    pub chosen: Vec<Registration>,
    /// Whether the user named the webhooks to check.
    pub has_selector: bool,
    /// For each chosen configuration that was written lately, how it was at each of several reads.
    pub configuration_histories: Vec<Vec<WebhookConfiguration>>,
    /// The undo records of our own changes that should have ended.
    pub overdue_sessions: Vec<UndoRecord>,

    /// The Services of the chosen webhooks, and of others that may keep their pods from starting.
    pub services: BTreeMap<ObjectName, ServiceObjects>,
    /// By namespace.
    pub network_policies: BTreeMap<String, Vec<NetworkPolicy>>,
    /// By namespace, and only where a webhook is down or lacks its Service or `caBundle`.
    pub namespace_objects: BTreeMap<String, NamespaceObjects>,
    /// The Certificates that should have filled in a `caBundle`. One that does not exist is null.
    pub cert_manager_certificates: BTreeMap<ObjectName, Value>,
    /// The Secrets that should have filled in a `caBundle`.
    pub injected_secrets: BTreeMap<ObjectName, InjectedSecret>,
    /// What runs the webhooks that may gate pods, and the nodes' network.
    pub workloads: Vec<Value>,
    /// The events of controllers that could not create something, in any namespace.
    pub failed_creations: Vec<Value>,
    /// By the webhook's full name.
    pub unchecked_pods: HashMap<String, UncheckedPods>,
    /// Whether `nodes` has the node of each pod that is not serving, if that node exists.
    pub has_nodes_of_pods: bool,
    /// Some or all of the cluster's nodes.
    pub nodes: Vec<NodeSummary>,
    /// Some or all of the cluster's Services, any of which could answer in a webhook's place.
    pub other_services: Vec<Service>,
    pub aggregated_apis: Vec<AggregatedApi>,
    /// The writes that applying the objects of `-f` would make, in order.
    pub manifest_writes: Vec<ManifestWrite>,

    /// What one apiserver has counted since its start.
    pub metrics: Option<MetricsSnapshot>,
    /// What the apiservers counted while we watched, if a chosen webhook has ever failed.
    pub recent_calls: Option<WatchedCallCounts>,
    pub handshakes: Handshakes,
    /// The certificates in Secrets, where a handshake left a doubt.
    pub secret_certificates: BTreeMap<ServiceReference, SecretCertificate>,
    pub service_proxy_results: BTreeMap<ServiceReference, ServiceProxyResult>,
    /// By the pod's title, for the sidecars whose status does not tell.
    pub sidecar_readiness: HashMap<String, SidecarReadiness>,
    pub sidecar_traffic: SidecarTraffic,
    /// By the webhook's full name.
    pub probes: HashMap<String, ProbeResult>,
    /// By the webhook's full name, for those that seem slow or were asked about.
    pub cpu_throttling: HashMap<String, CpuThrottling>,

    /// What could not be read or tried.
    pub not_checked: Vec<NotChecked>,
    /// Why a request did not get through, if any did not.
    pub lost_request: Option<String>,
}

impl Evidence {
    pub fn configuration_of(&self, webhook: &Registration) -> Option<&WebhookConfiguration> {
        let mut all = self.configurations.iter();
        all.find(|found| found.name() == webhook.configuration && found.kind == webhook.kind())
    }

    /// The first of a configuration's webhooks that was chosen.
    pub fn chosen_in(&self, configuration: &WebhookConfiguration) -> Option<&Registration> {
        self.chosen.iter().find(|webhook| {
            webhook.configuration == configuration.name() && webhook.kind() == configuration.kind
        })
    }

    fn service_objects(&self, webhook: &Registration) -> Option<&ServiceObjects> {
        self.services.get(&webhook.service()?.service)
    }

    pub fn service(&self, webhook: &Registration) -> Option<&Service> {
        self.service_objects(webhook)?.service.as_ref()
    }

    /// Whether its Service is known not to exist.
    pub fn is_service_missing(&self, webhook: &Registration) -> bool {
        self.service_objects(webhook)
            .is_some_and(|objects| objects.is_missing)
    }

    pub fn service_port(&self, webhook: &Registration) -> Option<&ServicePort> {
        self.service(webhook)?.tcp_port(webhook.service()?.port)
    }

    /// A Service that need not be a webhook's.
    pub fn any_service(&self, name: &ObjectName) -> Option<&Service> {
        let mut services = self.other_services.iter();
        services
            .find(|service| service.namespace() == name.namespace && service.name() == name.name)
    }

    /// The pods that its Service selects, or none if they could not be read.
    pub fn pods(&self, webhook: &Registration) -> &[Pod] {
        self.pods_if_read(webhook).unwrap_or_default()
    }

    pub fn pods_if_read(&self, webhook: &Registration) -> Option<&[Pod]> {
        self.service_objects(webhook)?.pods.as_deref()
    }

    /// The ready endpoints, with each pod once though it may have an address of each family.
    pub fn endpoints(&self, webhook: &Registration) -> Option<Vec<ReadyEndpoint<'_>>> {
        let service_port = self.service_port(webhook)?;
        let mut endpoints = Vec::new();
        let mut seen = BTreeSet::new();
        for slice in self.service_objects(webhook)?.slices.as_ref()? {
            for (endpoint, port) in ready_endpoints(slice, service_port) {
                let address = endpoint.addresses.first().map_or("", String::as_str);
                let target = endpoint.target_ref.as_ref();
                let pod_name = target.and_then(|target| target.name.as_deref());
                if !seen.insert(pod_name.unwrap_or(address)) {
                    continue;
                }
                let pod = self.pods(webhook).iter().find(|pod| match pod_name {
                    Some(name) => pod.name() == name,
                    None => pod.ip() == Some(address),
                });
                endpoints.push(ReadyEndpoint { address, port, pod });
            }
        }
        Some(endpoints)
    }

    /// Whether its Service is known to have no ready endpoint.
    pub fn is_down(&self, webhook: &Registration) -> bool {
        self.endpoints(webhook)
            .is_some_and(|endpoints| endpoints.is_empty())
    }

    /// What is wrong with the node that a pod is on, as in "is not ready".
    pub fn node_loss<'p>(&self, pod: &'p Pod) -> Option<(&'p str, &'static str)> {
        let name = pod.spec()?.node_name.as_deref()?;
        match self.nodes.iter().find(|node| node.name == name) {
            Some(node) => node.is_unready.then_some((name, "is not ready")),
            None => self.has_nodes_of_pods.then_some((name, "no longer exists")),
        }
    }

    /// Where a webhook with a URL or an ExternalName Service is dialled.
    pub fn external_address(&self, webhook: &Registration) -> Option<Origin> {
        let target = webhook.destination().ok()?;
        if webhook.service().is_none() {
            return Some(target);
        }
        let host = self.service(webhook)?.external_name()?.into();
        Some(Origin { host, ..target })
    }

    /// What else is in the namespace of its Service.
    pub fn namespace_objects(&self, webhook: &Registration) -> Option<&NamespaceObjects> {
        self.namespace_objects
            .get(&webhook.service()?.service.namespace)
    }

    /// `None` without `--probe`, or if no request could be made for this webhook.
    pub fn probe(&self, webhook: &Registration) -> Option<&ProbeResult> {
        self.probes.get(&webhook.to_string())
    }
}
