//! Following objects through admission by server-side dry runs, with nothing installed.
//!
//! 1. `plan` reads the chain of webhooks and policies, and plans temporary copies of them.
//! 2. `baseline` is the request as it is. Its verdict is the result.
//! 3. `pass` and `stepper` send it through one more copy at a time. A `matchCondition` that fails
//!    on purpose ends each dry run and reports the object, encrypted (`cel`, `pad`).
//! 4. `tracer` does that for each object, and `children` for what a workload's controllers make.
//! 5. `findings` draws conclusions from the steps, and `redaction` withholds their secrets.

mod answer;
mod apiserver_choice;
mod baseline;
mod cel;
mod chain;
mod children;
mod differences;
mod entry;
mod error;
mod field_history;
mod findings;
#[cfg(test)]
mod fixtures;
pub mod html;
mod live_differences;
mod mutating_policies;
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
mod session_copies;
mod spans;
mod stepper;
mod temporary_policies;
mod temporary_webhooks;
pub mod text;
mod timing;
mod tracer;
mod webhook_step;

use anyhow::{Context, Result, bail};
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::util::json_pointer::JsonPointer;
pub use plan::{TargetObjects, TracePlan, TraceTarget};
use result::{StepOutcome, TraceResult};
use session::TraceSession;
pub use spans::export_spans;
use tracer::RequestTracer;
#[cfg(any(test, fuzzing))]
pub use {
    cel::value_from_error,
    pad::OneTimePad,
    reported_object::{parse_object, restore_rounded_numbers},
};

/// How often a trace starts, if the webhooks keep changing under it.
const MOST_ATTEMPTS: usize = 3;

/// What the user asked a trace to show.
#[derive(Default)]
pub struct TraceOptions {
    /// The field whose history is wanted.
    pub field: Option<JsonPointer>,
    /// Whether webhooks' messages about an object with credentials are shown.
    pub keep_messages: bool,
    /// Whether the values of environment variables are shown.
    pub keep_env: bool,
    /// Whether the text shows every step and every change, and folds nothing.
    pub is_full: bool,
}

/// Traces the plan's objects. Whatever it created has gone when it returns, also with an error.
#[tracing::instrument(name = "trace", skip_all)]
pub async fn run(
    cluster: &Cluster,
    mut plan: TracePlan,
    options: &TraceOptions,
    interrupted: &CancellationToken,
) -> Result<TraceResult> {
    for _ in 0..MOST_ATTEMPTS {
        let result = run_once(cluster, &plan, options, interrupted).await?;
        // Our copy of a webhook may lead to where it no longer is, as after someone's `attach`.
        let is_in_doubt = result.objects.iter().any(|object| {
            object.adds_up != Some(true)
                || object
                    .steps
                    .iter()
                    .any(|step| step.outcome == StepOutcome::Failed)
        });
        if !is_in_doubt || !plan.is_outdated(cluster).await? {
            return Ok(result);
        }
        tracing::info!("a webhook's configuration changed meanwhile, so the trace starts again");
        plan = TracePlan::read(cluster, &plan.target).await?;
    }
    bail!("the webhooks' configurations keep changing; `check` names who writes them")
}

async fn run_once(
    cluster: &Cluster,
    plan: &TracePlan,
    options: &TraceOptions,
    interrupted: &CancellationToken,
) -> Result<TraceResult> {
    let session = TraceSession::open(cluster, plan).await?;
    let mut tracer = RequestTracer::new(cluster, plan, options, &session);
    let traced = interrupted.run_until_cancelled(tracer.trace_all()).await;
    let closed = session.close().await;
    traced.context("interrupted")??;
    closed?;
    Ok(tracer.result)
}
