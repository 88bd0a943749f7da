//! The calls that the live view shows. Each sort has its own shelf, so good calls push out only good calls.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use serde::Serialize;

use super::{Call, Counts, Totals};
use crate::record::{Outcome, Record};
use crate::util::sync::lock;

/// Failed, slow, denied, and the rest.
const CAPACITY: [usize; 4] = [500, 250, 250, 1000];
const SLOW_MS: f64 = 1000.0;
const SLOW_SHARE: f64 = 0.5;

pub struct Recent {
    /// Tells a page that the process has restarted, and that its numbers start again.
    run: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last: u64,
    counts: Counts,
    shelves: [VecDeque<(u64, Arc<Record>)>; 4],
}

#[derive(Serialize)]
struct Update<'a> {
    run: u32,
    last: u64,
    /// The first id still on each shelf. The page forgets what is older.
    oldest: [u64; 4],
    totals: Totals,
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

impl Recent {
    pub fn new() -> Self {
        Self {
            run: fastrand::u32(..),
            state: Mutex::default(),
        }
    }

    pub fn add(&self, record: &Record) {
        let shelf = match record.outcome {
            Outcome::Failed => 0,
            _ if is_slow(record) => 1,
            Outcome::Denied => 2,
            _ => 3,
        };
        let record = Arc::new(record.clone());
        let state = &mut *lock(&self.state);
        state.last += 1;
        state.counts.add(&record);
        if state.shelves[shelf].len() == CAPACITY[shelf] {
            state.shelves[shelf].pop_front();
        }
        state.shelves[shelf].push_back((state.last, record));
    }

    /// The calls after `after`, as JSON. The lock is held only to copy pointers and counts.
    pub fn since(&self, after: u64) -> String {
        let state = lock(&self.state);
        let (last, counts) = (state.last, state.counts.clone());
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
            totals: counts.totals(),
            calls,
        })
        .unwrap_or_default()
    }
}
