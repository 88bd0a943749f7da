//! Emptying the apiserver's pool of connections to a webhook whose Service has been repointed.
//!
//! It looks a Service up only when it dials, so open connections go round the proxy. A temporary
//! webhook with the same type and `clientConfig` shares that pool, and Go closes the connection of
//! a call that is given up in flight.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::plan::Plan;
use super::records::Arrivals;
use super::temporary_webhook::{self, REQUEST_TIMEOUT, dry_run, webhook};
use crate::cluster::{ApiError, Cluster};
use crate::record::WebhookType;
use crate::session::guard::Guard;
use crate::webhooks::Registration;

/// Calls at once. Go keeps at most 25 idle connections.
const WIDTH: usize = 28;
/// Validating webhooks are called in parallel, so one dry run can hold several connections.
const VALIDATING_COPIES: usize = 7;
const ABORTED_ROUNDS: usize = 8;
const ATTEMPTS: usize = 4;
const MAX_DEADLINE: Duration = Duration::from_millis(900);
const MIN_DEADLINE: Duration = Duration::from_millis(1);
/// For a record to come out of a pod's log.
const RECORD_DELAY: Duration = Duration::from_secs(1);

/// Returns whether the calls of every chosen webhook were then seen to arrive.
#[tracing::instrument(skip_all)]
pub async fn redial(guard: &Guard, plan: &Plan, arrivals: &Arrivals) -> Result<bool> {
    let cluster = &guard.cluster;
    // As they are now, since an owner may have changed the path or the bundle.
    let mut pools = cluster.webhooks(None).await?;
    pools.retain(|webhook| plan.situation.is_chosen(webhook));
    pools.dedup_by(|a, b| (a.webhook_type, &a.client_config) == (b.webhook_type, &b.client_config));
    let mut has_moved = !pools.is_empty();
    for (number, shared) in pools.iter().enumerate() {
        let (kind, name, case) = (
            shared.kind(),
            plan.redial_name(),
            format!("redial-{number}"),
        );
        temporary_webhook::register(guard, kind, &name, sharing_webhooks(plan, shared, &case))
            .await?;
        has_moved &= empty_pool(cluster, plan, shared, &case, arrivals).await;
        cluster.delete(&kind.path("", &name)).await?;
    }
    Ok(has_moved)
}

fn copies(shared: &Registration) -> usize {
    match shared.webhook_type {
        WebhookType::Validating => VALIDATING_COPIES,
        _ => 1,
    }
}

fn sharing_webhooks(plan: &Plan, shared: &Registration, case: &str) -> Vec<Value> {
    let config = json!(shared.client_config);
    let copy = |number| {
        let mut copy = webhook(plan, &format!("redial-{number}"), &config, &[case]);
        copy["timeoutSeconds"] = call_timeout(plan).into();
        copy
    };
    let mut webhooks: Vec<Value> = (0..copies(shared)).map(copy).collect();
    if shared.webhook_type == WebhookType::Mutating {
        // It fails inside the apiserver, so that no other webhook sees these objects.
        let absent = json!({"service": {"namespace": plan.namespace, "name": format!("{}-absent", plan.name())}});
        webhooks.push(webhook(plan, "end", &absent, &[case]));
    }
    webhooks
}

/// By this timeout the proxy's records of these calls differ from those of the cluster's own
/// webhooks, which may be asked about the same dry runs, and from those that are given up early.
pub fn call_timeout(plan: &Plan) -> u64 {
    let is_taken = plan
        .way
        .routed
        .iter()
        .any(|webhook| webhook.timeout_seconds == 2);
    if is_taken { 3 } else { 2 }
}

async fn empty_pool(
    cluster: &Cluster,
    plan: &Plan,
    shared: &Registration,
    case: &str,
    arrivals: &Arrivals,
) -> bool {
    let requests = WIDTH / copies(shared);
    let round = async |timeout: &dyn Fn() -> Duration| {
        let begun = Instant::now();
        let results =
            join_all((0..requests).map(|_| dry_run(cluster, plan, case, timeout()))).await;
        let is_aborted = |error: &&ApiError| {
            error.code == Some(504) || error.message.contains("deadline exceeded")
        };
        let errors = results.iter().filter_map(|result| result.as_ref().err());
        (begun.elapsed(), errors.filter(is_aborted).count())
    };
    // Too long at first, since it holds the way to the apiserver and back.
    let (mut took, timed_out) = round(&|| REQUEST_TIMEOUT).await;
    if timed_out == requests {
        // A webhook that hangs keeps no connection open.
        return true;
    }
    for _ in 0..ATTEMPTS {
        for _ in 0..ABORTED_ROUNDS {
            let (_, aborted) = round(&|| {
                took.mul_f64(fastrand::f64())
                    .clamp(MIN_DEADLINE, MAX_DEADLINE)
            })
            .await;
            // Deadlines are best spread over the time in which the apiserver works on a request.
            took = took.mul_f64(if aborted * 4 > requests * 3 { 1.5 } else { 0.6 });
        }
        let expected = arrivals.probes.load(Relaxed) + WIDTH as u64;
        round(&|| REQUEST_TIMEOUT).await;
        let (sent, missing) = (Instant::now(), || {
            expected.saturating_sub(arrivals.probes.load(Relaxed))
        });
        while missing() > 0 && sent.elapsed() < RECORD_DELAY {
            sleep(RECORD_DELAY / 20).await;
        }
        tracing::debug!("{} of {WIDTH} calls went round the proxy", missing());
        if missing() == 0 {
            return true;
        }
    }
    false
}
