//! How long a call may take.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Proxy;
use super::observation::Observation;
use super::request_body::{Shared, State};
use crate::record::{Cause, Failure};
use crate::util::sync::lock;
use crate::util::units::show_duration;

/// A caller is slow while it sends less than this much in this time.
const SLOW_BYTES: u64 = 16 << 10;
const SLOW: Duration = Duration::from_secs(1);
/// No apiserver waits longer than 30 s, whatever timeout a caller states.
const LONGEST_REQUEST: Duration = Duration::from_secs(32);

/// The apiserver's clock started before ours, so this never cuts one of its calls short.
pub async fn runs_out(proxy: &Proxy, shared: &Shared, budget: Duration) -> Failure {
    let start = Instant::now();
    if lock(&shared.inbound).state == State::Open
        && let Some(failure) = Box::pin(while_request_arrives(proxy, shared, start, budget)).await
    {
        return failure;
    }
    sleep_until(start + budget).await;
    out_of_time(shared, budget)
}

async fn while_request_arrives(
    proxy: &Proxy,
    shared: &Shared,
    start: Instant,
    budget: Duration,
) -> Option<Failure> {
    let (evicted, mut slot, mut received) = (Arc::new(Notify::new()), None, 0);
    while start.elapsed() + SLOW < budget {
        let was_evicted = timeout_at(Instant::now() + SLOW, evicted.notified())
            .await
            .is_ok();
        let inbound = lock(&shared.inbound);
        let (is_open, starved) = (inbound.state == State::Open, inbound.starved);
        let is_slow = starved
            && inbound.received - std::mem::replace(&mut received, inbound.received) < SLOW_BYTES;
        drop(inbound);
        if !is_open {
            break;
        } else if was_evicted {
            let detail = "too many callers are slow to send their requests, and this one had been for the longest";
            return Some(Cause::Overloaded.because(detail));
        } else if starved && start.elapsed() >= LONGEST_REQUEST {
            return Some(out_of_time(shared, LONGEST_REQUEST));
        }
        let enter = || proxy.slow_senders.enter(Duration::ZERO, evicted.clone());
        slot = is_slow.then(|| slot.unwrap_or_else(enter));
    }
    None
}

fn out_of_time(shared: &Shared, budget: Duration) -> Failure {
    let progress = lock(&shared.progress).clone();
    let waiting_for = Observation::activity(&progress, &lock(&shared.inbound));
    let budget = show_duration(budget);
    progress.timeout_cause().because(format!(
        "the call's {budget} ran out while the proxy was still {waiting_for}"
    ))
}
