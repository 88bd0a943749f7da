//! A bounded number of slots for callers that keep us waiting. When it is full, the longest overdue has to leave.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::util::sync::lock;

/// Grace runs out by a tick for each pause of the accept loop. A pause is longer when the proxy is short of CPU, so
/// its own slowness is not held against a caller. Real time counts too, but slowed down.
const TICK: Duration = Duration::from_millis(5);
const SLOWED: u32 = 5;
const WARNING_PAUSE: Duration = Duration::from_secs(60);

pub struct ConnectionLimit {
    capacity: usize,
    /// Completes "100 …", for the warning.
    holders: &'static str,
    opened: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    slots: BTreeMap<Place, Arc<Notify>>,
    entered: u64,
    ticks: Duration,
    warned: Option<Instant>,
}

/// When a slot is overdue, and its number.
type Place = (Duration, u64);

pub struct Slot {
    limit: Arc<ConnectionLimit>,
    place: Place,
}

impl ConnectionLimit {
    pub fn new(capacity: usize, holders: &'static str) -> Arc<Self> {
        Arc::new(Self {
            capacity: capacity.max(1),
            holders,
            opened: Instant::now(),
            state: Mutex::default(),
        })
    }

    /// `evicted` is signalled if the slot is taken away.
    pub fn enter(self: &Arc<Self>, grace: Duration, evicted: Arc<Notify>) -> Slot {
        let mut state = lock(&self.state);
        self.evict_if_full(&mut state);
        state.entered += 1;
        let place = (self.clock(&state) + grace, state.entered);
        state.slots.insert(place, evicted);
        Slot {
            limit: self.clone(),
            place,
        }
    }

    /// Waits until a slot is free or overdue.
    pub async fn has_space(&self) {
        while let Some(is_overdue) = self.first_if_full() {
            if is_overdue {
                // Lets the connection that last lost its slot close, before the next takes a descriptor.
                return tokio::task::yield_now().await;
            }
            tokio::time::sleep(TICK).await;
            lock(&self.state).ticks += TICK;
        }
    }

    fn clock(&self, state: &State) -> Duration {
        state.ticks + self.opened.elapsed() / SLOWED
    }

    /// Whether the first slot is overdue.
    fn first_if_full(&self) -> Option<bool> {
        let state = lock(&self.state);
        state
            .slots
            .keys()
            .next()
            .filter(|_| state.slots.len() >= self.capacity)
            .map(|(due, _)| *due <= self.clock(&state))
    }

    fn evict_if_full(&self, state: &mut State) {
        let (is_full, now) = (state.slots.len() >= self.capacity, self.clock(state));
        let Some(first) = state
            .slots
            .first_entry()
            .filter(|first| is_full && first.key().0 <= now)
        else {
            return;
        };
        first.remove().notify_one();
        if state
            .warned
            .is_none_or(|time| time.elapsed() > WARNING_PAUSE)
        {
            state.warned = Some(Instant::now());
            tracing::warn!(
                "{} {}, so the proxy is closing the oldest",
                self.capacity,
                self.holders
            );
        }
    }
}

impl Slot {
    /// For a caller that has made progress.
    pub fn extend(&mut self, grace: Duration) {
        let mut state = lock(&self.limit.state);
        if let Some(evicted) = state.slots.remove(&self.place) {
            self.place.0 = self.limit.clock(&state) + grace;
            state.slots.insert(self.place, evicted);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.limit.state).slots.remove(&self.place);
    }
}
