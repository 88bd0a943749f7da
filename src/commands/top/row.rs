//! One webhook's figures over all apiservers, and whether they mean trouble.

use serde::Serialize;

use crate::record::WebhookType;
use crate::util::text::counted;
use crate::util::units::show_millis;
use crate::webhooks::{CallCounts, LatencyBucket, MetricsWindow, Registration, WebhookSeries};

/// The most that `timeoutSeconds` can be.
const MAX_TIMEOUT_MS: u64 = 30_000;
/// The mean latency that counts as slow under any timeout.
const SLOW_MS: f64 = 1000.0;

/// One webhook's figures for one window, summed over the apiservers.
#[derive(Serialize)]
pub struct WebhookRow {
    pub webhook: String,
    #[serde(rename = "type")]
    pub webhook_type: WebhookType,
    /// There are several if webhooks of one name share the row.
    pub configurations: Vec<String>,
    pub calls: u64,
    pub calls_per_s: f64,
    pub denied: u64,
    pub failed: u64,
    pub failed_open: u64,
    pub cancelled: u64,
    pub condition_errors: u64,
    pub latency_ms: LatencySummary,
    pub timeout_ms: Option<u64>,
    /// How long requests waited for it, in each second.
    pub waited_ms_per_s: f64,
    /// What is wrong with it, in words.
    pub trouble: Option<String>,
    /// The command that looks into the trouble.
    pub next: Option<String>,
}

/// The mean and two percentiles, which are `None` if there was no call. A histogram gives only a
/// percentile's bucket, so `p50` and `p99` are upper bounds, and the `_lower` fields lower ones.
#[derive(Serialize)]
pub struct LatencySummary {
    pub mean: Option<f64>,
    pub p50: Option<f64>,
    pub p99: Option<f64>,
    pub p50_lower: Option<f64>,
    pub p99_lower: Option<f64>,
    percentiles: &'static str,
}

impl WebhookRow {
    pub fn new(
        series: &WebhookSeries,
        registrations: &[&Registration],
        windows: &[MetricsWindow],
    ) -> Self {
        let mut total = CallCounts::default();
        let mut calls_per_s = 0.0;
        let mut waited_ms_per_s = 0.0;
        // Each apiserver's window has its own length.
        for window in windows {
            let counts = window.of(series);
            let seconds = window.length.as_secs_f64();
            calls_per_s += counts.calls as f64 / seconds;
            waited_ms_per_s += counts.latency.sum_ms / seconds;
            total = total.plus(&counts);
        }
        let timeouts = registrations.iter().map(|one| one.timeout_seconds * 1000);
        let timeout_ms = timeouts.max();
        let [p50, p99] = [50, 99].map(|percent| total.latency.percentile(percent));
        let upper = |bucket| upper_bound(bucket, timeout_ms);
        let mut row = Self {
            webhook: series.name.clone(),
            webhook_type: series.webhook_type,
            configurations: registrations
                .iter()
                .map(|one| one.configuration.clone())
                .collect::<Vec<_>>(),
            calls: total.calls,
            calls_per_s: rounded(calls_per_s),
            denied: total.denied,
            failed: total.failed,
            failed_open: total.failed_open,
            cancelled: total.cancelled(),
            condition_errors: total.condition_errors,
            latency_ms: LatencySummary {
                mean: total.latency.mean_ms().map(rounded),
                p50: p50.map(upper),
                p99: p99.map(upper),
                p50_lower: p50.map(|bucket| bucket.above_ms),
                p99_lower: p99.map(|bucket| bucket.above_ms),
                percentiles: "upper_bounds",
            },
            timeout_ms,
            waited_ms_per_s: rounded(waited_ms_per_s),
            trouble: None,
            next: None,
        };
        row.trouble = row.find_trouble();
        row
    }

    /// What is wrong with the webhook. A denial is a webhook at work, and so is no trouble.
    fn find_trouble(&self) -> Option<String> {
        let mut found = Vec::new();
        let rejected = self.failed.saturating_sub(self.failed_open);
        for (count, noun, what) in [
            (rejected, "call", "failed and blocked a request"),
            (self.failed_open, "call", "failed open"),
            (self.condition_errors, "match condition", "failed"),
        ] {
            if count > 0 {
                found.push(format!("{} {what}", counted(count, noun)));
            }
        }
        // A few cancelled calls may only be one counter lagging behind another.
        if self.cancelled > 1 && self.cancelled * 2 >= self.calls {
            found.push(format!("clients gave up on {} calls", self.cancelled));
        }
        let half_timeout = self.timeout_ms.unwrap_or(MAX_TIMEOUT_MS) as f64 / 2.0;
        match (self.latency_ms.mean, self.latency_ms.p99_lower) {
            (Some(mean), _) if mean >= half_timeout.min(SLOW_MS) => {
                found.push(format!("a call takes {} on average", show_millis(mean)));
            }
            (_, Some(lower)) if lower >= half_timeout => {
                found.push(format!("the slowest take over {}", show_millis(lower)));
            }
            _ => {}
        }
        if found.is_empty() {
            None
        } else {
            Some(found.join(", "))
        }
    }
}

/// The longest that a call in this bucket can have taken.
fn upper_bound(bucket: LatencyBucket, timeout_ms: Option<u64>) -> f64 {
    // Calls that outlasted the timeout were made under an earlier one.
    let timeout = timeout_ms.filter(|timeout| *timeout as f64 >= bucket.above_ms);
    let longest = timeout.unwrap_or(MAX_TIMEOUT_MS) as f64;
    bucket.at_most_ms.map_or(longest, |edge| edge.min(longest))
}

/// The value with three decimals.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_timeout_caps_a_bound_unless_the_calls_outlasted_it() {
        let upper = |above_ms, at_most_ms, timeout| {
            let bucket = LatencyBucket {
                above_ms,
                at_most_ms,
            };
            upper_bound(bucket, timeout)
        };
        assert_eq!(upper(25.0, Some(100.0), Some(3000)), 100.0);
        assert_eq!(upper(2500.0, Some(10e3), Some(3000)), 3000.0);
        assert_eq!(upper(2500.0, Some(10e3), Some(1000)), 10e3);
        assert_eq!(upper(25e3, None, None), 30e3);
    }

    #[test]
    fn each_apiservers_rate_comes_from_its_own_window() {
        let series = WebhookSeries {
            name: "a".into(),
            webhook_type: WebhookType::Mutating,
        };
        let window = |calls, seconds| {
            let counts = CallCounts {
                calls,
                ..CallCounts::default()
            };
            MetricsWindow {
                length: Duration::from_secs(seconds),
                webhooks: [(series.clone(), counts)].into(),
            }
        };
        let row = WebhookRow::new(&series, &[], &[window(10, 2), window(10, 10)]);
        assert_eq!((row.calls, row.calls_per_s, row.trouble), (20, 6.0, None));
    }
}
