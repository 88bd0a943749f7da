//! Adding up a replay as its answers come in.

use std::time::Duration;

use super::comparison::{ReplayedCall, as_captured, compare, sets_env_without_checksum};
use super::result::ReplayResult;
use crate::admission::{ReviewScanner, Verdict, text_filter_for};
use crate::capture::{CaptureKey, CapturedCall, KEY_VARIABLE};
use crate::output::NotChecked;
use crate::record::summary::CallSummary;
use crate::record::{Outcome, TextPolicy};
use crate::util::json::Fields;
use crate::util::json_pointer::PointerPattern;
use crate::util::text::counted;
use crate::util::units::millis;

/// What the target answered to one replayed call.
pub struct NewAnswer {
    pub verdict: Verdict,
    /// The uid that the request had in the replay.
    pub uid: String,
    pub latency: Duration,
}

/// The result of a replay while it runs.
#[derive(Default)]
pub struct ReplayTally<'a> {
    ignored: &'a [PointerPattern],
    keys: &'a [CaptureKey],
    text_policy: TextPolicy,
    /// The path that every call is sent to, if the user's URL has one.
    url_path: Option<&'a str>,
    result: ReplayResult,
    before: CallSummary,
    after: CallSummary,
    /// The captured path of the first call that was answered.
    first_path: Option<String>,
    has_several_paths: bool,
    calls_of_other_paths: usize,
    calls_without_checksums: usize,
    calls_partly_compared: usize,
    calls_needing_key: usize,
}

impl<'a> ReplayTally<'a> {
    pub fn new(
        ignored: &'a [PointerPattern],
        keys: &'a [CaptureKey],
        text_policy: TextPolicy,
        url_path: Option<&'a str>,
    ) -> Self {
        Self {
            ignored,
            keys,
            text_policy,
            url_path,
            ..Self::default()
        }
    }

    /// Compares the two answers to the call at this index of the capture. Returns whether the call
    /// fails now and did not before.
    pub fn add(&mut self, index: usize, call: &CapturedCall, new: NewAnswer) -> bool {
        let mut verdict = new.verdict;
        let latency_ms = millis(new.latency);
        self.before
            .add_call(call.answer.outcome, call.answer.cause, call.latency_ms);
        self.after
            .add_call(verdict.outcome, verdict.cause, latency_ms);
        let first_path = self.first_path.get_or_insert_with(|| call.path.clone());
        self.has_several_paths |= call.path != *first_path;
        if self.url_path.is_some_and(|path| path != call.path) {
            self.calls_of_other_paths += 1;
        }

        // A webhook may quote the uid, which is new in each replay.
        let response = &mut verdict.response;
        let texts = response.message.iter_mut().chain(&mut response.warnings);
        for text in texts.chain(&mut verdict.changes) {
            *text = text.replace(&new.uid, call.request.text("/request/uid"));
        }
        let body = call.request.to_string();
        let review = ReviewScanner::read(body.as_bytes());
        // What the user kept in the request was still taken out of the record's messages.
        if call.keeps_more()
            && call.answer.has_redacted_text()
            && review.reason_to_withhold().is_none()
        {
            let filter = text_filter_for(body.as_bytes(), TextPolicy::Guarded);
            let response = &mut verdict.response;
            for text in response.message.iter_mut().chain(&mut response.warnings) {
                *text = filter.prose(&*text);
            }
        }
        let checksummer = call.checksummer(self.keys);
        let answer = as_captured(verdict, call, body.as_bytes(), &review, checksummer.clone());
        let replayed = ReplayedCall {
            number: index + 1,
            captured: call,
            review: &review,
            answer: &answer,
            checksummer: checksummer.as_ref(),
            latency_ms,
        };
        let filter = text_filter_for(body.as_bytes(), self.text_policy);
        let comparison = compare(&replayed, filter, self.ignored);
        self.calls_without_checksums += usize::from(sets_env_without_checksum(call));
        self.calls_partly_compared += usize::from(comparison.has_uncompared);
        self.calls_needing_key += usize::from(comparison.needs_key);
        if let Some(changed) = comparison.changed {
            self.result.add_changed(changed);
        }
        answer.outcome == Outcome::Failed && call.answer.outcome != Outcome::Failed
    }

    pub fn finish(mut self) -> ReplayResult {
        self.result.changed.sort_by_key(|changed| changed.call);
        ReplayResult {
            calls: self.after.calls,
            lacks_key: self.calls_needing_key > 0,
            not_checked: self.not_checked(),
            latency_before_ms: self.before.latency(),
            latency_ms: self.after.latency(),
            ..self.result
        }
    }

    fn not_checked(&self) -> Vec<NotChecked> {
        let mut entries = Vec::new();
        let mut add = |calls: usize, what: &str, reason: &str| {
            if calls > 0 {
                let what = format!("{what}, in {}", counted(calls, "call"));
                entries.push(NotChecked::new(what, reason));
            }
        };
        add(
            self.calls_without_checksums,
            "`env` values that the webhook sets",
            "a change in them cannot be seen in a capture of version 1; \
             capture again with this release",
        );
        add(
            self.calls_needing_key,
            "redacted values that the webhook sets",
            &format!(
                "the key that they were captured with is not here; set {KEY_VARIABLE} to what \
                 ~/.config/webhook-tap/capture.key holds on that machine"
            ),
        );
        add(
            self.calls_partly_compared,
            "parts of the answer",
            "they overlap with values that were redacted; \
             on a test cluster, capture with --keep-env or --keep PATH",
        );
        // With one path in the capture, another in the URL is a handler that has moved.
        if self.has_several_paths {
            add(
                self.calls_of_other_paths,
                "the handler that gave the captured answer",
                "the capture has several paths, and every call went to the URL's; \
                 leave the path out of the URL",
            );
        }
        entries
    }
}
