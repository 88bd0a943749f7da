//! Refusing a webhook whose TLS the proxy could not speak.

use anyhow::Result;

use super::cluster_state::ClusterState;
use super::options::AttachOptions;
use crate::cluster::Cluster;
use crate::webhooks::handshake::WebhookEndpoint;

/// Shakes hands with the webhook as the proxy would, before anything is changed. What cannot be
/// tried from this machine is left to the probe.
pub async fn require(
    cluster: &Cluster,
    state: &ClusterState,
    options: &AttachOptions,
) -> Result<()> {
    if options.replaces_upstream() {
        return Ok(());
    }
    let external = state.external_address();
    let endpoints: Vec<_> = match &external {
        Some(address) if options.local.is_some() => vec![WebhookEndpoint::Address(address)],
        // A pod may find another server at that address than this machine does.
        Some(_) => return Ok(()),
        None => state
            .backend
            .ready()
            .map(|(pod, port)| WebhookEndpoint::Pod(pod, port))
            .collect(),
    };
    let roots = state.webhook().client_config.trust_roots()?;
    let handshakes = cluster
        .require_fit(&endpoints, &state.destination.host, Some(&roots))
        .await?;
    for reason in handshakes.not_checked {
        tracing::debug!("only the probe will show whether the proxy can speak to it: {reason}");
    }
    Ok(())
}
