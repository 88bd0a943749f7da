//! Whether the apiserver can connect to a webhook's pods, seen by a GET through `services/proxy`.
//!
//! That takes the same tunnel and firewall as a call, and writes nothing. It goes to a pod's
//! address and not to the Service's, and verifies no certificate.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use http::Method;
use tokio::time::timeout;

use crate::cluster::{ApiError, Cluster, kinds};
use crate::commands::check::evidence::{
    Evidence, HandshakeKey, Handshakes, ReadyEndpoint, ServiceProxyResult,
};
use crate::explain::{CallErrorKind, Refusal, says_not_found};
use crate::record::Cause;
use crate::tls::{ClientTls, Reloadable, TrustRoots, Verification};
use crate::upstream::ReviewClient;
use crate::webhooks::handshake::HandshakeResult;
use crate::webhooks::{Registration, ServiceReference};

/// How many Service ports are tried at a time.
const AT_ONCE: usize = 32;
/// How long a GET may take, through the apiserver or directly.
const TIMEOUT: Duration = Duration::from_secs(3);
/// A path with no handler behind it, so that any server answers at once.
const PATH: &str = "/webhook-tap-check";

/// Tries each Service port whose pods all gave the same handshake. Where they differ, the result
/// would depend on the pod that the apiserver picks, and tell nothing of the route.
pub async fn try_each(
    cluster: &Cluster,
    evidence: &Evidence,
    handshakes: &Handshakes,
) -> BTreeMap<ServiceReference, ServiceProxyResult> {
    let mut webhooks = BTreeMap::new();
    for webhook in &evidence.chosen {
        if let Some(reference) = webhook.service()
            && do_pods_agree(evidence, webhook, handshakes)
        {
            webhooks.insert(reference, webhook);
        }
    }
    let try_one = async |(reference, webhook): (ServiceReference, &Registration)| {
        let result = get(cluster, evidence, webhook, &reference).await;
        (reference, result)
    };
    stream::iter(webhooks)
        .map(try_one)
        .buffer_unordered(AT_ONCE)
        .collect()
        .await
}

/// Whether the webhook's port is open on all its ready pods, or closed on all.
fn do_pods_agree(evidence: &Evidence, webhook: &Registration, handshakes: &Handshakes) -> bool {
    let Ok(destination) = webhook.destination() else {
        return false;
    };
    let endpoints = evidence.endpoints(webhook).unwrap_or_default();
    let handshake = |endpoint: &ReadyEndpoint<'_>| {
        handshakes.get(&HandshakeKey::of_pod(
            endpoint.pod?,
            endpoint.port,
            &destination.host,
        ))
    };
    let is_open = |endpoint: &ReadyEndpoint<'_>| {
        matches!(
            handshake(endpoint),
            Some(HandshakeResult::Completed(_) | HandshakeResult::UnsupportedByUs(..))
        )
    };
    let is_closed = |endpoint: &ReadyEndpoint<'_>| match handshake(endpoint) {
        Some(HandshakeResult::Failed(failure)) => failure.cause == Cause::ConnectRefused,
        _ => false,
    };
    !endpoints.is_empty() && (endpoints.iter().all(is_open) || endpoints.iter().all(is_closed))
}

async fn get(
    cluster: &Cluster,
    evidence: &Evidence,
    webhook: &Registration,
    reference: &ServiceReference,
) -> ServiceProxyResult {
    let ServiceReference { service, port } = reference;
    let collection = kinds::SERVICES.path(&service.namespace, "");
    let path = format!("{collection}/https:{}:{port}/proxy{PATH}", service.name);
    let once = cluster.without_retries();
    match timeout(TIMEOUT, once.send(Method::GET, &path, None)).await {
        Ok(Ok(_)) => ServiceProxyResult::Reached,
        Ok(Err(error)) => result_of_error(&error, &service.name),
        // A server that is too busy to answer anyone looks like a firewall.
        Err(_) => match call_each_pod(cluster, evidence, webhook).await {
            Some(()) => ServiceProxyResult::Failed(None),
            None => {
                ServiceProxyResult::Unknown("its pods answer neither the apiserver nor us".into())
            }
        },
    }
}

/// An error that is not the apiserver's own came from the pod, which was therefore reached.
fn result_of_error(error: &ApiError, service: &str) -> ServiceProxyResult {
    let has_gone = |kind, plural| says_not_found(&error.message, kind, plural, service);
    match error.refusal() {
        // The pod itself turned it away, for want of a client certificate.
        Refusal::ServiceUnreachable(call) if call.kind == CallErrorKind::TlsAlert => {
            ServiceProxyResult::Reached
        }
        Refusal::ServiceUnreachable(call) => ServiceProxyResult::Failed(Some(call.text.into())),
        Refusal::PermissionDenied {
            resource: "services/proxy",
            ..
        } => ServiceProxyResult::Unknown(
            "permission denied: grant the verb get on services/proxy".into(),
        ),
        Refusal::NoAnswer | Refusal::ServiceNotDialled => {
            ServiceProxyResult::Unknown(error.message.clone())
        }
        Refusal::NotFound
            if has_gone("Service", "services") || has_gone("Endpoints", "endpoints") =>
        {
            ServiceProxyResult::Unknown(error.message.clone())
        }
        _ => ServiceProxyResult::Reached,
    }
}

/// `None` unless every ready pod answers us, through a port-forward.
async fn call_each_pod(
    cluster: &Cluster,
    evidence: &Evidence,
    webhook: &Registration,
) -> Option<()> {
    let host = webhook.destination().ok()?.host;
    for endpoint in evidence.endpoints(webhook)? {
        // Any answer will do, so the certificate is not enforced and the roots do not matter.
        let tls = ClientTls {
            server_name: host.clone().try_into().ok()?,
            verification: Verification::Report(Reloadable::fixed(TrustRoots::system())),
            identity: None,
        };
        let target = cluster.forward_to_pod(endpoint.pod?, endpoint.port).ok()?;
        let client = ReviewClient::new(target, Some(tls), &host, PATH, TIMEOUT, None);
        client.send(Default::default()).await.ok()?;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_apiservers_own_dial_error_counts_against_the_route() {
        let forbidden = "services \"https:a:443\" is forbidden: User \"u\" cannot get resource \
             \"services/proxy\"";
        for (code, message, expected) in [
            (404, "404 page not found", "reached"),
            (404, "services \"a\" not found", "unknown"),
            (
                503,
                "error trying to reach service: remote error: tls: certificate required",
                "reached",
            ),
            (
                503,
                "error trying to reach service: No agent available",
                "No agent available",
            ),
            (
                503,
                "no endpoints available for service \"https:a:443\"",
                "unknown",
            ),
            (403, forbidden, "unknown"),
        ] {
            let error = ApiError {
                code: Some(code),
                message: message.into(),
            };
            let found = match result_of_error(&error, "a") {
                ServiceProxyResult::Reached => "reached".into(),
                ServiceProxyResult::Failed(error) => error.unwrap(),
                ServiceProxyResult::Unknown(_) => "unknown".into(),
            };
            assert_eq!(found, expected, "{message}");
        }
    }
}
