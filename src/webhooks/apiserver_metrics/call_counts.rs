//! What the apiserver's counters say of one webhook.

use std::collections::BTreeMap;

use super::text::Sample;

/// The calls to one webhook, by outcome and latency, since an apiserver's start or between two
/// reads. The metrics are not gathered at one instant, so a call may show in one field a read
/// before it does in another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallCounts {
    pub calls: u64,
    pub denied: u64,
    /// Calls that got no usable answer, whether the request was then rejected or admitted.
    pub failed: u64,
    /// Those of `failed` that `failurePolicy: Ignore` let through.
    pub failed_open: u64,
    /// `matchConditions` that could not be evaluated. The webhook is not called then.
    pub condition_errors: u64,
    pub latency: Histogram,
    /// Calls that ended in anything but an allow.
    pub not_allowed: u64,
}

/// The apiserver's histogram of how long the calls took.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    pub count: u64,
    pub sum_ms: f64,
    /// How many took at most so many microseconds.
    pub at_most: BTreeMap<u64, u64>,
}

/// The bounds of the histogram bucket that holds a percentile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatencyBucket {
    pub above_ms: f64,
    /// None beyond the last bucket.
    pub at_most_ms: Option<f64>,
}

impl CallCounts {
    /// Adds one line of the metrics. `metric` is its name after `apiserver_admission_`.
    pub(super) fn add_sample(&mut self, metric: &str, sample: &Sample) {
        let count = sample.value as u64;
        let add = |total: &mut u64| *total = total.saturating_add(count);
        match metric {
            "webhook_request_total" => {
                add(&mut self.calls);
                // A call that failed open has `rejected="false"`, and the code of its error.
                if sample.label("rejected") == "true" || sample.label("code") != "200" {
                    add(&mut self.not_allowed);
                }
            }
            "webhook_rejection_count" => match sample.label("error_type") {
                "no_error" => add(&mut self.denied),
                _ => add(&mut self.failed),
            },
            "webhook_fail_open_count" => {
                add(&mut self.failed);
                add(&mut self.failed_open);
            }
            "match_condition_evaluation_errors_total" => add(&mut self.condition_errors),
            "webhook_admission_duration_seconds_count" => add(&mut self.latency.count),
            "webhook_admission_duration_seconds_sum" => self.latency.sum_ms += sample.value * 1e3,
            "webhook_admission_duration_seconds_bucket" => {
                let edge = sample.label("le").parse::<f64>().ok();
                if let Some(seconds) = edge.filter(|seconds| seconds.is_finite()) {
                    let micros = (seconds * 1e6).round() as u64;
                    add(self.latency.at_most.entry(micros).or_default());
                }
            }
            _ => {}
        }
    }

    /// Calls whose client left first. The apiserver counts them as neither denied nor failed.
    pub fn cancelled(&self) -> u64 {
        self.not_allowed
            .saturating_sub(self.denied)
            .saturating_sub(self.failed)
    }

    /// The difference, or `None` if a counter went down, which it never does within one process.
    pub(super) fn since(&self, earlier: &Self) -> Option<Self> {
        let sum_ms = (self.latency.sum_ms - earlier.latency.sum_ms).max(0.0);
        self.combined(earlier, sum_ms, u64::checked_sub)
    }

    pub fn plus(&self, other: &Self) -> Self {
        let sum_ms = self.latency.sum_ms + other.latency.sum_ms;
        self.combined(other, sum_ms, |a, b| Some(a.saturating_add(b)))
            .unwrap_or_default()
    }

    /// Applies `by` to each pair of counters.
    fn combined(&self, other: &Self, sum_ms: f64, by: fn(u64, u64) -> Option<u64>) -> Option<Self> {
        let (ours, theirs) = (&self.latency, &other.latency);
        let edges = ours.at_most.keys().chain(theirs.at_most.keys());
        let bucket = |&edge| Some((edge, by(ours.up_to(edge), theirs.up_to(edge))?));
        Some(Self {
            calls: by(self.calls, other.calls)?,
            denied: by(self.denied, other.denied)?,
            failed: by(self.failed, other.failed)?,
            failed_open: by(self.failed_open, other.failed_open)?,
            condition_errors: by(self.condition_errors, other.condition_errors)?,
            not_allowed: by(self.not_allowed, other.not_allowed)?,
            latency: Histogram {
                count: by(ours.count, theirs.count)?,
                sum_ms,
                at_most: edges.map(bucket).collect::<Option<_>>()?,
            },
        })
    }
}

impl Histogram {
    fn up_to(&self, edge: u64) -> u64 {
        let bucket = self.at_most.range(..=edge).next_back();
        bucket.map_or(0, |(_, count)| *count)
    }

    pub fn mean_ms(&self) -> Option<f64> {
        if self.count == 0 {
            return None;
        }
        Some(self.sum_ms / self.count as f64)
    }

    /// The bucket that holds a percentile, by nearest rank. `None` if there was no call.
    pub fn percentile(&self, percent: u64) -> Option<LatencyBucket> {
        if self.count == 0 {
            return None;
        }
        let rank = self.count.saturating_mul(percent).div_ceil(100);
        let in_ms = |(micros, _): (&u64, &u64)| *micros as f64 / 1e3;
        let below = self.at_most.iter().rfind(|(_, count)| **count < rank);
        let holding = self.at_most.iter().find(|(_, count)| **count >= rank);
        Some(LatencyBucket {
            above_ms: below.map_or(0.0, in_ms),
            at_most_ms: holding.map(in_ms),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_bucket_that_holds_its_rank() {
        let histogram = Histogram {
            count: 100,
            sum_ms: 0.0,
            at_most: [(5_000, 50), (25_000, 50), (100_000, 99)].into(),
        };
        let bounds = |percent| {
            let bounds = histogram.percentile(percent).unwrap();
            (bounds.above_ms, bounds.at_most_ms)
        };
        assert_eq!(bounds(50), (0.0, Some(5.0)));
        assert_eq!(bounds(99), (25.0, Some(100.0)));
        assert_eq!(bounds(100), (100.0, None));
        assert_eq!(Histogram::default().percentile(50), None);
    }
}
