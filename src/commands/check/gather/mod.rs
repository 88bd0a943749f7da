//! The first step, and the only one with I/O: reading the cluster, and trying each webhook.
//!
//! What is read later depends on what was seen earlier, and never on a finding.

mod aggregated_apis;
mod cadvisor;
mod handshakes;
mod harm;
mod manifests;
mod namespace;
mod objects;
mod probe;
mod service_proxy;
mod sidecar;
mod watch;

use anyhow::Result;
use indicatif::ProgressBar;

use super::CheckOptions;
use super::evidence::Evidence;
use crate::cluster::{ApiError, Cluster};
use crate::output::NotChecked;
use crate::util::text::printable;

/// Gathers all the evidence. It fails only if the apiserver cannot be reached at all, or if the
/// selector matches no webhook.
pub async fn gather(
    cluster: &Cluster,
    options: &CheckOptions,
    progress: &ProgressBar,
) -> Result<Evidence> {
    progress.set_message("reading the cluster");
    let mut evidence = objects::read(cluster, options.selector.as_ref()).await?;
    namespace::read_where_needed(cluster, &mut evidence).await;

    progress.set_message("shaking hands with each replica");
    observe(cluster, &mut evidence, progress).await;

    let objects = manifests::in_namespace(&options.objects, options.namespace.as_deref());
    manifests::read_writes(cluster, &objects, &mut evidence).await;
    if let Some(probe_options) = options.probe {
        let apiservers = probe::apiservers(cluster, &mut evidence).await;
        // One at a time, so that a slow webhook is not made to fail by our own load.
        for webhook in evidence.chosen.clone() {
            progress.set_message(format!("probing {}", printable(&webhook.name)));
            probe::probe(
                cluster,
                &apiservers,
                &webhook,
                &objects,
                probe_options,
                &mut evidence,
            )
            .await;
        }
    }
    harm::read(cluster, &mut evidence).await;
    evidence.sidecar_traffic = sidecar::read_traffic(cluster, &evidence).await;
    cadvisor::read_where_needed(cluster, &mut evidence).await;
    if evidence.lost_request.is_none() {
        evidence.lost_request = cluster.lost_request();
    }
    Ok(evidence)
}

/// Makes the observations that each take seconds, side by side.
async fn observe(cluster: &Cluster, evidence: &mut Evidence, progress: &ProgressBar) {
    let connections = async {
        let handshakes = handshakes::with_each_server(cluster, evidence, progress).await;
        let service_proxy = service_proxy::try_each(cluster, evidence, &handshakes).await;
        (handshakes, service_proxy)
    };
    let ((handshakes, service_proxy), recent_calls, histories, apis, readiness) = tokio::join!(
        connections,
        watch::calls(cluster, evidence),
        watch::configurations(cluster, evidence),
        aggregated_apis::read(cluster),
        sidecar::ask_readiness(cluster, evidence)
    );
    evidence.handshakes = handshakes;
    evidence.service_proxy_results = service_proxy;
    evidence.recent_calls = recent_calls;
    evidence.configuration_histories = histories;
    evidence.sidecar_readiness = readiness;
    let apis = if_read("aggregated APIs", apis, &mut evidence.not_checked);
    evidence.aggregated_apis = apis.unwrap_or_default();
    evidence.secret_certificates = handshakes::secrets_in_doubt(cluster, evidence).await;
}

/// What was read, or else `None` and an entry in `not_checked`. A refused list is not an empty one.
fn if_read<T>(
    what: &str,
    read: Result<T, ApiError>,
    not_checked: &mut Vec<NotChecked>,
) -> Option<T> {
    match read {
        Ok(value) => Some(value),
        Err(error) => {
            not_checked.push(error.left_unchecked(what));
            None
        }
    }
}
