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

use super::plan::AttachPlan;
use super::records::{RECORD_DELAY, RecordCounts};
use super::temporary_webhook::{self, REQUEST_TIMEOUT, dry_run};
use crate::cluster::{ApiError, Cluster, Polling};
use crate::record::WebhookType;
use crate::session::guard::SessionGuard;
use crate::webhooks::Registration;

/// How many calls are made at once. Go keeps at most 25 idle connections.
const CALLS_AT_ONCE: usize = 28;
/// How many temporary validating webhooks share the pool. They are called in parallel, so one dry
/// run holds several connections.
const VALIDATING_WEBHOOKS: usize = 7;
/// How many rounds of calls are given up in flight before the result is checked.
const ABORTED_ROUNDS: usize = 8;
/// How often that is done for one pool.
const ATTEMPTS: usize = 4;
/// The bounds of the timeout of a dry run that is to be given up.
const MAX_DEADLINE: Duration = Duration::from_millis(900);
const MIN_DEADLINE: Duration = Duration::from_millis(1);
/// How the records of a round of calls are waited for.
const RECORD_POLLING: Polling = Polling::new(Duration::from_millis(50), RECORD_DELAY);

/// Closes the apiserver's connections to the chosen webhooks. Returns whether the calls of each
/// were then seen to arrive at the proxy.
#[tracing::instrument(skip_all)]
pub async fn redial(
    guard: &SessionGuard,
    plan: &AttachPlan,
    counts: &RecordCounts,
) -> Result<bool> {
    let cluster = &guard.cluster;
    // They are read again, since an owner may have changed the path or the bundle.
    let mut pools = cluster.webhooks(None).await?;
    pools.retain(|webhook| plan.state.is_chosen(webhook));
    pools.dedup_by(|a, b| (a.webhook_type, &a.client_config) == (b.webhook_type, &b.client_config));
    let mut has_moved = !pools.is_empty();
    for (number, shared) in pools.iter().enumerate() {
        let kind = shared.kind();
        let name = plan.redial_name();
        let case = format!("redial-{number}");
        temporary_webhook::register(guard, kind, &name, sharing_webhooks(plan, shared, &case))
            .await?;
        has_moved &= empty_pool(cluster, plan, shared, &case, counts).await;
        cluster.delete(&kind.path("", &name)).await?;
    }
    Ok(has_moved)
}

fn webhook_count(shared: &Registration) -> usize {
    match shared.webhook_type {
        WebhookType::Validating => VALIDATING_WEBHOOKS,
        _ => 1,
    }
}

/// The temporary webhooks that share the connection pool of `shared`.
fn sharing_webhooks(plan: &AttachPlan, shared: &Registration, case: &str) -> Vec<Value> {
    let config = json!(shared.client_config);
    let copy = |number| {
        let mut copy =
            temporary_webhook::entry(plan, &format!("redial-{number}"), &config, &[case]);
        copy["timeoutSeconds"] = call_timeout_seconds(plan).into();
        copy
    };
    let mut webhooks: Vec<Value> = (0..webhook_count(shared)).map(copy).collect();
    if shared.webhook_type == WebhookType::Mutating {
        // It fails inside the apiserver, so that no other webhook sees these objects.
        let name = format!("{}-absent", plan.name());
        let absent = json!({"service": {"namespace": plan.namespace, "name": name}});
        webhooks.push(temporary_webhook::entry(plan, "end", &absent, &[case]));
    }
    webhooks
}

/// The `timeoutSeconds` of the temporary webhooks. It tells the proxy's records of their calls from
/// those of the cluster's own webhooks, which may be asked about the same dry runs, and from those
/// that are given up early.
pub fn call_timeout_seconds(plan: &AttachPlan) -> u64 {
    let is_taken = plan
        .redirect
        .routed
        .iter()
        .any(|webhook| webhook.timeout_seconds == 2);
    if is_taken { 3 } else { 2 }
}

/// Returns whether a whole round of calls arrived at the proxy in the end.
async fn empty_pool(
    cluster: &Cluster,
    plan: &AttachPlan,
    shared: &Registration,
    case: &str,
    counts: &RecordCounts,
) -> bool {
    let requests = CALLS_AT_ONCE / webhook_count(shared);
    let round = async |timeout: &dyn Fn() -> Duration| {
        let begun = Instant::now();
        let results =
            join_all((0..requests).map(|_| dry_run(cluster, plan, case, timeout()))).await;
        let is_aborted =
            |error: &&ApiError| error.code == Some(504) || error.refusal().is_timeout();
        let errors = results.iter().filter_map(|result| result.as_ref().err());
        (begun.elapsed(), errors.filter(is_aborted).count())
    };
    // This estimate is too long at first, since it includes the way to the apiserver and back.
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
        let expected = counts.redial_calls.load(Relaxed) + CALLS_AT_ONCE as u64;
        round(&|| REQUEST_TIMEOUT).await;
        let missing = || expected.saturating_sub(counts.redial_calls.load(Relaxed));
        RECORD_POLLING.until(async || missing() == 0).await;
        tracing::debug!(
            "{} of {CALLS_AT_ONCE} calls went round the proxy",
            missing()
        );
        if missing() == 0 {
            return true;
        }
    }
    false
}
