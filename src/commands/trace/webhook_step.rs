//! A webhook's step, from what the apiserver said of its copy or its match reporter.

use super::cel::value_from_error;
use super::entry::TemporaryEntry;
use super::result::TraceStep;
use crate::cluster::{ApiError, suggest};
use crate::explain::{CallErrorKind, Refusal, diagnose};
use crate::record::finding_code::Fault;
use crate::record::{Cause, FailurePolicy, WebhookType};
use crate::util::text::shell_word;
use crate::webhooks::{Registration, original_name};

/// The step, if the webhook's `matchConditions` keep it from being called. As in the apiserver, a
/// false condition outweighs one that fails. `message` is the match reporter's refusal.
pub fn stopped_by_conditions(
    webhook: &Registration,
    reporter: TemporaryEntry,
    message: &str,
) -> Option<TraceStep> {
    let mut first_error = None;
    for (index, condition) in webhook.match_conditions.iter().enumerate() {
        let name = &condition.name;
        match value_from_error(message, &reporter.tag(index)) {
            Some(Ok(value)) if value.starts_with("false") => {
                let words: Vec<_> = condition.expression.split_whitespace().collect();
                let reason = format!("its matchCondition {name} is false: {}", words.join(" "));
                return Some(TraceStep::of(webhook).skipped(reason));
            }
            Some(Err(error)) if first_error.is_none() => {
                first_error = Some(format!(
                    "its matchCondition {name} cannot be evaluated: {error}"
                ));
            }
            _ => {}
        }
    }
    let cause = Some(Fault::MatchConditionFailed.into());
    Some(TraceStep::of(webhook).failed(cause, webhook.policy, first_error?))
}

/// The step with its denial or failure. `error` is what the apiserver says of this webhook when its
/// `failurePolicy` is Fail.
pub fn with_refusal(step: TraceStep, webhook: &Registration, error: &ApiError) -> TraceStep {
    let diagnoses = diagnose(&error.message);
    let likeliest = diagnoses
        .first()
        .and_then(|first| first.causes.first().copied());
    // A validating webhook's copy is a mutating one, whose patch the apiserver decodes and applies.
    let is_validating = webhook.webhook_type == WebhookType::Validating;
    let mut failed = match error.refusal() {
        Refusal::WebhookDenied { message, .. } => {
            let cause = likeliest.unwrap_or(Fault::Denied.into());
            return step.denied(cause, message.unwrap_or(&error.message).into());
        }
        Refusal::DryRunUnsupported { .. } => {
            return step.denied(Fault::DryRunUnsupported, error.message.clone());
        }
        Refusal::InvalidPatch { .. } if is_validating => {
            return with_forbidden_patch(step, webhook);
        }
        Refusal::CallFailed { error: call, .. } => match call.kind {
            CallErrorKind::UndecodablePatch if is_validating => {
                return with_forbidden_patch(step, webhook);
            }
            CallErrorKind::Timeout => step.failed(
                Some(Cause::Timeout.into()),
                webhook.policy,
                call.text.into(),
            ),
            _ => step.failed(likeliest, webhook.policy, call.text.into()),
        },
        // Ignore covers only the call.
        _ => {
            let cause = likeliest.unwrap_or(Cause::PatchDoesNotApply.into());
            step.failed(Some(cause), FailurePolicy::Fail, error.message.clone())
        }
    };
    // `check` knows a session's copy by its original's name.
    let name = webhook
        .to_string()
        .replace(&webhook.name, original_name(&webhook.name));
    failed.next = Some(suggest(&format!("check {} --probe", shell_word(&name))));
    failed
}

/// The step of a validating webhook that returned a patch. In v1beta1 the apiserver ignores that.
pub fn with_forbidden_patch(step: TraceStep, webhook: &Registration) -> TraceStep {
    if webhook.review_version() != "v1" {
        return step;
    }
    let message = "it returns a patch, which a validating webhook may not";
    step.failed(
        Some(Cause::InvalidPatch.into()),
        webhook.policy,
        message.into(),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::kinds::{MUTATING, VALIDATING};
    use crate::commands::trace::fixtures::{api_error, failed_conditions, webhook};

    const BAD_PATCH: &str = "Internal error occurred: add operation does not apply: doc is missing";

    fn summary(step: &TraceStep) -> Value {
        json!([step.outcome, step.effect, step.cause])
    }

    fn failed_call(reason: &str) -> String {
        format!("failed calling webhook \"a.example.com\": failed to call webhook: {reason}")
    }

    #[test]
    fn ignore_covers_a_failed_call_but_neither_a_denial_nor_a_patch() {
        let ignored = webhook(MUTATING, json!({"failurePolicy": "Ignore"}));
        let quoted_timeout = "an error on the server (\"context deadline exceeded\") has prevented";
        for (message, expected) in [
            (
                "admission webhook \"a.example.com\" denied the request: no".into(),
                ["denied", "rejected", "denied"],
            ),
            (
                failed_call("Post \"https://a.example.com\": context deadline exceeded"),
                ["failed", "failed_open", "timeout"],
            ),
            (
                failed_call(quoted_timeout),
                ["failed", "failed_open", "http_status"],
            ),
            (
                BAD_PATCH.into(),
                ["failed", "rejected", "patch_does_not_apply"],
            ),
        ] {
            let step = with_refusal(TraceStep::of(&ignored), &ignored, &api_error(500, &message));
            assert_eq!(summary(&step), json!(expected), "{message}");
        }
    }

    #[test]
    fn a_validating_webhooks_patch_fails_the_call_only_in_v1() {
        for (version, expected) in [
            ("v1", json!(["failed", "rejected", "invalid_patch"])),
            ("v1beta1", json!(["allowed", "admitted", null])),
        ] {
            let hook = webhook(VALIDATING, json!({"admissionReviewVersions": [version]}));
            let step = with_refusal(TraceStep::of(&hook), &hook, &api_error(500, BAD_PATCH));
            assert_eq!(summary(&step), expected);
        }
    }

    #[test]
    fn a_false_condition_outweighs_one_that_fails() {
        let conditions = ["x", "y"].map(|name| json!({"name": name, "expression": "a &&\n b"}));
        let hook = webhook(MUTATING, json!({"matchConditions": conditions}));
        let reporter = TemporaryEntry::MatchReporter(0);
        let step = |x: &str, y: &str| {
            let error = failed_conditions(&[(&reporter.tag(0), x), (&reporter.tag(1), y)]);
            stopped_by_conditions(&hook, reporter, &error.message)
        };
        let (holds, is_false) = ("no such key: tap=true", "no such key: tap=false");
        assert!(step(holds, holds).is_none());
        let skipped = step("no such key: spec", is_false).unwrap();
        assert_eq!(
            skipped.reason.unwrap(),
            "its matchCondition y is false: a && b"
        );
        let failed = step("no such key: spec", holds).unwrap();
        assert_eq!(
            summary(&failed),
            json!(["failed", "rejected", "match_condition_failed"])
        );
    }
}
