//! Reading the objects that can explain why a webhook is down, or lacks its Service or `caBundle`.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use futures_util::stream::{self, StreamExt};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Event;
use serde_json::Value;

use super::if_read;
use crate::cluster::Cluster;
use crate::cluster::kinds::{self, Kind};
use crate::commands::check::evidence::{
    Evidence, InjectedSecret, NamespaceObjects, injected_certificate, injected_secret,
};
use crate::output::NotChecked;
use crate::util::json::Fields;
use crate::webhooks::workload;

/// How many namespaces are read at a time. Each takes six lists.
const NAMESPACES_AT_ONCE: usize = 4;
/// What may run a webhook.
const WORKLOADS: [Kind; 4] = [
    kinds::DEPLOYMENTS,
    kinds::STATEFUL_SETS,
    kinds::DAEMON_SETS,
    kinds::PODS,
];

pub async fn read_where_needed(cluster: &Cluster, evidence: &mut Evidence) {
    let mut namespaces = BTreeSet::new();
    let mut certificates = BTreeSet::new();
    let mut secrets = BTreeSet::new();
    for webhook in &evidence.chosen {
        let lacks_ca = webhook
            .client_config
            .ca_bundle_bytes()
            .trim_ascii()
            .is_empty();
        if lacks_ca && let Some(configuration) = evidence.configuration_of(webhook) {
            certificates.extend(injected_certificate(configuration));
            secrets.extend(injected_secret(configuration));
        }
        if lacks_ca || evidence.is_service_missing(webhook) || evidence.is_down(webhook) {
            namespaces.extend(
                webhook
                    .service()
                    .map(|reference| reference.service.namespace),
            );
        }
    }
    let reads = stream::iter(namespaces).map(async |name| (read(cluster, &name).await, name));
    let reads: Vec<_> = reads.buffered(NAMESPACES_AT_ONCE).collect().await;
    for ((objects, not_checked), namespace) in reads {
        evidence.not_checked.extend(not_checked);
        evidence.namespace_objects.insert(namespace, objects);
    }
    for name in secrets {
        if let Ok(secret) = cluster
            .get_json(kinds::SECRETS, &name.namespace, &name.name)
            .await
        {
            evidence
                .injected_secrets
                .insert(name, InjectedSecret::of(&secret));
        }
    }
    for name in certificates {
        let read = cluster.get_json(kinds::CERTIFICATES, &name.namespace, &name.name);
        if let Ok(certificate) = read.await {
            evidence.cert_manager_certificates.insert(name, certificate);
        }
    }
}

async fn read(cluster: &Cluster, namespace: &str) -> (NamespaceObjects, Vec<NotChecked>) {
    let list = |kind| cluster.list_json(kind, namespace, "");
    let events = Kind::of::<Event>().path(namespace, "");
    let warnings = format!("{events}?fieldSelector=type%3DWarning&limit=2000");
    let (workloads, warnings, jobs) = tokio::join!(
        try_join_all(WORKLOADS.map(list)),
        cluster.read::<Value>(&warnings),
        list(Kind::of::<Job>())
    );
    let mut not_checked = Vec::new();
    let workloads = if_read(
        &format!("the workloads in {namespace}"),
        workloads,
        &mut not_checked,
    );
    // Events and Jobs only add detail, so a role that lacks them still gives a complete check.
    if let Err(error) = &warnings {
        not_checked.push(NotChecked::new(
            format!("the events in {namespace}"),
            &error.message,
        ));
    }
    let objects = NamespaceObjects {
        workloads: workloads
            .map(|lists| lists.into_iter().flatten().filter(keeps_running).collect()),
        warning_events: warnings.unwrap_or_default().list("/items").to_vec(),
        jobs: jobs.ok(),
    };
    (objects, not_checked)
}

/// Whether a workload or a pod is meant to keep running, as a server is.
fn keeps_running(object: &Value) -> bool {
    workload::template(object).is_some()
        && object.text("/metadata/ownerReferences/0/kind") != "Job"
        && object.text("/status/phase") != "Succeeded"
}
