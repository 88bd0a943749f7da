//! The limit on calls in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::eviction::EvictionQueue;
use crate::record::{Cause, Failure};

/// The most calls that wait for a late answer. Past it, a hang-up is passed on at once.
const MAX_AWAITING_LATE_ANSWER: usize = 256;

/// The count of calls in flight, and the parts of it that slow callers may hold.
pub struct CallLimit {
    max: usize,
    in_flight: AtomicUsize,
    /// The calls whose request arrives too slowly.
    pub slow_senders: Arc<EvictionQueue>,
    /// The calls whose answer is not being taken.
    pub slow_receivers: Arc<EvictionQueue>,
    /// Calls whose caller has left. They are not in flight, since waiting for them only adds to a
    /// record, and must never make the proxy refuse a call.
    awaiting_late_answer: Arc<Semaphore>,
}

impl CallLimit {
    pub fn new(max: usize, max_waiting: usize) -> Self {
        Self {
            max,
            in_flight: AtomicUsize::new(0),
            slow_senders: EvictionQueue::new(
                (max / 4).min(max_waiting),
                "callers are slow to send their requests",
            ),
            slow_receivers: EvictionQueue::new(
                max.min(max_waiting) / 4,
                "callers are slow to take their answers",
            ),
            awaiting_late_answer: Arc::new(Semaphore::new(MAX_AWAITING_LATE_ANSWER)),
        }
    }

    /// Counts a call, and refuses it if it is one too many. Even so it counts until [`Self::end`].
    pub fn begin(&self) -> Result<(), Failure> {
        let others = self.in_flight.fetch_add(1, Relaxed);
        if others >= self.max {
            let detail = format!("the proxy already holds {others} calls, which is its limit");
            return Err(Cause::Overloaded.because(detail));
        }
        Ok(())
    }

    /// Stops counting a call. Returns how many were in flight, that one included.
    pub fn end(&self) -> usize {
        self.in_flight.fetch_sub(1, Relaxed)
    }

    /// A permit to wait for an answer after its caller has left, unless too many already do.
    pub fn late_answer_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.awaiting_late_answer.clone().try_acquire_owned().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_past_the_limit_is_refused_until_another_ends() {
        let limit = CallLimit::new(1, 8);
        assert!(limit.begin().is_ok());
        assert_eq!(limit.begin().unwrap_err().cause, Cause::Overloaded);
        assert_eq!([limit.end(), limit.end()], [2, 1]);
        assert!(limit.begin().is_ok());
    }
}
