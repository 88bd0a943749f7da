//! One pass of a request through the whole chain, and whether it adds up to the baseline dry run.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::Value;

use super::baseline::{BaselineDryRun, RefusedBy};
use super::chain::AdmissionChain;
use super::differences::{is_set_after_mutation, meaningful_changes, without_noise};
use super::entry::TemporaryEntry;
use super::error::{StepError, StepsUnavailable};
use super::observe::DryRunSender;
use super::policies;
use super::reported_object::restore_rounded_numbers;
use super::result::{StepOutcome, StepType, TraceStep, lay_out};
use super::stepper::WebhookStepper;
use super::temporary_webhooks::TRACE_LABEL;
use crate::explain::{AdmissionPlugin, Refusal};
use crate::output::NotChecked;
use crate::util::json::Fields;
use crate::util::json_diff::{ValueChange, changes};
use crate::util::text::some_of;
use crate::webhooks::ResourcesAndNamespaces;

/// How long after their creation the temporary webhooks must be in force.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(10);
/// The same, for a request that the apiserver may be refusing before it calls any webhook.
pub const PROPAGATION_TIMEOUT_IF_REFUSED: Duration = Duration::from_millis(1500);

/// The steps that one pass found, and how far they can be trusted.
#[derive(Default)]
pub struct PassResult {
    pub steps: Vec<TraceStep>,
    /// How they differ from the baseline dry run.
    pub mismatch: Option<String>,
    /// Whether a step said something that our label may have provoked.
    pub may_have_seen_label: bool,
    pub not_checked: Vec<NotChecked>,
}

/// One pass of a request through every webhook and policy, with our label or without it.
pub struct ChainPass<'a> {
    pub sender: DryRunSender<'a>,
    pub chain: &'a AdmissionChain,
    pub catalog: &'a ResourcesAndNamespaces,
    pub baseline: &'a BaselineDryRun,
    /// When the temporary webhooks were created.
    pub created: Instant,
}

impl<'a> ChainPass<'a> {
    /// Observes each step, in the apiserver's order.
    pub async fn run(&self) -> Result<PassResult, StepError> {
        let title = self.sender.request.title();
        let is_refused_early = self.baseline.refused_by() == Some(RefusedBy::EarlyBuiltIn);
        let mut built_in_refusal = self.baseline.built_in_step();
        let mut pass = PassResult::default();
        let Some(mut stepper) = self.begin(is_refused_early).await? else {
            pass.steps.extend(built_in_refusal);
            pass.not_checked.push(NotChecked::new(
                format!("the webhooks for {title}"),
                "the apiserver refuses it before it calls any",
            ));
            return Ok(pass);
        };

        let mut real = self.baseline.object().clone();
        if real.is_null()
            && self
                .chain
                .mutates_before_webhooks(self.sender.request.resource())
        {
            real = self
                .mutate_again(stepper.object())
                .await?
                .unwrap_or_default();
        }
        pass.steps = stepper.mutate(&real).await?;
        let reaches_policies = !is_refused_early && !pass.steps.iter().any(TraceStep::rejects);
        if reaches_policies {
            pass.mismatch = self
                .compare_objects(stepper.object(), &mut pass.steps)
                .await?;
        }
        if is_refused_early {
            pass.steps.extend(built_in_refusal.take());
        }
        let validating = stepper.validate().await?;
        let has_all_policies = self
            .add_policies(&mut pass, stepper.object(), reaches_policies)
            .await?;
        pass.steps.extend(validating);
        pass.steps.extend(built_in_refusal);

        // A policy that could not be copied still shows in the baseline's refusal.
        if !has_all_policies && matches!(self.baseline.refused_by(), Some(RefusedBy::Policy(_))) {
            self.baseline.correct(self.chain, &mut pass.steps);
        }
        lay_out(&mut pass.steps);
        pass.may_have_seen_label = self.sender.temporary.is_labelled
            && pass.steps.iter().any(|step| self.may_have_seen_label(step));
        pass.mismatch = self.baseline.disagreement(&pass.steps).or(pass.mismatch);
        Ok(pass)
    }

    /// Waits for the temporary webhooks to be in force. `None` if the apiserver refuses the request
    /// before it comes to them.
    async fn begin(&self, is_refused_early: bool) -> Result<Option<WebhookStepper<'a>>, StepError> {
        let may_come_first = is_refused_early && !self.follows_mutation();
        let timeout = if may_come_first {
            PROPAGATION_TIMEOUT_IF_REFUSED
        } else {
            PROPAGATION_TIMEOUT
        };
        let timeout = timeout.saturating_sub(self.created.elapsed());
        let admitted = self.baseline.object();
        match WebhookStepper::begin(self.sender, self.chain, self.catalog, admitted, timeout).await
        {
            Err(StepError::NotIntercepted) if may_come_first => Ok(None),
            Err(StepError::NotIntercepted) => Err(StepsUnavailable::NeverInForce.into()),
            stepper => stepper.map(Some),
        }
    }

    /// Whether the apiserver's own refusal is of a sort that comes only after the mutating webhooks.
    /// A patch that does not decode has the status of an invalid object, so updates cannot tell.
    fn follows_mutation(&self) -> bool {
        let is_creation = self.sender.request.dry_run.live.is_none();
        self.baseline.error().is_some_and(|error| {
            error.refusal() == Refusal::Forbidden(AdmissionPlugin::PodSecurity)
                || (error.code == Some(422) && is_creation)
        })
    }

    /// Adds the steps of the policies, and a note for those that have none. Returns whether each
    /// has one.
    async fn add_policies(
        &self,
        pass: &mut PassResult,
        object: &Value,
        is_reached: bool,
    ) -> Result<bool> {
        let created = is_reached.then_some(self.created);
        let steps = policies::steps(self.sender, self.chain, self.catalog, object, created).await?;
        let mut unseen = Vec::new();
        let title = self.sender.request.title();
        let has_all = steps.iter().all(Option::is_some);
        for (index, (bound, step)) in self.chain.policies.iter().zip(steps).enumerate() {
            match (step, self.sender.temporary.refused_policies.get(&index)) {
                (Some(step), _) => pass.steps.push(step),
                (None, Some(reason)) => {
                    let what = format!("the policy {} on {title}", bound.name());
                    pass.not_checked.push(NotChecked::refused(what, reason));
                }
                (None, None) => unseen.push(bound.name()),
            }
        }
        if unseen.is_empty() {
            return Ok(has_all);
        }
        let reason = if !is_reached {
            "the request ends before the policies"
        } else if !self.sender.temporary.copies_policies {
            "copies of the policies could not be created"
        } else {
            "the apiserver gave no verdict of our copy"
        };
        let what = format!("the policy {} on {title}", some_of(&unseen, 10));
        pass.not_checked.push(NotChecked::new(what, reason));
        Ok(false)
    }

    /// Whether the step has a warning that the baseline lacks, or a denial that names our label.
    fn may_have_seen_label(&self, step: &TraceStep) -> bool {
        let real = &self.baseline.result;
        let is_real = |text: &String| {
            real.warnings.iter().any(|warning| warning.contains(text))
                || real
                    .object
                    .as_ref()
                    .is_err_and(|error| error.message.contains(text))
        };
        let has_new_warning =
            step.reached && self.baseline.error().is_none() && !step.warnings.iter().all(is_real);
        // The apiserver reports only one denial, so the others can only be judged by their words.
        let names_label = |message: &String| !is_real(message) && message.contains(TRACE_LABEL);
        let is_denial = step.outcome == StepOutcome::Denied;
        has_new_warning || (is_denial && step.message.as_ref().is_some_and(names_label))
    }

    /// What the real mutating webhooks make of the object in a new dry run, if that gets far enough
    /// to show it. `stepped` has the numbers that a reporter rounds.
    async fn mutate_again(&self, stepped: &Value) -> Result<Option<Value>> {
        let request = self.sender.request;
        if self.baseline.object().is_object() {
            return Ok(request
                .send_unchanged(self.sender.cluster)
                .await?
                .object
                .ok());
        }
        let reporter = TemporaryEntry::FinalObjectReporter;
        match self
            .sender
            .send_for_object(request.object(), &[], reporter)
            .await
        {
            Ok((_, Some(mut object))) => {
                restore_rounded_numbers(&mut object, stepped);
                Ok(Some(object))
            }
            Err(StepError::Fatal(error)) => Err(error),
            _ => Ok(None),
        }
    }

    /// Compares what the steps made of the object with what a real request does. Adds a step for
    /// what the apiserver sets after the mutating webhooks, and returns what else differs.
    async fn compare_objects(
        &self,
        stepped: &Value,
        steps: &mut Vec<TraceStep>,
    ) -> Result<Option<String>> {
        let real = match self.baseline.object() {
            Value::Null => self.mutate_again(stepped).await?,
            object => Some(object.clone()),
        };
        let Some(real) = real else {
            return Ok(None);
        };
        let mut stepped = stepped.clone();
        restore_rounded_numbers(&mut stepped, &real);
        let has_mutating = self
            .chain
            .mutates_before_webhooks(self.sender.request.resource())
            || steps
                .iter()
                .any(|step| step.step_type == StepType::Mutating && !step.for_other_kinds);
        let kind = &self.sender.request.resource().kind;
        let is_built_in =
            |change: &ValueChange| !has_mutating || is_set_after_mutation(kind, change);
        let (mut built_in, mut unexplained): (Vec<_>, Vec<_>) = meaningful_changes(&stepped, &real)
            .into_iter()
            .partition(is_built_in);
        // The stepper may have had to go on without what the second round of plugins added.
        for step in steps
            .iter()
            .filter(|step| step.reinvoked && step.webhook.is_none())
        {
            unexplained = without_noise(unexplained, &step.changes);
        }
        // A second run tells what differs every time, such as a generated name.
        if !unexplained.is_empty()
            && let Some(again) = self.mutate_again(&stepped).await?
        {
            unexplained = without_noise(unexplained, &changes(&real, &again));
        }
        if !has_mutating {
            built_in.retain(|change| stepped.at(&change.path).is_null());
        }
        if !built_in.is_empty() {
            steps.push(TraceStep::new(StepType::BuiltIn).patched(built_in, &real));
        }
        if unexplained.is_empty() {
            return Ok(None);
        }
        let paths: Vec<_> = unexplained.iter().map(|change| &change.path).collect();
        Ok(Some(format!(
            "a plain dry run gives another value at {}",
            some_of(&paths, 5)
        )))
    }
}
