//! Refusing a webhook whose TLS the proxy could not speak.

use super::options::Options;
use super::cluster_state::Situation;
use crate::cluster::Cluster;
use crate::net::target::Target;
use crate::record::Cause;
use crate::tls::Bundle;
use crate::webhooks::handshake::Server;
use crate::webhooks::proxy_fit::{Unable, Unfit};

/// Before anything is changed. What cannot be tried from here is left to the probe.
pub async fn require(
    cluster: &Cluster,
    situation: &Situation,
    options: &Options,
) -> Result<(), Unfit> {
    let (backend, destination) = (&situation.backend, &situation.destination);
    let outside = match (&situation.reference, backend.external_name()) {
        (None, _) => Some(destination.clone()),
        (_, host) => host.map(|host| Target {
            host: host.into(),
            ..destination.clone()
        }),
    };
    let servers = match (&options.local, &outside) {
        (Some(local), _) if local.upstream.is_some() => return Ok(()),
        (Some(_), Some(target)) => vec![Server::Address(target)],
        // A pod may find another server at that address than this machine does.
        (None, Some(_)) => return Ok(()),
        (_, None) => backend
            .ready()
            .map(|(pod, port)| Server::Pod(pod, port))
            .collect::<Vec<_>>(),
    };
    let bundle = Bundle::from_pem(&situation.chosen[0].client_config.bundle());
    let bundle = bundle.unwrap_or_else(|_| Bundle::system());
    let fit = cluster.require_fit(&servers, &destination.host, Some(&bundle));
    for reason in fit.await? {
        tracing::debug!("only the probe will show whether the proxy can speak to it: {reason}");
    }
    Ok(())
}

/// If the proxy's answer to the probe says that it cannot speak to the webhook.
pub fn in_probe(error: &str) -> Option<Unfit> {
    let said = |cause: Cause| {
        let (_, rest) = error.split_once(&format!("webhook-tap: {cause}: "))?;
        Some(cause.because(rest.split(" (trace ").next()?))
    };
    Some(Unfit {
        unable: Unable::Speak,
        place: "the webhook".into(),
        failure: said(Cause::TlsIncompatible).or_else(|| said(Cause::CertInvalid))?,
    })
}
