//! Whether one request through the apiserver reached a webhook, and how that call ended.

use super::NotCalled;
use super::reach::Reach;
use crate::cluster::ApiError;
use crate::explain::Refusal;
use crate::record::{FailurePolicy, WebhookType};
use crate::redact::TextFilter;
use crate::util::text::capped;
use crate::webhooks::{CallCounts, Registration};

/// What one request shows of one webhook.
#[derive(Debug)]
pub enum ProbeRequestResult {
    /// With the error, if the request was refused all the same.
    Answered(Option<ApiError>),
    /// With the apiserver's error, which `failurePolicy: Ignore` hides.
    Failed(Option<ApiError>),
    /// The error names no webhook, and no count says whose it is.
    Unattributed(ApiError),
    NotCalled(NotCalled),
}

/// `counted` is what the apiserver counted for the webhook meanwhile. Where `reach` is unknown, it
/// must hold no call of anyone else's.
pub fn judge(
    webhook: &Registration,
    reach: Reach,
    error: Option<ApiError>,
    counted: Option<&CallCounts>,
    took_ms: f64,
    text_filter: TextFilter<'_>,
) -> ProbeRequestResult {
    // What was counted for a webhook that our request did not reach is others' doing.
    let nothing = CallCounts::default();
    let counted = if reach == Reach::No {
        Some(&nothing)
    } else {
        counted
    };
    match error {
        Some(error) => judge_refused(webhook, error, counted, text_filter),
        None if reach == Reach::Unknown && counted.is_none() => {
            ProbeRequestResult::NotCalled(NotCalled::because(
                "its matchConditions or an earlier mutation may have skipped it, and no count shows only our own \
             call; `webhook-tap trace -f FILE` settles it",
            ))
        }
        None => judge_admitted(webhook, counted, took_ms),
    }
}

fn was_answered(counted: &CallCounts) -> bool {
    counted.calls > counted.cancelled()
}

fn judge_refused(
    webhook: &Registration,
    error: ApiError,
    counted: Option<&CallCounts>,
    text_filter: TextFilter<'_>,
) -> ProbeRequestResult {
    let refusal = error.refusal();
    let named = refusal.webhook();
    let is_conversion_failure =
        webhook.webhook_type == WebhookType::Conversion && error.code >= Some(500);
    if named == Some(&webhook.name) || is_conversion_failure {
        if refusal.is_denial() {
            return ProbeRequestResult::Answered(Some(error));
        }
        return ProbeRequestResult::Failed(Some(error));
    }
    let may_be_its_patch = webhook.webhook_type == WebhookType::Mutating
        && error.code == Some(500)
        && matches!(
            refusal,
            Refusal::InvalidPatch { webhook: None } | Refusal::ServerError
        );
    match counted {
        Some(counted) if counted.failed_open > 0 => ProbeRequestResult::Failed(None),
        Some(counted) if named.is_none() && counted.failed + counted.condition_errors > 0 => {
            ProbeRequestResult::Failed(Some(error))
        }
        Some(counted) if was_answered(counted) => ProbeRequestResult::Answered(Some(error)),
        None if may_be_its_patch => ProbeRequestResult::Unattributed(error),
        _ => {
            let obstacle = match named {
                Some(other) => format!("an earlier webhook, {other}, stops the request first"),
                None if counted.is_none() => {
                    "the request is not known to get as far as the webhook".into()
                }
                None => "the request does not get as far as the webhook".into(),
            };
            ProbeRequestResult::NotCalled(NotCalled {
                reason: format!("{obstacle}: {}", capped(&error.shown(text_filter), 300)),
                is_forbidden: matches!(refusal, Refusal::PermissionDenied { .. }),
            })
        }
    }
}

fn judge_admitted(
    webhook: &Registration,
    counted: Option<&CallCounts>,
    took_ms: f64,
) -> ProbeRequestResult {
    let not_called = |reason| ProbeRequestResult::NotCalled(NotCalled::because(reason));
    match counted {
        Some(counted) if counted.failed_open > 0 => ProbeRequestResult::Failed(None),
        Some(counted) if was_answered(counted) => ProbeRequestResult::Answered(None),
        Some(counted) if counted.condition_errors > 0 => not_called(
            "its matchConditions could not be evaluated, which Ignore hides; see which with \
             webhook-tap trace",
        ),
        Some(_) => not_called(
            "the apiserver did not call it for this request; its matchConditions or an earlier \
             mutation may exclude it, so give another with -f",
        ),
        None if webhook.policy == FailurePolicy::Fail => ProbeRequestResult::Answered(None),
        None if took_ms >= 1000.0 * webhook.timeout_seconds as f64 => {
            ProbeRequestResult::Failed(None)
        }
        None => ProbeRequestResult::NotCalled(NotCalled {
            reason:
                "under Ignore only the apiserver's metrics show a failure: grant the verb get on \
                 the non-resource URL /metrics"
                    .into(),
            is_forbidden: true,
        }),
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
            MUTATING.with_type_meta(json!({"webhooks": [{"name": "policy.example.com"}]}));
        let webhook = &Registration::in_manifests(&[configuration])[0];
        let eof = |name: &str| {
            format!(
                "failed calling webhook \"{name}\": failed to call webhook: Post \
                 \"https://policy.hooks.svc:443/\": EOF"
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
            (Some(eof("other.example.com")), Some((0, 0, 0)), "NotCalled"),
            (None, Some((0, 0, 0)), "NotCalled"),
            (bad_patch(), Some((1, 0, 0)), "Answered"),
            (bad_patch(), Some((1, 1, 0)), "Failed"),
            (bad_patch(), None, "Unattributed"),
        ] {
            let error = error.map(|message| ApiError {
                code: Some(500),
                message,
            });
            let counted = counts.map(|(calls, failed, failed_open)| CallCounts {
                calls,
                failed,
                failed_open,
                ..CallCounts::default()
            });
            let found = judge(
                webhook,
                Reach::Yes,
                error.clone(),
                counted.as_ref(),
                0.0,
                TextFilter::Open,
            );
            assert!(
                format!("{found:?}").starts_with(expected),
                "{error:?} {counts:?} {found:?}"
            );
        }
    }
}
