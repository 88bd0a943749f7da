//! A dry run that was refused although the webhook answered it.

use serde_json::{Value, json};

use crate::admission::{Verdict, patched_object};
use crate::commands::check::evidence::{ProbeResult, ShownError};
use crate::commands::check::finding::Finding;
use crate::commands::check::fix::Fix;
use crate::commands::check::rules::route::RouteFacts;
use crate::explain::{Refusal, complains_of_field};
use crate::record::finding_code::Fault;
use crate::record::{Cause, Note};
use crate::redact::TextFilter;
use crate::util::json::Fields;
use crate::util::json_diff::{Op, ValueChange, changes};
use crate::util::json_pointer::JsonPointer;
use crate::util::text::some_of;
use crate::webhooks::Registration;

/// The webhook's fault, if it is one that had the dry run of `object` refused.
pub fn cause(route: &RouteFacts<'_>, probe: &ProbeResult, object: &Value) -> Option<Finding> {
    let refusal = probe.refusal.as_ref()?;
    // Such an object is invalid by itself, and a webhook need not cope with one.
    if probe.is_incomplete_object {
        return None;
    }
    let first_direct_call = probe.direct.first().and_then(|server| server.calls.first());
    let direct = first_direct_call.map(|call| &call.verdict);
    let finding = match refusal.error.refusal() {
        Refusal::WebhookDenied { webhook, .. } if webhook == route.webhook.name => {
            unmeant_denial(route, refusal, direct)
        }
        Refusal::Invalid => {
            invalidating_patch(route.webhook, refusal, object, direct?, probe.text_filter())
        }
        _ => None,
    };
    Some(Finding {
        fails_despite_ignore: true,
        ..finding?
    })
}

/// A denial that is no decision. `direct` is the verdict on the same request, sent directly.
fn unmeant_denial(
    route: &RouteFacts<'_>,
    refusal: &ShownError,
    direct: Option<&Verdict>,
) -> Option<Finding> {
    let ShownError { error, shown } = refusal;
    let webhook = route.webhook;
    if let Some(verdict) = direct
        && verdict.notes.contains(&Note::AccidentalDenial)
    {
        let message = format!("{}: {shown}", verdict.detail.as_deref().unwrap_or_default());
        return Some(Finding::error(
            Fault::AccidentalDenial,
            webhook,
            message,
            Fix::AnswerWithAllowed,
        ));
    }
    let fault = Fault::InternalErrorAsDenial;
    let diagnosis = route.diagnose(&error.message);
    let reads_as_error = diagnosis.is_some_and(|found| found.causes.first() == Some(&fault.into()));
    let is_noted =
        direct.is_some_and(|verdict| verdict.notes.contains(&Note::InternalErrorAsDenial));
    if !reads_as_error && !is_noted {
        return None;
    }
    let message = format!(
        "its denial looks like an error inside the webhook, and not like a policy's decision: \
         {shown}"
    );
    Some(Finding::error(fault, webhook, message, Fix::ReadLog))
}

/// A patch that changes a field of which validation then complains.
fn invalidating_patch(
    webhook: &Registration,
    refusal: &ShownError,
    object: &Value,
    direct: &Verdict,
    text_filter: TextFilter<'_>,
) -> Option<Finding> {
    let patch = serde_json::from_str(direct.changes.as_ref()?).ok()?;
    let mut blamed = changes(object, &patched_object(object, &patch)?);
    blamed.retain(|change| is_complained_of(change, object, &refusal.error.message));
    let fix = match blamed.first()?.op {
        Op::Remove => Fix::UpgradeApiTypes,
        _ => Fix::MendPatch,
    };
    let action = |change: &ValueChange| {
        let verb = if change.op == Op::Remove {
            "removes"
        } else {
            "sets"
        };
        format!("{verb} {}", text_filter.pointer(change.path.to_string()))
    };
    let actions: Vec<_> = blamed.iter().map(action).collect();
    let message = format!(
        "its patch {}, and the object is then invalid: {}",
        some_of(&actions, 3),
        refusal.shown
    );
    Some(Finding::error(Cause::InvalidPatch, webhook, message, fix))
}

fn is_complained_of(change: &ValueChange, object: &Value, error: &str) -> bool {
    // Go's types write out a field that was absent, which makes it no less so.
    let is_zero =
        change.op == Op::Add && [json!(""), json!({}), json!([]), json!(0)].contains(&change.after);
    // Validation may name a whole map that the patch added, of which the change is one value.
    let keys = change.path.keys();
    let is_absent = |length: &usize| {
        object
            .at(&JsonPointer::from_keys(&keys[..*length]))
            .is_null()
    };
    let added = (1..keys.len())
        .find(is_absent)
        .filter(|_| change.op == Op::Add)
        .unwrap_or(keys.len());
    !is_zero && complains_of_field(error, &keys[..added], change.op == Op::Remove)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_is_blamed_only_for_the_field_that_validation_names() {
        let error = "spec.initContainers[0].readinessProbe: Forbidden: may not be set for init containers \
             without restartPolicy=Always";
        let pod = |container| json!({"spec": {"initContainers": [container]}});
        let before = pod(json!({"name": "a", "restartPolicy": "Always", "image": "1"}));
        for (after, is_blamed) in [
            (json!({"name": "a", "image": "1"}), true),
            (
                json!({"name": "a", "restartPolicy": "Always", "image": "1", "readinessProbe": {"grpc": {"port": 1}}}),
                true,
            ),
            (
                json!({"name": "a", "restartPolicy": "Always", "image": "1", "readinessProbe": {}}),
                false,
            ),
            (
                json!({"name": "a", "restartPolicy": "Always", "image": "2"}),
                false,
            ),
            (json!({"name": "a", "restartPolicy": "Always"}), false),
        ] {
            assert_eq!(
                is_complained_of(&changes(&before, &pod(after))[0], &before, error),
                is_blamed
            );
        }
    }
}
