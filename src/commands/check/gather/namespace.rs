//! The objects around a webhook that can explain its fault.

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Service};
use serde_json::Value;

use super::report::Report;
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::{Cluster, Object};
use crate::util::json::Fields;
use crate::webhooks::workload;

const WORKLOADS: [Kind; 3] = [kinds::DEPLOYMENTS, kinds::STATEFUL_SETS, kinds::DAEMON_SETS];
/// One page each, so that a large cluster costs no more than a small one.
const NODES: &str = "/api/v1/nodes?limit=100";
const SERVICES: &str = "/api/v1/services?limit=500";

/// What is in a namespace. It is read only for a webhook that is in trouble.
#[derive(Default)]
pub struct Surroundings {
    /// Deployments, StatefulSets and DaemonSets, then pods. `None` unless all could be read.
    pub workloads: Option<Vec<Value>>,
    pub warnings: Vec<Value>,
    pub jobs: Option<Vec<Value>>,
}

/// Others that could answer in a webhook's place. Either list may be incomplete.
#[derive(Default)]
pub struct Neighbours {
    pub nodes: Vec<Node>,
    pub services: Vec<Service>,
}

pub struct Node {
    pub name: String,
    pub addresses: Vec<String>,
    pub is_unready: bool,
}

impl Surroundings {
    pub async fn read(cluster: &Cluster, namespace: &str) -> (Self, Report) {
        let list = |kind| cluster.list_json(kind, namespace, "");
        let workloads = futures_util::future::try_join_all(
            WORKLOADS.into_iter().chain([kinds::PODS]).map(list),
        );
        let events = Kind::of::<Event>().path(namespace, "");
        let events = format!("{events}?fieldSelector=type%3DWarning&limit=2000");
        let (workloads, events, jobs) = tokio::join!(
            workloads,
            cluster.read::<Value>(&events),
            list(Kind::of::<Job>())
        );
        let mut gaps = Report::default();
        let workloads = gaps.read(&format!("the workloads in {namespace}"), workloads);
        let runs_for_good = |object: &Value| {
            let is_a_jobs = object.text("/metadata/ownerReferences/0/kind") == "Job";
            workload::template(object).is_some()
                && !is_a_jobs
                && object.text("/status/phase") != "Succeeded"
        };
        // These two only add detail, so a role that lacks them still gives a complete check.
        let events = events.inspect_err(|error| {
            gaps.skip(format!("the events in {namespace}"), &error.message, false)
        });
        let found = Self {
            workloads: workloads
                .map(|lists| lists.into_iter().flatten().filter(runs_for_good).collect()),
            warnings: events.unwrap_or_default().list("/items").to_vec(),
            jobs: jobs.ok(),
        };
        (found, gaps)
    }

    pub fn latest_warning(&self, is_wanted: impl Fn(&Value) -> bool) -> Option<&Value> {
        let time = |event: &Value| {
            let times = ["/lastTimestamp", "/eventTime", "/series/lastObservedTime"];
            times.map(|at| event.text(at).to_owned()).into_iter().max()
        };
        self.warnings
            .iter()
            .filter(|event| is_wanted(event))
            .max_by_key(|event| time(event))
    }
}

impl Neighbours {
    pub async fn read(cluster: &Cluster) -> Self {
        let (nodes, services) = tokio::join!(
            cluster.read::<Value>(NODES),
            cluster.read::<Value>(SERVICES)
        );
        let node = |node: &Value| Node {
            name: node.name().into(),
            addresses: node
                .list("/status/addresses")
                .iter()
                .map(|entry| entry.text("/address").into())
                .collect(),
            is_unready: node
                .list("/status/conditions")
                .iter()
                .any(|condition| condition["type"] == "Ready" && condition["status"] != "True"),
        };
        Self {
            nodes: nodes
                .unwrap_or_default()
                .list("/items")
                .iter()
                .map(node)
                .collect(),
            services: crate::util::json::typed(&services.unwrap_or_default()["items"]),
        }
    }

    pub fn service(&self, namespace: &str, name: &str) -> Option<&Service> {
        let mut services = self.services.iter();
        services.find(|service| service.namespace() == namespace && service.name() == name)
    }
}
