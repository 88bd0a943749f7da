//! Following one object through the webhooks, a step at a time.
//!
//! Only the webhooks that changed the object are called again for later steps, so one that hangs
//! costs its timeout once here.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde_json::Value;

use super::chain::{Chain, for_other_kinds};
use super::differences::{by_the_apiserver, without};
use super::result::{Outcome, Step, StepType};
use super::temporary_webhooks::Part;
use super::redaction::each_string;
use super::observe::{Seen, Sender, Sight, Stop};
use super::webhook_step::{ruled_by_conditions, with_forbidden_patch, with_refusal};
use super::cel::{is_mark, restore};
use crate::record::finding_code::Fault;
use crate::record::{FailurePolicy, WebhookType};
use crate::util::json::Fields;
use crate::util::json_diff::changes;
use crate::webhooks::{Catalog, Registration};

const PATIENCE: Duration = Duration::from_millis(300);
/// If the earlier webhooks take longer, their jitter would drown a step's own time.
const NOISY_MS: f64 = 20.0;
const VALIDATORS_AT_ONCE: usize = 3;

pub struct Walk<'a> {
    sender: Sender<'a>,
    chain: &'a Chain,
    catalog: &'a Catalog,
    /// The result of a plain dry run, which has the values that a witness withholds.
    known: &'a Value,
    /// Sent through the copies of `replay`, it becomes `state`.
    base: Value,
    replay: Vec<Part>,
    pub state: Value,
    /// Of a dry run that calls no webhook.
    round_trip_ms: f64,
    warnings: BTreeSet<String>,
    /// Where later steps were shown a mark in place of a value.
    pub stand_ins: Vec<String>,
    pub steps: Vec<Step>,
}

/// The apiserver's own bookkeeping of who is called a second time.
#[derive(Default)]
struct Reinvocation {
    called_since_change: BTreeSet<usize>,
    due: BTreeSet<usize>,
}

impl Reinvocation {
    fn note_change(&mut self) {
        self.due.append(&mut self.called_since_change);
    }
}

fn marks_in(object: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    each_string(&mut object.clone(), "", &mut |path, text| {
        paths.extend(is_mark(text).then(|| path.to_owned()));
    });
    paths
}

impl<'a> Walk<'a> {
    /// Takes the built-in step, waiting for up to `patience` for the rig to come into force.
    pub async fn begin(
        sender: Sender<'a>,
        chain: &'a Chain,
        catalog: &'a Catalog,
        known: &'a Value,
        patience: Duration,
    ) -> Result<Self, Stop> {
        let submitted = &sender.subject.object;
        let mut walk = Self {
            sender,
            chain,
            catalog,
            known,
            base: submitted.clone(),
            replay: Vec::new(),
            state: submitted.clone(),
            round_trip_ms: 0.0,
            warnings: BTreeSet::new(),
            stand_ins: Vec::new(),
            steps: Vec::new(),
        };
        let first = sender.look(submitted, &[], None, patience).await?;
        walk.state = walk.object_in(&first)?;
        // This fixes what the plugins make up each time, such as the name of the token's volume.
        if marks_in(&walk.state).is_empty() {
            walk.base = walk.state.clone();
        }
        let second = walk.look(None).await?;
        walk.round_trip_ms = first.took_ms.min(second.took_ms);
        let step = Step {
            took_ms: Some(walk.round_trip_ms),
            warnings: first.warnings.clone(),
            ..Step::new(StepType::BuiltIn)
        };
        (walk.steps).push(step.patched(by_the_apiserver(submitted, &walk.state), &walk.state));
        walk.state = walk.object_in(&second)?;
        walk.warnings
            .extend(first.warnings.into_iter().chain(second.warnings));
        Ok(walk)
    }

    async fn look(&self, part: Option<Part>) -> Result<Sight, Stop> {
        self.sender
            .look(&self.base, &self.replay, part, PATIENCE)
            .await
    }

    fn object_in(&self, sight: &Sight) -> Result<Value, Stop> {
        let Seen::Object(object) = &sight.seen else {
            return Err(Stop::Missed);
        };
        let mut object = object.clone();
        restore(&mut object, &self.state);
        restore(&mut object, self.known);
        Ok(object)
    }

    fn of_type(&self, wanted: WebhookType) -> impl Iterator<Item = usize> + use<'a> {
        let webhooks = self.chain.webhooks.iter().enumerate();
        webhooks
            .filter_map(move |(index, webhook)| (webhook.webhook_type == wanted).then_some(index))
    }

    pub async fn mutate(&mut self) -> Result<(), Stop> {
        let mut reinvocation = Reinvocation::default();
        for index in self.of_type(WebhookType::Mutating) {
            self.advance(index, Part::Copy(index), &mut reinvocation)
                .await?;
        }
        if self.replay.is_empty() {
            return Ok(());
        }
        if self.run_plugins_again().await? {
            reinvocation.note_change();
        }
        for index in self.of_type(WebhookType::Mutating) {
            if reinvocation.due.contains(&index) {
                self.advance(index, Part::SecondCopy(index), &mut reinvocation)
                    .await?;
            }
        }
        Ok(())
    }

    async fn advance(
        &mut self,
        index: usize,
        copy: Part,
        reinvocation: &mut Reinvocation,
    ) -> Result<(), Stop> {
        let mut step = self.step(index, copy).await?;
        step.reinvoked = copy != Part::Copy(index);
        if let Some(left) = &step.left {
            self.state = left.clone();
            self.replay.push(copy);
            self.warnings.extend(step.warnings.iter().cloned());
            reinvocation.note_change();
        }
        if self.chain.webhooks[index].is_reinvoked && step.outcome != Outcome::Skipped {
            reinvocation.called_since_change.insert(index);
        }
        self.steps.push(step);
        Ok(())
    }

    /// After any change the apiserver runs its plugins again, so that a sidecar gets its defaults
    /// too. Sending the changed object does the same. Returns whether they changed it.
    async fn run_plugins_again(&mut self) -> Result<bool, Stop> {
        let sight = match self
            .sender
            .look(&self.state, &[], None, Duration::ZERO)
            .await
        {
            // A plugin refuses it, which the plain dry run shows.
            Err(Stop::Missed) => return Ok(false),
            sight => sight?,
        };
        let object = self.object_in(&sight)?;
        let (made, marks) = (by_the_apiserver(&self.state, &object), marks_in(&object));
        let has_changed = !made.is_empty();
        if has_changed {
            let step = Step {
                reinvoked: true,
                ..Step::new(StepType::BuiltIn)
            };
            self.steps.push(step.patched(made, &object));
        }
        if has_changed || marks.is_empty() {
            (self.base, self.state, self.stand_ins) = (object.clone(), object, marks);
            self.replay.clear();
            self.warnings = sight.warnings.into_iter().collect();
        }
        Ok(has_changed)
    }

    pub async fn validate(&mut self) -> Result<(), Stop> {
        // By now the apiserver has generated the name.
        if self.base.name().is_empty() {
            let made_up = format!("{}x7k2p", self.base.text("/metadata/generateName"));
            let name = self.known.at("/metadata/name").as_str().unwrap_or(&made_up);
            self.base["metadata"]["name"] = name.into();
            self.state["metadata"]["name"] = name.into();
        }
        let steps = stream::iter(self.of_type(WebhookType::Validating));
        let steps = steps.map(|index| self.step(index, Part::Copy(index)));
        let steps: Vec<Step> = steps.buffered(VALIDATORS_AT_ONCE).try_collect().await?;
        self.steps.extend(steps);
        Ok(())
    }

    async fn step(&self, index: usize, copy: Part) -> Result<Step, Stop> {
        let (webhook, subject) = (&self.chain.webhooks[index], self.sender.subject);
        let step = Step::of(webhook);
        if !webhook.covers(&subject.resource) {
            return Ok(for_other_kinds(step, subject));
        }
        let gate = self.look(Some(Part::Gate(index))).await?;
        let Seen::Gate(conditions) = &gate.seen else {
            let reason = subject.write(&self.state).exclusion(self.catalog, webhook);
            return Ok(step.skipped(reason.unwrap_or_else(|| self.other_exclusion())));
        };
        if let Some(ruled) = ruled_by_conditions(webhook, Part::Gate(index), conditions) {
            return Ok(ruled);
        }
        if !webhook.takes_dry_runs() {
            let message = format!(
                "it refuses every dry run, since its sideEffects is {}",
                webhook.side_effects
            );
            return Ok(step.failed(
                Some(Fault::DryRunUnsupported.into()),
                FailurePolicy::Fail,
                message,
            ));
        }
        let sight = self.look(Some(copy)).await?;
        let is_new = |warning: &&String| !self.warnings.contains(*warning);
        let overhead_ms = gate.took_ms.max(self.round_trip_ms);
        let mut step = Step {
            took_ms: Some((sight.took_ms - overhead_ms).max(0.0)),
            warnings: sight.warnings.iter().filter(is_new).cloned().collect(),
            ..step
        };
        if let Seen::Refusal(refusal) = &sight.seen {
            return Ok(with_refusal(
                step,
                webhook,
                &refusal.replace(&copy.webhook_name(), &webhook.name),
            ));
        }
        if !self.replay.is_empty() && overhead_ms > self.round_trip_ms + NOISY_MS {
            step.took_ms = self.time_alone(copy).await.or(step.took_ms);
        }
        self.with_changes(step, webhook, &self.object_in(&sight)?)
            .await
    }

    fn other_exclusion(&self) -> String {
        match self.catalog.namespaces {
            Some(_) => format!(
                "its rules name no version of {} that is served",
                self.sender.subject.resource.plural
            ),
            None => "its namespaceSelector or the versions in its rules do not match".into(),
        }
    }

    async fn time_alone(&self, copy: Part) -> Option<f64> {
        let sight = self
            .sender
            .look(&self.state, &[], Some(copy), Duration::ZERO)
            .await;
        Some((sight.ok()?.took_ms - self.round_trip_ms).max(0.0))
    }

    async fn with_changes(
        &self,
        step: Step,
        webhook: &Registration,
        object: &Value,
    ) -> Result<Step, Stop> {
        let mut made = changes(&self.state, object);
        // An earlier webhook may write a time or a random name, which is not this one's doing.
        if !made.is_empty() && !self.replay.is_empty() {
            let again = self.object_in(&self.look(None).await?)?;
            made = without(made, &changes(&self.state, &again));
        }
        Ok(match webhook.webhook_type {
            WebhookType::Mutating => step.patched(made, object),
            _ if made.is_empty() => step,
            _ => with_forbidden_patch(step, webhook),
        })
    }
}
