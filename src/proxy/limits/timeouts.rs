//! How long the proxy waits for a caller, and how long a call may take.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use super::calls::CallLimit;
use super::frames::StreamBacklog;
use crate::proxy::request_body::{BodyState, CallState};
use crate::record::{Cause, Failure};
use crate::util::sync::lock;
use crate::util::units::show_duration;

/// The time for a caller's TLS handshake. Go gives up on one after 10 s.
pub const HANDSHAKE: Duration = Duration::from_secs(11);
/// The time for sending a request's head, and for taking an answer. No apiserver waits longer.
pub const STALL: Duration = Duration::from_secs(30);
/// The time for sending a request's body, whatever timeout the caller states.
const REQUEST_BODY: Duration = Duration::from_secs(32);
/// The time for a call that states no timeout. It is twice what the apiserver would wait.
pub const DEFAULT_CALL: Duration = Duration::from_secs(60);
/// How long a connection may idle. The apiserver closes one after 90 s, and closing first would
/// race with its next call.
pub const IDLE: Duration = Duration::from_secs(120);
/// The time for connecting a port that is passed through, and for its first byte either way.
pub const FIRST_BYTE: Duration = Duration::from_secs(30);
/// The time for the calls in flight at shutdown. Whatever still runs after it is not a review.
pub const SHUTDOWN: Duration = Duration::from_secs(32);

/// A caller is slow once it has taken nothing, or sent under [`SLOW_BYTES`], for this long.
pub const SLOW: Duration = Duration::from_secs(1);
/// The least that a caller must send in the time of [`SLOW`] not to count as slow.
const SLOW_BYTES: u64 = 16 << 10;

/// Ends when the call is out of time, or is evicted for sending too slowly. The apiserver's clock
/// started before ours, so this never cuts one of its calls short.
pub async fn call_deadline(calls: &CallLimit, call: &CallState, budget: Duration) -> Failure {
    let start = Instant::now();
    let is_arriving = lock(&call.request).state == BodyState::Open;
    // It is boxed so that it does not enlarge the future of every call.
    if is_arriving && let Err(failure) = Box::pin(watch_request(calls, call, start, budget)).await {
        return failure;
    }
    sleep_until(start + budget).await;
    timed_out(call, budget)
}

/// Checks a request once a second until it has arrived, or until the budget is nearly spent.
async fn watch_request(
    calls: &CallLimit,
    call: &CallState,
    start: Instant,
    budget: Duration,
) -> Result<(), Failure> {
    let evicted = Arc::new(Notify::new());
    let mut slot = None;
    let mut received_before = 0;
    while start.elapsed() + SLOW < budget {
        let was_evicted = timeout(SLOW, evicted.notified()).await.is_ok();
        let request = lock(&call.request);
        if request.state != BodyState::Open {
            break;
        }
        if was_evicted {
            return Err(Cause::Overloaded.because(
                "too many callers are slow to send their requests, \
                 and this one had been for the longest",
            ));
        }
        let received = request.received;
        let progress = received - std::mem::replace(&mut received_before, received);
        if progress == 0
            && request
                .frames
                .as_ref()
                .is_some_and(StreamBacklog::blocks_connection)
        {
            return Err(Cause::Overloaded.because(
                "the request comes in HTTP/2 frames that the proxy has no memory to hold, \
                 and the other calls on its connection were waiting behind it",
            ));
        }
        // A request that the webhook is slow to take is not the caller's fault.
        if !request.is_waiting_for_caller {
            slot = None;
            continue;
        }
        drop(request);
        if start.elapsed() >= REQUEST_BODY {
            return Err(timed_out(call, REQUEST_BODY));
        }
        if progress >= SLOW_BYTES {
            slot = None;
        } else if slot.is_none() {
            slot = Some(calls.slow_senders.add(Duration::ZERO, evicted.clone()));
        }
    }
    Ok(())
}

fn timed_out(call: &CallState, limit: Duration) -> Failure {
    let progress = lock(&call.progress).clone();
    let activity = lock(&call.request).describe_activity(&progress);
    let limit = show_duration(limit);
    progress.timeout_cause().because(format!(
        "the call's {limit} ran out while the proxy was still {activity}"
    ))
}
