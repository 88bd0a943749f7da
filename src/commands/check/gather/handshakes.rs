//! A TLS handshake with each server of each webhook, to see what it serves.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use futures_util::stream::{self, StreamExt};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::Pod;

use crate::cluster::Cluster;
use crate::commands::check::evidence::{Evidence, HandshakeKey, Handshakes, SecretCertificate};
use crate::net::Origin;
use crate::webhooks::handshake::{HandshakeResult, REPLICAS_TRIED, WebhookEndpoint};
use crate::webhooks::serving_certificate::stored_certificate;
use crate::webhooks::{Registration, ServiceReference};

/// How many handshakes are made at a time.
const HANDSHAKES_AT_ONCE: usize = 64;
/// How many Secrets are looked for at a time.
const SECRETS_AT_ONCE: usize = 8;

#[tracing::instrument(skip_all)]
pub async fn with_each_server(
    cluster: &Cluster,
    evidence: &Evidence,
    progress: &ProgressBar,
) -> Handshakes {
    let servers = servers(evidence);
    progress.set_length(servers.len() as u64);
    let shake_hands = async |(key, pod): (HandshakeKey, Option<&Pod>)| {
        let address = Origin {
            tls: true,
            host: key.server.clone(),
            port: key.port,
        };
        let server = match pod {
            Some(pod) => WebhookEndpoint::Pod(pod, key.port),
            None => WebhookEndpoint::Address(&address),
        };
        let version = evidence.apiserver_version;
        let result = cluster
            .tls_handshake(server, &key.server_name, version)
            .await;
        progress.inc(1);
        (key, result)
    };
    stream::iter(servers)
        .map(shake_hands)
        .buffer_unordered(HANDSHAKES_AT_ONCE)
        .collect()
        .await
}

/// Each handshake to make, with the pod unless it is with a host outside the cluster.
fn servers(evidence: &Evidence) -> HashMap<HandshakeKey, Option<&Pod>> {
    let mut servers = HashMap::new();
    for webhook in &evidence.chosen {
        let Ok(Origin { host, .. }) = webhook.destination() else {
            continue;
        };
        if let Some(address) = evidence.external_address(webhook) {
            servers.insert(HandshakeKey::of_address(&address, &host), None);
        }
        let endpoints = evidence.endpoints(webhook).unwrap_or_default();
        for endpoint in endpoints.iter().take(REPLICAS_TRIED) {
            if let Some(pod) = endpoint.pod {
                servers.insert(HandshakeKey::of_pod(pod, endpoint.port, &host), Some(pod));
            }
        }
    }
    servers
}

/// Reads a webhook's Secret only where that can tell something.
pub async fn secrets_in_doubt(
    cluster: &Cluster,
    evidence: &Evidence,
) -> BTreeMap<ServiceReference, SecretCertificate> {
    let in_doubt = evidence
        .chosen
        .iter()
        .filter(|webhook| is_in_doubt(evidence, webhook));
    let references: BTreeSet<_> = in_doubt.filter_map(Registration::service).collect();
    let read =
        async |reference: ServiceReference| match stored_certificate(cluster, &reference).await {
            Ok((secret, identity)) => Some((reference, SecretCertificate { secret, identity })),
            Err(why) => {
                tracing::debug!("no Secret to compare with: {why:#}");
                None
            }
        };
    let reads = stream::iter(references).map(read).buffered(SECRETS_AT_ONCE);
    reads
        .collect::<Vec<_>>()
        .await
        .into_iter()
        .flatten()
        .collect()
}

/// Whether a served certificate fails or soon will, or one that was asked about could not be seen.
fn is_in_doubt(evidence: &Evidence, webhook: &Registration) -> bool {
    let (Ok(roots), Ok(Origin { host, .. })) = (webhook.trust_roots(), webhook.destination())
    else {
        return false;
    };
    // With no caBundle, the fault is not in the Secret.
    if roots.is_system() {
        return false;
    }
    evidence
        .handshakes(webhook)
        .iter()
        .any(|server| match server.result {
            Some(
                HandshakeResult::Completed(served)
                | HandshakeResult::UnsupportedByUs(_, Some(served)),
            ) => {
                let verdict = roots.verify_server(&served.chain(), &host, evidence.now);
                verdict.is_err() || served.overdue_from <= evidence.now
            }
            Some(HandshakeResult::NotTried { .. }) => evidence.has_selector,
            _ => false,
        })
}
