//! What `--probe` saw of one webhook: requests through the apiserver, beside direct calls.

use serde_json::Value;

use super::is_slow;
use crate::admission::{Verdict, text_filter_for};
use crate::cluster::ApiError;
use crate::commands::check::hop::Hop;
use crate::record::{Cause, Note, TextPolicy};
use crate::redact::TextFilter;
use crate::util::text::capped;
use crate::webhooks::Registration;

/// A replica is slower than the quickest if it takes this many times as long…
const SLOWER_FACTOR: f64 = 4.0;
/// …and this many milliseconds longer.
const SLOWER_MS: f64 = 200.0;
/// The most that is shown of an error.
const LONGEST_ERROR: usize = 600;

/// The calls of one webhook's probe.
#[derive(Default)]
pub struct ProbeResult {
    /// As in "a dry-run CREATE of Pod shop/web".
    pub title: String,
    /// The object of the dry run. A conversion webhook is probed by lists, and has none.
    pub object: Option<Value>,
    /// A review of what was sent. With `text_policy`, it decides what may be quoted.
    pub review: String,
    pub text_policy: TextPolicy,
    pub via_apiserver: CallsViaApiserver,
    /// Whether each request, on each apiserver, was seen to be answered by the webhook.
    pub is_answered_everywhere: bool,
    /// Whether the object has nothing but metadata, though its kind needs more.
    pub is_incomplete_object: bool,
    /// Why the last request that the webhook answered was refused.
    pub refusal: Option<ShownError>,
    /// The webhook's own time, or the whole request's if the apiserver's metrics cannot be read.
    pub slowest_ms: f64,
    pub direct: Vec<DirectCalls>,
}

/// An error of the apiserver's, which may quote the object, with the text that may be shown of it.
pub struct ShownError {
    pub error: ApiError,
    pub shown: String,
}

impl ShownError {
    pub fn new(error: ApiError, shown: &str) -> Self {
        Self {
            error,
            shown: capped(shown, LONGEST_ERROR),
        }
    }
}

/// The calls that the apiserver made to the webhook for our requests.
#[derive(Default)]
pub struct CallsViaApiserver {
    /// The webhook's own times, where the apiserver's metrics give them.
    pub answered_ms: Vec<Option<f64>>,
    pub failed_ms: Vec<f64>,
    /// The error of the last failure. `failurePolicy: Ignore` hides it.
    pub last_error: Option<ShownError>,
}

/// The calls that we made to one server, round the apiserver.
pub struct DirectCalls {
    /// `pod web-0`, or an address.
    pub server: String,
    /// One after another. A call goes over the last one's connection if that one got an answer.
    pub calls: Vec<DirectCall>,
}

/// One call of ours, judged as the apiserver would judge it.
pub struct DirectCall {
    pub took_ms: f64,
    pub verdict: Verdict,
}

impl ProbeResult {
    pub fn text_filter(&self) -> TextFilter<'_> {
        text_filter_for(self.review.as_bytes(), self.text_policy)
    }

    /// The first failed call to each server that had one.
    pub fn direct_failures(&self) -> impl Iterator<Item = &DirectCall> {
        self.direct.iter().filter_map(DirectCalls::failure)
    }

    /// The slowest and the quickest server, if the one is much slower than the other.
    pub fn uneven_servers(&self) -> Option<(&DirectCalls, &DirectCalls)> {
        let by_time =
            |a: &&DirectCalls, b: &&DirectCalls| a.quickest_ms().total_cmp(&b.quickest_ms());
        let answering = || {
            self.direct
                .iter()
                .filter(|server| server.failure().is_none())
        };
        let quickest = answering().min_by(by_time)?;
        let slowest = answering().max_by(by_time)?;
        let limit_ms = f64::max(
            SLOWER_FACTOR * quickest.quickest_ms(),
            quickest.quickest_ms() + SLOWER_MS,
        );
        if slowest.quickest_ms() > limit_ms {
            Some((slowest, quickest))
        } else {
            None
        }
    }

    /// Whether the webhook was seen to take long over a call that had reached it.
    pub fn has_slow_call(&self, webhook: &Registration) -> bool {
        let mut answered_ms = self.via_apiserver.answered_ms.iter().flatten();
        let mut direct = self.direct.iter().flat_map(|server| &server.calls);
        let is_slow_call = |call: &DirectCall| {
            call.verdict.cause == Some(Cause::Timeout)
                || (call.is_answered() && is_slow(call.took_ms, webhook))
        };
        answered_ms.any(|took_ms| is_slow(*took_ms, webhook))
            || direct.any(is_slow_call)
            || self.uneven_servers().is_some()
    }
}

impl CallsViaApiserver {
    pub fn sent(&self) -> usize {
        self.answered_ms.len() + self.failed_ms.len()
    }

    pub fn were_all_answered(&self) -> bool {
        self.failed_ms.is_empty() && !self.answered_ms.is_empty()
    }

    pub fn error(&self) -> Option<&ApiError> {
        Some(&self.last_error.as_ref()?.error)
    }

    /// Where the error is hidden, a failure that took nearly the whole timeout counts as one.
    pub fn has_timed_out(&self, webhook: &Registration) -> bool {
        let timeout_ms = 1000.0 * webhook.timeout_seconds as f64;
        match self.error() {
            Some(error) => error.refusal().is_timeout(),
            None => self
                .failed_ms
                .iter()
                .any(|took_ms| *took_ms >= 0.95 * timeout_ms),
        }
    }
}

impl DirectCalls {
    /// The first call that failed.
    pub fn failure(&self) -> Option<&DirectCall> {
        self.calls.iter().find(|call| call.verdict.cause.is_some())
    }

    pub fn fails_in_tls(&self) -> bool {
        let cause = self.failure().and_then(|call| call.verdict.cause);
        cause.map(Hop::of_cause) == Some(Hop::Tls)
    }

    pub fn quickest_ms(&self) -> f64 {
        self.calls
            .iter()
            .map(|call| call.took_ms)
            .fold(f64::INFINITY, f64::min)
    }
}

impl DirectCall {
    /// Whether an HTTP response came, good or bad.
    pub fn is_answered(&self) -> bool {
        self.verdict.response.http_status.is_some()
    }

    /// Whether the apiserver takes its patch for an error of its own, at least on some versions.
    pub fn has_unusable_patch(&self) -> bool {
        self.verdict.cause == Some(Cause::PatchDoesNotApply)
            || self.verdict.notes.contains(&Note::UndecodablePatch)
    }
}
