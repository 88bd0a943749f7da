//! Whether one request got as far as a webhook, judged from that request alone. The apiserver's
//! counts cannot tell, since others' calls are in them too.

use serde_json::Value;

use crate::cluster::ApiError;
use crate::commands::check::evidence::Evidence;
use crate::explain::{AdmissionPlugin, Refusal};
use crate::record::WebhookType;
use crate::webhooks::dry_run::DryRun;
use crate::webhooks::{ConditionsResult, Registration, Requester};

/// Whether the apiserver called the webhook for a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    No,
    Unknown,
    Yes,
}

/// `result` is what the apiserver answered to the dry run.
pub fn of(
    evidence: &Evidence,
    webhook: &Registration,
    dry_run: &DryRun,
    result: &Result<Value, ApiError>,
) -> Reach {
    let matches = |object| {
        let write = dry_run.write(object);
        match write.conditions(
            webhook,
            Requester {
                user: None,
                is_dry_run: true,
            },
        ) {
            _ if write.exclusion(&evidence.catalog, webhook).is_some() => Reach::No,
            ConditionsResult::IsFalse(_) => Reach::No,
            ConditionsResult::Unknown(..) => Reach::Unknown,
            ConditionsResult::AllHold => Reach::Yes,
        }
    };
    // Defaults and mutators change the object on its way, so both of its states must agree.
    let before = matches(&dry_run.object);
    let is_fixed = webhook.match_conditions.is_empty() && webhook.object_selector.selects_all();
    match result {
        Ok(admitted) if dry_run.operation == "DELETE" || matches(admitted) == before => before,
        Ok(_) => Reach::Unknown,
        Err(error) => match got_past(&evidence.registered, webhook, error) {
            Reach::Yes if is_fixed => before,
            Reach::Yes | Reach::Unknown => Reach::Unknown,
            Reach::No => Reach::No,
        },
    }
}

/// Whether a request that ended with this error had come to the webhook's place in the chain.
fn got_past(chain: &[Registration], webhook: &Registration, error: &ApiError) -> Reach {
    let is_mutating = webhook.webhook_type == WebhookType::Mutating;
    let refusal = error.refusal();
    let is_past = match (refusal.webhook(), refusal) {
        (Some(name), _) => {
            let mut named = chain
                .iter()
                .enumerate()
                .filter(|(_, other)| other.name == name);
            let (Some((position, other)), None) = (named.next(), named.next()) else {
                return Reach::Unknown;
            };
            // Validating webhooks are all called at once.
            other.webhook_type == WebhookType::Validating || chain[..position].contains(webhook)
        }
        (_, Refusal::Conflict | Refusal::Forbidden(AdmissionPlugin::ResourceQuota)) => true,
        (_, Refusal::PolicyDenied(_) | Refusal::Forbidden(AdmissionPlugin::PodSecurity)) => {
            is_mutating
        }
        (_, Refusal::Invalid) => is_mutating && error.code == Some(422),
        (
            _,
            Refusal::PermissionDenied { .. }
            | Refusal::NotFound
            | Refusal::Throttled
            | Refusal::Unauthenticated,
        ) => false,
        _ => return Reach::Unknown,
    };
    if is_past { Reach::Yes } else { Reach::No }
}
