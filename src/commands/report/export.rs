//! `--export`: what was read, as traces at its own time.

use std::time::SystemTime;

use anyhow::Result;

use crate::logs::AuditedRequest;
use crate::record::{Outcome, Record, RequestSummary, WebhookType};
use crate::telemetry::{ComputedSpan, PatientExporter, SpanAttributes};

/// Sends a request as a trace, with a span for each call that is known.
pub fn request(exporter: &PatientExporter, audited: &AuditedRequest) -> Result<()> {
    let request = &audited.request;
    let mut attributes = request_attributes(request);
    attributes.add("k8s.audit.id", Some(audited.id.clone()));
    attributes.add("http.response.status_code", audited.status.map(i64::from));
    attributes.add("webhook_tap.mutating_ms", audited.mutating_ms);
    attributes.add("webhook_tap.validating_ms", audited.validating_ms);
    let failures = audited.policy_failures.iter();
    attributes.add_list(
        "webhook_tap.policy_failures",
        failures.map(|failure| failure.policy.clone()),
    );
    let name = [&request.operation, &request.kind].map(|part| part.as_deref().unwrap_or_default());
    let refusal = audited.refusal.as_ref();
    let root = ComputedSpan {
        name: name.join(" "),
        start_ms: 0.0,
        took_ms: audited.took.map_or(0.0, |took| took.as_millis_f64()),
        error: refusal.map(|refusal| {
            format!(
                "refused by {}",
                refusal.by.as_deref().unwrap_or("a webhook")
            )
        }),
        attributes,
    };
    let is_mutating = |call: &&Record| call.webhook_type == Some(WebhookType::Mutating);
    // The log has one time for all mutating webhooks, which is a call's own only if it was alone.
    let lone_ms = audited
        .mutating_ms
        .filter(|_| audited.calls.iter().filter(is_mutating).count() == 1);
    let calls = audited
        .calls
        .iter()
        .map(|call| call_span(call, lone_ms.filter(|_| is_mutating(&call))));
    exporter.trace(SystemTime::from(audited.time), root, calls.collect())
}

fn request_attributes(request: &RequestSummary) -> SpanAttributes {
    let mut attributes = SpanAttributes::default();
    attributes.add("admission.request.operation", request.operation.clone());
    attributes.add("admission.request.kind.kind", request.kind.clone());
    attributes.add("admission.request.namespace", request.namespace.clone());
    attributes.add("admission.request.name", request.name.clone());
    attributes.add("admission.request.user.name", request.user.clone());
    attributes.add("admission.request.dryrun", request.dry_run);
    attributes
}

/// A call whose time is not known has no length.
fn call_span(call: &Record, took_ms: Option<f64>) -> ComputedSpan {
    let mut attributes = request_attributes(&call.request);
    attributes.add("webhook_tap.webhook", call.webhook.clone());
    attributes.add("webhook_tap.configuration", call.configuration.clone());
    attributes.add(
        "webhook_tap.type",
        call.webhook_type.map(|kind| kind.as_str()),
    );
    attributes.add("webhook_tap.outcome", Some(call.outcome.as_str()));
    attributes.add("webhook_tap.effect", Some(call.effect.as_str()));
    attributes.add("webhook_tap.timed", Some(took_ms.is_some()));
    attributes.add("error.type", call.cause.map(|cause| cause.as_str()));
    attributes.add(
        "admission.response.result.message",
        call.response.message.clone(),
    );
    let steps = call.response.patch.iter();
    attributes.add_list(
        "webhook_tap.patch",
        steps.map(|step| format!("{} {}", step.op, step.path)),
    );
    let meaning = call
        .cause
        .map_or("the audit log gives no cause", |cause| cause.meaning());
    ComputedSpan {
        name: call.webhook.clone().unwrap_or("(unknown)".into()),
        start_ms: 0.0,
        took_ms: took_ms.unwrap_or(0.0),
        error: (call.outcome == Outcome::Failed)
            .then(|| call.detail.clone().unwrap_or(meaning.into())),
        attributes,
    }
}
