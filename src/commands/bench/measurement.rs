//! The calls of one run to one target, as they end.

use std::time::Duration;

use super::result::{IntervalLatency, Measurement};
use crate::admission::Verdict;
use crate::load::{LATE_AFTER, SendCounts};
use crate::record::Outcome;
use crate::record::summary::CallSummary;
use crate::util::units::millis;

/// Into how many equal parts a run is cut, for its timeline.
const INTERVALS: usize = 20;

/// Adds up the calls of one run into a `Measurement`.
#[derive(Clone, Default)]
pub struct MeasurementBuilder {
    all: CallSummary,
    answered: CallSummary,
    /// The answered calls of each interval. A failure's time says nothing of how fast a webhook
    /// answers.
    intervals: [CallSummary; INTERVALS],
    failed: [u64; INTERVALS],
    held_back: u64,
}

impl MeasurementBuilder {
    /// Counts a call. `due` is how far into the run it was due, from 0 to under 1, and `waited` how
    /// long it waited for a connection.
    pub fn add(&mut self, due: f64, latency: Duration, waited: Duration, verdict: &Verdict) {
        let add =
            |to: &mut CallSummary| to.add_call(verdict.outcome, verdict.cause, millis(latency));
        add(&mut self.all);
        let interval = (due * INTERVALS as f64 + 1e-9) as usize % INTERVALS;
        if verdict.outcome == Outcome::Failed {
            self.failed[interval] += 1;
        } else {
            add(&mut self.answered);
            add(&mut self.intervals[interval]);
        }
        self.held_back += u64::from(waited > LATE_AFTER);
    }

    pub fn build(
        &self,
        target: &str,
        rate: f64,
        duration: Duration,
        sending: &SendCounts,
    ) -> Measurement {
        let interval = |(index, summary): (usize, &CallSummary)| IntervalLatency {
            until_s: duration.as_secs_f64() * (index + 1) as f64 / INTERVALS as f64,
            p50_ms: summary.percentile(0.5),
            p99_ms: summary.percentile(0.99),
            failed: self.failed[index],
        };
        let any_failed = self.answered.calls < self.all.calls;
        Measurement {
            answered_latency_ms: any_failed.then(|| self.answered.latency()),
            answered_histogram: any_failed.then(|| self.answered.buckets()),
            held_back: self.held_back,
            timeline: self.intervals.iter().enumerate().map(interval).collect(),
            ..Measurement::new(target, rate, &self.all, sending)
        }
    }
}
