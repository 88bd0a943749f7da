//! Asking a workload's running pods what its manifests cannot tell: the certificate that they
//! serve, whether they want one from callers, and whether a spare port is open.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::route::{self, PortRoute};
use crate::cluster::{ApiError, Cluster, HasMetadata, labels};
use crate::commands::inject::InjectOptions;
use crate::commands::inject::plan::{LiveFacts, listener, ports};
use crate::pods::PodFields;
use crate::tls::KeyMatch;
use crate::util::json::{Fields, typed};
use crate::webhooks::handshake::WebhookEndpoint;
use crate::webhooks::serving_certificate::{KeySources, locate_key};
use crate::webhooks::workload::{IndexedObjects, WebhookWorkload};

/// The pods of a Deployment, StatefulSet or DaemonSet, without those that have ended.
pub async fn pods_of(cluster: &Cluster, workload: &Value) -> Result<Vec<Pod>, ApiError> {
    let selector = labels::parse(typed(workload.at("/spec/selector"))).to_string();
    let mut pods: Vec<Pod> = cluster.list(workload.namespace(), &selector).await?;
    pods.retain(|pod| !matches!(pod.phase(), "Succeeded" | "Failed"));
    Ok(pods)
}

/// It is an error if the proxy could not speak to the webhook. What cannot be looked at is added to
/// `not_checked`, and is left to the sidecar's readiness.
pub async fn inspect(
    cluster: &Cluster,
    objects: IndexedObjects<'_>,
    workload: &WebhookWorkload,
    options: &InjectOptions,
    not_checked: &mut Vec<String>,
) -> Result<LiveFacts> {
    let title = workload.object.title();
    let mut skip = |reason: &str| {
        not_checked.push(format!(
            "not checked that the sidecar can speak TLS to {title}: {reason}"
        ));
    };
    let mut facts = LiveFacts::default();
    let mut ready = Vec::new();
    let mut served = Vec::new();
    match pods_of(cluster, &workload.object).await {
        Ok(pods) => {
            ready.extend(
                pods.into_iter()
                    .filter(|pod| pod.is_ready() && !pod.is_terminating()),
            );
            let endpoints: Vec<_> = ready
                .iter()
                .map(|pod| WebhookEndpoint::Pod(pod, workload.port))
                .collect();
            let name = workload.server_name().unwrap_or("127.0.0.1".into());
            let handshakes = cluster.require_fit(&endpoints, &name, None).await?;
            handshakes
                .not_checked
                .iter()
                .for_each(|reason| skip(reason));
            if handshakes.needs_client_certificate || !handshakes.served.is_empty() {
                facts.wants_client_certificate = Some(handshakes.needs_client_certificate);
            }
            served = handshakes.served;
        }
        Err(error) => skip(&error.message),
    }
    if !ready.is_empty() {
        facts.pods = Some(ready.len() as u64);
    }

    let hints = &options.key_hints;
    let located = locate_key(cluster, objects, workload, hints, served.first()).await?;
    let has_hints = hints.secret.is_some() || hints.volume.is_some() || !hints.files.is_empty();
    if !has_hints && let Some(key) = located {
        facts.keys = Some(KeySources::of_secret(
            workload,
            key.secret,
            key.found == KeyMatch::CaKey,
        ));
    }

    if options.port.is_none()
        && options.move_listener.is_none()
        && listener::find_move(workload, None).is_err()
    {
        let spare = ports::spare_port(workload, options)?;
        match route::probe(cluster, &ready, spare).await {
            PortRoute::Open => facts.proven_port = Some(spare),
            PortRoute::Blocked(why) | PortRoute::Unknown(why) => {
                tracing::info!("the sidecar does not take the new port {spare}: {why}");
            }
        }
    }
    Ok(facts)
}
