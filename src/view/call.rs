//! One call's record, as the views read and show it.

use jiff::Timestamp;
use serde::Serialize;

use crate::record::{Cause, Effect, MAX_NAME, Note, Outcome, Record};

/// A record, with the advice that goes with its cause.
#[derive(Serialize)]
pub struct RecordWithAdvice<'a> {
    #[serde(flatten)]
    pub record: &'a Record,
    #[serde(skip_serializing_if = "Option::is_none")]
    meaning: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    next: Option<&'static str>,
}

impl<'a> From<&'a Record> for RecordWithAdvice<'a> {
    fn from(record: &'a Record) -> Self {
        let cause = record.cause;
        Self {
            record,
            meaning: cause.map(|cause| cause.meaning()),
            next: cause.map(|cause| cause.next_step()),
        }
    }
}

/// When the call began. A record without a time reads as the epoch, which gives `None`.
pub fn time_of(record: &Record) -> Option<Timestamp> {
    Some(record.time).filter(|time| *time != Timestamp::UNIX_EPOCH)
}

/// How many calls the record stands for. One record may sum up many failed handshakes.
pub fn call_count(record: &Record) -> u64 {
    record.repeats.unwrap_or(1)
}

/// The webhook's name, or else the path that was called.
pub fn webhook_of(record: &Record) -> &str {
    let name = record.webhook.as_deref().or(record.path.as_deref());
    capped_name(name.unwrap_or("(unknown)"))
}

/// The name, cut as the proxy cuts it, since a log may come from anywhere.
pub fn capped_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME)]
}

/// Whether the call failed open and let an object in. A dry run or a refused request stores nothing.
pub fn was_admitted_unchecked(record: &Record) -> bool {
    record.effect == Effect::FailedOpen
        && record.request.dry_run != Some(true)
        && !record.notes.contains(&Note::RefusedLater)
}

/// Whether the call failed, and the record does not say if the object was admitted. A failed
/// handshake counts, unless the caller spoke plain HTTP, which no apiserver does.
pub fn may_be_unchecked(record: &Record) -> bool {
    (record.outcome, record.effect) == (Outcome::Failed, Effect::Unknown)
        && record.request.dry_run != Some(true)
        && record.cause != Some(Cause::CallerSpokeHttp)
}
