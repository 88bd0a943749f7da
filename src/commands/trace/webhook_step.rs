//! From the apiserver's words about one webhook to its step.

use super::result::Step;
use super::temporary_webhooks::Part;
use super::cel::told;
use crate::cluster::suggest;
use crate::explain::{diagnose, is_timeout};
use crate::record::finding_code::{Code, Fault};
use crate::record::{Cause, FailurePolicy, WebhookType};
use crate::util::text::shell_word;
use crate::webhooks::Registration;

/// The step, if the conditions keep the webhook from being called. A false one outweighs one that fails.
pub fn ruled_by_conditions(webhook: &Registration, gate: Part, refusal: &str) -> Option<Step> {
    let conditions = webhook.match_conditions.iter().enumerate();
    let values: Vec<_> = conditions
        .filter_map(|(index, one)| Some((one, told(refusal, &gate.tag(index))?)))
        .collect();
    let is_false = |value: &Result<&str, &str>| value.is_ok_and(|text| text.starts_with("false"));
    if let Some((condition, _)) = values.iter().find(|(_, value)| is_false(value)) {
        let expression = condition
            .expression
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ");
        let reason = format!(
            "its matchCondition {} is false: {expression}",
            condition.name
        );
        return Some(Step::of(webhook).skipped(reason));
    }
    let (condition, error) = values
        .iter()
        .find_map(|(one, value)| Some((one, value.err()?)))?;
    let message = format!(
        "its matchCondition {} cannot be evaluated: {error}",
        condition.name
    );
    Some(Step::of(webhook).failed(
        Some(Fault::MatchConditionFailed.into()),
        webhook.policy,
        message,
    ))
}

/// `refusal` is what the apiserver says of this webhook when its policy is Fail.
pub fn with_refusal(step: Step, webhook: &Registration, refusal: &str) -> Step {
    let diagnosis = diagnose(refusal).into_iter().next();
    let likeliest = diagnosis
        .as_ref()
        .and_then(|found| found.causes.first().copied());
    if let Some(cause) = likeliest.filter(|_| refusal.starts_with("admission webhook \"")) {
        let words = refusal
            .split_once("denied the request: ")
            .map_or(refusal, |(_, words)| words);
        return step.denied(cause, words.into());
    }
    let call = format!("failed calling webhook \"{}\": ", webhook.name);
    let of_call = refusal.split_once(&call);
    // Its copy is a mutating one, for which the apiserver goes on to decode and apply the patch.
    let is_about_patch = [Cause::InvalidPatch, Cause::PatchDoesNotApply]
        .into_iter()
        .any(|cause| likeliest == Some(cause.into()));
    if webhook.webhook_type == WebhookType::Validating
        && is_about_patch
        && of_call.is_none_or(|(_, error)| error.starts_with("received undecodable patch"))
    {
        return with_forbidden_patch(step, webhook);
    }
    let failed = match of_call {
        Some((_, error)) => {
            let cause = if is_timeout(error) {
                Some(Code::Cause(Cause::Timeout))
            } else {
                likeliest
            };
            step.failed(cause, webhook.policy, error.into())
        }
        // Ignore covers only the call.
        None => step.failed(
            likeliest.or(Some(Cause::PatchDoesNotApply.into())),
            FailurePolicy::Fail,
            refusal.into(),
        ),
    };
    Step {
        next: Some(suggest(&format!(
            "check {} --probe",
            shell_word(&webhook.to_string())
        ))),
        ..failed
    }
}

/// A validating webhook returned a patch, which in v1beta1 is ignored.
pub fn with_forbidden_patch(step: Step, webhook: &Registration) -> Step {
    match webhook.review_version() {
        "v1" => step.failed(
            Some(Cause::InvalidPatch.into()),
            webhook.policy,
            "it returns a patch, which a validating webhook may not".into(),
        ),
        _ => step,
    }
}
