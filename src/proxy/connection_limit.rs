//! A bounded number of seats for callers that keep us waiting. When it is full, the longest overdue has to leave.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::util::sync::lock;

/// Patience runs out by a tick for each pause of the accept loop. A pause is longer when the proxy is short of CPU, so
/// its own slowness is not held against a caller. Real time counts too, but slowed down.
const TICK: Duration = Duration::from_millis(5);
const SLOWED: u32 = 5;
const WARNING_PAUSE: Duration = Duration::from_secs(60);

pub struct Room {
    capacity: usize,
    /// Completes "100 …", for the warning.
    occupants: &'static str,
    opened: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    seats: BTreeMap<Place, Arc<Notify>>,
    entered: u64,
    ticks: Duration,
    warned: Option<Instant>,
}

/// When a seat is overdue, and its number.
type Place = (Duration, u64);

pub struct Seat {
    room: Arc<Room>,
    place: Place,
}

impl Room {
    pub fn new(capacity: usize, occupants: &'static str) -> Arc<Self> {
        Arc::new(Self { capacity: capacity.max(1), occupants, opened: Instant::now(), state: Mutex::default() })
    }

    /// `evicted` is signalled if the seat is taken away.
    pub fn enter(self: &Arc<Self>, patience: Duration, evicted: Arc<Notify>) -> Seat {
        let mut state = lock(&self.state);
        self.evict_if_full(&mut state);
        state.entered += 1;
        let place = (self.clock(&state) + patience, state.entered);
        state.seats.insert(place, evicted);
        Seat { room: self.clone(), place }
    }

    /// Waits until a seat is free or overdue.
    pub async fn has_space(&self) {
        while let Some(is_overdue) = self.first_if_full() {
            if is_overdue {
                // Lets the connection that last lost its seat close, before the next takes a descriptor.
                return tokio::task::yield_now().await;
            }
            tokio::time::sleep(TICK).await;
            lock(&self.state).ticks += TICK;
        }
    }

    fn clock(&self, state: &State) -> Duration {
        state.ticks + self.opened.elapsed() / SLOWED
    }

    /// Whether the first seat is overdue.
    fn first_if_full(&self) -> Option<bool> {
        let state = lock(&self.state);
        state
            .seats
            .keys()
            .next()
            .filter(|_| state.seats.len() >= self.capacity)
            .map(|(due, _)| *due <= self.clock(&state))
    }

    fn evict_if_full(&self, state: &mut State) {
        let (is_full, now) = (state.seats.len() >= self.capacity, self.clock(state));
        let Some(first) = state.seats.first_entry().filter(|first| is_full && first.key().0 <= now) else { return };
        first.remove().notify_one();
        if state.warned.is_none_or(|time| time.elapsed() > WARNING_PAUSE) {
            state.warned = Some(Instant::now());
            tracing::warn!("{} {}, so the proxy is closing the oldest", self.capacity, self.occupants);
        }
    }
}

impl Seat {
    /// For a caller that has made progress.
    pub fn extend(&mut self, patience: Duration) {
        let mut state = lock(&self.room.state);
        if let Some(evicted) = state.seats.remove(&self.place) {
            self.place.0 = self.room.clock(&state) + patience;
            state.seats.insert(self.place, evicted);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.room.state).seats.remove(&self.place);
    }
}
