//! The calls that the live view shows. Each sort has its own shelf, so good calls push out only good calls.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::Serialize;

use super::causes::{Causes, FailingPod, Failures};
use super::timeline::{Step, Timeline};
use super::{Call, Counts, Period, Totals};
use crate::record::{Effect, Outcome, Record};
use crate::util::sync::lock;

/// In the order of `shelf_for`.
const CAPACITY: [usize; SHELVES] = [500, 250, 250, 1000, 500, 500];
const SHELVES: usize = 6;
const SLOW_MS: f64 = 1000.0;
const SLOW_SHARE: f64 = 0.5;

pub struct Recent {
    /// Tells a page that the process has restarted, and that its numbers start again.
    run: u32,
    started: Timestamp,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last: u64,
    sums: Sums,
    shelves: [VecDeque<(u64, Arc<Record>)>; SHELVES],
}

/// Of every call, kept or not.
#[derive(Clone, Default)]
struct Sums {
    counts: Counts,
    slow: u64,
    period: Period,
    causes: Causes,
    timeline: Timeline,
}

#[derive(Serialize)]
struct Update<'a> {
    run: u32,
    last: u64,
    /// The first id still on each shelf. The page forgets what is older.
    oldest: [u64; SHELVES],
    /// This process's clock, which the browser's may not agree with.
    now: Timestamp,
    /// Since when the totals count.
    since: Timestamp,
    last_call: Option<Timestamp>,
    totals: Totals,
    slow: u64,
    failures: Vec<Failures<'a>>,
    failing_pod: Option<FailingPod<'a>>,
    timeline: Vec<Step>,
    calls: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    id: u64,
    shelf: usize,
    slow: bool,
    #[serde(flatten)]
    call: Call<'a>,
}

fn is_slow(record: &Record) -> bool {
    record.timing.total_ms >= SLOW_MS
        || record
            .budget_used()
            .is_some_and(|share| share >= SLOW_SHARE)
}

fn shelf_for(record: &Record) -> usize {
    match (record.outcome, record.effect) {
        (Outcome::Failed, Effect::FailedOpen) => 4,
        (Outcome::Failed, Effect::Unknown) => 5,
        (Outcome::Failed, _) => 0,
        _ if is_slow(record) => 1,
        (Outcome::Denied, _) => 2,
        _ => 3,
    }
}

impl Recent {
    pub fn new() -> Self {
        let mut state = State::default();
        state.sums.timeline = Timeline::sliding();
        Self {
            run: fastrand::u32(..),
            started: Timestamp::now(),
            state: Mutex::new(state),
        }
    }

    pub fn add(&self, record: &Record) {
        let shelf = shelf_for(record);
        let record = Arc::new(record.clone());
        let state = &mut *lock(&self.state);
        state.last += 1;
        let sums = &mut state.sums;
        sums.counts.add(&record);
        sums.slow += u64::from(is_slow(&record));
        sums.period.add(&record);
        sums.causes.add(&record);
        sums.timeline.add(&record);
        if state.shelves[shelf].len() == CAPACITY[shelf] {
            state.shelves[shelf].pop_front();
        }
        state.shelves[shelf].push_back((state.last, record));
    }

    /// The calls after `after`, as JSON. The lock is held only to copy pointers and counts.
    pub fn since(&self, after: u64) -> String {
        let state = lock(&self.state);
        let (last, sums) = (state.last, state.sums.clone());
        let oldest = state
            .shelves
            .each_ref()
            .map(|shelf| shelf.front().map_or(0, |(id, _)| *id));
        let mut fresh = Vec::new();
        for (shelf, calls) in state.shelves.iter().enumerate() {
            let newer = calls.iter().rev().take_while(|(id, _)| *id > after);
            fresh.extend(newer.map(|(id, record)| (*id, shelf, record.clone())));
        }
        drop(state);
        fresh.sort_unstable_by_key(|(id, ..)| *id);
        let calls = (fresh.iter())
            .map(|(id, shelf, record)| Entry {
                id: *id,
                shelf: *shelf,
                slow: is_slow(record),
                call: (&**record).into(),
            })
            .collect();
        serde_json::to_string(&Update {
            run: self.run,
            last,
            oldest,
            now: Timestamp::now(),
            // `tail` may begin with calls from before its own start.
            since: self.started.min(sums.period.first.unwrap_or(self.started)),
            last_call: sums.period.last,
            totals: sums.counts.totals(),
            slow: sums.slow,
            failures: sums.causes.failures(),
            failing_pod: sums.causes.failing_pod(sums.counts.summary.calls),
            timeline: sums.timeline.steps(),
            calls,
        })
        .unwrap_or_default()
    }
}
