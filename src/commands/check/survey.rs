//! Reading what the checks need, once. A field is `None` where it could not be read.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures_util::stream::{self, StreamExt};
use jiff::Timestamp;
use serde_json::Value;

use super::report::{Report, Row};
use crate::k8s::{
    Catalog, Cluster, Counters, ObjectName, Registration, Selector, kinds, labels, service_port,
};
use crate::util::json::Fields;

const READS_AT_ONCE: usize = 24;

/// A Service and what stands behind it. `service` is null if it does not exist.
#[derive(Default)]
pub struct Wiring {
    pub service: Option<Value>,
    pub slices: Option<Vec<Value>>,
    pub pods: Option<Vec<Value>>,
}

/// One ready endpoint of a Service port.
pub struct Replica<'a> {
    pub address: &'a str,
    pub port: u16,
    pub pod: Option<&'a Value>,
}

pub struct Survey {
    /// Webhook configurations, and the CRDs that have a conversion webhook.
    pub configurations: Vec<Value>,
    pub all: Vec<Registration>,
    pub chosen: Vec<Registration>,
    pub is_narrowed: bool,
    pub catalog: Catalog,
    pub counters: Option<Counters>,
    /// The apiserver's clock, which is the one that certificates are held to.
    pub now: Timestamp,
    wirings: BTreeMap<ObjectName, Wiring>,
    pub policies: BTreeMap<String, Vec<Value>>,
}

impl Survey {
    pub async fn take(
        cluster: &Cluster,
        selector: Option<&Selector>,
        report: &mut Report,
    ) -> Result<Self> {
        let now = cluster.clock().await?;
        let (mutating, validating, crds, namespaces, counters, discovery) = tokio::join!(
            cluster.list(kinds::MUTATING, "", ""),
            cluster.list(kinds::VALIDATING, "", ""),
            cluster.converting_crds(),
            cluster.list(kinds::NAMESPACES, "", ""),
            cluster.counters(),
            cluster.discovery(),
        );
        let lists = [
            ("mutating webhooks", mutating),
            ("validating webhooks", validating),
            ("conversion webhooks", crds),
        ];
        let configurations: Vec<Value> = lists
            .into_iter()
            .filter_map(|(what, list)| report.read(what, list))
            .flatten()
            .collect();
        let all: Vec<Registration> = configurations
            .iter()
            .flat_map(Registration::all_in)
            .collect();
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
            wirings: BTreeMap::new(),
            policies: BTreeMap::new(),
            configurations,
            all,
            chosen,
            now,
        };
        survey.read_services(cluster, report).await;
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
        let policies = stream::iter(namespaces).map(async |namespace| {
            (
                namespace.clone(),
                cluster.list(kinds::NETWORK_POLICIES, namespace, "").await,
            )
        });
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

    pub fn wiring(&self, webhook: &Registration) -> Option<&Wiring> {
        self.wirings.get(&webhook.service()?.service)
    }

    pub fn service_port(&self, webhook: &Registration) -> Option<&Value> {
        service_port(
            self.wiring(webhook)?.service.as_ref()?,
            webhook.service()?.port,
        )
    }

    pub fn pods(&self, webhook: &Registration) -> &[Value] {
        self.wiring(webhook)
            .and_then(|wiring| wiring.pods.as_deref())
            .unwrap_or_default()
    }

    /// The ready endpoints, each pod once though it may have an address of each family.
    pub fn replicas(&self, webhook: &Registration) -> Option<Vec<Replica<'_>>> {
        let name = self.service_port(webhook)?.text("/name");
        let (mut replicas, mut seen) = (Vec::new(), BTreeSet::new());
        for slice in self.wiring(webhook)?.slices.as_ref()? {
            let Some(port) = slice
                .list("/ports")
                .iter()
                .find(|port| port.text("/name") == name)
                .and_then(|port| port.port("/port"))
            else {
                continue;
            };
            for endpoint in slice
                .list("/endpoints")
                .iter()
                .filter(|endpoint| *endpoint.at("/conditions/ready") != false)
            {
                let (address, target) = (
                    endpoint.text("/addresses/0"),
                    endpoint.text("/targetRef/name"),
                );
                let pod = self.pods(webhook).iter().find(|pod| {
                    pod.name() == target
                        || (target.is_empty() && pod.text("/status/podIP") == address)
                });
                replicas.extend(
                    seen.insert(if target.is_empty() { address } else { target })
                        .then_some(Replica { address, port, pod }),
                );
            }
        }
        Some(replicas)
    }

    pub fn row(&self, webhook: &Registration) -> Row {
        let restarts = |pods: &Vec<Value>| {
            pods.iter()
                .flat_map(|pod| pod.list("/status/containerStatuses"))
                .filter_map(|status| status["restartCount"].as_u64())
                .sum()
        };
        Row {
            webhook: webhook.name.clone(),
            configuration: webhook.configuration.clone(),
            webhook_type: webhook.webhook_type,
            failure_policy: webhook.policy(),
            timeout_seconds: webhook.timeout_seconds(),
            target: webhook.service().map_or_else(
                || webhook.url().unwrap_or_default().into(),
                |found| format!("{}:{}", found.service, found.port),
            ),
            ready: self.replicas(webhook).map(|replicas| replicas.len()),
            restarts: self
                .wiring(webhook)
                .and_then(|wiring| wiring.pods.as_ref())
                .map(restarts),
        }
    }
}

async fn read_wiring(cluster: &Cluster, name: &ObjectName) -> (Wiring, Report) {
    let (mut wiring, mut gaps) = (Wiring::default(), Report::default());
    wiring.service = gaps
        .read(
            &format!("the Service {name}"),
            cluster
                .get(kinds::SERVICES, &name.namespace, &name.name)
                .await,
        )
        .map(Option::unwrap_or_default);
    let Some(service) = wiring
        .service
        .as_ref()
        .filter(|service| !service.is_null() && service.at("/spec/type") != "ExternalName")
    else {
        return (wiring, gaps);
    };
    let by_service = format!("kubernetes.io/service-name={}", name.name);
    let pods = async {
        Some(
            cluster
                .list(
                    kinds::PODS,
                    &name.namespace,
                    &labels::service_query(service)?,
                )
                .await,
        )
    };
    let (slices, pods) = tokio::join!(
        cluster.list(kinds::ENDPOINT_SLICES, &name.namespace, &by_service),
        pods
    );
    wiring.slices = gaps.read(&format!("the endpoints of {name}"), slices);
    wiring.pods = pods.and_then(|pods| gaps.read(&format!("the pods of {name}"), pods));
    (wiring, gaps)
}
