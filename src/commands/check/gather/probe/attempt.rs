//! What one request through the apiserver shows of one webhook.

use crate::cluster::ApiError;
use crate::explain::diagnose;
use crate::record::{FailurePolicy, Gate, WebhookType};
use crate::util::text::capped;
use crate::webhooks::{Activity, Registration};

#[derive(Debug, PartialEq)]
pub enum Attempt {
    Answered,
    /// With the apiserver's error, which the policy Ignore hides.
    Failed(Option<String>),
    /// The error names no webhook, and no count says whose it is.
    Unclaimed(String),
    /// Why the webhook was not seen to be called, and whether that was for want of a permission.
    Prevented(String, bool),
}

/// `counted` is what the apiserver counted for the webhook meanwhile.
pub fn judge(
    webhook: &Registration,
    error: Option<&ApiError>,
    counted: Option<&Activity>,
    took_ms: f64,
    gate: Gate<'_>,
) -> Attempt {
    let diagnosis = error.and_then(|error| diagnose(&error.message).into_iter().next());
    let named = diagnosis.as_ref().and_then(|found| found.webhook.as_ref());
    let is_ours = named == Some(&webhook.name)
        || (webhook.webhook_type == WebhookType::Conversion
            && error.is_some_and(|error| error.code >= Some(500)));
    let is_denial = diagnosis.as_ref().is_some_and(|found| found.is_denial());
    let is_unnamed = named.is_none() && error.is_some_and(|error| error.code == Some(500));
    let words = error.map(|error| error.message.clone());
    let prevented = |why: &str, refused| Attempt::Prevented(why.into(), refused);
    match (error, counted) {
        _ if is_ours && is_denial => Attempt::Answered,
        _ if is_ours => Attempt::Failed(words),
        (_, Some(counted)) if counted.failed_open > 0 => Attempt::Failed(None),
        (Some(_), Some(counted))
            if named.is_none() && counted.failed + counted.condition_errors > 0 =>
        {
            Attempt::Failed(words)
        }
        (_, Some(counted)) if counted.calls > counted.cancelled() => Attempt::Answered,
        (Some(error), None) if is_unnamed && webhook.webhook_type == WebhookType::Mutating => {
            Attempt::Unclaimed(error.message.clone())
        }
        (Some(error), _) => {
            let stopper = named.map_or(
                "the request does not get as far as the webhook".into(),
                |other| format!("an earlier webhook, {other}, stops the request first"),
            );
            let is_refused =
                error.code == Some(403) && error.message.contains("is forbidden: User ");
            prevented(
                &format!("{stopper}: {}", capped(&error.shown(gate), 300)),
                is_refused,
            )
        }
        (None, Some(counted)) if counted.condition_errors > 0 => prevented(
            "its matchConditions could not be evaluated, which Ignore hides; see which with webhook-tap trace",
            false,
        ),
        (None, Some(_)) => prevented(
            "the apiserver did not call it for this request; its matchConditions or an earlier mutation may exclude it, so give another with -f",
            false,
        ),
        (None, None) if webhook.policy == FailurePolicy::Fail => Attempt::Answered,
        (None, None) if took_ms >= 1000.0 * webhook.timeout_seconds as f64 => Attempt::Failed(None),
        (None, None) => prevented(
            "under Ignore only the apiserver's metrics show a failure: grant the verb get on the non-resource URL /metrics",
            true,
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::kinds::MUTATING;

    #[test]
    fn a_probe_blames_the_webhook_only_for_its_own_failure() {
        let configuration =
            MUTATING.labelled(json!({"webhooks": [{"name": "policy.example.com"}]}));
        let webhook = &Registration::in_manifests(&[configuration])[0];
        let eof = |name: &str| {
            format!(
                r#"failed calling webhook "{name}": failed to call webhook: Post "https://policy.hooks.svc:443/": EOF"#
            )
        };
        let denial = r#"admission webhook "policy.example.com" denied the request: no"#.to_owned();
        let bad_patch = || {
            Some(
                "Internal error occurred: add operation does not apply: doc is missing path"
                    .to_owned(),
            )
        };
        for (error, counts, expected) in [
            (None, Some((1, 0, 0)), "Answered"),
            (Some(denial), Some((1, 0, 0)), "Answered"),
            (None, Some((1, 1, 1)), "Failed"),
            (Some(eof("policy.example.com")), Some((1, 1, 0)), "Failed"),
            (Some(eof("other.example.com")), Some((0, 0, 0)), "Prevented"),
            (None, Some((0, 0, 0)), "Prevented"),
            (bad_patch(), Some((1, 0, 0)), "Answered"),
            (bad_patch(), Some((1, 1, 0)), "Failed"),
            (bad_patch(), None, "Unclaimed"),
        ] {
            let error = error.map(|message| ApiError {
                code: Some(500),
                message,
            });
            let counted = counts.map(|(calls, failed, failed_open)| Activity {
                calls,
                failed,
                failed_open,
                ..Activity::default()
            });
            let found = judge(webhook, error.as_ref(), counted.as_ref(), 0.0, Gate::Open);
            assert!(
                format!("{found:?}").starts_with(expected),
                "{error:?} {counts:?} {found:?}"
            );
        }
    }
}
