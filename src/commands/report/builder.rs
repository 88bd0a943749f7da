//! What any number of records add up to. Every list has a bound, and says when it reached it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::advice::Adviser;
use super::result::{CallReport, GroupTotals, UncheckedCalls, UncheckedRequest};
use super::senders::CallsByUser;
use crate::logs::DuplicateFilter;
use crate::record::{Effect, Note, Record, SCHEMA};
use crate::util::text::counted;
use crate::view::OTHERS;
use crate::view::call::{
    RecordWithAdvice, call_count, capped_name, was_admitted_unchecked, webhook_of,
};
use crate::view::causes::CauseCounter;
use crate::view::timeline::Timeline;
use crate::view::totals::{CallCounter, TimeRange};

/// How many webhooks, and how many kinds, get a row. Each has a histogram of up to 200 KiB.
const MAX_GROUPS: usize = 128;
/// How many different requests are listed as admitted unchecked.
const MAX_UNCHECKED: usize = 1000;
/// The length of the lists of the slowest calls and of the busiest users.
const TOP_LIST_LENGTH: usize = 10;

/// Adds up records, in bounded memory, into a report.
#[derive(Default)]
pub struct ReportBuilder {
    all: CallCounter,
    period: TimeRange,
    webhooks: GroupCounter,
    kinds: GroupCounter,
    causes: CauseCounter,
    notes: BTreeMap<Note, u64>,
    unchecked: BTreeMap<UncheckedRequest, (u64, TimeRange)>,
    unchecked_unlisted: u64,
    senders: CallsByUser,
    slowest: Vec<Record>,
    timeline: Timeline,
    adviser: Adviser,
    refused_later: u64,
    duplicates: DuplicateFilter,
    skipped: u64,
    /// The skipped lines that have a newer schema than ours, and the highest among them.
    newer_lines: u64,
    newest_schema: u64,
}

/// Adds up calls by webhook or by kind. The names past the first `MAX_GROUPS` share a row.
#[derive(Default)]
struct GroupCounter {
    named: BTreeMap<String, CallCounter>,
    others: Option<CallCounter>,
}

impl GroupCounter {
    fn add(&mut self, name: Option<&str>, record: &Record) {
        let name = capped_name(name.unwrap_or("(unknown)"));
        let has_room = self.named.len() < MAX_GROUPS;
        match self.named.get_mut(name) {
            Some(counts) => counts.add(record),
            None if has_room => self.named.entry(name.to_owned()).or_default().add(record),
            None => self.others.get_or_insert_default().add(record),
        }
    }

    fn rows(&self) -> Vec<GroupTotals<'_>> {
        let mut rows: Vec<_> = self
            .named
            .iter()
            .map(|(name, counts)| GroupTotals {
                name,
                totals: counts.totals(),
            })
            .collect();
        rows.sort_by_key(|row| Reverse(row.totals.calls));
        rows.extend(self.others.iter().map(|counts| GroupTotals {
            name: OTHERS,
            totals: counts.totals(),
        }));
        rows
    }
}

impl ReportBuilder {
    /// Whether a proxy's record has not been read before.
    pub fn is_new(&mut self, record: &Record) -> bool {
        // The calls of one API request share a trace, and a retry shares its uid too.
        let call = (&record.trace_id, &record.request.uid, record.time);
        let route = (&record.webhook, &record.path, record.connection.caller);
        // Without an id, two calls may well look the same.
        record.trace_id.is_empty()
            || self
                .duplicates
                .is_new((call, route, record.timing.total_ms.to_bits()))
    }

    pub fn has_calls(&self) -> bool {
        self.all.summary.calls > 0
    }

    pub fn add(&mut self, record: Record) {
        self.adviser.add(&record);
        let request = &record.request;
        self.all.add(&record);
        self.webhooks.add(Some(webhook_of(&record)), &record);
        self.kinds.add(request.kind.as_deref(), &record);
        if let Some(user) = &request.user {
            self.senders.add(capped_name(user));
        }
        for note in &record.notes {
            *self.notes.entry(*note).or_default() += 1;
        }
        self.causes.add(&record);
        if was_admitted_unchecked(&record) {
            self.add_unchecked(&record);
        } else if record.effect == Effect::FailedOpen && record.notes.contains(&Note::RefusedLater)
        {
            self.refused_later = self.refused_later.saturating_add(call_count(&record));
        }
        self.period.add(&record);
        self.timeline.add(&record);
        let rank = self
            .slowest
            .partition_point(|slow| slow.timing.total_ms >= record.timing.total_ms);
        if rank < TOP_LIST_LENGTH && record.has_latency() {
            self.slowest.insert(rank, record);
            self.slowest.truncate(TOP_LIST_LENGTH);
        }
    }

    fn add_unchecked(&mut self, record: &Record) {
        let request = &record.request;
        let text = |text: &Option<String>| text.as_deref().map(capped_name).map(str::to_owned);
        let object = UncheckedRequest {
            namespace: text(&request.namespace),
            kind: text(&request.kind),
            name: text(&request.name),
            subresource: text(&request.subresource),
            operation: text(&request.operation),
            user: text(&request.user),
            webhook: text(&record.webhook),
            cause: record.cause,
        };
        if self.unchecked.len() < MAX_UNCHECKED || self.unchecked.contains_key(&object) {
            let (calls, period) = self.unchecked.entry(object).or_default();
            *calls = calls.saturating_add(call_count(record));
            period.add(record);
        } else {
            self.unchecked_unlisted = self.unchecked_unlisted.saturating_add(call_count(record));
        }
    }

    /// Counts lines that hold no record.
    pub fn skip_lines(&mut self, count: u64) {
        self.skipped += count;
    }

    /// Counts a line whose record has a schema that this version does not read.
    pub fn skip_newer_record(&mut self, schema: u64) {
        self.skipped += 1;
        self.newest_schema = self.newest_schema.max(schema);
        self.newer_lines += 1;
    }

    pub fn report(&self) -> CallReport<'_> {
        CallReport {
            totals: self.all.totals(),
            from: self.period.first,
            to: self.period.last,
            skipped_lines: self.skipped,
            duplicates: self.duplicates.found,
            caveats: self.caveats(),
            webhooks: self.webhooks.rows(),
            kinds: self.kinds.rows(),
            failures: self.causes.failures(),
            failing_pod: self.causes.failing_pod(self.all.summary.calls),
            notes: &self.notes,
            unchecked: self
                .unchecked
                .iter()
                .map(|(object, &(calls, period))| UncheckedCalls {
                    object,
                    calls,
                    period,
                })
                .collect(),
            senders: self.senders.top(TOP_LIST_LENGTH),
            slowest: self.slowest.iter().map(RecordWithAdvice::from).collect(),
            advice: self.adviser.advice(),
            requests: None,
            audit_log: None,
            timeline: self.timeline.points(),
            examples: self
                .timeline
                .examples()
                .map(RecordWithAdvice::from)
                .collect(),
        }
    }

    fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.skipped > 0 {
            caveats.push(format!(
                "Skipped {} with no call record.",
                counted(self.skipped, "line")
            ));
        }
        if self.newer_lines > 0 {
            let schema = self.newest_schema;
            let lines = counted(self.newer_lines, "line");
            caveats.push(format!(
                "This version reads schema {SCHEMA}, and found schema {schema} on {lines}: \
                 upgrade webhook-tap."
            ));
        }
        caveats.extend(self.duplicates.caveat());
        if self.refused_later > 0 {
            let calls = counted(self.refused_later, "call");
            caveats.push(format!(
                "Not counted as admitted unchecked: {calls} that failed open in a request \
             that was then refused."
            ));
        }
        let dry_runs = (self.all.summary.failed_open - self.all.admitted_unchecked)
            .saturating_sub(self.refused_later);
        if dry_runs > 0 {
            let dry_runs = counted(dry_runs, "dry run");
            caveats.push(format!(
                "Not counted as admitted unchecked: {dry_runs} that failed open and stored nothing."
            ));
        }
        if self.all.unknown_effect > 0 {
            let calls = counted(self.all.unknown_effect, "failed call");
            caveats.push(format!(
                "For {calls}, the log does not say whether the object was admitted unchecked. \
                 Under failurePolicy: Ignore, assume that it was."
            ));
        }
        for (groups, what) in [(&self.webhooks, "webhooks"), (&self.kinds, "kinds")] {
            if groups.others.is_some() {
                caveats.push(format!(
                    "The first {MAX_GROUPS} {what} seen have a row each; the rest share (others)."
                ));
            }
        }
        if self.unchecked_unlisted > 0 {
            let calls = counted(self.unchecked_unlisted, "more call");
            caveats.push(format!(
                "The list of objects admitted unchecked is cut at {MAX_UNCHECKED}: \
                 {calls} failed open."
            ));
        }
        let error = self.senders.max_error();
        if error > 0 {
            caveats.push(format!(
                "Counts by user are approximate: each may be too low by up to {error}."
            ));
        }
        caveats
    }
}
