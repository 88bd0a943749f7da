//! Calls to each server of a webhook that go round the apiserver.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::NotCalled;
use crate::admission::WebhookResponse;
use crate::cluster::{Cluster, HasMetadata};
use crate::commands::check::evidence::{DirectCall, DirectCalls, Evidence, is_slow};
use crate::net::Origin;
use crate::record::{Cause, Detail, Failure, TextPolicy};
use crate::tls::{ClientTls, Reloadable, Verification};
use crate::upstream::ReviewClient;
use crate::util::json::Fields;
use crate::util::units::millis;
use crate::webhooks::Registration;
use crate::webhooks::dry_run::DryRun;

/// The most pods of one webhook that are called.
const PODS_CALLED: usize = 10;
/// A call that fails after this long is not repeated.
const SLOW_FAILURE_MS: f64 = 1000.0;

/// A client that calls one server as the apiserver would.
pub struct DirectClient {
    /// `pod web-0`, or an address.
    pub server: String,
    client: ReviewClient,
}

impl DirectClient {
    pub async fn call(&self, review: &str) -> DirectCall {
        let start = Instant::now();
        let mut answer = self.client.send(review.to_owned().into()).await;
        let took_ms = millis(start.elapsed());
        if let Some(failure) = answer.as_ref().ok().and_then(failure_behind_our_proxy) {
            answer = Err(failure);
        }
        DirectCall {
            took_ms,
            verdict: self.client.judge(review.as_bytes(), answer.as_ref()),
        }
    }

    /// Sends the review of a dry run up to `count` times, and no more once a call has been slow.
    pub async fn repeat(
        &self,
        dry_run: &DryRun,
        webhook: &Registration,
        count: u32,
    ) -> DirectCalls {
        let mut calls = Vec::new();
        for _ in 0..count {
            let call = self.call(&dry_run.review(webhook.review_version())).await;
            let is_slow_failure = call.took_ms > SLOW_FAILURE_MS && call.verdict.cause.is_some();
            let is_last = is_slow_failure || is_slow(call.took_ms, webhook);
            calls.push(call);
            if is_last {
                break;
            }
        }
        DirectCalls {
            server: self.server.clone(),
            calls,
        }
    }
}

/// A client for each server of the webhook.
pub async fn clients(
    cluster: &Cluster,
    evidence: &Evidence,
    webhook: &Registration,
    text_policy: TextPolicy,
) -> Result<Vec<DirectClient>, NotCalled> {
    let destination = webhook
        .destination()
        .map_err(|error| NotCalled::because(error.to_string()))?;
    let roots = webhook
        .trust_roots()
        .map_err(|why| NotCalled::because(format!("its caBundle is not usable: {why}")))?;
    let server_name = destination.host.clone().try_into();
    let tls = ClientTls {
        server_name: server_name.map_err(|_| NotCalled::because("its name is not valid"))?,
        verification: Verification::Enforce(Reloadable::fixed(roots)),
        identity: None,
    };
    let host = destination.authority();
    let path = webhook.path();
    let timeout = Duration::from_secs(webhook.timeout_seconds);
    let webhook_type = Some(webhook.webhook_type);
    let mut clients = Vec::new();
    for (server, target) in targets(cluster, evidence, webhook).await? {
        let client = ReviewClient::new(
            target,
            Some(tls.clone()),
            &host,
            &path,
            timeout,
            webhook_type,
        );
        clients.push(DirectClient {
            server,
            client: client.with_text_policy(text_policy),
        });
    }
    Ok(clients)
}

/// The name of each server, and the address at which this machine reaches it.
async fn targets(
    cluster: &Cluster,
    evidence: &Evidence,
    webhook: &Registration,
) -> Result<Vec<(String, Origin)>, NotCalled> {
    if let Some(address) = evidence.external_address(webhook) {
        return match cluster.why_not_dial(&address).await {
            Some(why) => Err(NotCalled::because(why)),
            None => Ok(vec![(address.authority(), address)]),
        };
    }
    let endpoints = evidence.endpoints(webhook).unwrap_or_default();
    let pods = endpoints
        .iter()
        .filter_map(|endpoint| Some((endpoint.pod?, endpoint.port)));
    let mut targets = Vec::new();
    for (pod, port) in pods.take(PODS_CALLED) {
        // Tried first, so that a port-forward that cannot open is not taken for a failed call.
        if let Err(error) = cluster.port_forward(pod, port).await {
            return Err(NotCalled {
                is_forbidden: error.code == Some(403),
                reason: error.message,
            });
        }
        let target = cluster
            .forward_to_pod(pod, port)
            .map_err(|error| NotCalled::because(error.to_string()))?;
        targets.push((format!("pod {}", pod.name()), target));
    }
    if targets.is_empty() {
        return Err(NotCalled::because("it has no ready pod"));
    }
    Ok(targets)
}

/// What went wrong behind our proxy, if this is its 502. The `Status` has the cause in a field.
fn failure_behind_our_proxy(answer: &WebhookResponse) -> Option<Failure> {
    if answer.status != 502 {
        return None;
    }
    let status: Value = serde_json::from_slice(&answer.body).ok()?;
    let cause: Cause =
        serde_json::from_value(status.at("/details/causes/0/reason").clone()).ok()?;
    let message = status.text("/message");
    // The finding names the cause already.
    let said = message
        .split_once(&format!("{cause}: "))
        .map_or(message, |(_, rest)| rest);
    Some(cause.quoting(Detail::from("the proxy in front of it says: ").prose(said)))
}
