//! `inject --apply`: writing the plan, waiting for the rollout, and proving that calls pass the
//! sidecar. If any of that fails, the change is taken back.
//!
//! It needs no janitor. A pod whose sidecar cannot work never becomes ready, so a command that is
//! killed leaves either the old pods serving, or new ones that work.

mod managed_fields;
mod proof;
mod rollout;
mod write;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::live::route::{self, PortRoute};
use super::live::{self, LiveWebhook};
use super::plan::{InjectionPlan, editor};
use super::{InjectOptions, InjectionStage};
use crate::cluster::{Cluster, suggest};
use crate::output::Style;
use crate::output::terminal::{GREEN, RED};
use crate::pods::PodFields;
use crate::util::json::Fields;
use crate::util::text::printable;
use crate::webhooks::workload::{WorkloadQuery, template};
use write::{ObjectWrite, ObjectWriter};

/// A change that has passed its dry runs, and waits for the user's consent.
pub struct PreparedChange {
    cluster: Cluster,
    live: LiveWebhook,
    /// The plans to apply in turn. There are two where a Service must be switched after its pods.
    stages: Vec<InjectionPlan>,
}

/// How an applied change ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ApplyOutcome {
    /// The sidecar is in, and a call was seen to pass it.
    Injected,
    Removed,
    /// The change did not work, and was taken back.
    Reverted,
    /// Neither the change nor the way back could be finished.
    Unfinished,
}

/// The result of `--apply`, which is also its JSON output.
#[derive(Serialize)]
pub struct ApplyResult {
    pub result: ApplyOutcome,
    /// The proof, or what went wrong.
    pub message: String,
    /// The objects that were written, as in `Deployment hooks/policy`.
    pub objects: Vec<String>,
}

/// Plans the change and tries it by dry runs. Nothing is written.
pub async fn prepare(
    cluster: Cluster,
    query: WorkloadQuery,
    options: InjectOptions,
) -> Result<PreparedChange> {
    if !options.remove {
        cluster.require_supported_version().await?;
    }
    let live = live::read(&cluster, query, options).await?;
    let mut stages = Vec::new();
    if live.options.remove {
        stages.push(live.plan(None)?);
    } else {
        let (pods, whole) = (
            live.plan(Some(InjectionStage::Pods))?,
            live.plan(Some(InjectionStage::Service))?,
        );
        if pods.objects != whole.objects {
            stages.push(pods);
        }
        stages.push(whole);
    }
    let change = PreparedChange {
        cluster,
        live,
        stages,
    };
    change
        .try_by_dry_runs()
        .await
        .context("nothing was changed")?;
    Ok(change)
}

impl PreparedChange {
    fn final_plan(&self) -> &InjectionPlan {
        self.stages.last().expect("there is always a stage")
    }

    /// The objects that a plan concerns, each as it was read and as it shall be.
    fn changes(&self, plan: &InjectionPlan) -> Vec<ObjectWrite> {
        let change = |position: &usize| ObjectWrite {
            from: self
                .live
                .objects
                .get(*position)
                .cloned()
                .unwrap_or_default(),
            to: plan.objects[*position].clone(),
        };
        plan.concerned.iter().map(change).collect()
    }

    /// Whether there is anything to write.
    pub fn is_empty(&self) -> bool {
        self.final_plan().steps.is_empty()
    }

    /// The plan, for the user to read before anything changes.
    pub fn description(&self) -> String {
        let plan = self.final_plan();
        let mut lines: Vec<String> = plan.steps.iter().map(|step| format!("  {step}")).collect();
        if !self.live.options.remove {
            lines.push(
                "  Wait for the rollout, and see a call pass the sidecar. If that fails, go back."
                    .into(),
            );
            for (workload, _) in &plan.sidecars {
                lines.extend(managed_fields::advice(&self.live.stored[workload.position]));
            }
        }
        lines.extend(
            plan.warnings
                .iter()
                .map(|warning| format!("warning: {warning}")),
        );
        format!("Plan for {}:\n{}", self.cluster.server(), lines.join("\n"))
    }

    async fn try_by_dry_runs(&self) -> Result<()> {
        let plan = self.final_plan();
        let changes = self.changes(plan);
        let is_reopened = |change: &ObjectWrite| {
            change.to.kind() == "NetworkPolicy" && editor::is_marked(&change.to)
        };
        if plan.closes_port_in_use(&self.live.objects) && changes.iter().any(is_reopened) {
            bail!(
                "the sidecar has another port in a NetworkPolicy now; first use --remove --apply"
            );
        }
        for (workload, _) in &plan.sidecars {
            rollout::require_settled(&self.live.stored[workload.position])?;
            rollout::try_pod(&self.cluster, &plan.objects[workload.position]).await?;
        }
        let mut writer = ObjectWriter::dry_run(&self.cluster);
        for change in &changes {
            writer.write(change).await?;
        }
        Ok(())
    }

    /// Makes the change. `wait` bounds the rollouts and the proof, and again the way back. It is an
    /// error only if nothing was changed.
    pub async fn run(self, wait: Duration, interrupted: &CancellationToken) -> Result<ApplyResult> {
        let mut run = ApplyRun {
            cluster: &self.cluster,
            writer: ObjectWriter::new(&self.cluster),
            deadline: Instant::now() + wait,
            interrupted: interrupted.clone(),
        };
        let outcome = self.go_forward(&mut run).await;
        let objects = run.writer.written_titles();
        let finish = format!(
            "`{}` finishes the removal",
            suggest("inject WEBHOOK --remove --apply")
        );
        let (result, message) = match outcome {
            Ok(message) if self.live.options.remove => (ApplyOutcome::Removed, message),
            Ok(message) => (ApplyOutcome::Injected, message),
            Err(error) if objects.is_empty() => return Err(error.context("nothing was changed")),
            // Putting the sidecar back would only start one more rollout.
            Err(error) if self.live.options.remove => {
                (ApplyOutcome::Unfinished, format!("{error:#}. {finish}"))
            }
            Err(error) => {
                tracing::warn!("going back, since {error:#}");
                run.deadline = Instant::now() + wait;
                run.interrupted = CancellationToken::new();
                let way_back = run.writer.way_back();
                match run.converge(&way_back, async || Ok(())).await {
                    Ok(()) => (ApplyOutcome::Reverted, format!("{error:#}")),
                    Err(also) => {
                        let message =
                            format!("{error:#}. Going back failed too: {also:#}. {finish}");
                        (ApplyOutcome::Unfinished, message)
                    }
                }
            }
        };
        Ok(ApplyResult {
            result,
            message,
            objects,
        })
    }

    /// Gives the proof, in words.
    async fn go_forward(&self, run: &mut ApplyRun<'_>) -> Result<String> {
        for (index, plan) in self.stages.iter().enumerate() {
            let before_pods = async || match index {
                0 => self.require_open_ports().await,
                _ => Ok(()),
            };
            run.converge(&self.changes(plan), before_pods).await?;
        }
        if self.live.options.remove {
            return Ok(
                "The pods have been replaced, and nothing that came with the sidecar is left"
                    .into(),
            );
        }
        let mut proofs = Vec::new();
        for (workload, ports) in &self.final_plan().sidecars {
            let proof = proof::prove(&self.cluster, workload, ports.sidecar, run.deadline);
            proofs.push(run.unless_interrupted(proof).await?);
        }
        Ok(proofs.join(". "))
    }

    /// Tests a port that the user named, once the NetworkPolicies admit it.
    async fn require_open_ports(&self) -> Result<()> {
        let Some(port) = self.live.options.port else {
            return Ok(());
        };
        for (workload, _) in &self.final_plan().sidecars {
            let mut pods = live::pods_of(&self.cluster, &workload.object).await?;
            pods.retain(PodFields::is_ready);
            if let PortRoute::Blocked(why) = route::probe(&self.cluster, &pods, port).await {
                bail!("--port {port} is not open: {why}. Choose another, or leave the flag out");
            }
        }
        Ok(())
    }
}

/// The state of one pass over the cluster, forward or back.
struct ApplyRun<'a> {
    cluster: &'a Cluster,
    writer: ObjectWriter<'a>,
    deadline: Instant,
    interrupted: CancellationToken,
}

impl ApplyRun<'_> {
    /// Makes the changes in the order that keeps calls flowing: what the new pods need, then the
    /// pods, and last what only the old pods needed. A write is never interrupted, so that each one
    /// is known when going back.
    async fn converge(
        &mut self,
        changes: &[ObjectWrite],
        before_pods: impl AsyncFnOnce() -> Result<()>,
    ) -> Result<()> {
        let is_workload = |change: &&ObjectWrite| template(&change.to).is_some();
        let is_for_old_pods = |change: &&ObjectWrite| {
            change.to.is_null()
                || (change.to.kind() == "NetworkPolicy" && !editor::is_marked(&change.to))
        };
        for change in changes
            .iter()
            .filter(|change| !is_workload(change) && !is_for_old_pods(change))
        {
            self.writer.write(change).await?;
        }
        self.unless_interrupted(before_pods()).await?;
        for change in changes.iter().filter(is_workload) {
            let watch = rollout::Rollout::before_write(self.cluster, &change.to).await;
            self.writer.write(change).await?;
            self.unless_interrupted(watch.wait(self.deadline)).await?;
        }
        for change in changes.iter().filter(is_for_old_pods) {
            self.writer.write(change).await?;
        }
        Ok(())
    }

    async fn unless_interrupted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let finished = self.interrupted.run_until_cancelled(work).await;
        finished.unwrap_or_else(|| Err(anyhow!("the command was interrupted")))
    }
}

impl ApplyResult {
    pub fn is_success(&self) -> bool {
        matches!(self.result, ApplyOutcome::Injected | ApplyOutcome::Removed)
    }

    pub fn text(&self, style: Style) -> String {
        let verdict = match self.result {
            ApplyOutcome::Injected => "The sidecar is in the path.",
            ApplyOutcome::Removed => "The sidecar is out.",
            ApplyOutcome::Reverted => "The sidecar did not go in, and all is as it was.",
            ApplyOutcome::Unfinished => "The change is not finished.",
        };
        let colour = if self.is_success() { GREEN } else { RED };
        format!(
            "{}\n{}\n",
            style.paint(colour, verdict),
            printable(&self.message)
        )
    }
}

/// The title of whichever side of a change exists.
fn title_of(from: &Value, to: &Value) -> String {
    if to.is_null() {
        from.title()
    } else {
        to.title()
    }
}
