//! What the checks are told of a cluster. A field is `None` where it could not be read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures_util::stream::{self, StreamExt};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, Service, ServicePort};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::Value;

use super::ca_bundle;
use super::reach::Reach;
use super::report::{Report, Row};
use super::surroundings::{Neighbours, Surroundings};
use crate::cluster::ports::ready_endpoints;
use crate::cluster::{Cluster, Object, ObjectName, ServiceFields, kinds};
use crate::pods::PodFields;
use crate::webhooks::{
    Activity, Catalog, Configuration, Counters, Registration, Selector, ServiceReference, Window,
};

const READS_AT_ONCE: usize = 24;

/// A Service and what stands behind it.
#[derive(Default)]
pub struct Wiring {
    pub is_missing: bool,
    pub service: Option<Service>,
    pub slices: Option<Vec<EndpointSlice>>,
    pub pods: Option<Vec<Pod>>,
}

/// One ready endpoint of a Service port.
pub struct Replica<'a> {
    pub address: &'a str,
    pub port: u16,
    pub pod: Option<&'a Pod>,
}

#[derive(Default)]
pub struct Survey {
    pub configurations: Vec<Configuration>,
    pub all: Vec<Registration>,
    pub chosen: Vec<Registration>,
    pub is_narrowed: bool,
    pub catalog: Catalog,
    pub counters: Option<Counters>,
    /// What one apiserver counted while we looked, if any webhook has ever failed.
    pub window: Option<Window>,
    pub reaches: BTreeMap<ServiceReference, Reach>,
    /// The apiserver's clock, which is the one that certificates are held to.
    pub now: Timestamp,
    pub wirings: BTreeMap<ObjectName, Wiring>,
    pub policies: BTreeMap<String, Vec<NetworkPolicy>>,
    /// How far this machine's clock is ahead of the apiserver's.
    pub clock_lead: SignedDuration,
    pub neighbours: Neighbours,
    /// By namespace.
    pub surroundings: BTreeMap<String, Surroundings>,
    /// cert-manager's Certificates that should have filled in a `caBundle`. Null if there is none.
    pub ca_sources: BTreeMap<ObjectName, Value>,
}

impl Survey {
    pub async fn take(
        cluster: &Cluster,
        selector: Option<&Selector>,
        report: &mut Report,
    ) -> Result<Self> {
        let now = cluster.clock().await?;
        let clock_lead = Timestamp::now().duration_since(now);
        let (mutating, validating, crds, namespaces, counters, discovery, neighbours, version) = tokio::join!(
            cluster.configurations_of(kinds::MUTATING),
            cluster.configurations_of(kinds::VALIDATING),
            cluster.configurations_of(kinds::CRDS),
            cluster.list("", ""),
            cluster.counters(),
            cluster.discovery(),
            Neighbours::read(cluster),
            cluster.version(),
        );
        crate::tls::follow_apiserver(version.ok());
        let lists = [
            ("mutating webhooks", mutating),
            ("validating webhooks", validating),
            ("conversion webhooks", crds),
        ];
        let configurations: Vec<Configuration> = lists
            .into_iter()
            .filter_map(|(what, list)| report.read(what, list))
            .flatten()
            .collect();
        let all = Registration::all_in(&configurations);
        let chosen = match selector.map(|selector| selector.choose(&all)) {
            None => all.clone(),
            // It may be among those that could not be listed.
            Some(Err(_)) if !report.not_checked.is_empty() => Vec::new(),
            Some(chosen) => chosen?,
        };
        let mut survey = Self {
            catalog: Catalog {
                namespaces: report.read("namespace selectors", namespaces),
                discovery: report.read("rules against the resources that are served", discovery),
            },
            counters: report.read("failing open, from the apiserver's metrics", counters),
            is_narrowed: selector.is_some(),
            window: None,
            reaches: BTreeMap::new(),
            wirings: BTreeMap::new(),
            policies: BTreeMap::new(),
            surroundings: BTreeMap::new(),
            ca_sources: BTreeMap::new(),
            clock_lead,
            neighbours,
            configurations,
            all,
            chosen,
            now,
        };
        survey
            .catalog
            .read_unserved_versions(cluster, &survey.all)
            .await;
        survey.read_services(cluster, report).await;
        survey.read_surroundings(cluster, report).await;
        Ok(survey)
    }

    async fn read_services(&mut self, cluster: &Cluster, report: &mut Report) {
        let services: BTreeSet<ObjectName> = self
            .chosen
            .iter()
            .filter_map(Registration::service)
            .map(|reference| reference.service)
            .collect();
        let namespaces: BTreeSet<&String> =
            services.iter().map(|service| &service.namespace).collect();
        let policies = stream::iter(namespaces)
            .map(async |namespace| (namespace.clone(), cluster.list(namespace, "").await));
        let wirings = stream::iter(&services)
            .map(async |name| (name.clone(), read_wiring(cluster, name).await));
        let (policies, wirings): (Vec<_>, Vec<_>) = tokio::join!(
            policies.buffered(READS_AT_ONCE / 2).collect(),
            wirings.buffered(READS_AT_ONCE).collect()
        );
        for (namespace, list) in policies {
            self.policies.extend(
                report
                    .read(&format!("NetworkPolicies in {namespace}"), list)
                    .map(|list| (namespace, list)),
            );
        }
        for (name, (wiring, gaps)) in wirings {
            report.merge(gaps);
            self.wirings.insert(name, wiring);
        }
    }

    async fn read_surroundings(&mut self, cluster: &Cluster, report: &mut Report) {
        let lacks_bundle =
            |webhook: &&Registration| webhook.client_config.bundle().trim_ascii().is_empty();
        let is_in_trouble = |webhook: &&Registration| {
            self.wiring(webhook).is_some_and(|wiring| wiring.is_missing)
                || self.is_down(webhook)
                || lacks_bundle(webhook)
        };
        let services = self
            .chosen
            .iter()
            .filter(is_in_trouble)
            .filter_map(Registration::service);
        let namespaces: BTreeSet<String> = services.map(|found| found.service.namespace).collect();
        let reads = stream::iter(namespaces)
            .map(async |name| (Surroundings::read(cluster, &name).await, name));
        let reads: Vec<_> = reads.buffered(READS_AT_ONCE / 6).collect().await;
        let sources: BTreeSet<ObjectName> = (self.chosen.iter().filter(lacks_bundle))
            .filter_map(|webhook| ca_bundle::source(self.configuration_of(webhook)?))
            .collect();
        for ((found, gaps), namespace) in reads {
            report.merge(gaps);
            self.surroundings.insert(namespace, found);
        }
        for name in sources {
            let read = cluster.get_json(kinds::CERTIFICATES, &name.namespace, &name.name);
            self.ca_sources
                .extend(read.await.ok().map(|found| (name, found)));
        }
    }

    /// Whether its Service is known to have no ready endpoint.
    pub fn is_down(&self, webhook: &Registration) -> bool {
        self.replicas(webhook)
            .is_some_and(|replicas| replicas.is_empty())
    }

    pub fn surroundings_of(&self, webhook: &Registration) -> Option<&Surroundings> {
        self.surroundings.get(&webhook.service()?.service.namespace)
    }

    pub fn configuration_of(&self, webhook: &Registration) -> Option<&Configuration> {
        let mut all = self.configurations.iter();
        all.find(|found| found.name() == webhook.configuration && found.kind == webhook.kind())
    }

    pub fn chosen_in(&self, configuration: &Configuration) -> Option<&Registration> {
        let mut chosen = self.chosen.iter();
        chosen.find(|webhook| {
            webhook.configuration == configuration.name() && webhook.kind() == configuration.kind
        })
    }

    /// Since one apiserver's start.
    pub fn activity(&self, webhook: &Registration) -> Option<Activity> {
        Some(self.counters.as_ref()?.of(webhook))
    }

    pub fn recent_activity(&self, webhook: &Registration) -> Option<Activity> {
        Some(self.window.as_ref()?.of(&webhook.into()))
    }

    pub fn reach(&self, webhook: &Registration) -> Option<&Reach> {
        self.reaches.get(&webhook.service()?)
    }

    pub fn wiring(&self, webhook: &Registration) -> Option<&Wiring> {
        self.wirings.get(&webhook.service()?.service)
    }

    pub fn service(&self, webhook: &Registration) -> Option<&Service> {
        self.wiring(webhook)?.service.as_ref()
    }

    pub fn service_port(&self, webhook: &Registration) -> Option<&ServicePort> {
        self.service(webhook)?.tcp_port(webhook.service()?.port)
    }

    pub fn pods(&self, webhook: &Registration) -> &[Pod] {
        self.pods_if_read(webhook).unwrap_or_default()
    }

    pub fn pods_if_read(&self, webhook: &Registration) -> Option<&[Pod]> {
        self.wiring(webhook)?.pods.as_deref()
    }

    /// The ready endpoints, each pod once though it may have an address of each family.
    pub fn replicas(&self, webhook: &Registration) -> Option<Vec<Replica<'_>>> {
        let offered = self.service_port(webhook)?;
        let (mut replicas, mut seen) = (Vec::new(), BTreeSet::new());
        for slice in self.wiring(webhook)?.slices.as_ref()? {
            for (endpoint, port) in ready_endpoints(slice, offered) {
                let address = endpoint.addresses.first().map_or("", String::as_str);
                let target = endpoint
                    .target_ref
                    .as_ref()
                    .and_then(|target| target.name.as_deref());
                let is_target = |pod: &&Pod| {
                    target.map_or(pod.ip() == Some(address), |name| pod.name() == name)
                };
                if seen.insert(target.unwrap_or(address)) {
                    let pod = self.pods(webhook).iter().find(is_target);
                    replicas.push(Replica { address, port, pod });
                }
            }
        }
        Some(replicas)
    }

    pub fn row(&self, webhook: &Registration) -> Row {
        let restarts = |pods: &[Pod]| {
            let statuses = pods.iter().flat_map(PodFields::main_statuses);
            statuses
                .map(|status| u64::from(status.restart_count.unsigned_abs()))
                .sum()
        };
        let target = match webhook.service() {
            Some(reference) => format!("{}:{}", reference.service, reference.port),
            None => webhook.url().unwrap_or_default().into(),
        };
        Row {
            webhook: webhook.name.clone(),
            configuration: webhook.configuration.clone(),
            webhook_type: webhook.webhook_type,
            failure_policy: webhook.policy,
            timeout_seconds: webhook.timeout_seconds,
            target,
            ready: self.replicas(webhook).map(|replicas| replicas.len()),
            restarts: self.pods_if_read(webhook).map(restarts),
            sidecar: None,
            hops: Vec::new(),
            tried: BTreeSet::new(),
        }
    }
}

async fn read_wiring(cluster: &Cluster, name: &ObjectName) -> (Wiring, Report) {
    let (mut wiring, mut gaps) = (Wiring::default(), Report::default());
    let found = cluster.get::<Service>(&name.namespace, &name.name).await;
    wiring.is_missing = matches!(found, Ok(None));
    wiring.service = gaps.read(&format!("the Service {name}"), found).flatten();
    let Some(service) = wiring
        .service
        .as_ref()
        .filter(|service| service.external_name().is_none())
    else {
        return (wiring, gaps);
    };
    let (slices, pods) = tokio::join!(cluster.slices_of(service), cluster.pods_of(service));
    wiring.slices = gaps.read(&format!("the endpoints of {name}"), slices);
    if service.pod_labels().is_some() {
        wiring.pods = gaps.read(&format!("the pods of {name}"), pods);
    }
    (wiring, gaps)
}
