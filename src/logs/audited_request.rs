//! What one audit event shows of admission, as records of calls.

use std::borrow::Cow;
use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::audit_event::{AuditEvent, ResponseStatus, parsed};
use super::call_failure::{CallFailure, FailureReader};
use crate::admission::{reads_like_internal_error, text_filter_for};
use crate::explain::Refusal;
use crate::record::text_filter::ResponseText;
use crate::record::{
    Cause, Effect, MAX_NAME, Note, Outcome, Record, RecordSource, RequestSummary, SCHEMA,
    TRACE_PREFIX, TextPolicy, WebhookType,
};
use crate::redact::{TextFilter, WithholdReason, names_credentials};
use crate::util::json::Fields;
use crate::util::text::capped;

const MUTATION: &str = "mutation.webhook.admission.k8s.io/";
const PATCH: &str = "patch.webhook.admission.k8s.io/";
const MUTATOR_FAILED_OPEN: &str = "failed-open.mutation.webhook.admission.k8s.io/";
const VALIDATOR_FAILED_OPEN: &str = "failed-open.validating.webhook.admission.k8s.io/";
const MUTATING_LATENCY: &str = "apiserver.latency.k8s.io/mutating-webhook";
const VALIDATING_LATENCY: &str = "apiserver.latency.k8s.io/validating-webhook";
const POLICY_FAILURE: &str = "validation.policy.admission.k8s.io/validation_failure";

/// A request of which the log shows a call to a webhook, or that failed a policy.
pub struct AuditedRequest {
    pub id: String,
    pub time: Timestamp,
    pub took: Option<SignedDuration>,
    pub request: RequestSummary,
    pub status: Option<u16>,
    /// The calls that are known, in order. A validating webhook that allows leaves no trace.
    pub calls: Vec<Record>,
    /// Why admission refused it, if it did.
    pub refusal: Option<AdmissionRefusal>,
    /// The policies that it failed, and whose bindings do not deny.
    pub policy_failures: Vec<FailedPolicy>,
    /// The time in all mutating webhooks. The apiserver notes it only for a slow request.
    pub mutating_ms: Option<f64>,
    /// The same, of the slowest validating webhook.
    pub validating_ms: Option<f64>,
}

/// A refusal by a webhook or a policy.
pub struct AdmissionRefusal {
    /// The webhook or the policy, if it is named.
    pub by: Option<String>,
    pub cause: Option<Cause>,
    /// What may be shown of the message.
    pub message: Option<String>,
    /// The apiserver's whole sentence, with only that much of a denial's message.
    pub sentence: String,
}

/// A ValidatingAdmissionPolicy that a request failed, as a binding with the action Audit notes it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailedPolicy {
    pub policy: String,
    #[serde(default)]
    pub message: String,
    #[serde(default)]
    validation_actions: Vec<String>,
}

/// The value of a `mutation.` annotation.
#[derive(Deserialize)]
struct Mutation<'a> {
    #[serde(borrow)]
    configuration: Cow<'a, str>,
    #[serde(borrow)]
    webhook: Cow<'a, str>,
    mutated: bool,
}

/// Makes the records of one event.
struct RequestReader<'a> {
    event: &'a AuditEvent<'a>,
    annotations: &'a BTreeMap<String, String>,
    policy: TextPolicy,
    audited: AuditedRequest,
    /// The values in the patches, which a later message may quote.
    patch_values: Vec<Value>,
}

impl AuditedRequest {
    /// `None` if the event shows nothing of admission.
    pub(super) fn of(
        event: &AuditEvent<'_>,
        policy: TextPolicy,
        failures: &mut FailureReader,
    ) -> Option<Self> {
        let no_annotations = BTreeMap::new();
        let annotations = event.annotations.as_ref().unwrap_or(&no_annotations);
        let ResponseStatus { code, message } = event.response_status.clone().unwrap_or_default();
        let message = message.filter(|_| code >= Some(400)).unwrap_or_default();
        let refusal = if message.is_empty() {
            Refusal::Other
        } else {
            Refusal::read(code, &message)
        };
        let is_refused = refusal.is_denial()
            || (refusal.involves_a_call() && refusal != Refusal::RequestTimeout);
        let is_of_admission = |key: &String| key.contains("webhook") || key == POLICY_FAILURE;
        if !is_refused && !annotations.keys().any(is_of_admission) {
            return None;
        }
        let millis = |key| {
            Some(
                annotations
                    .get(key)?
                    .parse::<SignedDuration>()
                    .ok()?
                    .as_millis_f64()
                    .max(0.0),
            )
        };
        let time = event.request_received_timestamp;
        let mut reader = RequestReader {
            event,
            annotations,
            policy,
            patch_values: Vec::new(),
            audited: Self {
                id: capped(&event.id, MAX_NAME),
                time,
                took: event.stage_timestamp.map(|end| end.duration_since(time)),
                request: event.summary(),
                status: code,
                calls: Vec::new(),
                refusal: None,
                policy_failures: Vec::new(),
                mutating_ms: millis(MUTATING_LATENCY),
                validating_ms: millis(VALIDATING_LATENCY),
            },
        };
        reader.read_mutators();
        if is_refused {
            reader.read_refusal(refusal, &message, failures);
        } else if refusal == Refusal::RequestTimeout
            && let Some(call) = reader.unjudged_mutator()
        {
            // It may have been the one that never answered.
            (call.outcome, call.effect) = (Outcome::Forwarded, Effect::Unknown);
        }
        reader.read_other_open_failures();
        reader.read_policy_failures();
        Some(reader.audited)
    }

    /// The calls that failed open, of which the cause is not known yet.
    pub fn calls_without_cause(&mut self) -> impl Iterator<Item = &mut Record> {
        let calls = self.calls.iter_mut();
        calls.filter(|call| {
            call.outcome == Outcome::Failed
                && call.effect != Effect::Rejected
                && call.cause.is_none()
        })
    }
}

impl AdmissionRefusal {
    /// Puts what may be shown of a denial's message in its place, at the end of the sentence.
    fn quote(&mut self, message: &str, shown: String) {
        self.sentence.truncate(self.sentence.len() - message.len());
        self.sentence += &shown;
        self.message = Some(shown);
    }
}

impl CallFailure {
    pub(super) fn apply_to(&self, call: &mut Record) {
        call.cause = self.cause;
        call.detail = self.error.as_deref().map(str::to_owned);
    }
}

impl RequestReader<'_> {
    fn call(&self, webhook: &str, webhook_type: WebhookType) -> Record {
        Record {
            schema: SCHEMA,
            time: self.audited.time,
            source: Some(RecordSource::AuditLog),
            webhook: Some(capped(webhook, MAX_NAME)),
            webhook_type: Some(webhook_type),
            outcome: Outcome::Allowed,
            effect: Effect::Admitted,
            request: self.audited.request.clone(),
            ..Record::default()
        }
    }

    fn fail_open(&self, call: &mut Record) {
        call.outcome = Outcome::Failed;
        call.effect = match self.audited.status {
            // A request that timed out may still have been stored.
            None | Some(504) => Effect::Unknown,
            Some(_) => Effect::FailedOpen,
        };
        if call.effect == Effect::FailedOpen && self.audited.status >= Some(400) {
            call.notes.push(Note::RefusedLater);
        }
    }

    fn read_mutators(&mut self) {
        let annotations = self.annotations;
        let places = annotations
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(MUTATION)?, value)));
        let mut places: Vec<_> = places.collect();
        // A place is `round_R_index_I`, and the index may have several digits.
        places.sort_by_key(|(place, _)| (place.split('_').nth(1), place.len(), *place));
        for (place, value) in places {
            let Ok(mutation) = serde_json::from_str::<Mutation<'_>>(value) else {
                continue;
            };
            let mut call = self.call(&mutation.webhook, WebhookType::Mutating);
            call.configuration = Some(capped(&mutation.configuration, MAX_NAME));
            if mutation.mutated {
                call.outcome = Outcome::Patched;
                self.read_patch(place, &mut call);
            } else if annotations.contains_key(&[MUTATOR_FAILED_OPEN, place].concat()) {
                self.fail_open(&mut call);
            }
            self.audited.calls.push(call);
        }
    }

    fn read_patch(&mut self, place: &str, call: &mut Record) {
        let annotation = self.annotations.get(&[PATCH, place].concat());
        let Some(mut annotation) =
            annotation.and_then(|text| serde_json::from_str::<Value>(text).ok())
        else {
            return;
        };
        let steps = annotation.list("/patch").iter();
        let patch = steps
            .map(|step| (step.text("/op").into(), step.text("/path").into()))
            .collect();
        let filtered = self.filter_without_body().apply(ResponseText {
            patch,
            ..ResponseText::default()
        });
        call.response.patch = filtered.patch;
        self.patch_values
            .extend(annotation.get_mut("patch").map(Value::take));
    }

    /// The calls that failed open, and that have no annotation beside the one that says so.
    fn read_other_open_failures(&mut self) {
        for (key, webhook) in self.annotations {
            let webhook_type = match key.strip_prefix(MUTATOR_FAILED_OPEN) {
                Some(place) if !self.annotations.contains_key(&[MUTATION, place].concat()) => {
                    WebhookType::Mutating
                }
                None if key.starts_with(VALIDATOR_FAILED_OPEN) => WebhookType::Validating,
                _ => continue,
            };
            let mut call = self.call(webhook, webhook_type);
            self.fail_open(&mut call);
            self.audited.calls.push(call);
        }
    }

    /// A binding that denies as well is left out, since its failure is the request's refusal. So are
    /// the policies with which `trace` times others, which always fail.
    fn read_policy_failures(&mut self) {
        let annotation = self.annotations.get(POLICY_FAILURE);
        let mut failures: Vec<FailedPolicy> = annotation
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default();
        failures.retain(|failure| {
            !failure
                .validation_actions
                .iter()
                .any(|action| action == "Deny")
        });
        failures.retain(|failure| !failure.policy.starts_with(TRACE_PREFIX));
        for failure in &mut failures {
            failure.policy = capped(&failure.policy, MAX_NAME);
            failure.message = self.shown(&failure.message);
        }
        self.audited.policy_failures = failures;
    }

    /// The last mutating webhook, if it changed nothing. That is also noted of one that ended the request.
    fn unjudged_mutator(&mut self) -> Option<&mut Record> {
        let has_validated = self
            .annotations
            .keys()
            .any(|key| key.starts_with(VALIDATOR_FAILED_OPEN));
        let last = self.audited.calls.last_mut()?;
        (last.outcome == Outcome::Allowed && !has_validated).then_some(last)
    }

    fn read_refusal(&mut self, refusal: Refusal<'_>, sentence: &str, failures: &mut FailureReader) {
        let mut found = AdmissionRefusal {
            by: None,
            cause: None,
            message: None,
            sentence: sentence.into(),
        };
        if let Refusal::PolicyDenied(denial) = refusal {
            found.by = Some(format!(
                "ValidatingAdmissionPolicy {}",
                capped(denial.policy, MAX_NAME)
            ));
            found.quote(denial.message, self.shown(denial.message));
            self.audited.refusal = Some(found);
            return;
        }
        let is_meant = |last: &Record| match refusal {
            Refusal::ConversionFailed(_) => false,
            _ => refusal
                .webhook()
                .is_none_or(|name| last.webhook.as_deref() == Some(name)),
        };
        let is_last_mutator = self.unjudged_mutator().is_some_and(|last| is_meant(last));
        let mut call = match (is_last_mutator, refusal.webhook()) {
            (true, _) => self.audited.calls.pop().unwrap_or_default(),
            (false, Some(name)) => self.call(name, WebhookType::Validating),
            (false, None) => Record {
                webhook: None,
                webhook_type: None,
                ..self.call("", WebhookType::Conversion)
            },
        };
        call.effect = Effect::Rejected;
        if let Refusal::WebhookDenied { message, .. } = refusal {
            call.outcome = Outcome::Denied;
            if let Some(message) = message {
                found.quote(message, self.shown(message));
            }
            call.response.message.clone_from(&found.message);
            if message.is_some_and(reads_like_internal_error) {
                call.notes.push(Note::InternalErrorAsDenial);
            }
        } else {
            call.outcome = Outcome::Failed;
            failures.read(sentence).apply_to(&mut call);
        }
        found.by.clone_from(&call.webhook);
        found.cause = call.cause;
        found.message = call.response.message.clone().or(call.detail.clone());
        self.audited.refusal = Some(found);
        self.audited.calls.push(call);
    }

    fn filter_without_body(&self) -> TextFilter<'static> {
        let request = &self.audited.request;
        let mut names = [&request.resource, &request.subresource]
            .into_iter()
            .flatten();
        if self.policy != TextPolicy::Keep && names.any(|name| names_credentials(name)) {
            TextFilter::Closed(WithholdReason::Credentials)
        } else {
            TextFilter::Open
        }
    }

    /// A message, less the values that it quotes of the request's body and of the patches.
    fn shown(&self, message: &str) -> String {
        let object = parsed(self.event.request_object);
        if object.is_null() && self.patch_values.is_empty() {
            return self.filter_without_body().prose(message);
        }
        let request = &self.audited.request;
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
            "uid": self.audited.id,
            "kind": {"kind": request.kind},
            "resource": {"resource": request.resource},
            "subResource": request.subresource,
            "object": object,
            "oldObject": {"patches": self.patch_values},
        }});
        text_filter_for(review.to_string().as_bytes(), self.policy).prose(message)
    }
}
