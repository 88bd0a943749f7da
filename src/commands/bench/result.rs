//! What a benchmark measured. The pod of `--in-cluster` reports in this form too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::baseline::BaselineComparison;
use super::sweep::{Knee, StepFailure};
use crate::load::{ReviewCounts, SendCounts};
use crate::record::summary::{CallSummary, LatencyPercentiles};
use crate::record::{Cause, Outcome};

/// The outcomes and latencies of the calls to one target at one rate.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub target: String,
    pub rate: f64,
    pub sent: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub causes: BTreeMap<Cause, u64>,
    pub latency_ms: LatencyPercentiles,
    /// Each bucket's upper bound in milliseconds, and its calls.
    pub histogram: Vec<(f64, u64)>,
    /// False if more than 1% of the calls left late, which makes part of the latency ours.
    pub kept_up: bool,
    pub stopped: Option<String>,
    pub first_failure: Option<String>,
    /// The latency without the calls that failed, if any did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answered_latency_ms: Option<LatencyPercentiles>,
    /// The histogram without them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answered_histogram: Option<Vec<(f64, u64)>>,
    /// The calls that waited over 10 ms for a connection to come free.
    #[serde(default)]
    pub held_back: u64,
    /// By how many calls a second the unanswered ones grew.
    pub backlog_growth: Option<f64>,
    /// In a sweep, why this rate does not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<StepFailure>,
    #[serde(default)]
    pub timeline: Vec<IntervalLatency>,
}

impl Measurement {
    pub(super) fn new(
        target: &str,
        rate: f64,
        summary: &CallSummary,
        sending: &SendCounts,
    ) -> Self {
        Self {
            target: target.into(),
            rate,
            sent: summary.calls,
            outcomes: summary.outcomes.clone(),
            causes: summary.causes.clone(),
            latency_ms: summary.latency(),
            histogram: summary.buckets(),
            kept_up: sending.late * 100 <= sending.sent,
            stopped: sending.stopped.clone(),
            ..Self::default()
        }
    }

    pub fn failed(&self) -> u64 {
        self.outcomes.get(&Outcome::Failed).copied().unwrap_or(0)
    }

    /// Moves up to this many calls from allowed to failed, since they turned out to have failed open.
    pub(super) fn count_as_failed(&mut self, calls: u64) {
        let allowed = self.outcomes.remove(&Outcome::Allowed).unwrap_or(0);
        let moved = calls.min(allowed);
        self.outcomes.insert(Outcome::Allowed, allowed - moved);
        *self.outcomes.entry(Outcome::Failed).or_default() += moved;
        self.outcomes.retain(|_, count| *count > 0);
    }

    /// The latency of the calls that got an answer.
    pub fn answered_latency(&self) -> &LatencyPercentiles {
        self.answered_latency_ms
            .as_ref()
            .unwrap_or(&self.latency_ms)
    }

    pub fn failed_share(&self) -> f64 {
        self.failed() as f64 / self.sent.max(1) as f64
    }

    pub fn mostly_failed(&self) -> bool {
        self.sent == 0 || self.failed_share() >= 0.5
    }

    /// How many calls a second ended while the load lasted.
    pub fn served_rate(&self) -> Option<f64> {
        Some(self.rate - self.backlog_growth?)
    }
}

/// The latency of the answered calls that were due in one interval of a run.
#[derive(Clone, Serialize, Deserialize)]
pub struct IntervalLatency {
    pub until_s: f64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    /// How many calls of the interval failed.
    #[serde(default)]
    pub failed: u64,
}

/// The way that the load takes to the webhook.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadPath {
    /// From this process to the webhook's server.
    Direct,
    /// As dry runs, which make the apiserver call the webhook.
    Apiserver,
    /// From a pod to each replica.
    InCluster,
}

/// How much slower the second target's median is, over the calls that were answered.
#[derive(Clone, Serialize, Deserialize)]
pub struct MedianDifference {
    pub p50_ms: f64,
    /// Half the width of its 95% confidence interval.
    pub uncertainty_ms: Option<f64>,
}

impl MedianDifference {
    /// Compares the medians of each interval. Neighbouring calls are not independent, but those
    /// medians nearly are.
    pub(super) fn of(first: &[IntervalLatency], second: &[IntervalLatency]) -> Option<Self> {
        let gaps: Vec<f64> = first
            .iter()
            .zip(second)
            .filter_map(|(first, second)| Some(second.p50_ms? - first.p50_ms?))
            .collect();
        if gaps.is_empty() {
            return None;
        }
        let count = gaps.len() as f64;
        let mean = gaps.iter().sum::<f64>() / count;
        let variance = gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / (count - 1.0);
        // Student's t at 97.5%, to within 2% from five intervals on.
        let t = 1.96 + 2.4 / (count - 1.0) + 3.0 / (count - 1.0).powi(2);
        let margin = t * (variance / count).sqrt();
        Some(Self {
            p50_ms: mean,
            uncertainty_ms: if gaps.len() >= 5 { Some(margin) } else { None },
        })
    }
}

/// All that one run of `bench` measured, as `-o json` gives it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BenchResult {
    #[serde(flatten)]
    pub overall: Measurement,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<Measurement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compared: Option<Measurement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub difference: Option<MedianDifference>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sweep: Vec<Measurement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub highest_rate: Option<f64>,
    /// The calls that failed open meanwhile, by the apiservers' metrics, with
    /// `--through-apiserver`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_open: Option<u64>,
    /// Why the dry runs' success does not show that the webhook answered, if it does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inconclusive: Option<String>,
    /// The other webhooks that took much of the dry runs' time or failed open, each as a sentence.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_webhooks: Vec<String>,
    pub reviews: Option<ReviewCounts>,
    pub route: Option<LoadPath>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<BaselineComparison>,
}

impl BenchResult {
    /// The measurement of the target, and that of the URL that it was compared with.
    pub fn targets(&self) -> impl Iterator<Item = &Measurement> {
        [&self.overall].into_iter().chain(&self.compared)
    }

    /// The highest rate that held, if the webhook did not hold the next.
    pub fn knee(&self) -> Option<f64> {
        let limit = Knee::of(&self.sweep).beyond?.limit?;
        if limit.is_due_to_webhook() {
            self.highest_rate
        } else {
            None
        }
    }
}
