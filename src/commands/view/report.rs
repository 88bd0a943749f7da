//! What any number of records add up to. Every list has a bound, and says when it reached it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::senders::{Sender, Senders};
use super::timeline::{Step, Timeline};
use super::{Call, Counts, Totals, is_timed};
use crate::record::{Cause, Effect, MAX_MESSAGE, MAX_NAME, Note, Record, SCHEMA};
use crate::util::text::{capped, counted};

/// Each has a histogram of up to 200 KiB.
const GROUPS: usize = 128;
const UNCHECKED: usize = 1000;
const TOP: usize = 10;

#[derive(Default)]
pub struct Tally {
    all: Counts,
    span: Option<(Timestamp, Timestamp)>,
    webhooks: Groups,
    kinds: Groups,
    examples: BTreeMap<Cause, String>,
    notes: BTreeMap<Note, u64>,
    unchecked: BTreeMap<Object, u64>,
    unchecked_unlisted: u64,
    senders: Senders,
    slowest: Vec<Record>,
    timeline: Timeline,
    skipped: u64,
    newer: Option<(u64, u64)>,
}

#[derive(Serialize)]
pub struct Report<'a> {
    #[serde(flatten)]
    pub totals: Totals,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub skipped_lines: u64,
    /// What is approximate, cut or left out.
    pub caveats: Vec<String>,
    pub webhooks: Vec<Group<'a>>,
    pub kinds: Vec<Group<'a>>,
    pub failures: Vec<Failures<'a>>,
    pub notes: &'a BTreeMap<Note, u64>,
    pub unchecked: Vec<Unchecked<'a>>,
    pub senders: Vec<Sender<'a>>,
    pub slowest: Vec<Call<'a>>,
    timeline: Vec<Step>,
}

#[derive(Serialize)]
pub struct Group<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(Serialize)]
pub struct Failures<'a> {
    pub cause: Cause,
    pub calls: u64,
    pub meaning: &'static str,
    pub example: Option<&'a str>,
    pub next: &'static str,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Object {
    pub namespace: Option<String>,
    pub kind: Option<String>,
    pub name: Option<String>,
    pub operation: Option<String>,
    pub user: Option<String>,
    pub webhook: Option<String>,
    pub cause: Option<Cause>,
    pub dry_run: bool,
}

#[derive(Serialize)]
pub struct Unchecked<'a> {
    #[serde(flatten)]
    pub object: &'a Object,
    pub calls: u64,
}

#[derive(Default)]
struct Groups {
    named: BTreeMap<String, Counts>,
    others: Option<Counts>,
}

impl Groups {
    fn add(&mut self, name: Option<&str>, record: &Record) {
        let name = short(name.unwrap_or("(unknown)"));
        let has_room = self.named.len() < GROUPS;
        match self.named.get_mut(name) {
            Some(counts) => counts.add(record),
            None if has_room => self.named.entry(name.to_owned()).or_default().add(record),
            None => self.others.get_or_insert_default().add(record),
        }
    }

    fn rows(&self) -> Vec<Group<'_>> {
        let mut rows: Vec<_> = self
            .named
            .iter()
            .map(|(name, counts)| Group {
                name,
                totals: counts.totals(),
            })
            .collect();
        rows.sort_by_key(|row| Reverse(row.totals.calls));
        rows.extend(self.others.iter().map(|counts| Group {
            name: "(others)",
            totals: counts.totals(),
        }));
        rows
    }
}

/// The proxy caps names, but a log may come from anywhere.
fn short(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME)]
}

impl Tally {
    pub fn add(&mut self, record: Record) {
        let request = &record.request;
        self.all.add(&record);
        self.webhooks.add(
            record.webhook.as_deref().or(record.path.as_deref()),
            &record,
        );
        self.kinds.add(request.kind.as_deref(), &record);
        request
            .user
            .iter()
            .for_each(|user| self.senders.add(short(user)));
        record
            .notes
            .iter()
            .for_each(|note| *self.notes.entry(*note).or_default() += 1);
        if let (Some(cause), Some(detail)) = (record.cause, &record.detail) {
            self.examples
                .entry(cause)
                .or_insert_with(|| capped(detail, MAX_MESSAGE));
        }
        if record.effect == Effect::FailedOpen {
            self.add_unchecked(&record);
        }
        // The epoch is what a record without a time reads as.
        if record.time != Timestamp::UNIX_EPOCH {
            let (from, to) = self.span.unwrap_or((record.time, record.time));
            self.span = Some((from.min(record.time), to.max(record.time)));
            if is_timed(&record) {
                self.timeline.add(&record);
            }
        }
        let place = self
            .slowest
            .partition_point(|slow| slow.timing.total_ms >= record.timing.total_ms);
        if place < TOP && is_timed(&record) {
            self.slowest.insert(place, record);
            self.slowest.truncate(TOP);
        }
    }

    fn add_unchecked(&mut self, record: &Record) {
        let (request, text) = (&record.request, |text: &Option<String>| {
            text.as_deref().map(short).map(str::to_owned)
        });
        let object = Object {
            namespace: text(&request.namespace),
            kind: text(&request.kind),
            name: text(&request.name),
            operation: text(&request.operation),
            user: text(&request.user),
            webhook: text(&record.webhook),
            cause: record.cause,
            dry_run: request.dry_run == Some(true),
        };
        if self.unchecked.len() < UNCHECKED || self.unchecked.contains_key(&object) {
            *self.unchecked.entry(object).or_default() += 1;
        } else {
            self.unchecked_unlisted += 1;
        }
    }

    pub fn skip(&mut self, newer_schema: Option<u64>) {
        self.skipped += 1;
        if let Some(schema) = newer_schema {
            self.newer = Some(self.newer.map_or((schema, 1), |(newest, lines)| {
                (newest.max(schema), lines + 1)
            }));
        }
    }

    pub fn report(&self) -> Report<'_> {
        let failure = |(&cause, &calls): (&Cause, &u64)| {
            let example = self.examples.get(&cause).map(String::as_str);
            Failures {
                cause,
                calls,
                meaning: cause.meaning(),
                example,
                next: cause.next_step(),
            }
        };
        let mut failures: Vec<_> = self.all.summary.causes.iter().map(failure).collect();
        failures.sort_by_key(|failure| Reverse(failure.calls));
        Report {
            totals: self.all.totals(),
            from: self.span.map(|span| span.0),
            to: self.span.map(|span| span.1),
            skipped_lines: self.skipped,
            caveats: self.caveats(),
            webhooks: self.webhooks.rows(),
            kinds: self.kinds.rows(),
            failures,
            notes: &self.notes,
            unchecked: self
                .unchecked
                .iter()
                .map(|(object, &calls)| Unchecked { object, calls })
                .collect(),
            senders: self.senders.top(TOP),
            slowest: self.slowest.iter().map(Call::from).collect(),
            timeline: self.timeline.steps(),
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
        if let Some((schema, lines)) = self.newer {
            let lines = counted(lines, "line");
            caveats.push(format!(
                "This version reads schema {SCHEMA}, and found schema {schema} on {lines}: upgrade webhook-tap."
            ));
        }
        if self.all.unknown_effect > 0 {
            let calls = counted(self.all.unknown_effect, "failed call");
            caveats.push(format!(
                "For {calls}, the log does not say whether the object was admitted unchecked."
            ));
        }
        for (groups, what) in [(&self.webhooks, "webhooks"), (&self.kinds, "kinds")] {
            if groups.others.is_some() {
                caveats.push(format!(
                    "The first {GROUPS} {what} seen have a row each; the rest share (others)."
                ));
            }
        }
        if self.unchecked_unlisted > 0 {
            let calls = counted(self.unchecked_unlisted, "more call");
            caveats.push(format!(
                "The list of objects admitted unchecked is cut at {UNCHECKED}: {calls} failed open."
            ));
        }
        if let error @ 1.. = self.senders.error() {
            caveats.push(format!(
                "Counts by user are approximate: each may be too low by up to {error}."
            ));
        }
        caveats
    }
}
