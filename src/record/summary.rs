//! Counts and latency percentiles of any number of calls, in bounded memory.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;

use crate::record::{Cause, Effect, Outcome, Record, Timing};
use crate::util::text::counted;
use crate::util::units::show_millis;

/// The longest latency, which is an hour in microseconds. Anything longer counts as this.
const LONGEST: u64 = 3_600_000_000;

/// The counts by outcome and cause, and the latencies, of many calls.
#[derive(Clone, Default)]
pub struct CallSummary {
    pub calls: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub causes: BTreeMap<Cause, u64>,
    pub failed_open: u64,
    /// The latencies. It is made on first use, and grown as needed, since a report keeps many.
    micros: Option<Histogram<u64>>,
}

/// Percentiles of latency in milliseconds. They are null with no calls.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct LatencyPercentiles {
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

/// Counts in words, such as `10 allowed, 2 failed`.
pub fn listed(counts: &BTreeMap<impl std::fmt::Display, u64>) -> String {
    counts
        .iter()
        .map(|(word, count)| format!("{count} {word}"))
        .collect::<Vec<_>>()
        .join(", ")
}

impl CallSummary {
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

    pub fn latency(&self) -> LatencyPercentiles {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|quantile| self.percentile(quantile));
        LatencyPercentiles {
            p50,
            p90,
            p99,
            p999,
            max,
        }
    }

    /// Each bucket's upper bound in milliseconds and its calls, from the first with a call to the
    /// last.
    pub fn buckets(&self) -> Vec<(f64, u64)> {
        let Some(micros) = &self.micros else {
            return Vec::new();
        };
        let bounds =
            (2..10).flat_map(|power| [1, 2, 3, 5, 7].map(|digit| digit * 10u64.pow(power)));
        let mut buckets = Vec::new();
        let mut counted = 0;
        for bound in bounds {
            let so_far = micros.count_between(0, bound);
            if so_far > 0 && counted < micros.len() {
                buckets.push((bound as f64 / 1e3, so_far - counted));
            }
            counted = so_far;
        }
        buckets
    }

    pub fn add(&mut self, record: &Record) {
        // A log that is read back may claim any number of repeats.
        let add_to = |total: &mut u64| *total = total.saturating_add(record.repeats.unwrap_or(1));
        add_to(&mut self.calls);
        add_to(self.outcomes.entry(record.outcome).or_default());
        if let Some(cause) = record.cause {
            add_to(self.causes.entry(cause).or_default());
        }
        if record.effect == Effect::FailedOpen {
            add_to(&mut self.failed_open);
        }
        if record.has_latency() {
            let new = || Histogram::new(3).expect("three significant digits are within its range");
            let histogram = self.micros.get_or_insert_with(new);
            let _ = histogram.record(micros(record.timing.total_ms));
        }
    }

    /// A percentile in milliseconds, good to three digits. It is `None` with no calls.
    pub fn percentile(&self, quantile: f64) -> Option<f64> {
        self.micros
            .as_ref()
            .map(|micros| micros.value_at_quantile(quantile) as f64 / 1e3)
    }

    /// The summary in words, such as `12 calls: 10 allowed, 2 failed (2 timeout); p50 3.1 ms`.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_handshakes_count_with_their_repeats_but_have_no_latency() {
        let mut summary = CallSummary::default();
        summary.add_call(Outcome::Allowed, None, 0.9);
        summary.add_call(Outcome::Allowed, None, 2.5);
        summary.add(&Record {
            outcome: Outcome::Failed,
            cause: Some(Cause::CallerTlsFailed),
            effect: Effect::FailedOpen,
            phase: Some(crate::record::Phase::Accept),
            repeats: Some(5),
            ..Record::default()
        });
        assert_eq!((summary.calls, summary.failed_open), (7, 5));
        assert_eq!(summary.causes[&Cause::CallerTlsFailed], 5);
        assert_eq!(summary.buckets(), [(1.0, 1), (2.0, 0), (3.0, 1)]);
    }
}
