//! Reading an audit log, and the apiserver's own beside it, entry by entry and in bounded memory.

use std::collections::VecDeque;

use jiff::SignedDuration;
use serde_json::Value;

use super::apiserver_log::FailedOpenLines;
use super::audit_event::AuditEvent;
use super::call_failure::FailureReader;
use super::{AuditedRequest, DuplicateFilter, wrappings};
use crate::record::TextPolicy;

/// How many requests wait for a cause that the apiserver's log may yet give.
const MAX_WAITING: usize = 10_000;
/// How deep one wrapping may lie in another.
const MAX_WRAPPINGS: usize = 3;
/// The longest that a write takes. It stands in where a log has only one time of a request.
const LONGEST_REQUEST: SignedDuration = SignedDuration::from_secs(35);
/// What every form of an audit event holds.
const MARKS: [&str; 4] = ["auditID", "audit.k8s.io/v1", "AuditId", "protoPayload"];

/// Whether a text is worth reading as an audit log.
pub fn may_hold_audit_events(text: &str) -> bool {
    MARKS.iter().any(|mark| text.contains(mark))
}

/// What an entry of a log turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EntryKind {
    Other,
    ApiserverLog,
    AuditLog,
}

/// What has been read so far.
#[derive(Clone, Copy, Default)]
pub struct AuditCounts {
    /// The finished requests, whether or not they met a webhook.
    pub requests: u64,
    /// The events that were cut short, or could not be read for another reason.
    pub cut_lines: u64,
    /// The calls that failed open, and of which no cause was found.
    pub without_cause: u64,
}

/// Turns entries into requests.
pub struct AuditReader {
    policy: TextPolicy,
    /// Whether a request may wait for its cause. One from a live stream must not.
    pub may_wait: bool,
    pub counts: AuditCounts,
    pub duplicates: DuplicateFilter,
    failures: FailureReader,
    failed_open: FailedOpenLines,
    waiting: VecDeque<AuditedRequest>,
    ready: VecDeque<AuditedRequest>,
}

impl AuditReader {
    pub fn new(policy: TextPolicy) -> Self {
        Self {
            policy,
            may_wait: true,
            counts: AuditCounts::default(),
            duplicates: DuplicateFilter::default(),
            failures: FailureReader::default(),
            failed_open: FailedOpenLines::default(),
            waiting: VecDeque::new(),
            ready: VecDeque::new(),
        }
    }

    /// Reads one chunk of a log. Its requests then come from `next_request`.
    pub fn read(&mut self, chunk: &str) -> EntryKind {
        self.read_line(chunk, MAX_WRAPPINGS)
    }

    pub fn next_request(&mut self) -> Option<AuditedRequest> {
        self.ready.pop_front()
    }

    /// Lets go of the requests that wait, once every log has been read.
    pub fn finish(&mut self) {
        while let Some(request) = self.waiting.pop_front() {
            self.release(request);
        }
    }

    /// Whether the apiserver's own log has named a call that failed open.
    pub fn has_causes(&self) -> bool {
        self.failed_open.count > 0
    }

    fn read_line(&mut self, line: &str, wrappings_left: usize) -> EntryKind {
        // No prefix that an export adds has a brace in it.
        let json = line.find('{').map_or("", |start| &line[start..]);
        if let Ok(event) = serde_json::from_str::<AuditEvent<'_>>(json)
            && event.is_event()
        {
            self.read_event(&event);
            return EntryKind::AuditLog;
        }
        if self.failed_open.read(line, &mut self.failures) {
            return EntryKind::ApiserverLog;
        }
        let mut kind = EntryKind::Other;
        let mut rest = if wrappings_left > 0 { json } else { "" };
        let mut is_whole = wrappings_left > 0;
        // Entries may follow one another on a line, alone or in an array.
        while is_whole && !rest.is_empty() {
            let mut entries = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
            let mut lines = Vec::new();
            match entries.next() {
                Some(Ok(entry)) => wrappings::unwrap(&entry, &mut lines),
                _ => is_whole = false,
            }
            for line in lines {
                kind = kind.max(self.read_line(&line, wrappings_left - 1));
            }
            rest = rest[entries.byte_offset()..].trim_start_matches([',', ']', ' ']);
        }
        let unread = if wrappings_left > 0 { rest } else { json };
        if !is_whole && may_hold_audit_events(unread) {
            self.counts.cut_lines += 1;
            return EntryKind::AuditLog;
        }
        kind
    }

    fn read_event(&mut self, event: &AuditEvent<'_>) {
        if !event.is_final() {
            return;
        }
        let request = AuditedRequest::of(event, self.policy, &mut self.failures);
        // A client may choose its own ID.
        if request.is_some()
            && !event.id.is_empty()
            && !self
                .duplicates
                .is_new((&event.id, event.request_received_timestamp))
        {
            return;
        }
        self.counts.requests += 1;
        let Some(mut request) = request else {
            return;
        };
        self.add_causes(&mut request);
        if !self.may_wait || request.calls_without_cause().next().is_none() {
            return self.release(request);
        }
        self.waiting.push_back(request);
        if self.waiting.len() > MAX_WAITING
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.release(oldest);
        }
    }

    fn add_causes(&self, request: &mut AuditedRequest) {
        let (start, took) = match request.took {
            Some(took) => (request.time, took),
            None => (
                request
                    .time
                    .checked_sub(LONGEST_REQUEST)
                    .unwrap_or(request.time),
                LONGEST_REQUEST * 2,
            ),
        };
        for call in request.calls_without_cause() {
            let webhook = call.webhook.as_deref().unwrap_or_default();
            if let Some(failure) = self.failed_open.failure(webhook, start, took) {
                failure.apply_to(call);
            }
        }
    }

    fn release(&mut self, mut request: AuditedRequest) {
        self.add_causes(&mut request);
        self.counts.without_cause += request.calls_without_cause().count() as u64;
        self.ready.push_back(request);
    }
}
