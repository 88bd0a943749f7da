//! What a benchmark measured. The pod of `--in-cluster` reports in this form too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::load::Tally;
use crate::record::summary::{Latency, Summary};
use crate::record::{Cause, Outcome};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measured {
    pub target: String,
    pub rate: f64,
    pub sent: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub causes: BTreeMap<Cause, u64>,
    pub latency_ms: Latency,
    /// Each bucket's upper bound in milliseconds, and its calls.
    pub histogram: Vec<(f64, u64)>,
    /// False if more than 1% of the calls left late, which makes part of the latency ours.
    pub kept_up: bool,
    pub stopped: Option<String>,
    pub first_failure: Option<String>,
}

impl Measured {
    pub(super) fn new(target: &str, rate: f64, summary: &Summary, tally: &Tally) -> Self {
        Self {
            target: target.into(),
            rate,
            sent: summary.calls,
            outcomes: summary.outcomes.clone(),
            causes: summary.causes.clone(),
            latency_ms: summary.latency(),
            histogram: summary.buckets(),
            kept_up: tally.late * 100 <= tally.sent,
            stopped: tally.stopped.clone(),
            first_failure: None,
        }
    }

    pub fn failed(&self) -> u64 {
        self.outcomes.get(&Outcome::Failed).copied().unwrap_or(0)
    }

    /// A call that passes the timeout fails, so this is also whether all fitted in it.
    pub fn fits(&self) -> bool {
        self.sent > 0 && self.failed() == 0 && self.kept_up && self.stopped.is_none()
    }
}

/// How much slower the second target's median is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Difference {
    pub p50_ms: f64,
    /// Half the width of its 95% confidence interval.
    pub uncertainty_ms: Option<f64>,
}

impl Difference {
    /// From the medians of stretches of the run. Neighbouring calls are not independent, but those nearly are.
    pub(super) fn of(stretches: &[[Summary; 2]]) -> Option<Self> {
        let gaps: Vec<f64> = stretches
            .iter()
            .filter_map(|[first, second]| Some(second.percentile(0.5)? - first.percentile(0.5)?))
            .collect();
        let count = gaps.len() as f64;
        let mean = gaps.iter().sum::<f64>() / count;
        let variance = gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / (count - 1.0);
        // Student's t at 97.5%, to within 2% from five stretches on.
        let t = 1.96 + 2.4 / (count - 1.0) + 3.0 / (count - 1.0).powi(2);
        (!gaps.is_empty()).then(|| Self {
            p50_ms: mean,
            uncertainty_ms: (gaps.len() >= 5).then(|| t * (variance / count).sqrt()),
        })
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Results {
    #[serde(flatten)]
    pub overall: Measured,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<Measured>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compared: Option<Measured>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub difference: Option<Difference>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sweep: Vec<Measured>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub highest_rate: Option<f64>,
    /// From the apiserver's metrics, with `--through-apiserver`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_open: Option<u64>,
}
