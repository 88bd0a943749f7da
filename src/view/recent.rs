//! The calls that the live view shows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::Serialize;

use super::call::RecordWithAdvice;
use super::causes::{CauseCounter, CauseSummary, FailingPod};
use super::timeline::{Timeline, TimelinePoint};
use super::totals::{CallCounter, CallTotals, TimeRange};
use crate::record::{Cause, Effect, Outcome, Record};
use crate::util::sync::lock;

/// The number of variants of `CallCategory`.
const CATEGORIES: usize = CallCategory::FailedWithUnknownEffect as usize + 1;
/// The latency from which a call is slow.
const SLOW_MS: f64 = 1000.0;
/// The share of its timeout from which a call is slow, whatever its latency.
const SLOW_SHARE: f64 = 0.5;

/// The latest calls, and the totals of all, shared between the recorder and the view's server.
pub struct RecentCalls {
    /// Tells a page that the process has restarted, and that its numbers start again.
    run: u32,
    started: Timestamp,
    state: Mutex<KeptCalls>,
}

/// The calls of each category with their ids, which count up to `last`.
#[derive(Default)]
struct KeptCalls {
    last: u64,
    sums: RunningTotals,
    categories: [VecDeque<(u64, Arc<Record>)>; CATEGORIES],
    /// The latest call of each cause, which a flood of another cause does not push out.
    examples: BTreeMap<Cause, (u64, Arc<Record>)>,
}

/// The totals of every call, kept or not.
#[derive(Clone, Default)]
struct RunningTotals {
    counts: CallCounter,
    slow: u64,
    period: TimeRange,
    causes: CauseCounter,
    timeline: Timeline,
}

/// The body of `GET /calls`.
#[derive(Serialize)]
struct CallsResponse<'a> {
    run: u32,
    last: u64,
    /// The first id still kept in each category. The page forgets what is older.
    oldest: [u64; CATEGORIES],
    /// The ids that are kept however old they are.
    examples: Vec<u64>,
    /// This process's clock, which the browser's may not agree with.
    now: Timestamp,
    /// Since when the totals count.
    since: Timestamp,
    last_call: Option<Timestamp>,
    totals: CallTotals,
    slow: u64,
    failures: Vec<CauseSummary<'a>>,
    failing_pod: Option<FailingPod<'a>>,
    timeline: Vec<TimelinePoint>,
    calls: Vec<ListedCall<'a>>,
}

/// One call in the body of `GET /calls`.
#[derive(Serialize)]
struct ListedCall<'a> {
    id: u64,
    category: usize,
    slow: bool,
    #[serde(flatten)]
    call: RecordWithAdvice<'a>,
}

fn is_slow(record: &Record) -> bool {
    record.timing.total_ms >= SLOW_MS
        || record
            .budget_used()
            .is_some_and(|share| share >= SLOW_SHARE)
}

/// A sort of call with a capacity of its own, so that good calls push out only good calls.
#[derive(Clone, Copy)]
enum CallCategory {
    FailedClosed,
    Slow,
    Denied,
    Ordinary,
    FailedOpen,
    FailedWithUnknownEffect,
}

impl CallCategory {
    fn of(record: &Record) -> Self {
        match (record.outcome, record.effect) {
            (Outcome::Failed, Effect::FailedOpen) => Self::FailedOpen,
            (Outcome::Failed, Effect::Unknown) => Self::FailedWithUnknownEffect,
            (Outcome::Failed, _) => Self::FailedClosed,
            _ if is_slow(record) => Self::Slow,
            (Outcome::Denied, _) => Self::Denied,
            _ => Self::Ordinary,
        }
    }

    /// How many of its latest calls are kept.
    fn capacity(self) -> usize {
        match self {
            Self::FailedClosed | Self::FailedOpen | Self::FailedWithUnknownEffect => 500,
            Self::Slow | Self::Denied => 250,
            Self::Ordinary => 1000,
        }
    }
}

impl RecentCalls {
    pub fn new() -> Self {
        let mut state = KeptCalls::default();
        state.sums.timeline = Timeline::sliding();
        Self {
            run: fastrand::u32(..),
            started: Timestamp::now(),
            state: Mutex::new(state),
        }
    }

    pub fn add(&self, record: &Record) {
        let category = CallCategory::of(record);
        let record = Arc::new(record.clone());
        let state = &mut *lock(&self.state);
        state.last += 1;
        let sums = &mut state.sums;
        sums.counts.add(&record);
        sums.slow += u64::from(is_slow(&record));
        sums.period.add(&record);
        sums.causes.add(&record);
        sums.timeline.add(&record);
        if let Some(cause) = record.cause {
            state.examples.insert(cause, (state.last, record.clone()));
        }
        let kept = &mut state.categories[category as usize];
        if kept.len() == category.capacity() {
            kept.pop_front();
        }
        kept.push_back((state.last, record));
    }

    /// The calls after `after`, as JSON. The lock is held only to copy pointers and counts.
    pub fn since(&self, after: u64) -> String {
        let state = lock(&self.state);
        let last = state.last;
        let sums = state.sums.clone();
        let oldest = state
            .categories
            .each_ref()
            .map(|category| category.front().map_or(0, |(id, _)| *id));
        let mut newer_calls = Vec::new();
        for (category, calls) in state.categories.iter().enumerate() {
            let newer = calls.iter().rev().take_while(|(id, _)| *id > after);
            newer_calls.extend(newer.map(|(id, record)| (*id, category, record.clone())));
        }
        let examples = state.examples.values().map(|(id, _)| *id).collect();
        for (id, record) in state.examples.values() {
            let category = CallCategory::of(record) as usize;
            if *id > after && *id < oldest[category] {
                newer_calls.push((*id, category, record.clone()));
            }
        }
        drop(state);
        newer_calls.sort_unstable_by_key(|(id, ..)| *id);
        let calls = newer_calls
            .iter()
            .map(|(id, category, record)| ListedCall {
                id: *id,
                category: *category,
                slow: is_slow(record),
                call: (&**record).into(),
            })
            .collect();
        serde_json::to_string(&CallsResponse {
            run: self.run,
            last,
            oldest,
            examples,
            now: Timestamp::now(),
            // `tail` may begin with calls from before its own start.
            since: self.started.min(sums.period.first.unwrap_or(self.started)),
            last_call: sums.period.last,
            totals: sums.counts.totals(),
            slow: sums.slow,
            failures: sums.causes.failures(),
            failing_pod: sums.causes.failing_pod(sums.counts.summary.calls),
            timeline: sums.timeline.points(),
            calls,
        })
        .unwrap_or_default()
    }
}
