//! Pictures of calls: the report on logs, and the live view.

mod causes;
mod duplicates;
mod examples;
mod live;
mod page;
mod recent;
mod report;
mod senders;
mod timeline;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use crate::record::summary::{Latency, Summary};
use crate::record::{Cause, Effect, MAX_NAME, Outcome, Phase, Record};
pub use causes::{Failures, Place};
pub use live::{LiveAddress, LiveView};
pub use page::{REPORT_FILE, report as report_page};
pub use report::{Report, Tally};

/// The row for the names past a list's bound.
const OTHERS: &str = "(others)";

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
    /// Those of them that were no dry run.
    pub admitted_unchecked: u64,
    /// Failed calls that may have been admitted unchecked too.
    pub unknown_effect: u64,
    pub latency_ms: Latency,
}

/// A summary that also knows its exact maximum, so that no percentile exceeds the slowest call.
#[derive(Clone, Default)]
struct Counts {
    summary: Summary,
    max_ms: Option<f64>,
    admitted_unchecked: u64,
    unknown_effect: u64,
}

impl Counts {
    fn add(&mut self, record: &Record) {
        self.summary.add(record);
        if is_unchecked(record) {
            self.admitted_unchecked = self.admitted_unchecked.saturating_add(calls_in(record));
        } else if may_be_unchecked(record) {
            self.unknown_effect = self.unknown_effect.saturating_add(calls_in(record));
        }
        if is_timed(record) {
            self.max_ms = Some(self.max_ms.unwrap_or(0.0).max(record.timing.total_ms));
        }
    }

    fn totals(&self) -> Totals {
        let Self {
            summary,
            max_ms: max,
            admitted_unchecked,
            unknown_effect,
        } = self;
        let [p50, p90, p99, p999] =
            [0.5, 0.9, 0.99, 0.999].map(|at| Some(summary.percentile(at)?.min((*max)?)));
        Totals {
            calls: summary.calls,
            outcomes: summary.outcomes.clone(),
            causes: summary.causes.clone(),
            failed_open: summary.failed_open,
            admitted_unchecked: *admitted_unchecked,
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

/// The first and the last of some calls, in whatever order they come.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Period {
    pub first: Option<Timestamp>,
    pub last: Option<Timestamp>,
}

impl Period {
    fn add(&mut self, record: &Record) {
        let time = time_of(record);
        self.first = self.first.into_iter().chain(time).min();
        self.last = self.last.max(time);
    }
}

/// The epoch is what a record without a time reads as.
fn time_of(record: &Record) -> Option<Timestamp> {
    Some(record.time).filter(|time| *time != Timestamp::UNIX_EPOCH)
}

/// One record may sum up many failed handshakes.
fn calls_in(record: &Record) -> u64 {
    record.repeats.unwrap_or(1)
}

fn webhook_of(record: &Record) -> &str {
    let name = record.webhook.as_deref().or(record.path.as_deref());
    short(name.unwrap_or("(unknown)"))
}

/// The proxy caps names, but a log may come from anywhere.
fn short(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME)]
}

/// A dry run stores nothing, so it lets nothing in.
fn is_unchecked(record: &Record) -> bool {
    record.effect == Effect::FailedOpen && record.request.dry_run != Some(true)
}

/// A failed handshake counts, unless the caller spoke plain HTTP, which no apiserver does.
fn may_be_unchecked(record: &Record) -> bool {
    (record.outcome, record.effect) == (Outcome::Failed, Effect::Unknown)
        && record.request.dry_run != Some(true)
        && record.cause != Some(Cause::CallerSpokeHttp)
}

/// A handshake that failed says nothing about the webhook's latency.
fn is_timed(record: &Record) -> bool {
    record.phase != Some(Phase::Accept)
}
