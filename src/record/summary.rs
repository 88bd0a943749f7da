//! Counts and latency percentiles of any number of calls, in bounded memory.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;

use crate::record::{Cause, Effect, Outcome, Record, Timing};
use crate::util::text::counted;
use crate::util::units::show_millis;

/// An hour, in microseconds. Anything longer counts as this.
const LONGEST: u64 = 3_600_000_000;

#[derive(Clone, Default)]
pub struct Summary {
    pub calls: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub causes: BTreeMap<Cause, u64>,
    pub failed_open: u64,
    /// Made on first use, and grown as needed, since a report keeps many.
    micros: Option<Histogram<u64>>,
}

/// Percentiles in milliseconds. They are null with no calls.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Latency {
    pub p50: Option<f64>,
    pub p90: Option<f64>,
    pub p99: Option<f64>,
    pub p999: Option<f64>,
    pub max: Option<f64>,
}

/// A latency as a histogram counts it.
pub fn micros(ms: f64) -> u64 {
    ((ms * 1e3) as u64).min(LONGEST)
}

/// `10 allowed, 2 failed`
pub fn listed(counts: &BTreeMap<impl std::fmt::Display, u64>) -> String {
    counts
        .iter()
        .map(|(word, count)| format!("{count} {word}"))
        .collect::<Vec<_>>()
        .join(", ")
}

impl Summary {
    pub fn add_call(&mut self, outcome: Outcome, cause: Option<Cause>, total_ms: f64) {
        self.add(&Record {
            outcome,
            cause,
            timing: Timing {
                total_ms,
                ..Timing::default()
            },
            ..Record::default()
        });
    }

    pub fn latency(&self) -> Latency {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|quantile| self.percentile(quantile));
        Latency {
            p50,
            p90,
            p99,
            p999,
            max,
        }
    }

    /// From the first bucket with a call to the last: each one's upper bound in milliseconds, and its calls.
    pub fn buckets(&self) -> Vec<(f64, u64)> {
        let Some(micros) = &self.micros else {
            return Vec::new();
        };
        let (mut buckets, mut counted) = (Vec::new(), 0);
        for bound in (2..10).flat_map(|power| [1, 2, 3, 5, 7].map(|digit| digit * 10u64.pow(power)))
        {
            let so_far = micros.count_between(0, bound);
            buckets.extend(
                (so_far > 0 && counted < micros.len())
                    .then_some((bound as f64 / 1e3, so_far - counted)),
            );
            counted = so_far;
        }
        buckets
    }

    pub fn add(&mut self, record: &Record) {
        let count = record.repeats.unwrap_or(1);
        self.calls = self.calls.saturating_add(count);
        for tally in [
            Some(self.outcomes.entry(record.outcome).or_default()),
            record
                .cause
                .map(|cause| self.causes.entry(cause).or_default()),
        ]
        .into_iter()
        .flatten()
        {
            *tally = tally.saturating_add(count);
        }
        self.failed_open =
            self.failed_open
                .saturating_add(if record.effect == Effect::FailedOpen {
                    count
                } else {
                    0
                });
        if record.phase != Some(crate::record::Phase::Accept) {
            self.micros = self.micros.take().or_else(|| Histogram::new(3).ok());
            let _ = self
                .micros
                .as_mut()
                .map(|micros| micros.record(self::micros(record.timing.total_ms)));
        }
    }

    /// In milliseconds, good to three digits. `None` with no calls.
    pub fn percentile(&self, quantile: f64) -> Option<f64> {
        self.micros
            .as_ref()
            .map(|micros| micros.value_at_quantile(quantile) as f64 / 1e3)
    }

    /// `12 calls: 10 allowed, 2 failed (2 timeout); p50 3.1 ms, p99 2 s`
    pub fn sentence(&self) -> String {
        let mut text = counted(self.calls, "call");
        if self.calls > 0 {
            text += &format!(": {}", listed(&self.outcomes));
        }
        if !self.causes.is_empty() {
            text += &format!(" ({})", listed(&self.causes));
        }
        if self.failed_open > 0 {
            text += &format!("; {} failed open", self.failed_open);
        }
        if let [Some(p50), Some(p99), Some(max)] =
            [0.5, 0.99, 1.0].map(|quantile| self.percentile(quantile).map(show_millis))
        {
            text += &format!("; p50 {p50}, p99 {p99}, max {max}");
        }
        text
    }
}
