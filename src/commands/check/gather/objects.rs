//! Reading the webhooks, and the objects on the path to each.

use std::collections::BTreeSet;

use anyhow::Result;
use futures_util::stream::{self, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use serde_json::Value;

use super::if_read;
use crate::cluster::{Cluster, ObjectName, ServiceFields, kinds};
use crate::commands::check::evidence::{Evidence, NodeSummary, ServiceObjects};
use crate::output::NotChecked;
use crate::recovery::{self, may_gate};
use crate::session::undo_record::{UndoRecord, records_in};
use crate::util::json::{Fields, typed};
use crate::webhooks::{MetricsSnapshot, Registration, ResourcesAndNamespaces, WebhookSelector};

/// How many Services are read at a time, and half as many lists of NetworkPolicies.
const READS_AT_ONCE: usize = 24;
/// One page of nodes, so that a large cluster costs no more than a small one.
const SOME_NODES: &str = "/api/v1/nodes?limit=100";
/// One page of Services, for the same reason.
const SOME_SERVICES: &str = "/api/v1/services?limit=500";

/// The evidence that is in the cluster's objects.
pub async fn read(cluster: &Cluster, selector: Option<&WebhookSelector>) -> Result<Evidence> {
    let now = cluster.clock().await?;
    let clock_lead = Timestamp::now().duration_since(now);
    let (mutating, validating, crds, namespaces, metrics, discovery, nodes, services, version) = tokio::join!(
        cluster.configurations_of(kinds::MUTATING),
        cluster.configurations_of(kinds::VALIDATING),
        cluster.configurations_of(kinds::CRDS),
        cluster.list("", ""),
        cluster.metrics_snapshot(),
        cluster.discovery(),
        cluster.read::<Value>(SOME_NODES),
        cluster.read::<Value>(SOME_SERVICES),
        cluster.version(),
    );
    let apiserver_version = version.ok();
    crate::tls::follow_apiserver(apiserver_version);

    let mut not_checked = Vec::new();
    let mut configurations = Vec::new();
    for (what, list) in [
        ("mutating webhooks", mutating),
        ("validating webhooks", validating),
        ("conversion webhooks", crds),
    ] {
        configurations.extend(if_read(what, list, &mut not_checked).unwrap_or_default());
    }
    let registered = Registration::all_in(&configurations);
    let chosen = match selector.map(|selector| selector.choose(&registered)) {
        None => registered.clone(),
        // It may be among those that could not be listed.
        Some(Err(_)) if !not_checked.is_empty() => Vec::new(),
        Some(chosen) => chosen?,
    };
    let mut catalog = ResourcesAndNamespaces {
        namespaces: if_read("namespace selectors", namespaces, &mut not_checked),
        discovery: if_read(
            "rules against the resources that are served",
            discovery,
            &mut not_checked,
        ),
    };
    catalog.read_unserved_versions(cluster, &registered).await;
    let metrics = if_read(
        "failing open, from the apiserver's metrics",
        metrics,
        &mut not_checked,
    );
    not_checked.extend(
        metrics
            .as_ref()
            .and_then(MetricsSnapshot::note_on_disk_plugins),
    );
    let undo_records = records_in(&configurations).into_iter().flatten();
    let mut evidence = Evidence {
        now,
        clock_lead,
        apiserver_version,
        catalog,
        configurations,
        registered,
        chosen,
        has_selector: selector.is_some(),
        overdue_sessions: undo_records.filter(UndoRecord::is_overdue).collect(),
        // These two only add detail, so a role that lacks them still gives a complete check.
        nodes: nodes
            .unwrap_or_default()
            .list("/items")
            .iter()
            .map(summary)
            .collect(),
        other_services: typed(&services.unwrap_or_default()["items"]),
        metrics,
        not_checked,
        ..Evidence::default()
    };
    read_services(cluster, &mut evidence).await;
    read_namesakes(cluster, &mut evidence).await;
    read_for_deadlocks(cluster, &mut evidence).await;
    Ok(evidence)
}

pub fn summary(node: &Value) -> NodeSummary {
    let addresses = node.list("/status/addresses").iter();
    let mut conditions = node.list("/status/conditions").iter();
    NodeSummary {
        name: node.name().into(),
        addresses: addresses
            .map(|entry| entry.text("/address").into())
            .collect(),
        is_unready: conditions
            .any(|condition| condition["type"] == "Ready" && condition["status"] != "True"),
    }
}

/// Reads each chosen webhook's Service, and the NetworkPolicies of its namespace.
async fn read_services(cluster: &Cluster, evidence: &mut Evidence) {
    let references = evidence.chosen.iter().filter_map(Registration::service);
    let names: BTreeSet<ObjectName> = references.map(|reference| reference.service).collect();
    let namespaces: BTreeSet<&String> = names.iter().map(|name| &name.namespace).collect();
    let policies = stream::iter(namespaces)
        .map(async |namespace| (namespace.clone(), cluster.list(namespace, "").await));
    let services =
        stream::iter(&names).map(async |name| (name.clone(), read_service(cluster, name).await));
    let (policies, services): (Vec<_>, Vec<_>) = tokio::join!(
        policies.buffered(READS_AT_ONCE / 2).collect(),
        services.buffered(READS_AT_ONCE).collect()
    );
    for (namespace, list) in policies {
        let what = format!("NetworkPolicies in {namespace}");
        if let Some(list) = if_read(&what, list, &mut evidence.not_checked) {
            evidence.network_policies.insert(namespace, list);
        }
    }
    for (name, (objects, not_checked)) in services {
        evidence.not_checked.extend(not_checked);
        evidence.services.insert(name, objects);
    }
}

/// Looks in other namespaces for each Service that is missing.
async fn read_namesakes(cluster: &Cluster, evidence: &mut Evidence) {
    let missing = evidence
        .services
        .iter()
        .filter(|(_, objects)| objects.is_missing);
    let names: BTreeSet<_> = missing.map(|(name, _)| name.name.clone()).collect();
    for name in names.iter().take(READS_AT_ONCE) {
        let path = format!("/api/v1/services?fieldSelector=metadata.name%3D{name}");
        if let Ok(list) = cluster.read::<Value>(&path).await {
            evidence
                .other_services
                .retain(|service| service.metadata.name.as_ref() != Some(name));
            evidence
                .other_services
                .extend(typed::<Vec<Service>>(&list["items"]));
        }
    }
}

/// Reads what runs each webhook that may gate pods, if a chosen one is among those.
async fn read_for_deadlocks(cluster: &Cluster, evidence: &mut Evidence) {
    if !evidence.chosen.iter().any(may_gate) {
        return;
    }
    let gating = evidence
        .registered
        .iter()
        .filter(|webhook| may_gate(webhook));
    let mut names: BTreeSet<_> = gating
        .filter_map(|webhook| Some(webhook.service()?.service))
        .collect();
    let namespaces = names.iter().map(|name| name.namespace.clone()).collect();
    names.retain(|name| !evidence.services.contains_key(name));
    let services =
        stream::iter(names).map(async |name| (read_service(cluster, &name).await.0, name));
    let (services, workloads): (Vec<_>, _) = tokio::join!(
        services.buffered(READS_AT_ONCE).collect(),
        recovery::read::workloads(cluster, &namespaces)
    );
    evidence
        .services
        .extend(services.into_iter().map(|(objects, name)| (name, objects)));
    match workloads {
        Ok(workloads) => evidence.workloads = workloads,
        Err(error) => evidence.not_checked.push(NotChecked::new(
            "deadlocks over the network plugin's pods",
            error.message,
        )),
    }
}

async fn read_service(cluster: &Cluster, name: &ObjectName) -> (ServiceObjects, Vec<NotChecked>) {
    let mut not_checked = Vec::new();
    let read = cluster.get::<Service>(&name.namespace, &name.name).await;
    let mut objects = ServiceObjects {
        is_missing: matches!(read, Ok(None)),
        service: if_read(&format!("the Service {name}"), read, &mut not_checked).flatten(),
        ..ServiceObjects::default()
    };
    if let Some(service) = &objects.service
        && service.external_name().is_none()
    {
        let (slices, pods) = tokio::join!(cluster.slices_of(service), cluster.pods_of(service));
        objects.slices = if_read(
            &format!("the endpoints of {name}"),
            slices,
            &mut not_checked,
        );
        if service.pod_labels().is_some() {
            objects.pods = if_read(&format!("the pods of {name}"), pods, &mut not_checked);
        }
    }
    (objects, not_checked)
}
