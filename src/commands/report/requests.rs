//! What an audit log shows of whole requests: which were refused, changed or slow.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use crate::logs::{AuditCounts, AuditedRequest};
use crate::record::{Cause, Outcome, Record, RequestSummary};
use crate::util::text::counted;

/// How many different entries each list may have.
const MAX_LISTED: usize = 1000;
/// How many paths of one webhook's changes to one kind are listed.
const MAX_PATHS: usize = 20;
const SLOWEST: usize = 10;
/// The time from which the apiserver itself calls a request slow.
const SLOW: SignedDuration = SignedDuration::from_millis(500);

/// A request that a webhook or a policy refused, or that a policy which only audits would have.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct RefusedRequest {
    pub namespace: Option<String>,
    pub kind: Option<String>,
    pub name: Option<String>,
    pub operation: Option<String>,
    pub user: Option<String>,
    pub by: Option<String>,
    /// Null for a denial.
    pub cause: Option<Cause>,
    pub message: Option<String>,
}

impl RefusedRequest {
    fn new(
        request: &RequestSummary,
        by: Option<String>,
        cause: Option<Cause>,
        message: Option<String>,
    ) -> Self {
        Self {
            namespace: request.namespace.clone(),
            kind: request.kind.clone(),
            name: request.name.clone(),
            operation: request.operation.clone(),
            user: request.user.clone(),
            by,
            cause,
            message,
        }
    }
}

/// How often one such request was made, and when last.
#[derive(Serialize)]
pub struct Refusals<'a> {
    #[serde(flatten)]
    pub request: &'a RefusedRequest,
    pub requests: u64,
    pub last: Timestamp,
}

/// Counts each different refusal.
#[derive(Default)]
struct RefusalCounter {
    counts: BTreeMap<RefusedRequest, (u64, Timestamp)>,
    unlisted: u64,
}

impl RefusalCounter {
    fn add(&mut self, request: RefusedRequest, time: Timestamp) {
        if self.counts.len() < MAX_LISTED || self.counts.contains_key(&request) {
            let (count, last) = self.counts.entry(request).or_insert((0, time));
            *count += 1;
            *last = time.max(*last);
        } else {
            self.unlisted += 1;
        }
    }

    fn latest_first(&self) -> Vec<Refusals<'_>> {
        let entry = |(request, &(requests, last))| Refusals {
            request,
            requests,
            last,
        };
        let mut list: Vec<_> = self.counts.iter().map(entry).collect();
        list.sort_by_key(|one| Reverse(one.last));
        list
    }
}

/// What one webhook changed in objects of one kind.
#[derive(Default, Serialize)]
pub struct WebhookChanges {
    pub webhook: String,
    pub kind: String,
    pub calls: u64,
    /// Empty unless the log's level is Request or above.
    pub paths: BTreeSet<String>,
    /// The last object that it changed.
    pub example: RequestSummary,
}

/// A slow request that met a webhook.
#[derive(Serialize)]
pub struct SlowRequest {
    pub time: Timestamp,
    pub request: RequestSummary,
    pub took_ms: Option<f64>,
    pub mutating_ms: Option<f64>,
    pub validating_ms: Option<f64>,
    /// Those that are known to have been called.
    pub webhooks: Vec<String>,
}

impl SlowRequest {
    /// Its time, or as much of it as is known.
    fn known_ms(&self) -> f64 {
        self.took_ms
            .unwrap_or(self.mutating_ms.unwrap_or(0.0) + self.validating_ms.unwrap_or(0.0))
    }
}

/// The lists, as JSON gives them.
#[derive(Serialize)]
pub struct RequestLists<'a> {
    pub requests: u64,
    pub cut_lines: u64,
    pub refused: Vec<Refusals<'a>>,
    pub policy_failures: Vec<Refusals<'a>>,
    pub changes: Vec<&'a WebhookChanges>,
    pub slow_requests: &'a [SlowRequest],
}

/// Adds up requests, in bounded memory.
#[derive(Default)]
pub struct RequestCounter {
    refused: RefusalCounter,
    policy_failures: RefusalCounter,
    changes: BTreeMap<(String, String), WebhookChanges>,
    unlisted_changes: u64,
    slowest: Vec<SlowRequest>,
}

impl RequestCounter {
    pub fn add(&mut self, audited: &AuditedRequest) {
        self.add_refusals(audited);
        for call in audited
            .calls
            .iter()
            .filter(|call| call.outcome == Outcome::Patched)
        {
            self.add_change(call);
        }
        // Some releases, such as 1.34, note no latency, so the request's own time counts too.
        let is_long =
            audited.took > Some(SLOW) && audited.request.operation.as_deref() != Some("CONNECT");
        if !is_long && audited.mutating_ms.or(audited.validating_ms).is_none() {
            return;
        }
        let slow = SlowRequest {
            time: audited.time,
            request: audited.request.clone(),
            took_ms: audited.took.map(|took| took.as_millis_f64()),
            mutating_ms: audited.mutating_ms,
            validating_ms: audited.validating_ms,
            webhooks: audited
                .calls
                .iter()
                .filter_map(|call| call.webhook.clone())
                .collect(),
        };
        let rank = self
            .slowest
            .partition_point(|other| other.known_ms() >= slow.known_ms());
        self.slowest.insert(rank, slow);
        self.slowest.truncate(SLOWEST);
    }

    fn add_refusals(&mut self, audited: &AuditedRequest) {
        if let Some(refusal) = &audited.refusal {
            let (by, message) = (refusal.by.clone(), refusal.message.clone());
            self.refused.add(
                RefusedRequest::new(&audited.request, by, refusal.cause, message),
                audited.time,
            );
        }
        for failure in &audited.policy_failures {
            let (by, message) = (Some(failure.policy.clone()), Some(failure.message.clone()));
            self.policy_failures.add(
                RefusedRequest::new(&audited.request, by, None, message),
                audited.time,
            );
        }
    }

    fn add_change(&mut self, call: &Record) {
        let key = (
            call.webhook.clone().unwrap_or_default(),
            call.request.kind.clone().unwrap_or_default(),
        );
        if self.changes.len() == MAX_LISTED && !self.changes.contains_key(&key) {
            self.unlisted_changes += 1;
            return;
        }
        let changes = self
            .changes
            .entry(key)
            .or_insert_with_key(|(webhook, kind)| WebhookChanges {
                webhook: webhook.clone(),
                kind: kind.clone(),
                ..WebhookChanges::default()
            });
        changes.calls += 1;
        changes.example.clone_from(&call.request);
        let room = MAX_PATHS.saturating_sub(changes.paths.len());
        changes.paths.extend(
            call.response
                .patch
                .iter()
                .take(room)
                .map(|step| step.path.clone()),
        );
    }

    pub fn lists(&self, counts: AuditCounts) -> RequestLists<'_> {
        let mut changes: Vec<_> = self.changes.values().collect();
        changes.sort_by_key(|one| Reverse(one.calls));
        RequestLists {
            requests: counts.requests,
            cut_lines: counts.cut_lines,
            refused: self.refused.latest_first(),
            policy_failures: self.policy_failures.latest_first(),
            changes,
            slow_requests: &self.slowest,
        }
    }

    /// What an audit log cannot show, and what was left out of this one.
    pub fn caveats(&self, counts: AuditCounts) -> Vec<String> {
        let mut caveats = vec![
            "An audit log does not show a validating webhook that allows, a warning, a call's latency, or a request \
             that its policy leaves out. So a validating webhook's calls here are only its denials and failures."
                .to_owned(),
        ];
        if counts.without_cause > 0 {
            let calls = counted(counts.without_cause, "call");
            caveats.push(format!(
                "No cause is known of {calls} that failed open. The apiserver's own log of that time has them: \
                 give it too, with its times in UTC."
            ));
        }
        if counts.cut_lines > 0 {
            let events = counted(counts.cut_lines, "audit event");
            caveats.push(format!(
                "Skipped {events} that had been cut short or damaged, so counts may be too low."
            ));
        }
        let unlisted =
            self.refused.unlisted + self.policy_failures.unlisted + self.unlisted_changes;
        if unlisted > 0 {
            caveats.push(format!(
                "The lists of refusals, failed policies and changes are cut at {MAX_LISTED}, which leaves out {unlisted}."
            ));
        }
        caveats
    }
}
