//! Pictures of calls: the report on logs, and the live view.

mod live;
mod page;
mod passages;
mod recent;
mod report;
mod senders;
mod source;
mod timeline;

use std::collections::BTreeMap;

use serde::Serialize;

use crate::record::summary::{Latency, Summary};
use crate::record::{Cause, Effect, Outcome, Phase, Record};
pub use live::{LiveAddress, LiveView};
pub use page::{REPORT_FILE, report as report_page};
pub use report::{Report, Tally};
pub use source::read;

/// A record, with the advice that goes with its cause.
#[derive(Serialize)]
pub struct Call<'a> {
    #[serde(flatten)]
    pub record: &'a Record,
    #[serde(skip_serializing_if = "Option::is_none")]
    meaning: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next: Option<&'static str>,
}

impl<'a> From<&'a Record> for Call<'a> {
    fn from(record: &'a Record) -> Self {
        let cause = record.cause;
        Self {
            record,
            meaning: cause.map(|cause| cause.meaning()),
            next: cause.map(|cause| cause.next_step()),
        }
    }
}

#[derive(Serialize)]
pub struct Totals {
    pub calls: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub causes: BTreeMap<Cause, u64>,
    pub failed_open: u64,
    /// Failed calls that may have failed open too.
    pub unknown_effect: u64,
    pub latency_ms: Latency,
}

/// A summary that also knows its exact maximum, so that no percentile exceeds the slowest call.
#[derive(Clone, Default)]
struct Counts {
    summary: Summary,
    max_ms: Option<f64>,
    unknown_effect: u64,
}

impl Counts {
    fn add(&mut self, record: &Record) {
        self.summary.add(record);
        if is_timed(record) {
            self.unknown_effect +=
                u64::from(record.outcome == Outcome::Failed && record.effect == Effect::Unknown);
            self.max_ms = Some(self.max_ms.unwrap_or(0.0).max(record.timing.total_ms));
        }
    }

    fn totals(&self) -> Totals {
        let Self {
            summary,
            max_ms: max,
            unknown_effect,
        } = self;
        let [p50, p90, p99, p999] =
            [0.5, 0.9, 0.99, 0.999].map(|at| Some(summary.percentile(at)?.min((*max)?)));
        Totals {
            calls: summary.calls,
            outcomes: summary.outcomes.clone(),
            causes: summary.causes.clone(),
            failed_open: summary.failed_open,
            unknown_effect: *unknown_effect,
            latency_ms: Latency {
                p50,
                p90,
                p99,
                p999,
                max: *max,
            },
        }
    }
}

/// A handshake that failed says nothing about the webhook's latency.
fn is_timed(record: &Record) -> bool {
    record.phase != Some(Phase::Accept)
}
