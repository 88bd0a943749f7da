//! Tracing the requests of a plan one after another, and collecting the result.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::Result;
use serde_json::Value;

use super::apiserver_choice::ApiserverChoice;
use super::baseline::BaselineDryRun;
use super::children::Workload;
use super::error::{StepError, StepsUnavailable};
use super::live_differences::LiveComparison;
use super::observe::DryRunSender;
use super::pad::PadNeeds;
use super::pass::{ChainPass, PROPAGATION_TIMEOUT_IF_REFUSED, PassResult};
use super::plan::TracePlan;
use super::redaction::{self, SecretSources};
use super::request::TracedRequest;
use super::result::{ObjectTrace, StepOutcome, StepType, TraceResult, TraceStep, lay_out};
use super::session::TraceSession;
use super::stepper::WebhookStepper;
use super::{
    TraceOptions, differences, field_history, findings, mutating_policies, session_copies,
};
use crate::cluster::Cluster;
use crate::output::NotChecked;
use crate::record::Effect;
use crate::util::json::Fields;
use crate::util::text::some_of;
use crate::util::units::millis;
use crate::webhooks::dry_run::DryRun;

/// The trace of one request, with its secrets still in it.
pub struct UnredactedTrace {
    pub trace: ObjectTrace,
    pub notes: Vec<NotChecked>,
    /// The object as it would be stored, or null.
    pub admitted: Value,
}

impl UnredactedTrace {
    /// Whether a mutating webhook failed. Further dry runs would show little, and may each cost its timeout.
    pub fn has_failed_mutator(&self) -> bool {
        let mut steps = self.trace.steps.iter();
        steps
            .any(|step| step.step_type == StepType::Mutating && step.outcome == StepOutcome::Failed)
    }
}

/// A trace that is under way.
pub struct RequestTracer<'a> {
    pub cluster: &'a Cluster,
    pub plan: &'a TracePlan,
    options: &'a TraceOptions,
    session: &'a TraceSession<'a>,
    apiserver: ApiserverChoice,
    /// The titles of the requests that were left out, by the kind and name of what they need.
    waiting: BTreeMap<(String, String), Vec<String>>,
    pub result: TraceResult,
}

impl<'a> RequestTracer<'a> {
    pub fn new(
        cluster: &'a Cluster,
        plan: &'a TracePlan,
        options: &'a TraceOptions,
        session: &'a TraceSession<'a>,
    ) -> Self {
        let result = TraceResult {
            cluster: cluster.server().trim_end_matches('/').into(),
            source: plan.target.source.clone(),
            objects: Vec::new(),
            sessions: Vec::new(),
            not_checked: plan.not_checked.clone(),
            missing_namespaces: Vec::new(),
            started: SystemTime::now(),
        };
        Self {
            cluster,
            plan,
            options,
            session,
            apiserver: ApiserverChoice::default(),
            waiting: BTreeMap::new(),
            result,
        }
    }

    pub async fn trace_all(&mut self) -> Result<()> {
        for request in &self.plan.requests {
            let Some(mut traced) = self.trace(request).await? else {
                continue;
            };
            self.add_live_differences(request, &mut traced).await?;
            let admitted = self.finish(request, traced);
            let workload = Workload {
                object: admitted.as_ref().unwrap_or(request.object()),
                is_admitted: admitted.is_some(),
                live: request.dry_run.live.as_ref(),
            };
            self.trace_children(workload).await?;
        }
        if let Some(object) = &self.plan.workload {
            self.trace_children(Workload {
                object,
                is_admitted: true,
                live: Some(object),
            })
            .await?;
        }
        for ((kind, name), titles) in std::mem::take(&mut self.waiting) {
            let reason = format!(
                "that needs {kind} {name}, which is in the same files, and a dry run does not create it; \
                 apply the {kind} first"
            );
            self.result
                .not_checked
                .push(NotChecked::new(some_of(&titles, 10), reason));
            if kind == "Namespace" {
                self.result.missing_namespaces.push(name);
            }
        }
        let has_step = |name: &str| {
            let mut steps = self.result.objects.iter().flat_map(|object| &object.steps);
            steps.any(|step| step.name() == name && !step.for_other_kinds)
        };
        let sessions = self
            .plan
            .sessions
            .iter()
            .filter(|session| has_step(&session.webhook));
        self.result.sessions = sessions.cloned().collect();
        Ok(())
    }

    /// The client through which dry runs are sent.
    pub fn client(&self) -> &Cluster {
        self.apiserver.chosen().unwrap_or(self.cluster)
    }

    /// Traces one request. `None` if it needs another object of the same files.
    pub async fn trace(&mut self, request: &TracedRequest) -> Result<Option<UnredactedTrace>> {
        let TracePlan { chain, catalog, .. } = self.plan;
        // They are created first, so that the apiserver takes them up during the baseline dry run.
        if chain.covers(request.resource()) && self.plan.temporary.is_ok() {
            self.apiserver.find_all(self.cluster).await;
            if let Ok(created) = self.session.webhooks(true).await? {
                self.apiserver.choose(created, request).await;
            }
        }
        let baseline = self.baseline(request).await?;
        let title = request.title();
        if let Some(needed) = self.plan.missing_dependency(&baseline) {
            let key = (needed.resource().kind.clone(), needed.name().to_owned());
            self.waiting.entry(key).or_default().push(title);
            return Ok(None);
        }
        let mut notes = Vec::new();
        let (mut steps, adds_up) = match self.best_pass(request, &baseline).await? {
            Ok(mut pass) => {
                let adds_up = pass.mismatch.is_none();
                notes = pass.not_checked;
                if let Some(mismatch) = pass.mismatch {
                    let what = format!("the steps of {title} do not add up");
                    notes.push(NotChecked::new(what, mismatch));
                }
                baseline.correct(chain, &mut pass.steps);
                (pass.steps, Some(adds_up))
            }
            Err(reason) => {
                let (steps, matching) = baseline.steps_alone(request, chain, catalog);
                if !matching.is_empty() {
                    let names = some_of(&matching, 20);
                    let what =
                        format!("the steps of {names}, whose rules and selectors match {title}");
                    notes.push(reason.note(what));
                }
                (steps, None)
            }
        };
        notes.extend(
            mutating_policies::separate(self.cluster, self.plan, request, &mut steps).await,
        );
        session_copies::merge_into_originals(&mut steps);
        Ok(Some(UnredactedTrace {
            trace: self.object_trace(request, &baseline, steps, adds_up),
            notes,
            admitted: baseline.object().clone(),
        }))
    }

    /// Withholds a trace's secrets, and adds it to the result. Returns the object if it was admitted.
    pub fn finish(&mut self, request: &TracedRequest, traced: UnredactedTrace) -> Option<Value> {
        let UnredactedTrace {
            mut trace,
            mut notes,
            admitted,
        } = traced;
        let sources = SecretSources {
            submitted: [request.object()]
                .into_iter()
                .chain(&request.dry_run.live)
                .collect(),
            admitted: &admitted,
            credentials: &self.plan.credentials,
        };
        redaction::redact(&mut trace, &mut notes, &sources, self.options);
        self.result.objects.push(trace);
        for note in notes {
            if !self.result.not_checked.contains(&note) {
                self.result.not_checked.push(note);
            }
        }
        admitted.is_object().then_some(admitted)
    }

    async fn baseline(&self, request: &TracedRequest) -> Result<BaselineDryRun> {
        Ok(BaselineDryRun {
            result: request.send_unchanged(self.client()).await?,
            is_of_child: request.owner.is_some(),
        })
    }

    /// For an update that a manifest makes, finds who made the live object differ from it.
    async fn add_live_differences(
        &self,
        request: &TracedRequest,
        traced: &mut UnredactedTrace,
    ) -> Result<()> {
        let (Some(creation), Some(live)) = (&request.as_created, &request.dry_run.live) else {
            return Ok(());
        };
        let mut comparison = LiveComparison::new(&creation.object, &request.dry_run, live);
        if comparison.is_empty() {
            return Ok(());
        }
        if traced.has_failed_mutator() {
            let what = format!("why the live {} differs from its manifest", request.title());
            traced
                .notes
                .push(NotChecked::new(what, "a mutating webhook fails"));
            return Ok(());
        }
        comparison.lay_to(
            &self
                .mutation_steps(&TracedRequest::new(creation.clone()), live)
                .await?,
        );
        // A mutator may act only on updates.
        if comparison.has_open_differences() {
            let mut object = creation.object.clone();
            for key in ["uid", "creationTimestamp", "generation"] {
                object["metadata"][key] = live["metadata"][key].clone();
            }
            comparison.lay_to(
                &self
                    .mutation_steps(&request.with_object(object), live)
                    .await?,
            );
        }
        traced.trace.live_differences = comparison.finish();
        Ok(())
    }

    /// The steps that change the object of a variant of a traced request, as far as they can be seen.
    /// `real` is what such a request has really made of it, or null.
    pub async fn mutation_steps(
        &self,
        request: &TracedRequest,
        real: &Value,
    ) -> Result<Vec<TraceStep>> {
        let TracePlan { chain, catalog, .. } = self.plan;
        let stepped = match self.stepped_mutation(request, real).await {
            Ok(steps) => Some(steps),
            Err(StepError::Fatal(error)) => return Err(error),
            Err(_) => None,
        };
        let mut steps = match stepped {
            Some(steps) => steps,
            None => {
                // Only a result shows the changes, and a name that is taken gives none.
                let unnamed = TracedRequest {
                    dry_run: under_a_free_name(&request.dry_run),
                    ..request.clone()
                };
                self.baseline(&unnamed)
                    .await?
                    .steps_alone(&unnamed, chain, catalog)
                    .0
            }
        };
        mutating_policies::separate(self.cluster, self.plan, request, &mut steps).await;
        session_copies::merge_into_originals(&mut steps);
        Ok(steps)
    }

    async fn stepped_mutation(
        &self,
        request: &TracedRequest,
        real: &Value,
    ) -> Result<Vec<TraceStep>, StepError> {
        let TracePlan { chain, catalog, .. } = self.plan;
        if !chain.covers(request.resource()) {
            return Err(StepsUnavailable::NothingMatches.into());
        }
        let created = self
            .session
            .webhooks(true)
            .await?
            .as_ref()
            .map_err(Clone::clone)?;
        let pad_needs = PadNeeds::for_objects([request.object(), real]);
        let sender = DryRunSender {
            cluster: self.client(),
            temporary: &created.temporary,
            request,
            pad_needs: &pad_needs,
        };
        let timeout = PROPAGATION_TIMEOUT_IF_REFUSED.saturating_sub(created.at.elapsed());
        let mut stepper = WebhookStepper::begin(sender, chain, catalog, real, timeout).await?;
        stepper.is_brief = true;
        stepper.mutate(real).await
    }

    /// Makes a pass with our label, and another without it if the label may have made a difference.
    async fn best_pass(
        &self,
        request: &TracedRequest,
        baseline: &BaselineDryRun,
    ) -> Result<Result<PassResult, StepsUnavailable>> {
        if !self.plan.chain.covers(request.resource()) {
            return Ok(Err(StepsUnavailable::NothingMatches));
        }
        let labelled = self.pass(request, baseline, true).await?;
        let may_be_the_label = match &labelled {
            Ok(pass) => pass.mismatch.is_some() || pass.may_have_seen_label,
            Err(reason) => *reason == StepsUnavailable::NotIntercepted,
        };
        if !may_be_the_label {
            return Ok(labelled);
        }
        let unlabelled = self.pass(request, baseline, false).await?;
        if unlabelled.is_err() && labelled.is_ok() {
            return Ok(labelled);
        }
        Ok(unlabelled)
    }

    async fn pass(
        &self,
        request: &TracedRequest,
        baseline: &BaselineDryRun,
        is_labelled: bool,
    ) -> Result<Result<PassResult, StepsUnavailable>> {
        let created = match self.session.webhooks(is_labelled).await? {
            Ok(created) => created,
            Err(reason) => return Ok(Err(reason.clone())),
        };
        let pad_needs = PadNeeds::for_objects([request.object(), baseline.object()]);
        let pass = ChainPass {
            sender: DryRunSender {
                cluster: self.client(),
                temporary: &created.temporary,
                request,
                pad_needs: &pad_needs,
            },
            chain: &self.plan.chain,
            catalog: &self.plan.catalog,
            baseline,
            created: created.at,
        };
        match pass.run().await {
            Ok(result) => Ok(Ok(result)),
            Err(StepError::NotIntercepted) => {
                self.session.require_active().await?;
                Ok(Err(StepsUnavailable::NotIntercepted))
            }
            Err(StepError::Unavailable(reason)) => Ok(Err(reason)),
            Err(StepError::Fatal(error)) => Err(error),
        }
    }

    fn object_trace(
        &self,
        request: &TracedRequest,
        baseline: &BaselineDryRun,
        mut steps: Vec<TraceStep>,
        adds_up: Option<bool>,
    ) -> ObjectTrace {
        lay_out(&mut steps);
        let submitted = request.object();
        let history = |pointer| field_history::of(pointer, submitted, &steps);
        let mut found = findings::invalid_after_mutation(&steps, request.dry_run.operation);
        found.extend(findings::not_idempotent(&steps));
        ObjectTrace {
            kind: request.resource().kind.clone(),
            namespace: submitted["metadata"]["namespace"].as_str().map(Into::into),
            name: request.name().into(),
            operation: request.dry_run.operation,
            user: request.user.clone(),
            owner: request.owner.clone(),
            assumed: false,
            result: baseline
                .error()
                .map_or(Effect::Admitted, |_| Effect::Rejected),
            message: baseline.error().map(|error| error.message.clone()),
            took_ms: millis(baseline.result.took),
            changes: match baseline.object() {
                Value::Null => Vec::new(),
                admitted => differences::meaningful_changes(submitted, admitted),
            },
            adds_up,
            field: self.options.field.as_ref().map(history),
            steps,
            findings: found,
            live_differences: Vec::new(),
            trace_id: None,
        }
    }
}

/// The same write, but if it is a creation, under a name that the apiserver makes up.
fn under_a_free_name(dry_run: &DryRun) -> DryRun {
    let mut renamed = dry_run.clone();
    if dry_run.live.is_none() && !dry_run.object.name().is_empty() {
        renamed.object["metadata"]["generateName"] = format!("{}-", dry_run.object.name()).into();
        renamed.object["metadata"]["name"] = Value::Null;
    }
    renamed
}
