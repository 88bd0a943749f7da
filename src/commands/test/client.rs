//! One dry run, what came of it, and what may be said about that.

use std::cell::Cell;

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use serde_json::Value;

use super::checks::{Fault, Finding, Skip};
use crate::admission::{ReviewScanner, WebhookResponse, patched_object, text_filter_for};
use crate::capture::Redactor;
use crate::load::destination::Destination;
use crate::load::inputs::Template;
use crate::record::{Cause, Failure, Outcome, TextPolicy, WebhookType};
use crate::upstream::ReviewClient;
use crate::util::json::Fields;
use crate::util::json_pointer::{JsonPointer, PointerPattern};
use crate::util::text::{capped, some_of};
use crate::util::units::show_duration;
use crate::webhooks::Registration;

const LONGEST_DESCRIPTION: usize = 500;
/// Frameworks catch a crash and answer with a denial. The code does not tell: some give 500 to every denial.
const CRASH_WORDS: [&str; 5] = [
    "panic:",
    "runtime error:",
    "nil pointer dereference",
    "nullpointerexception",
    "traceback (most recent call last)",
];

pub struct Caller<'a> {
    destination: &'a Destination,
    /// Its verdicts keep the patch and the text, and are never shown.
    client: ReviewClient,
    /// Judges an answer again, behind the user's gate.
    gated: ReviewClient,
    pub ignored: &'a [PointerPattern],
    calls: Cell<usize>,
}

#[derive(Clone, Default)]
pub struct Reply {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    /// After the patch.
    pub object: Value,
    /// The message, the warnings and the patch, for searching.
    text: String,
    uid: String,
    body: Bytes,
    answer: Option<Result<WebhookResponse, Failure>>,
}

impl Reply {
    pub fn is_admitted(&self) -> bool {
        matches!(self.outcome, Outcome::Allowed | Outcome::Patched)
    }

    pub fn is_answered(&self) -> bool {
        self.is_admitted() || self.outcome == Outcome::Denied
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.text.contains(word)
    }

    pub fn is_caught_crash(&self) -> bool {
        let text = self.text.to_ascii_lowercase();
        self.outcome == Outcome::Denied && CRASH_WORDS.iter().any(|word| text.contains(word))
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

impl<'a> Caller<'a> {
    pub async fn connect(
        destination: &'a Destination,
        ignored: &'a [PointerPattern],
    ) -> Result<Self> {
        let new = || destination.caller(&destination.path, None);
        let (client, name) = (new().with_text_policy(TextPolicy::Keep), &destination.name);
        let handshake = tokio::time::timeout(destination.timeout, client.handshake()).await;
        let handshake = handshake.map_err(|_| {
            anyhow!(
                "cannot reach {name}: no connection in {}; check the address, and that the webhook runs",
                show_duration(destination.timeout)
            )
        })?;
        if let Err(failure) = handshake {
            let next_step = match failure.cause {
                Cause::CertUnknownAuthority if destination.webhook.is_none() => {
                    "Give its CA with --ca."
                }
                Cause::CertNameMismatch if destination.webhook.is_none() => {
                    "Give its name with --server-name."
                }
                cause => cause.next_step(),
            };
            bail!("cannot reach {name}: {failure}. {next_step}");
        }
        Ok(Self {
            destination,
            client,
            gated: new(),
            ignored,
            calls: Cell::new(0),
        })
    }

    pub fn webhook(&self) -> Option<&Registration> {
        self.destination.webhook.as_ref()
    }

    pub fn is_validating(&self) -> bool {
        self.destination.webhook_type == Some(WebhookType::Validating)
    }

    pub fn calls(&self) -> usize {
        self.calls.get()
    }

    pub async fn ask(&self, review: &Value) -> Reply {
        let Ok(template) = Template::new(review.clone(), true) else {
            return Reply::default();
        };
        let (body, uid) = template.fresh();
        self.calls.set(self.calls.get() + 1);
        let answer = self.client.send(body.clone()).await;
        let verdict = self.client.judge(&body, answer.as_ref());
        // A webhook may write the uid into the object, and no two calls share one.
        let patch = verdict.changes.unwrap_or_default().replace(&uid, "uid");
        let sent = review.at("/request/object");
        let object = match verdict.outcome {
            Outcome::Patched => (serde_json::from_str::<Value>(&patch).ok())
                .and_then(|patch| patched_object(sent, &patch)),
            _ => Some(sent.clone()),
        };
        let texts = (verdict.response.message.into_iter()).chain(verdict.response.warnings);
        Reply {
            outcome: object
                .as_ref()
                .map_or(Outcome::Forwarded, |_| verdict.outcome),
            cause: verdict.cause,
            object: object.unwrap_or_default(),
            text: texts.chain([patch]).collect(),
            uid,
            body,
            answer: Some(answer),
        }
    }

    /// As in "the review was denied: no team label".
    pub fn describe(&self, reply: &Reply) -> String {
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
        let verdict = self.gated.judge(&reply.body, answer.as_ref());
        let detail = verdict.detail.filter(|_| reply.outcome != Outcome::Denied);
        let texts = detail.into_iter().chain(verdict.response.message);
        let all = texts.fold(start.to_owned(), |all, text| format!("{all}: {text}"));
        capped(&without_values(&reply.body, &all), LONGEST_DESCRIPTION)
    }

    /// Places in the object, whose keys the webhook may have chosen.
    pub fn places(&self, reply: &Reply, pointers: &[JsonPointer]) -> String {
        let filter = text_filter_for(&reply.body, self.destination.text_policy);
        let shown: Vec<_> = pointers
            .iter()
            .map(|pointer| filter.pointer(pointer.as_str()))
            .collect();
        without_values(&reply.body, &some_of(&shown, 4))
    }

    /// For a review that got no usable answer. `what` names it.
    pub fn unanswered(&self, what: &str, review: &Value, reply: &Reply) -> Finding {
        let evidence = format!("{what} {}", self.describe(reply));
        match reply.cause {
            Some(cause) => Finding::Fail(Fault {
                code: cause.as_str(),
                cause: Some(cause),
                evidence,
                review: review.clone(),
            }),
            None => Skip::Unanswered.because(evidence),
        }
    }
}

/// The gate lets text about a Pod through, which may quote its `env`.
fn without_values(review: &[u8], text: &str) -> String {
    let mut redactor = Redactor::new(&ReviewScanner::read(review));
    redactor.review(review);
    redactor.text(text).into_owned()
}

/// As a capture would hold it.
pub fn redacted(review: &Value) -> Value {
    let text = review.to_string();
    let clean = Redactor::new(&ReviewScanner::read(text.as_bytes())).review(text.as_bytes());
    (clean.and_then(|clean| serde_json::from_str(&clean).ok())).unwrap_or_default()
}
