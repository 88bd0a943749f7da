//! Following objects through admission by server-side dry runs, with nothing installed.
//!
//! 1. `plan` reads the chain of webhooks and policies, and plans temporary copies of them.
//! 2. `baseline` is the request as it is. Its verdict is the result.
//! 3. `pass` and `stepper` send it through one more copy at a time. A `matchCondition` that fails
//!    on purpose ends each dry run and reports the object, encrypted (`cel`, `pad`).
//! 4. The steps are compared with the baseline, and `redaction` withholds their secrets.

mod apiserver_choice;
mod baseline;
mod cel;
mod chain;
mod differences;
mod entry;
mod error;
mod field_history;
#[cfg(test)]
mod fixtures;
pub mod html;
mod observe;
mod pad;
mod pass;
mod plan;
mod policies;
mod redaction;
mod reported_object;
mod request;
mod result;
mod session;
mod spans;
mod stepper;
mod temporary_policies;
mod temporary_webhooks;
pub mod text;
mod webhook_step;

use std::time::SystemTime;

use anyhow::{Context, Result};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::output::NotChecked;
use crate::record::Effect;
use crate::util::json_pointer::JsonPointer;
use crate::util::text::some_of;
use crate::util::units::millis;
use apiserver_choice::ApiserverChoice;
use baseline::BaselineDryRun;
use error::{StepError, StepsUnavailable};
use observe::DryRunSender;
use pad::PadNeeds;
use pass::{ChainPass, PassResult};
pub use plan::{TracePlan, TraceTarget};
use redaction::SecretSources;
use request::TracedRequest;
use result::{ObjectTrace, TraceResult, TraceStep, lay_out};
use session::TraceSession;
pub use spans::export_spans;
#[cfg(any(test, fuzzing))]
pub use {
    cel::value_from_error,
    pad::OneTimePad,
    reported_object::{parse_object, restore_rounded_numbers},
};

/// What the user asked a trace to show.
pub struct TraceOptions {
    /// The field whose history is wanted.
    pub field: Option<JsonPointer>,
    /// Whether webhooks' messages about an object with credentials are shown.
    pub keep_messages: bool,
}

/// Traces the plan's objects. Whatever it created has gone when it returns, also with an error.
#[tracing::instrument(name = "trace", skip_all)]
pub async fn run(
    cluster: &Cluster,
    plan: &TracePlan,
    options: &TraceOptions,
    interrupted: &CancellationToken,
) -> Result<TraceResult> {
    let result = TraceResult {
        objects: Vec::new(),
        not_checked: plan.not_checked.clone(),
        started: SystemTime::now(),
    };
    let session = TraceSession::open(cluster, plan).await?;
    let mut tracer = RequestTracer {
        cluster,
        plan,
        options,
        session: &session,
        apiserver: ApiserverChoice::default(),
        result,
    };
    let traced = interrupted.run_until_cancelled(tracer.trace_all()).await;
    let closed = session.close().await;
    traced.context("interrupted")??;
    closed?;
    Ok(tracer.result)
}

/// Traces the requests of a plan one after another, and collects the result.
struct RequestTracer<'a> {
    cluster: &'a Cluster,
    plan: &'a TracePlan,
    options: &'a TraceOptions,
    session: &'a TraceSession<'a>,
    apiserver: ApiserverChoice,
    result: TraceResult,
}

impl RequestTracer<'_> {
    async fn trace_all(&mut self) -> Result<()> {
        for request in &self.plan.requests {
            let admitted = self.trace_one(request).await?;
            self.trace_pod_of(admitted.as_ref().unwrap_or(request.object()))
                .await?;
        }
        if let Some(workload) = &self.plan.workload {
            self.trace_pod_of(workload).await?;
        }
        Ok(())
    }

    /// The client through which dry runs are sent.
    fn client(&self) -> &Cluster {
        self.apiserver.chosen().unwrap_or(self.cluster)
    }

    /// Traces the pod of an object, if that is a workload.
    async fn trace_pod_of(&mut self, object: &Value) -> Result<()> {
        if let Some((pod, note)) = TracedRequest::pod_of(self.cluster, object).await {
            self.result.not_checked.extend(note);
            self.trace_one(&pod).await?;
        }
        Ok(())
    }

    /// Adds a request's trace to the result. Returns the object if it was admitted.
    async fn trace_one(&mut self, request: &TracedRequest) -> Result<Option<Value>> {
        let TracePlan { chain, catalog, .. } = self.plan;
        // They are created first, so that the apiserver takes them up during the baseline dry run.
        if chain.covers(request.resource()) && self.plan.temporary.is_ok() {
            self.apiserver.find_all(self.cluster).await;
            if let Ok(created) = self.session.webhooks(true).await? {
                self.apiserver.choose(created, request).await;
            }
        }
        let baseline = BaselineDryRun {
            result: request.send_unchanged(self.client()).await?,
            is_of_pod: request.owner.is_some(),
        };
        let title = request.title();
        if let Some(needed) = self.plan.missing_dependency(&baseline) {
            let reason = format!(
                "it needs {}, which is in the same files, and a dry run does not create it; \
                 apply the {} first",
                needed.title(),
                needed.resource().kind
            );
            self.result.not_checked.push(NotChecked::new(title, reason));
            return Ok(None);
        }
        let mut notes = Vec::new();
        let mut trace = match self.best_pass(request, &baseline).await? {
            Ok(mut pass) => {
                let adds_up = pass.mismatch.is_none();
                notes = pass.not_checked;
                if let Some(mismatch) = pass.mismatch {
                    let what = format!("the steps of {title} do not add up");
                    notes.push(NotChecked::new(what, mismatch));
                }
                baseline.correct(chain, &mut pass.steps);
                self.object_trace(request, &baseline, pass.steps, Some(adds_up))
            }
            Err(reason) => {
                let (steps, matching) = baseline.steps_alone(request, chain, catalog);
                if !matching.is_empty() {
                    let names = some_of(&matching, 20);
                    let what =
                        format!("the steps of {names}, whose rules and selectors match {title}");
                    notes.push(reason.note(what));
                }
                self.object_trace(request, &baseline, steps, None)
            }
        };
        let sources = SecretSources {
            submitted: [request.object()]
                .into_iter()
                .chain(&request.dry_run.live)
                .collect(),
            admitted: baseline.object(),
            credentials: &self.plan.credentials,
        };
        redaction::redact(&mut trace, &mut notes, &sources, self.options.keep_messages);
        self.result.objects.push(trace);
        self.result.not_checked.extend(notes);
        Ok(baseline.result.object.ok())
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

    /// The trace of one request, with its secrets still in it.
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
        ObjectTrace {
            kind: request.resource().kind.clone(),
            namespace: submitted["metadata"]["namespace"].as_str().map(Into::into),
            name: request.name().into(),
            operation: request.dry_run.operation,
            user: request.user.clone(),
            owner: request.owner.clone(),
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
            trace_id: None,
        }
    }
}
