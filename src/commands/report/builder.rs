//! What any number of records add up to. Every list has a bound, and says when it reached it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

use super::causes::{Causes, FailingPod, Failures};
use super::duplicates::Duplicates;
use super::senders::{Sender, Senders};
use super::timeline::{Step, Timeline};
use super::{
    Call, Counts, OTHERS, Period, Totals, calls_in, is_timed, is_unchecked, short, webhook_of,
};
use crate::record::{Cause, Note, Record, SCHEMA};
use crate::util::text::counted;

/// Each has a histogram of up to 200 KiB.
const GROUPS: usize = 128;
const UNCHECKED: usize = 1000;
const TOP: usize = 10;

#[derive(Default)]
pub struct Tally {
    all: Counts,
    period: Period,
    webhooks: Groups,
    kinds: Groups,
    causes: Causes,
    notes: BTreeMap<Note, u64>,
    unchecked: BTreeMap<Object, (u64, Period)>,
    unchecked_unlisted: u64,
    senders: Senders,
    slowest: Vec<Record>,
    timeline: Timeline,
    duplicates: Duplicates,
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
    pub duplicates: u64,
    /// What is approximate, cut or left out.
    pub caveats: Vec<String>,
    pub webhooks: Vec<Group<'a>>,
    pub kinds: Vec<Group<'a>>,
    pub failures: Vec<Failures<'a>>,
    pub failing_pod: Option<FailingPod<'a>>,
    pub notes: &'a BTreeMap<Note, u64>,
    pub unchecked: Vec<Unchecked<'a>>,
    pub senders: Vec<Sender<'a>>,
    pub slowest: Vec<Call<'a>>,
    timeline: Vec<Step>,
    /// What a slice of the page's chart opens.
    #[serde(skip)]
    pub(super) examples: Vec<Call<'a>>,
}

#[derive(Serialize)]
pub struct Group<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Object {
    pub namespace: Option<String>,
    pub kind: Option<String>,
    pub name: Option<String>,
    pub subresource: Option<String>,
    pub operation: Option<String>,
    pub user: Option<String>,
    pub webhook: Option<String>,
    pub cause: Option<Cause>,
    /// Always false, and kept for the scripts that read it.
    dry_run: bool,
}

#[derive(Serialize)]
pub struct Unchecked<'a> {
    #[serde(flatten)]
    pub object: &'a Object,
    pub calls: u64,
    #[serde(flatten)]
    pub period: Period,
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
            name: OTHERS,
            totals: counts.totals(),
        }));
        rows
    }
}

impl Tally {
    pub fn add(&mut self, record: Record) {
        if !self.duplicates.is_new(&record) {
            return;
        }
        let request = &record.request;
        self.all.add(&record);
        self.webhooks.add(Some(webhook_of(&record)), &record);
        self.kinds.add(request.kind.as_deref(), &record);
        request
            .user
            .iter()
            .for_each(|user| self.senders.add(short(user)));
        record
            .notes
            .iter()
            .for_each(|note| *self.notes.entry(*note).or_default() += 1);
        self.causes.add(&record);
        if is_unchecked(&record) {
            self.add_unchecked(&record);
        }
        self.period.add(&record);
        self.timeline.add(&record);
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
            subresource: text(&request.subresource),
            operation: text(&request.operation),
            user: text(&request.user),
            webhook: text(&record.webhook),
            cause: record.cause,
            dry_run: false,
        };
        if self.unchecked.len() < UNCHECKED || self.unchecked.contains_key(&object) {
            let (calls, period) = self.unchecked.entry(object).or_default();
            *calls = calls.saturating_add(calls_in(record));
            period.add(record);
        } else {
            self.unchecked_unlisted = self.unchecked_unlisted.saturating_add(calls_in(record));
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
        Report {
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
                .map(|(object, &(calls, period))| Unchecked {
                    object,
                    calls,
                    period,
                })
                .collect(),
            senders: self.senders.top(TOP),
            slowest: self.slowest.iter().map(Call::from).collect(),
            timeline: self.timeline.steps(),
            examples: self.timeline.examples().map(Call::from).collect(),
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
        caveats.extend(self.duplicates.caveat());
        let dry_runs = self.all.summary.failed_open - self.all.admitted_unchecked;
        if dry_runs > 0 {
            let dry_runs = counted(dry_runs, "dry run");
            caveats.push(format!(
                "Not counted as admitted unchecked: {dry_runs} that failed open and stored nothing."
            ));
        }
        if self.all.unknown_effect > 0 {
            let calls = counted(self.all.unknown_effect, "failed call");
            caveats.push(format!(
                "For {calls}, the log does not say whether the object was admitted unchecked. Under failurePolicy: Ignore, assume that it was."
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
