//! An object's chain as spans, with the attributes of a proxied call where they fit.

use super::result::{ObjectTrace, StepOutcome, TraceResult, TraceStep, end_ms};
use crate::telemetry::{ComputedSpan, SpanAttributes, Telemetry};
use crate::util::json_diff::ValueChange;
use crate::util::text::capped;

/// The most bytes of a text in an attribute. These limits are those of a call's record.
const LONGEST_TEXT: usize = 1024;
/// The most warnings in one span.
const MOST_WARNINGS: usize = 16;
/// The most changed paths in one span.
const MOST_CHANGES: usize = 100;

/// Exports an OpenTelemetry trace for each object, if an exporter is set up, and notes its id.
pub fn export_spans(result: &mut TraceResult, telemetry: &Telemetry) {
    for object in &mut result.objects {
        let (root, steps) = of_chain(object);
        object.trace_id = telemetry.export(result.started, root, steps);
    }
}

/// The root span, and the spans of the steps below it.
fn of_chain(object: &ObjectTrace) -> (ComputedSpan, Vec<ComputedSpan>) {
    let steps = object.steps.iter().filter(|step| !step.for_other_kinds);
    let failure = object
        .steps
        .iter()
        .find(|step| step.reached && step.rejects() && step.outcome == StepOutcome::Failed);
    let mut all = of_request(object);
    all.add("admission.response.result.message", short(&object.message));
    all.add("error.type", failure.and_then(error_type));
    all.add("webhook_tap.effect", Some(object.result.as_str()));
    all.add("webhook_tap.owner", object.owner.clone());
    all.add("webhook_tap.adds_up", object.adds_up);
    all.add("webhook_tap.timing.total_ms", Some(object.took_ms));
    all.add_list("webhook_tap.patch", paths(&object.changes));
    let root = ComputedSpan {
        name: format!("{} {}", object.operation, object.kind),
        start_ms: 0.0,
        took_ms: end_ms(&object.steps).max(object.took_ms),
        error: failure.and_then(|step| short(&step.message)),
        attributes: all,
    };
    (root, steps.map(|step| of_step(object, step)).collect())
}

fn of_request(object: &ObjectTrace) -> SpanAttributes {
    let mut all = SpanAttributes::default();
    all.add("admission.request.name", Some(object.name.clone()));
    all.add("admission.request.namespace", object.namespace.clone());
    all.add("admission.request.operation", Some(object.operation));
    all.add("admission.request.dryrun", Some(true));
    all.add("admission.request.kind.kind", Some(object.kind.clone()));
    all.add("admission.request.user.name", object.user.clone());
    all
}

fn of_step(object: &ObjectTrace, step: &TraceStep) -> ComputedSpan {
    let (allowed, error) = match step.outcome {
        StepOutcome::Allowed | StepOutcome::Patched => (Some(true), None),
        StepOutcome::Denied => (Some(false), None),
        StepOutcome::Failed => (None, Some(short(&step.message).unwrap_or_default())),
        StepOutcome::Skipped => (None, None),
    };
    let warnings = step.warnings.iter().take(MOST_WARNINGS);
    let warnings = warnings.map(|warning| capped(warning, LONGEST_TEXT));
    let mut all = of_request(object);
    all.add("error.type", error_type(step));
    all.add("admission.response.allowed", allowed);
    all.add(
        "admission.response.result.message",
        allowed.and(short(&step.message)),
    );
    all.add_list("admission.response.warnings", warnings);
    all.add("webhook_tap.webhook", step.webhook.clone());
    all.add("webhook_tap.configuration", step.configuration.clone());
    all.add("webhook_tap.type", Some(step.step_type.as_str()));
    all.add("webhook_tap.outcome", Some(step.outcome.as_str()));
    all.add(
        "webhook_tap.effect",
        step.effect.map(|effect| effect.as_str()),
    );
    all.add("webhook_tap.detail", short(&step.reason));
    all.add("webhook_tap.budget_ms", step.timeout_ms.map(|ms| ms as i64));
    all.add("webhook_tap.reinvoked", Some(step.reinvoked));
    all.add("webhook_tap.reached", Some(step.reached));
    all.add_list("webhook_tap.patch", paths(&step.changes));
    ComputedSpan {
        name: format!("{} {}", step.step_type, step.name()),
        start_ms: step.start_ms,
        took_ms: step.took_ms.unwrap_or_default(),
        error,
        attributes: all,
    }
}

/// The `error.type` of a failed step. `_OTHER` is the semantic conventions' word for an error of no
/// known type.
fn error_type(step: &TraceStep) -> Option<&'static str> {
    if step.outcome != StepOutcome::Failed {
        return None;
    }
    Some(step.cause.map_or("_OTHER", |cause| cause.as_str()))
}

fn short(text: &Option<String>) -> Option<String> {
    text.as_ref().map(|text| capped(text, LONGEST_TEXT))
}

fn paths(changes: &[ValueChange]) -> impl Iterator<Item = String> {
    let named =
        |change: &ValueChange| capped(&format!("{} {}", change.op, change.path), LONGEST_TEXT);
    changes.iter().take(MOST_CHANGES).map(named)
}
