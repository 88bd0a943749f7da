//! A bounded queue of callers that keep the proxy waiting. When it is full, the one that has been
//! overdue for the longest is evicted.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::util::sync::lock;

/// One pause of the accept loop while the queue is full.
const TICK: Duration = Duration::from_millis(5);
/// How many times slower than real time the queue's clock runs between ticks.
const SLOWDOWN: u32 = 5;
/// The least time between two warnings of evictions.
const WARNING_PAUSE: Duration = Duration::from_secs(60);

/// The callers of one kind that the proxy is waiting for, in the order in which they are evicted.
pub struct EvictionQueue {
    capacity: usize,
    /// Who is in it, as the end of a sentence that starts with their number.
    description: &'static str,
    created: Instant,
    state: Mutex<EvictionState>,
}

/// The part of an [`EvictionQueue`] that changes.
#[derive(Default)]
struct EvictionState {
    /// The signal with which each caller is evicted.
    callers: BTreeMap<EvictionOrder, Arc<Notify>>,
    next_id: u64,
    /// The sum of all ticks so far.
    ticks: Duration,
    last_warning: Option<Instant>,
}

/// The key by which callers are sorted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EvictionOrder {
    /// When the caller may be evicted, by the queue's clock.
    overdue_at: Duration,
    id: u64,
}

/// One caller's entry in an [`EvictionQueue`]. Dropping it takes the caller out.
pub struct EvictionSlot {
    queue: Arc<EvictionQueue>,
    order: EvictionOrder,
}

impl EvictionQueue {
    pub fn new(capacity: usize, description: &'static str) -> Arc<Self> {
        Arc::new(Self {
            capacity: capacity.max(1),
            description,
            created: Instant::now(),
            state: Mutex::default(),
        })
    }

    /// Adds a caller that is safe for `grace`. After that, `evicted` is signalled if it has to go.
    pub fn add(self: &Arc<Self>, grace: Duration, evicted: Arc<Notify>) -> EvictionSlot {
        let mut state = lock(&self.state);
        if self.is_full(&state) && self.has_overdue(&state) {
            self.evict_first(&mut state);
        }
        let order = EvictionOrder {
            overdue_at: self.clock(&state) + grace,
            id: state.next_id,
        };
        state.next_id += 1;
        state.callers.insert(order, evicted);
        EvictionSlot {
            queue: self.clone(),
            order,
        }
    }

    /// Waits until the queue has room, or a caller in it is overdue.
    pub async fn wait_for_room(&self) {
        while self.is_full(&lock(&self.state)) {
            if self.has_overdue(&lock(&self.state)) {
                // This lets the caller that was evicted last close, before the next takes a file.
                return tokio::task::yield_now().await;
            }
            tokio::time::sleep(TICK).await;
            lock(&self.state).ticks += TICK;
        }
    }

    /// The time by which grace runs out. It mostly counts ticks, which take longer when the proxy
    /// is short of CPU, so that the proxy's own slowness is not held against a caller.
    fn clock(&self, state: &EvictionState) -> Duration {
        state.ticks + self.created.elapsed() / SLOWDOWN
    }

    fn is_full(&self, state: &EvictionState) -> bool {
        state.callers.len() >= self.capacity
    }

    fn has_overdue(&self, state: &EvictionState) -> bool {
        let first = state.callers.keys().next();
        first.is_some_and(|first| first.overdue_at <= self.clock(state))
    }

    fn evict_first(&self, state: &mut EvictionState) {
        if let Some((_, evicted)) = state.callers.pop_first() {
            evicted.notify_one();
        }
        let is_long_ago = |time: Instant| time.elapsed() > WARNING_PAUSE;
        if state.last_warning.is_none_or(is_long_ago) {
            state.last_warning = Some(Instant::now());
            let (capacity, description) = (self.capacity, self.description);
            tracing::warn!("{capacity} {description}, so the proxy is closing the oldest");
        }
    }
}

impl EvictionSlot {
    /// Makes a caller that has made progress safe for `grace` from now.
    pub fn extend(&mut self, grace: Duration) {
        let mut state = lock(&self.queue.state);
        if let Some(evicted) = state.callers.remove(&self.order) {
            self.order.overdue_at = self.queue.clock(&state) + grace;
            state.callers.insert(self.order, evicted);
        }
    }
}

impl Drop for EvictionSlot {
    fn drop(&mut self) {
        lock(&self.queue.state).callers.remove(&self.order);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    #[test]
    fn a_full_queue_evicts_the_longest_overdue_and_none_within_its_grace() {
        let queue = EvictionQueue::new(3, "callers wait");
        let signals: [Arc<Notify>; 5] = Default::default();
        let add = |index: usize, grace| queue.add(grace, signals[index].clone());
        let evicted = || {
            signals
                .each_ref()
                .map(|signal| signal.notified().now_or_never().is_some())
        };

        let mut slots = vec![
            add(0, Duration::ZERO),
            add(1, Duration::ZERO),
            add(2, Duration::ZERO),
        ];
        slots[0].extend(LONG);
        slots.push(add(3, LONG));
        assert_eq!(evicted(), [false, true, false, false, false]);

        slots[2].extend(LONG);
        slots.push(add(4, LONG));
        assert_eq!(evicted(), [false; 5]);

        slots.clear();
        assert_eq!(queue.wait_for_room().now_or_never(), Some(()));
    }
}
