//! One pass of an object through a rig, and whether it adds up to the plain dry run.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;

use super::chain::Chain;
use super::differences::{by_the_apiserver, is_set_after_mutation, without};
use super::baseline::{Plain, Refuser};
use super::policies;
use super::result::{NotChecked, Outcome, Step, StepType, lay_out};
use super::temporary_webhooks::{LABEL, Part};
use super::observe::{Sender, Stop, witnessed};
use super::stepper::Walk;
use super::cel::restore;
use crate::cluster::MANAGER;
use crate::util::json::Fields;
use crate::util::json_diff::{Change, changes};
use crate::util::text::some_of;
use crate::webhooks::Catalog;

/// For an apiserver to take up the rig. A refusal that may come before any webhook gets less.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_IF_REFUSED: Duration = Duration::from_millis(1500);

pub struct Pass {
    pub steps: Vec<Step>,
    /// How it differs from the plain dry run.
    pub mismatch: Option<String>,
    /// A step said something that our label may have provoked.
    pub may_have_seen_label: bool,
    pub not_checked: Vec<NotChecked>,
}

pub struct Follower<'a> {
    pub sender: Sender<'a>,
    pub chain: &'a Chain,
    pub catalog: &'a Catalog,
    pub plain: &'a Plain,
    pub rig_created: Instant,
}

impl Follower<'_> {
    pub async fn pass(&self) -> Result<Pass, Stop> {
        let Self {
            sender,
            chain,
            catalog,
            plain,
            ..
        } = *self;
        let title = sender.subject.title();
        let early_refusal = plain
            .built_in_step()
            .filter(|_| matches!(plain.refuser, Some(Refuser::BuiltIn)));
        let patience = if early_refusal.is_some() {
            PATIENCE_IF_REFUSED
        } else {
            PATIENCE
        };
        let patience = patience.saturating_sub(self.rig_created.elapsed());
        let mut walk = match (
            Walk::begin(sender, chain, catalog, plain.object(), patience).await,
            &early_refusal,
        ) {
            (Err(Stop::Missed), Some(refusal)) => {
                let reason = "the apiserver refuses it before it calls any";
                return Ok(Pass {
                    steps: vec![refusal.clone()],
                    mismatch: None,
                    may_have_seen_label: false,
                    not_checked: vec![NotChecked::new(format!("the webhooks for {title}"), reason)],
                });
            }
            (Err(Stop::Missed), None) => {
                return Err(Stop::Blind(
                    "the apiserver did not take up our temporary configuration".into(),
                ));
            }
            (walk, _) => walk?,
        };
        walk.mutate().await?;
        let mut steps = std::mem::take(&mut walk.steps);
        let gets_further = early_refusal.is_none() && !steps.iter().any(Step::rejects);
        let mut mismatch = None;
        if gets_further {
            mismatch = self.compare_objects(&walk.state, &mut steps).await?;
        }
        steps.extend(early_refusal.clone());
        walk.validate().await?;

        let mut not_checked = Vec::new();
        let created = gets_further.then_some(self.rig_created);
        let verdicts = policies::steps(sender, chain, catalog, &walk.state, created).await?;
        let policies = chain.policies.iter().zip(&verdicts);
        let unseen: Vec<_> = policies
            .filter(|(_, step)| step.is_none())
            .map(|(bound, _)| bound.policy.name())
            .collect();
        if !unseen.is_empty() {
            let reason = match (gets_further, sender.rig.has_policies) {
                (false, _) => "the request ends before the policies",
                (_, false) => "copies of the policies could not be created",
                _ => "the apiserver did not take up our copies of the policies",
            };
            not_checked.push(NotChecked::new(
                format!("the policy {} on {title}", some_of(&unseen, 10)),
                reason,
            ));
        }
        steps.extend(verdicts.into_iter().flatten());
        steps.append(&mut walk.steps);
        steps.extend(plain.built_in_step().filter(|_| early_refusal.is_none()));
        if !walk.stand_ins.is_empty() {
            not_checked.push(NotChecked::new(
                format!("the value at {} of {title}", some_of(&walk.stand_ins, 3)),
                "a webhook set it and it was withheld from us, so the steps after the first round were shown a mark in its place",
            ));
        }
        // A policy that could not be copied still shows in the plain dry run's refusal.
        if !unseen.is_empty() && matches!(plain.refuser, Some(Refuser::Policy(_))) {
            plain.overrule(chain, &mut steps);
        }
        lay_out(&mut steps);
        Ok(Pass {
            may_have_seen_label: sender.rig.is_labelled
                && steps.iter().any(|step| self.may_have_seen_label(step)),
            mismatch: plain.disagreement(&steps).or(mismatch),
            steps,
            not_checked,
        })
    }

    fn may_have_seen_label(&self, step: &Step) -> bool {
        let real = &self.plain.answer;
        let is_real = |text: &String| {
            let mut said = real
                .warnings
                .iter()
                .map(String::as_str)
                .chain(real.refusal());
            said.any(|words| words.contains(text))
        };
        // The apiserver reports one denial, so the others can only be read.
        let mut denials = step.message.iter().filter(|message| !is_real(message));
        let is_about_labels = denials.any(|message| message.contains(LABEL));
        let is_warning_ours =
            step.reached && self.plain.refuser.is_none() && !step.warnings.iter().all(is_real);
        is_warning_ours || (is_about_labels && step.outcome == Outcome::Denied)
    }

    /// What the real mutating webhooks make of the object, if the request gets far enough to show it.
    async fn real_result(&self, walked: &Value) -> Result<Option<Value>> {
        let Sender {
            cluster, subject, ..
        } = self.sender;
        if self.plain.object().is_object() {
            return Ok(subject
                .send(cluster, &subject.object, MANAGER)
                .await?
                .result
                .ok());
        }
        let answer = self
            .sender
            .send(&subject.object, &[Part::LastWitness])
            .await?;
        let seen = answer
            .refusal()
            .and_then(|refusal| witnessed(refusal, Part::LastWitness)?.ok());
        Ok(seen.map(|mut object| {
            restore(&mut object, walked);
            object
        }))
    }

    /// Adds what the apiserver sets after the mutating webhooks as a step, and says what else differs.
    async fn compare_objects(
        &self,
        walked: &Value,
        steps: &mut Vec<Step>,
    ) -> Result<Option<String>> {
        let real = match self.plain.object() {
            Value::Null => self.real_result(walked).await?,
            object => Some(object.clone()),
        };
        let Some(real) = real else {
            return Ok(None);
        };
        let mut walked = walked.clone();
        restore(&mut walked, &real);
        let may_be_a_webhook = (steps.iter())
            .any(|step| step.step_type == StepType::Mutating && !step.for_other_kinds);
        let kind = &self.sender.subject.resource.kind;
        let is_built_in =
            |change: &Change| !may_be_a_webhook || is_set_after_mutation(kind, change);
        let (built_in, mut unexplained): (Vec<_>, Vec<_>) = by_the_apiserver(&walked, &real)
            .into_iter()
            .partition(is_built_in);
        // A second run tells what differs every time, such as a generated name.
        if !unexplained.is_empty()
            && let Some(again) = self.real_result(&walked).await?
        {
            unexplained = without(unexplained, &changes(&real, &again));
        }
        let is_new = |change: &Change| may_be_a_webhook || walked.at(&change.path).is_null();
        let last = Step::new(StepType::BuiltIn)
            .patched(built_in.into_iter().filter(is_new).collect(), &real);
        steps.extend((last.outcome == Outcome::Patched).then_some(last));
        let paths: Vec<_> = unexplained.iter().map(|change| &change.path).collect();
        Ok((!paths.is_empty()).then(|| {
            format!(
                "a plain dry run gives another value at {}",
                some_of(&paths, 5)
            )
        }))
    }
}
