//! What some calls add up to, and when they were made.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::call::{call_count, may_be_unchecked, time_of, was_admitted_unchecked};
use crate::record::summary::{CallSummary, LatencyPercentiles};
use crate::record::{Cause, Outcome, Record};

/// The counts and latencies of some calls, as JSON gives them.
#[derive(Serialize)]
pub struct CallTotals {
    pub calls: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub causes: BTreeMap<Cause, u64>,
    pub failed_open: u64,
    /// The calls that failed open and were no dry run.
    pub admitted_unchecked: u64,
    /// Failed calls that may have been admitted unchecked too.
    pub unknown_effect: u64,
    pub latency_ms: LatencyPercentiles,
}

/// Adds up calls. It knows their exact maximum, so that no percentile exceeds the slowest call.
#[derive(Clone, Default)]
pub struct CallCounter {
    pub summary: CallSummary,
    max_ms: Option<f64>,
    pub admitted_unchecked: u64,
    pub unknown_effect: u64,
}

impl CallCounter {
    pub fn add(&mut self, record: &Record) {
        self.summary.add(record);
        if was_admitted_unchecked(record) {
            self.admitted_unchecked = self.admitted_unchecked.saturating_add(call_count(record));
        } else if may_be_unchecked(record) {
            self.unknown_effect = self.unknown_effect.saturating_add(call_count(record));
        }
        if record.has_latency() {
            self.max_ms = Some(self.max_ms.unwrap_or(0.0).max(record.timing.total_ms));
        }
    }

    pub fn totals(&self) -> CallTotals {
        let summary = &self.summary;
        let percentile = |quantile| Some(summary.percentile(quantile)?.min(self.max_ms?));
        CallTotals {
            calls: summary.calls,
            outcomes: summary.outcomes.clone(),
            causes: summary.causes.clone(),
            failed_open: summary.failed_open,
            admitted_unchecked: self.admitted_unchecked,
            unknown_effect: self.unknown_effect,
            latency_ms: LatencyPercentiles {
                p50: percentile(0.5),
                p90: percentile(0.9),
                p99: percentile(0.99),
                p999: percentile(0.999),
                max: self.max_ms,
            },
        }
    }
}

/// The times of the first and the last of some calls, in whatever order they come.
#[derive(Clone, Copy, Default, Serialize)]
pub struct TimeRange {
    pub first: Option<Timestamp>,
    pub last: Option<Timestamp>,
}

impl TimeRange {
    pub fn add(&mut self, record: &Record) {
        let time = time_of(record);
        self.first = self.first.into_iter().chain(time).min();
        self.last = self.last.max(time);
    }
}
