//! The baseline dry run, which no temporary webhook touches. Its verdict is the result of the
//! trace, and the steps must add up to it.

use serde_json::Value;

use super::chain::AdmissionChain;
use super::differences::meaningful_changes;
use super::request::TracedRequest;
use super::result::{StepOutcome, StepType, TraceStep, UnseparatedAuthors};
use super::webhook_step::with_refusal;
use crate::cluster::ApiError;
use crate::explain::{AdmissionPlugin, Refusal};
use crate::record::finding_code::Fault;
use crate::record::{Effect, FailurePolicy, WebhookType};
use crate::util::units::millis;
use crate::webhooks::ResourcesAndNamespaces;
use crate::webhooks::dry_run::DryRunResult;

/// The part of admission that refused a dry run.
#[derive(Debug, PartialEq)]
pub enum RefusedBy<'a> {
    Webhook(&'a str),
    Policy(&'a str),
    /// A patch that does not apply, a condition that fails, or the request's own deadline.
    UnnamedFailure,
    /// Validation, Pod Security, or another plugin that comes before the validating webhooks.
    EarlyBuiltIn,
    /// A quota or the store, which come after all webhooks.
    LateBuiltIn,
}

/// The result of sending the traced request as it is.
pub struct BaselineDryRun {
    pub result: DryRunResult,
    /// Whether it is of a workload's child.
    pub is_of_child: bool,
}

impl BaselineDryRun {
    /// The admitted object, or null.
    pub fn object(&self) -> &Value {
        self.result.object.as_ref().unwrap_or(&Value::Null)
    }

    /// The apiserver's error, unless it is only that a workload's pod exists already, as a
    /// StatefulSet's first one does.
    pub fn error(&self) -> Option<&ApiError> {
        if self.is_of_child && self.result.refusal() == Some(Refusal::Conflict) {
            return None;
        }
        self.result.object.as_ref().err()
    }

    pub fn refused_by(&self) -> Option<RefusedBy<'_>> {
        let error = self.error()?;
        let refusal = error.refusal();
        if let Some(webhook) = refusal.webhook() {
            return Some(RefusedBy::Webhook(webhook));
        }
        Some(match refusal {
            Refusal::PolicyDenied(denial) => RefusedBy::Policy(denial.policy),
            Refusal::MatchConditionFailed(_) => RefusedBy::UnnamedFailure,
            _ if error.code >= Some(500) => RefusedBy::UnnamedFailure,
            Refusal::Conflict | Refusal::Forbidden(AdmissionPlugin::ResourceQuota) => {
                RefusedBy::LateBuiltIn
            }
            _ => RefusedBy::EarlyBuiltIn,
        })
    }

    /// Whether the refusal can be this step's.
    fn is_refused_by(&self, step: &TraceStep) -> bool {
        let is_policy = step.step_type == StepType::Policy;
        match self.refused_by() {
            Some(RefusedBy::Webhook(name)) => !is_policy && step.webhook.as_deref() == Some(name),
            Some(RefusedBy::Policy(name)) => is_policy && step.webhook.as_deref() == Some(name),
            Some(RefusedBy::UnnamedFailure) => step.outcome == StepOutcome::Failed,
            Some(_) => step.step_type == StepType::BuiltIn,
            None => false,
        }
    }

    /// The step for the apiserver's own refusal, which no copy shows.
    pub fn built_in_step(&self) -> Option<TraceStep> {
        if !matches!(
            self.refused_by()?,
            RefusedBy::EarlyBuiltIn | RefusedBy::LateBuiltIn
        ) {
            return None;
        }
        let error = self.error()?;
        let mut step =
            TraceStep::new(StepType::BuiltIn).denied(Fault::PolicyDenied, error.message.clone());
        if !matches!(error.refusal(), Refusal::Forbidden(_)) {
            step.cause = None;
        }
        Some(step)
    }

    /// How the verdict of the steps differs from this one. The steps must have been laid out.
    pub fn disagreement(&self, steps: &[TraceStep]) -> Option<String> {
        let mut rejecting = steps.iter().filter(|step| step.reached && step.rejects());
        if self.error().is_none() {
            let name = rejecting.next()?.name();
            Some(format!(
                "a plain dry run is admitted, though {name} refused it alone"
            ))
        } else if rejecting.any(|step| self.is_refused_by(step)) {
            None
        } else {
            Some("a plain dry run is refused for another reason than the steps give".into())
        }
    }

    /// The step of the webhook or policy that the refusal names. `None` if two webhooks have that
    /// name.
    fn named_step(&self, chain: &AdmissionChain) -> Option<TraceStep> {
        let error = self.error()?;
        if let Refusal::PolicyDenied(denial) = error.refusal() {
            let is_named = |step: &TraceStep| {
                self.is_refused_by(step)
                    && (denial.binding.is_none() || denial.binding == step.configuration.as_deref())
            };
            let step = chain
                .policies
                .iter()
                .map(|bound| bound.step())
                .find(is_named)?;
            return Some(step.denied(Fault::PolicyDenied, denial.message.into()));
        }
        let name = error.refusal().webhook()?;
        let named: Vec<_> = chain
            .webhooks
            .iter()
            .filter(|webhook| webhook.name == name)
            .collect();
        let webhook = match (&named[..], error.refusal()) {
            ([webhook], _) => webhook,
            // It is in no list that we could read, as one from the apiserver's disk.
            ([], refusal) => {
                let step = TraceStep {
                    webhook: Some(name.into()),
                    ..TraceStep::new(StepType::Validating)
                };
                return Some(match refusal {
                    Refusal::WebhookDenied { message, .. } => {
                        step.denied(Fault::Denied, message.unwrap_or(&error.message).into())
                    }
                    _ => step.failed(None, FailurePolicy::Fail, error.message.clone()),
                });
            }
            _ => return None,
        };
        let mut step = with_refusal(TraceStep::of(webhook), webhook, error);
        step.effect = Some(Effect::Rejected);
        Some(step)
    }

    /// Makes the step that the refusal names reject the request. What the apiserver really said
    /// of a webhook counts for more than what its copy did.
    pub fn correct(&self, chain: &AdmissionChain, steps: &mut Vec<TraceStep>) {
        let Some(named) = self.named_step(chain) else {
            return;
        };
        let is_same = |step: &TraceStep| {
            step.step_type == named.step_type
                && step.webhook == named.webhook
                && step.configuration == named.configuration
        };
        if steps.iter().any(|step| is_same(step) && step.rejects()) {
            return;
        }
        match steps.iter().position(is_same) {
            Some(index) => steps[index] = named,
            None => insert_in_order(steps, named),
        }
    }

    /// The steps that are known without temporary webhooks, and the names of the webhooks and
    /// policies that match and so have none.
    pub fn steps_alone(
        &self,
        request: &TracedRequest,
        chain: &AdmissionChain,
        catalog: &ResourcesAndNamespaces,
    ) -> (Vec<TraceStep>, Vec<String>) {
        let last = self.result.object.as_ref().unwrap_or(request.object());
        let mut steps = Vec::new();
        let mut matching = Vec::new();
        let mut may_be_mutated = !chain.has_all_mutating;
        for webhook in &chain.webhooks {
            let is_mutating = webhook.webhook_type == WebhookType::Mutating;
            let exclusion = |object| request.dry_run.write(object).exclusion(catalog, webhook);
            // A mutating webhook meets the object somewhere between its first state and its last.
            let may_match_early = is_mutating && exclusion(request.object()).is_none();
            if !webhook.covers(request.resource()) {
                steps.push(TraceStep::of(webhook).not_covering(request.resource()));
            } else if !may_match_early && let Some(reason) = exclusion(last) {
                steps.push(TraceStep::of(webhook).skipped(reason));
            } else {
                may_be_mutated |= is_mutating;
                matching.push(webhook.name.clone());
            }
        }
        for bound in &chain.policies {
            match bound.excluded(request, last, catalog) {
                Some(step) => insert_in_order(&mut steps, step),
                None => matching.push(bound.name().into()),
            }
        }
        if let Some(mut refusal) = self.built_in_step() {
            refusal.warnings = self.result.warnings.clone();
            steps.insert(0, refusal);
        } else if self.error().is_some() {
            self.correct(chain, &mut steps);
        } else {
            let mut whole = TraceStep::new(StepType::BuiltIn);
            if may_be_mutated {
                whole = whole.together_with(UnseparatedAuthors::Webhooks);
            }
            whole.took_ms = Some(millis(self.result.took));
            whole.warnings = self.result.warnings.clone();
            steps.insert(
                0,
                whole.patched(meaningful_changes(request.object(), last), last),
            );
        }
        (steps, matching)
    }
}

/// Inserts a step after those of its type and of earlier types.
fn insert_in_order(steps: &mut Vec<TraceStep>, step: TraceStep) {
    let later = steps
        .iter()
        .position(|other| other.step_type > step.step_type);
    steps.insert(later.unwrap_or(steps.len()), step);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::kinds::VALIDATING;
    use crate::commands::trace::fixtures::{api_error, chain, policy, result, webhook};

    fn refused(code: u16, message: &str) -> BaselineDryRun {
        BaselineDryRun {
            result: result(Err(api_error(code, message))),
            is_of_child: true,
        }
    }

    #[test]
    fn a_refusal_has_its_place_in_the_chain() {
        let denial = "admission webhook \"a\" denied the request: exists";
        let quota = "pods \"p\" is forbidden: exceeded quota: q";
        let condition = "pods \"p\" is forbidden: expression 'x' resulted in error: y";
        for (code, message, expected) in [
            (409, "pods \"p\" already exists", None),
            (409, denial, Some(RefusedBy::Webhook("a"))),
            (403, quota, Some(RefusedBy::LateBuiltIn)),
            (403, condition, Some(RefusedBy::UnnamedFailure)),
            (
                422,
                "Pod \"p\" is invalid: webhook \"a\"",
                Some(RefusedBy::EarlyBuiltIn),
            ),
        ] {
            assert_eq!(refused(code, message).refused_by(), expected, "{message}");
        }
    }

    #[test]
    fn steps_that_miss_the_real_refusal_disagree_until_they_are_corrected() {
        let real = chain(
            vec![webhook(VALIDATING, json!({}))],
            vec![policy("Deny", "Fail")],
        );
        let by_webhook = "admission webhook \"a.example.com\" denied the request: no";
        let by_policy = "pods \"p\" is forbidden: \
                         ValidatingAdmissionPolicy 'p' with binding 'b' denied request: no";
        for (message, name, count) in [(by_webhook, "a.example.com", 1), (by_policy, "p", 2)] {
            let baseline = refused(400, message);
            let mut steps = vec![TraceStep::of(&real.webhooks[0])];
            assert!(baseline.disagreement(&steps).is_some());
            baseline.correct(&real, &mut steps);
            assert_eq!(baseline.disagreement(&steps), None);
            assert_eq!((steps[0].name(), steps.len()), (name, count));
            assert_eq!(steps[0].message.as_deref(), Some("no"));
        }
    }
}
