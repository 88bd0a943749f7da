//! One dry run, what came of it, and what may be said about that.

use std::cell::Cell;

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use serde_json::Value;

use super::checks::{CheckFailure, CheckOutcome, SkipReason};
use super::variants::is_padding;
use crate::admission::reads_like_crash;
use crate::admission::{ReviewScanner, WebhookResponse, patched_object, text_filter_for};
use crate::capture::Redactor;
use crate::load::{LoadTarget, ReviewTemplate};
use crate::record::{Cause, Failure, Note, Outcome, TextPolicy, WebhookType};
use crate::upstream::ReviewClient;
use crate::util::json::Fields;
use crate::util::json_pointer::{JsonPointer, PointerPattern, each_string_mut};
use crate::util::text::{capped, some_of};
use crate::util::units::show_duration;
use crate::webhooks::Registration;

/// The most that is shown of what became of a call.
const MAX_DESCRIPTION_BYTES: usize = 500;

/// Sends reviews to the webhook under test as dry runs, counts them, and describes their results.
pub struct TestClient<'a> {
    target: &'a LoadTarget,
    /// Sends the reviews. Its verdicts keep the patch and the text, and are never shown.
    unfiltered: ReviewClient,
    /// Judges an answer again, with the user's filter for text.
    filtered: ReviewClient,
    pub ignored: &'a [PointerPattern],
    pub schemas: super::pruning::CustomSchemas,
    calls: Cell<usize>,
}

/// What became of one dry run. Its text is unfiltered, so only `TestClient` words it.
#[derive(Clone, Default)]
pub struct CallResult {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    /// Whether the patch makes the apiserver drop a field of a custom resource's metadata.
    pub drops_metadata: bool,
    /// The object after the patch.
    pub object: Value,
    /// The message, the warnings and the patch, for searching.
    text: String,
    uid: String,
    body: Bytes,
    answer: Option<Result<WebhookResponse, Failure>>,
}

impl CallResult {
    pub fn is_admitted(&self) -> bool {
        matches!(self.outcome, Outcome::Allowed | Outcome::Patched)
    }

    /// Whether the apiserver would take the answer, as an admission or a denial.
    pub fn is_answered(&self) -> bool {
        self.is_admitted() || self.outcome == Outcome::Denied
    }

    /// Whether the message, a warning or the patch has this word.
    pub fn mentions(&self, word: &str) -> bool {
        self.text.contains(word)
    }

    pub fn is_caught_crash(&self) -> bool {
        self.outcome == Outcome::Denied && reads_like_crash(&self.text)
    }

    /// Whether the answer is in v1beta1 and has the uid, neither of which the apiserver demands.
    pub fn is_complete_v1beta1(&self) -> bool {
        let Some(Ok(answer)) = &self.answer else {
            return false;
        };
        let review: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
        self.is_answered()
            && review.text("/apiVersion") == "admission.k8s.io/v1beta1"
            && review.text("/response/uid") == self.uid
    }
}

impl<'a> TestClient<'a> {
    /// Makes one handshake. It is an error if that fails.
    pub async fn connect(target: &'a LoadTarget, ignored: &'a [PointerPattern]) -> Result<Self> {
        let new = || target.client(&target.path, None);
        let client = new().with_text_policy(TextPolicy::Keep);
        let name = &target.name;
        let handshake = tokio::time::timeout(target.timeout, client.handshake()).await;
        let handshake = handshake.map_err(|_| {
            anyhow!(
                "cannot reach {name}: no connection in {}; \
                 check the address, and that the webhook runs",
                show_duration(target.timeout)
            )
        })?;
        if let Err(failure) = handshake {
            let next_step = match failure.cause {
                Cause::CertUnknownAuthority if target.webhook.is_none() => "Give its CA with --ca.",
                Cause::CertNameMismatch if target.webhook.is_none() => {
                    "Give its name with --server-name."
                }
                cause => cause.next_step(),
            };
            bail!("cannot reach {name}: {failure}. {next_step}");
        }
        Ok(Self {
            target,
            unfiltered: client,
            filtered: new(),
            ignored,
            schemas: Default::default(),
            calls: Cell::new(0),
        })
    }

    pub fn webhook(&self) -> Option<&Registration> {
        self.target.webhook.as_ref()
    }

    pub fn is_validating(&self) -> bool {
        self.target.webhook_type == Some(WebhookType::Validating)
    }

    pub fn calls(&self) -> usize {
        self.calls.get()
    }

    /// Sends the review as a dry run, under a new uid.
    pub async fn send(&self, review: &Value) -> CallResult {
        let Ok(template) = ReviewTemplate::new(review.clone(), true) else {
            return CallResult::default();
        };
        let (body, uid) = template.fresh();
        self.calls.set(self.calls.get() + 1);
        let answer = self.unfiltered.send(body.clone()).await;
        let verdict = self.unfiltered.judge(&body, answer.as_ref());
        // A webhook may write the uid into the object, and no two calls share one.
        let patch = verdict.changes.unwrap_or_default().replace(&uid, "uid");
        let sent = review.at("/request/object");
        let object = match verdict.outcome {
            Outcome::Patched => (serde_json::from_str::<Value>(&patch).ok())
                .and_then(|patch| patched_object(sent, &patch)),
            _ => Some(sent.clone()),
        };
        let texts = (verdict.response.message.into_iter()).chain(verdict.response.warnings);
        let drops_metadata = verdict.notes.contains(&Note::MetadataDropped);
        let outcome = match object {
            // The apiserver admits the object, but no webhook means to lose its labels.
            _ if drops_metadata => Outcome::Failed,
            Some(_) => verdict.outcome,
            None => Outcome::Forwarded,
        };
        CallResult {
            outcome,
            cause: verdict.cause,
            drops_metadata,
            object: object.unwrap_or_default(),
            text: texts.chain([patch]).collect(),
            uid,
            body,
            answer: Some(answer),
        }
    }

    /// What became of a call, in words that follow a subject: "was denied: no team label".
    pub fn describe(&self, reply: &CallResult) -> String {
        let start = match reply.outcome {
            Outcome::Allowed => return "was allowed".into(),
            Outcome::Patched => return "was patched".into(),
            Outcome::Denied => "was denied",
            Outcome::Failed => "failed",
            _ => "got a redirect, or an answer that could not be judged",
        };
        let Some(answer) = &reply.answer else {
            return start.into();
        };
        let verdict = self.filtered.judge(&reply.body, answer.as_ref());
        let detail = if reply.outcome == Outcome::Denied {
            None
        } else {
            verdict.detail
        };
        let texts = detail.into_iter().chain(verdict.response.message);
        let all = texts.fold(start.to_owned(), |all, text| format!("{all}: {text}"));
        capped(&without_values(&reply.body, &all), MAX_DESCRIPTION_BYTES)
    }

    /// Lists paths in the object, whose keys the webhook may have chosen, as far as they may be
    /// shown.
    pub fn describe_paths(&self, reply: &CallResult, pointers: &[JsonPointer]) -> String {
        let filter = text_filter_for(&reply.body, self.target.text_policy);
        let shown: Vec<_> = pointers
            .iter()
            .map(|pointer| filter.pointer(pointer.as_str()))
            .collect();
        without_values(&reply.body, &some_of(&shown, 4))
    }

    /// The outcome for a review that got no usable answer. `what` names the review.
    pub fn unanswered(&self, what: &str, review: &Value, reply: &CallResult) -> CheckOutcome {
        let evidence = format!("{what} {}", self.describe(reply));
        match reply.cause {
            Some(cause) => CheckOutcome::Fail(CheckFailure {
                code: cause.as_str(),
                cause: Some(cause),
                evidence,
                review: review.clone(),
            }),
            None if reply.drops_metadata => {
                CheckOutcome::fail(Note::MetadataDropped.as_str(), evidence, review)
            }
            None => SkipReason::Unanswered.because(evidence),
        }
    }
}

/// The text without the secret values of the review. The filter lets text about a Pod through,
/// which may quote its `env`.
fn without_values(review: &[u8], text: &str) -> String {
    let mut redactor = Redactor::new(&ReviewScanner::read(review));
    redactor.read_values(review);
    redactor.text(text)
}

/// The review as a capture would hold it, but with the padding that makes it large.
pub fn redacted(review: &Value) -> Value {
    let text = review.to_string();
    let clean = Redactor::new(&ReviewScanner::read(text.as_bytes())).review(text.as_bytes());
    let clean = clean.and_then(|clean| serde_json::from_str(&clean).ok());
    let mut clean: Value = clean.unwrap_or_default();
    each_string_mut(&mut clean, &JsonPointer::default(), &mut |pointer, text| {
        if is_padding(review.text(pointer)) {
            *text = review.text(pointer).into();
        }
    });
    clean
}
