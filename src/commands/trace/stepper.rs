//! Taking one object through the webhooks, a step at a time.
//!
//! Only the webhooks that changed the object are called again for later steps, so one that hangs
//! costs its timeout once here.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde_json::Value;

use super::chain::AdmissionChain;
use super::differences::{meaningful_changes, with_token_volume_of, without_noise};
use super::entry::TemporaryEntry;
use super::error::StepError;
use super::observe::{DryRunObservation, DryRunSender, EndedBy, Wanted};
use super::reported_object::restore_rounded_numbers;
use super::result::{StepOutcome, StepType, TraceStep};
use super::timing::TimeSamples;
use super::webhook_step::{stopped_by_conditions, with_forbidden_patch, with_refusal};
use crate::record::finding_code::Fault;
use crate::record::{FailurePolicy, WebhookType};
use crate::util::json::Fields;
use crate::util::json_diff::{ValueChange, changes};
use crate::webhooks::{Registration, ResourcesAndNamespaces};

/// How long a step is retried once the temporary webhooks have been seen in force. Another
/// apiserver may lag a little.
const RETRY_TIMEOUT: Duration = Duration::from_millis(300);
/// A webhook that is slower than this is called no more often than its verdict needs.
const LONGEST_REPEATED_MS: f64 = 1000.0;
/// How many validating webhooks are observed at the same time, where requests need not take turns.
const VALIDATORS_AT_ONCE: usize = 3;

/// The state of an object on its way through the webhooks, and the means to take the next step.
pub struct WebhookStepper<'a> {
    sender: DryRunSender<'a>,
    chain: &'a AdmissionChain,
    catalog: &'a ResourcesAndNamespaces,
    /// The baseline's result, or null. It has the numbers that a reporter rounds.
    admitted: &'a Value,
    /// The object that is sent. The copies in `mutators` turn it into `current`.
    base: Value,
    /// The copies of the webhooks that have changed the object since `base`.
    mutators: Vec<TemporaryEntry>,
    /// The object after the steps so far.
    current: Value,
    /// Whether only the changes are wanted, and not each webhook's time or idempotence.
    pub is_brief: bool,
    /// What reporting the object added to a dry run, before any webhook had changed it.
    encryption_ms: f64,
    /// The warnings that sending `base` through `mutators` gives, which are no later step's.
    earlier_warnings: BTreeSet<String>,
    /// The steps of mutation so far.
    steps: Vec<TraceStep>,
}

/// Which webhooks are called a second time, tracked as the apiserver does.
#[derive(Default)]
struct ReinvocationTracker {
    called_since_change: BTreeSet<usize>,
    due: BTreeSet<usize>,
}

impl ReinvocationTracker {
    fn note_change(&mut self) {
        self.due.append(&mut self.called_since_change);
    }

    /// Notes the step of the webhook with this index. A webhook's own change does not make it due.
    fn note_step(&mut self, index: usize, may_be_reinvoked: bool, outcome: StepOutcome) {
        if outcome == StepOutcome::Patched {
            self.note_change();
        }
        if may_be_reinvoked && outcome != StepOutcome::Skipped {
            self.called_since_change.insert(index);
        }
    }
}

impl<'a> WebhookStepper<'a> {
    /// Takes the built-in step, and waits up to `timeout` for the temporary webhooks to act.
    pub async fn begin(
        sender: DryRunSender<'a>,
        chain: &'a AdmissionChain,
        catalog: &'a ResourcesAndNamespaces,
        admitted: &'a Value,
        timeout: Duration,
    ) -> Result<Self, StepError> {
        let submitted = sender.request.object();
        let mut stepper = Self {
            sender,
            chain,
            catalog,
            admitted,
            base: submitted.clone(),
            mutators: Vec::new(),
            current: submitted.clone(),
            is_brief: false,
            earlier_warnings: BTreeSet::new(),
            encryption_ms: 0.0,
            steps: Vec::new(),
        };
        let timed = sender
            .observe(submitted, &[], None, Wanted::TimeOnly, timeout)
            .await?;
        let first = stepper.observe(None, Wanted::Object).await?;
        stepper.current = stepper.object_in(&first)?;
        let defaults = meaningful_changes(submitted, &stepper.current);
        let mut step = TraceStep::new(StepType::BuiltIn).patched(defaults, &stepper.current);
        step.warnings = first.warnings.clone();
        // Going on from here fixes what the plugins make up each time, such as a volume's name. But
        // a mutating policy acts on whatever is sent, and may add to its own work.
        let second = stepper.observe_alone(None, Wanted::Object).await?;
        let resent = stepper.object_in(&second)?;
        if !stepper.is_mutated_before_webhooks()
            || meaningful_changes(&stepper.current, &resent).is_empty()
        {
            stepper.base = std::mem::replace(&mut stepper.current, resent);
        }
        let timed_again = stepper.observe(None, Wanted::TimeOnly).await?;
        let round_trip_ms = timed.took_ms.min(timed_again.took_ms);
        stepper.encryption_ms = first.took_ms.min(second.took_ms) - round_trip_ms;
        step.took_ms = Some(round_trip_ms);
        stepper.steps.push(step);
        stepper.earlier_warnings.extend(first.warnings);
        stepper.earlier_warnings.extend(second.warnings);
        Ok(stepper)
    }

    fn is_mutated_before_webhooks(&self) -> bool {
        self.chain
            .mutates_before_webhooks(self.sender.request.resource())
    }

    /// The object after the steps so far.
    pub fn object(&self) -> &Value {
        &self.current
    }

    /// The built-in step, and the steps of both rounds of mutation. `real` is what a real request
    /// makes of the object, or null.
    pub async fn mutate(&mut self, real: &Value) -> Result<Vec<TraceStep>, StepError> {
        let mut tracker = ReinvocationTracker::default();
        for index in self.indexes_of(WebhookType::Mutating) {
            self.advance(index, TemporaryEntry::WebhookCopy(index), &mut tracker)
                .await?;
        }
        if !self.mutators.is_empty() {
            if self.run_plugins_again(real).await? {
                tracker.note_change();
            }
            for index in self.indexes_of(WebhookType::Mutating) {
                if tracker.due.contains(&index) {
                    let copy = TemporaryEntry::ReinvocationCopy(index);
                    self.advance(index, copy, &mut tracker).await?;
                }
            }
        }
        Ok(std::mem::take(&mut self.steps))
    }

    /// The steps of the validating webhooks.
    pub async fn validate(&mut self) -> Result<Vec<TraceStep>, StepError> {
        // By now the apiserver has generated the name.
        if self.base.name().is_empty() {
            let made_up = format!("{}x7k2p", self.base.text("/metadata/generateName"));
            let name = self
                .admitted
                .at("/metadata/name")
                .as_str()
                .unwrap_or(&made_up);
            self.base["metadata"]["name"] = name.into();
            self.current["metadata"]["name"] = name.into();
        }
        // On a single connection, a step's time would include its wait for the others.
        let takes_turns = self.sender.cluster.times_connected() > 0;
        let indexes = self.indexes_of(WebhookType::Validating);
        let mut steps: Vec<_> = stream::iter(indexes.clone())
            .map(|index| self.step(index, TemporaryEntry::WebhookCopy(index)))
            .buffered(if takes_turns { 1 } else { VALIDATORS_AT_ONCE })
            .try_collect()
            .await?;
        for (step, index) in steps.iter_mut().zip(indexes) {
            self.time_again(step, TemporaryEntry::WebhookCopy(index))
                .await;
        }
        Ok(steps)
    }

    fn indexes_of(&self, wanted: WebhookType) -> Vec<usize> {
        let webhooks = &self.chain.webhooks;
        (0..webhooks.len())
            .filter(|index| webhooks[*index].webhook_type == wanted)
            .collect()
    }

    /// Sends the object through the steps so far, and then through `entry`.
    async fn observe(
        &self,
        entry: Option<TemporaryEntry>,
        wanted: Wanted,
    ) -> Result<DryRunObservation, StepError> {
        self.sender
            .observe(&self.base, &self.mutators, entry, wanted, RETRY_TIMEOUT)
            .await
    }

    /// Sends the current object through `entry` alone.
    async fn observe_alone(
        &self,
        entry: Option<TemporaryEntry>,
        wanted: Wanted,
    ) -> Result<DryRunObservation, StepError> {
        self.sender
            .observe(&self.current, &[], entry, wanted, Duration::ZERO)
            .await
    }

    /// The reported object, with the rounded numbers that we know put back.
    fn object_in(&self, observation: &DryRunObservation) -> Result<Value, StepError> {
        let EndedBy::ObjectReporter(Some(object)) = &observation.ended_by else {
            return Err(StepError::NotIntercepted);
        };
        let mut object = with_token_volume_of(&self.current, object.clone());
        restore_rounded_numbers(&mut object, &self.current);
        restore_rounded_numbers(&mut object, self.admitted);
        Ok(object)
    }

    /// Takes a mutating webhook's step, and goes on with the object that it leaves.
    async fn advance(
        &mut self,
        index: usize,
        copy: TemporaryEntry,
        tracker: &mut ReinvocationTracker,
    ) -> Result<(), StepError> {
        let mut step = self.step(index, copy).await?;
        step.reinvoked = matches!(copy, TemporaryEntry::ReinvocationCopy(_));
        self.time_again(&mut step, copy).await;
        if let Some(object) = &step.object_after {
            self.current = object.clone();
            if self.may_repeat(&step) && !step.reinvoked {
                step.changes_again = self.changes_to_own_result(index).await.unwrap_or_default();
            }
            self.mutators.push(copy);
            self.earlier_warnings.extend(step.warnings.iter().cloned());
        }
        tracker.note_step(index, self.chain.webhooks[index].is_reinvoked, step.outcome);
        self.steps.push(step);
        Ok(())
    }

    /// After any change the apiserver runs its plugins again, so that a sidecar gets its defaults
    /// too. Sending the changed object does the same. Returns whether they changed it.
    async fn run_plugins_again(&mut self, real: &Value) -> Result<bool, StepError> {
        let observation = match self.observe_alone(None, Wanted::Object).await {
            // A plugin refuses it, which the baseline shows.
            Err(StepError::NotIntercepted) => return Ok(false),
            observation => observation?,
        };
        let mut object = self.object_in(&observation)?;
        let mut made = meaningful_changes(&self.current, &object);
        let mut may_go_on_from_here = true;
        // All mutating policies acted again, as most do not in a real second round.
        if self.is_mutated_before_webhooks() && !made.is_empty() {
            let real = with_token_volume_of(&self.current, real.clone());
            let count = made.len();
            made.retain(|change| *real.at(&change.path) == change.after);
            object = self.current.clone();
            for change in &made {
                change.path.write(&mut object, &change.after);
            }
            may_go_on_from_here = made.len() == count && self.is_unchanged_if_sent(&object).await?;
        }
        let has_changed = !made.is_empty();
        if has_changed {
            let mut step = TraceStep::new(StepType::BuiltIn).patched(made, &object);
            step.reinvoked = true;
            self.steps.push(step);
        }
        // That saves calling the mutators again.
        if may_go_on_from_here {
            self.base = object.clone();
            self.current = object;
            self.mutators.clear();
            self.earlier_warnings = observation.warnings.into_iter().collect();
        }
        Ok(has_changed)
    }

    async fn is_unchanged_if_sent(&self, object: &Value) -> Result<bool, StepError> {
        let observation = self
            .sender
            .observe(object, &[], None, Wanted::Object, Duration::ZERO);
        Ok(meaningful_changes(object, &self.object_in(&observation.await?)?).is_empty())
    }

    /// Whether a step's webhook was called, and may be called again for what is not its verdict.
    fn may_repeat(&self, step: &TraceStep) -> bool {
        let longest_ms = LONGEST_REPEATED_MS.max(10.0 * self.encryption_ms);
        !self.is_brief
            && step.outcome != StepOutcome::Failed
            && step.took_ms.is_some_and(|took_ms| took_ms < longest_ms)
    }

    /// What the webhook that made the current object changes when it is sent that. `None` if it
    /// would never be sent its own result, or if this could not be seen.
    async fn changes_to_own_result(&self, index: usize) -> Option<Vec<ValueChange>> {
        let webhook = &self.chain.webhooks[index];
        let rules = webhook.rules_for(self.sender.request.resource());
        let mut operations = rules.flat_map(|rule| rule.operations.iter().flatten());
        if !webhook.is_reinvoked && !operations.any(|name| name == "UPDATE" || name == "*") {
            return None;
        }
        let reporter = TemporaryEntry::MatchReporter(index);
        let matching = self
            .observe_alone(Some(reporter), Wanted::TimeOnly)
            .await
            .ok()?;
        let EndedBy::MatchReporter(conditions) = &matching.ended_by else {
            return None;
        };
        if stopped_by_conditions(webhook, reporter, conditions).is_some() {
            return None;
        }
        let object_after = async |entry| {
            let observation = self.observe_alone(entry, Wanted::Object).await.ok()?;
            self.object_in(&observation).ok()
        };
        let copy = TemporaryEntry::WebhookCopy(index);
        Some(changes(
            &object_after(None).await?,
            &object_after(Some(copy)).await?,
        ))
    }

    /// Asks whether the webhook with this index matches, and if so calls it through `copy`.
    async fn step(&self, index: usize, copy: TemporaryEntry) -> Result<TraceStep, StepError> {
        let webhook = &self.chain.webhooks[index];
        let resource = self.sender.request.resource();
        let mut step = TraceStep::of(webhook);
        if !webhook.covers(resource) {
            return Ok(step.not_covering(resource));
        }
        let reporter = TemporaryEntry::MatchReporter(index);
        let matching = self.observe(Some(reporter), Wanted::TimeOnly).await?;
        let EndedBy::MatchReporter(conditions) = &matching.ended_by else {
            return Ok(step.skipped(self.exclusion(webhook)));
        };
        if let Some(stopped) = stopped_by_conditions(webhook, reporter, conditions) {
            return Ok(stopped);
        }
        if !webhook.takes_dry_runs() {
            let side_effects = &webhook.side_effects;
            let message =
                format!("it refuses every dry run, since its sideEffects is {side_effects}");
            let cause = Some(Fault::DryRunUnsupported.into());
            return Ok(step.failed(cause, FailurePolicy::Fail, message));
        }

        let call = self.observe(Some(copy), Wanted::Object).await?;
        step.took_ms = Some((call.took_ms - matching.took_ms).max(0.0));
        step.margin_ms = Some(matching.took_ms.max(self.encryption_ms).max(1.0));
        step.warnings = call.warnings.clone();
        step.warnings
            .retain(|warning| !self.earlier_warnings.contains(warning));
        if let EndedBy::WebhookCopy(mut error) = call.ended_by {
            error.message = error.message.replace(&copy.webhook_name(), &webhook.name);
            return Ok(with_refusal(step, webhook, &error));
        }
        self.with_changes(step, webhook, &self.object_in(&call)?)
            .await
    }

    /// Times a quick webhook more exactly, by sending the object that it is given with and without a
    /// call to it. Neither earlier webhooks nor the encryption are in those times.
    async fn time_again(&self, step: &mut TraceStep, copy: TemporaryEntry) {
        if !self.may_repeat(step) {
            return;
        }
        let mut samples = TimeSamples::default();
        while !samples.are_enough() {
            let without_call = self.observe_alone(None, Wanted::TimeOnly).await;
            let with_call = self.observe_alone(Some(copy), Wanted::TimeOnly).await;
            let (Ok(without_call), Ok(with_call)) = (without_call, with_call) else {
                return;
            };
            samples.without_call.push(without_call.took_ms);
            samples.with_call.push(with_call.took_ms);
        }
        (step.took_ms, step.margin_ms) = Some(samples.estimate()).unzip();
    }

    /// Why the apiserver found that the webhook's rules and selectors do not match.
    fn exclusion(&self, webhook: &Registration) -> String {
        let request = self.sender.request;
        let write = request.dry_run.write(&self.current);
        if let Some(reason) = write.exclusion(self.catalog, webhook) {
            reason
        } else if self.catalog.namespaces.is_some() {
            let plural = &request.resource().plural;
            format!("its rules name no version of {plural} that is served")
        } else {
            "its namespaceSelector or the versions in its rules do not match".into()
        }
    }

    /// The step with the changes by which the webhook made `object` of the current one.
    async fn with_changes(
        &self,
        step: TraceStep,
        webhook: &Registration,
        object: &Value,
    ) -> Result<TraceStep, StepError> {
        let mut made = changes(&self.current, object);
        // An earlier webhook may write a time or a random name, which is not this one's doing.
        if !made.is_empty() && (!self.mutators.is_empty() || self.is_mutated_before_webhooks()) {
            let again = self.object_in(&self.observe(None, Wanted::Object).await?)?;
            made = without_noise(made, &changes(&self.current, &again));
        }
        Ok(match webhook.webhook_type {
            WebhookType::Mutating => step.patched(made, object),
            _ if made.is_empty() => step,
            _ => with_forbidden_patch(step, webhook),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::StepOutcome::{Allowed, Patched, Skipped};
    use super::*;

    #[test]
    fn a_webhook_is_reinvoked_only_if_it_was_called_before_anothers_change() {
        let mut tracker = ReinvocationTracker::default();
        let steps = [
            (true, Allowed),
            (false, Allowed),
            (true, Skipped),
            (true, Patched),
        ];
        for (index, (may_be_reinvoked, outcome)) in steps.into_iter().enumerate() {
            tracker.note_step(index, may_be_reinvoked, outcome);
        }
        assert_eq!(tracker.due, [0].into());
        tracker.note_change();
        assert_eq!(tracker.due, [0, 3].into());
    }
}
