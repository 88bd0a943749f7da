//! The plain dry run, which nothing of ours touches. Its verdict is the result, and the steps must add up to it.

use serde_json::Value;

use super::chain::{Chain, for_other_kinds};
use super::differences::by_the_apiserver;
use super::result::{Outcome, Step, StepType};
use super::request::{Answer, Subject};
use super::webhook_step::with_refusal;
use crate::cluster::ApiError;
use crate::record::finding_code::Fault;
use crate::record::{Effect, WebhookType};
use crate::webhooks::Catalog;

/// Who refused a dry run.
pub enum Refuser {
    Webhook(String),
    Policy(String),
    /// A patch that does not apply, a condition that fails, or the request's own deadline.
    Unnamed,
    /// Validation, Pod Security, or an earlier plugin.
    BuiltIn,
    /// A quota or the store, which come after all webhooks.
    BuiltInLast,
}

pub struct Plain {
    pub answer: Answer,
    pub refuser: Option<Refuser>,
}

fn refuser(error: &ApiError) -> Refuser {
    let message = &error.message;
    let between =
        |start: &str, end: char| Some(message.split_once(start)?.1.split_once(end)?.0.to_owned());
    if let Some(name) = between("webhook \"", '"') {
        return Refuser::Webhook(name);
    }
    if let Some(name) = between("ValidatingAdmissionPolicy '", '\'') {
        return Refuser::Policy(name);
    }
    match error.code {
        Some(500..) => Refuser::Unnamed,
        _ if message.contains("' resulted in error: ") => Refuser::Unnamed,
        Some(409) => Refuser::BuiltInLast,
        _ if message.contains(" quota: ") => Refuser::BuiltInLast,
        _ => Refuser::BuiltIn,
    }
}

impl Plain {
    pub fn new(answer: Answer, subject: &Subject) -> Self {
        // A StatefulSet's first pod exists already, which only the store minds.
        let error = answer.result.as_ref().err();
        let error = error.filter(|error| !(subject.owner.is_some() && error.code == Some(409)));
        Self {
            refuser: error.map(refuser),
            answer,
        }
    }

    pub fn object(&self) -> &Value {
        self.answer.result.as_ref().unwrap_or(&Value::Null)
    }

    pub fn refusal(&self) -> Option<&str> {
        self.refuser.as_ref().and(self.answer.refusal())
    }

    fn is_by(&self, step: &Step) -> bool {
        match &self.refuser {
            Some(Refuser::Webhook(name)) => {
                step.step_type != StepType::Policy && step.webhook.as_ref() == Some(name)
            }
            Some(Refuser::Policy(name)) => {
                step.step_type == StepType::Policy && step.webhook.as_ref() == Some(name)
            }
            Some(Refuser::Unnamed) => step.outcome == Outcome::Failed,
            _ => step.step_type == StepType::BuiltIn,
        }
    }

    /// The apiserver's own refusal, which no copy shows.
    pub fn built_in_step(&self) -> Option<Step> {
        let error = self.answer.result.as_ref().err()?;
        let step = Step::new(StepType::BuiltIn).denied(Fault::PolicyDenied, error.message.clone());
        let is_by_plugin =
            error.code == Some(403) && !error.message.contains("is forbidden: User \"");
        matches!(self.refuser, Some(Refuser::BuiltIn | Refuser::BuiltInLast)).then(|| Step {
            cause: step.cause.filter(|_| is_by_plugin),
            ..step
        })
    }

    /// What is wrong with the verdict that the steps give, once they are laid out.
    pub fn disagreement(&self, steps: &[Step]) -> Option<String> {
        let rejecting: Vec<_> = steps
            .iter()
            .filter(|step| step.reached && step.rejects())
            .collect();
        match (&self.refuser, rejecting.first()) {
            (None, None) => None,
            (None, Some(step)) => Some(format!(
                "a plain dry run is admitted, though {} refused it alone",
                step.name()
            )),
            _ if rejecting.iter().any(|step| self.is_by(step)) => None,
            _ => Some("a plain dry run is refused for another reason than the steps give".into()),
        }
    }

    /// The step of the webhook or policy that the refusal names.
    fn named_step(&self, chain: &Chain) -> Option<Step> {
        let refusal = self.refusal()?;
        let mut webhooks = chain
            .webhooks
            .iter()
            .filter(|webhook| self.is_by(&Step::of(webhook)));
        match (self.refuser.as_ref()?, webhooks.next(), webhooks.next()) {
            (Refuser::Webhook(_), Some(webhook), None) => Some(Step {
                effect: Some(Effect::Rejected),
                ..with_refusal(Step::of(webhook), webhook, refusal)
            }),
            (Refuser::Policy(_), ..) => {
                let mut steps = chain.policies.iter().map(|bound| bound.step());
                let is_bound = |step: &Step| {
                    let mut binding = step.configuration.iter();
                    binding.any(|name| refusal.contains(&format!("binding '{name}'")))
                        || !refusal.contains("with binding")
                };
                let step = steps.find(|step| self.is_by(step) && is_bound(step))?;
                let words = refusal
                    .split_once("denied request: ")
                    .map_or(refusal, |(_, words)| words);
                Some(step.denied(Fault::PolicyDenied, words.into()))
            }
            _ => None,
        }
    }

    /// What the apiserver really said of a step counts for more than what its copy did.
    pub fn overrule(&self, chain: &Chain, steps: &mut Vec<Step>) {
        let Some(named) = self.named_step(chain) else {
            return;
        };
        let is_same = |step: &Step| {
            (step.step_type, &step.webhook, &step.configuration)
                == (named.step_type, &named.webhook, &named.configuration)
        };
        if !steps.iter().any(|step| is_same(step) && step.rejects()) {
            match steps.iter().position(is_same) {
                Some(index) => steps[index] = named,
                None => insert_in_order(steps, named),
            }
        }
    }

    /// All that can be told without the rig: the steps, and the names of the webhooks and policies that match.
    pub fn alone(
        &self,
        subject: &Subject,
        chain: &Chain,
        catalog: &Catalog,
    ) -> (Vec<Step>, Vec<String>) {
        let last = Some(self.object())
            .filter(|object| object.is_object())
            .unwrap_or(&subject.object);
        let (mut steps, mut matching, mut may_be_mutated) =
            (Vec::new(), Vec::new(), !chain.has_all_mutating);
        for webhook in &chain.webhooks {
            let is_mutating = webhook.webhook_type == WebhookType::Mutating;
            let excluded = |object| subject.write(object).exclusion(catalog, webhook);
            // A mutating webhook meets the object somewhere between the two.
            let reason =
                excluded(last).filter(|_| !is_mutating || excluded(&subject.object).is_some());
            match reason {
                _ if !webhook.covers(&subject.resource) => {
                    steps.push(for_other_kinds(Step::of(webhook), subject))
                }
                Some(reason) => steps.push(Step::of(webhook).skipped(reason)),
                None => {
                    may_be_mutated |= is_mutating;
                    matching.push(webhook.name.clone());
                }
            }
        }
        for bound in &chain.policies {
            match bound.excluded(subject, last, catalog) {
                Some(step) => insert_in_order(&mut steps, step),
                None => matching.push(bound.scopes[0].name.clone()),
            }
        }
        let total = Step {
            took_ms: Some(self.answer.took_ms),
            warnings: self.answer.warnings.clone(),
            ..Step::new(if may_be_mutated {
                StepType::Mutating
            } else {
                StepType::BuiltIn
            })
        };
        match self.built_in_step() {
            Some(refusal) => steps.insert(
                0,
                Step {
                    warnings: total.warnings,
                    ..refusal
                },
            ),
            None if self.refuser.is_some() => self.overrule(chain, &mut steps),
            None => steps.insert(
                0,
                total.patched(by_the_apiserver(&subject.object, last), last),
            ),
        }
        (steps, matching)
    }
}

/// After the steps of its type and of earlier types.
pub fn insert_in_order(steps: &mut Vec<Step>, step: Step) {
    let later = steps
        .iter()
        .position(|other| other.step_type > step.step_type);
    steps.insert(later.unwrap_or(steps.len()), step);
}
