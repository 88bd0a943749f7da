//! `bypass`: makes webhooks fail open for as long as a command runs.

mod child;
mod plan;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::cluster::{Cluster, permissions, suggest};
use crate::session::copies::CopyFollower;
use crate::session::guard::SessionGuard;
use crate::session::propagation::{Coverage, PROPAGATION_TIMEOUT};
use crate::session::undo_record::{ChangePhase, ObjectField, new_session_id, targets};
use crate::session::watch::{RevertedChange, watch_until};
use crate::session::way_back::{self, WriteForbidden};
use crate::telemetry::Telemetry;
use crate::webhooks::WebhookSelector;
use plan::BypassPlan;

/// The options of `bypass`.
pub struct BypassOptions {
    pub webhooks: Vec<WebhookSelector>,
    pub ttl: Duration,
    /// Whether to add the current user to `only_users`.
    pub only_me: bool,
    /// The users whose requests get past. With none, everyone's do.
    pub only_users: Vec<String>,
    /// The program to run, and its arguments. It is never empty.
    pub command: Vec<OsString>,
}

/// The error for a signal that came before the user's command was started.
#[derive(Debug, thiserror::Error)]
#[error("interrupted before the command was started")]
struct InterruptedEarly;

/// Why a bypass ends while its command goes on.
#[derive(Debug, thiserror::Error)]
enum EarlyEnd {
    #[error("the janitor ended the bypass, since this command had stopped responding")]
    CommandWasSilent,
    #[error("the bypass was ended by `detach` or a janitor")]
    Detached,
}

/// Runs the user's command with the webhooks bypassed, restores them, and returns its exit status.
pub async fn run(
    cluster: &Cluster,
    options: &BypassOptions,
    telemetry: &Telemetry,
    interrupted: &CancellationToken,
) -> Result<ExitStatus> {
    let plan = interrupted
        .run_until_cancelled(prepare(cluster, options))
        .await;
    let plan = plan.ok_or(InterruptedEarly)??;
    let start_command = || {
        if interrupted.is_cancelled() {
            bail!(InterruptedEarly);
        }
        telemetry.flush_diagnostics();
        child::spawn(&options.command)
    };
    if plan.undo.changes.is_empty() {
        return Ok(start_command()?.await??);
    }

    let mut bypass = ActiveBypass::begin(cluster, &plan, options.ttl, interrupted).await?;
    let mut command = match start_command() {
        Ok(command) => command,
        Err(error) => {
            // A bypass that could not be ended matters more, so that error is the one returned.
            bypass
                .end()
                .await
                .inspect_err(|_| tracing::error!("{error:#}"))?;
            return Err(error);
        }
    };
    let mut exited = None;
    tokio::select! {
        status = &mut command => exited = Some(status),
        end = bypass.watch() => tracing::warn!("{end}; the command goes on"),
        () = interrupted.cancelled() => {}
        () = sleep(options.ttl) => {
            tracing::warn!("the TTL ran out, so the bypass ends while the command goes on");
        }
    }
    let restored = bypass.end().await;
    let status = match exited {
        Some(status) => status??,
        None => command.await??,
    };
    restored.and(Ok(status))
}

/// Reads the cluster, makes the plan, and checks the user's permissions. Nothing is changed.
#[tracing::instrument(name = "plan", skip_all)]
async fn prepare(cluster: &Cluster, options: &BypassOptions) -> Result<BypassPlan> {
    let (configurations, version, by) = tokio::join!(
        cluster.configurations(None),
        cluster.require_supported_version(),
        cluster.whoami()
    );
    let configurations = configurations?;
    version?;
    let mut users = options.only_users.clone();
    if options.only_me {
        users.push(cluster.username().await.context(
            "--only-me: the apiserver did not say who you are, perhaps because the webhook blocks \
             that too; give --only-user NAME",
        )?);
    }
    let mut plan = BypassPlan::new(
        &configurations,
        &options.webhooks,
        users,
        &new_session_id(),
        &by,
    )?;
    for webhook in &plan.already_ignored {
        tracing::info!("{webhook} is at Ignore already, and stays so");
    }
    if !plan.undo.changes.is_empty() {
        let unchecked = permissions::require(cluster, plan.undo.permissions()).await?;
        for warning in plan.warnings.iter().chain(&unchecked) {
            tracing::warn!("{warning}");
        }
        let tried = way_back::try_writes(cluster, &plan.undo).await;
        if tried.is_err_and(|error| error.is::<WriteForbidden>()) {
            plan.leave_out_markers();
        }
    }
    Ok(plan)
}

/// A bypass that is in force.
struct ActiveBypass {
    guard: SessionGuard,
    reported: ReportedReversions,
}

impl ActiveBypass {
    /// Makes the changes, and waits until every apiserver acts on them. If that fails or is
    /// interrupted, it restores before it returns.
    #[tracing::instrument(name = "bypass", skip_all)]
    async fn begin(
        cluster: &Cluster,
        plan: &BypassPlan,
        ttl: Duration,
        interrupted: &CancellationToken,
    ) -> Result<Self> {
        let guard = SessionGuard::open(cluster, &plan.undo, ttl).await?;
        let switch = async {
            guard.begin(PROPAGATION_TIMEOUT + ttl).await?;
            guard.make(ChangePhase::Switch).await?;
            let coverage = guard.wait_for_apiservers().await;
            let coverage = coverage.context("the command was not started")?;
            guard.restart_ttl(ttl).await?;
            Ok(coverage)
        };
        let switched = interrupted.run_until_cancelled(switch).await;
        match switched.unwrap_or_else(|| Err(anyhow::Error::from(InterruptedEarly))) {
            Ok(coverage) => announce(plan, ttl, coverage),
            Err(error) => {
                guard.restore().await?;
                guard.close().await?;
                return Err(error);
            }
        }
        let reported = ReportedReversions::default();
        Ok(Self { guard, reported })
    }

    /// Keeps each copy like its original, which the command may be mending, and names whoever
    /// reverts the bypass. It returns if the bypass must not go on.
    async fn watch(&mut self) -> EarlyEnd {
        let Self { guard, reported } = self;
        let mut copies = CopyFollower::default();
        let originals = targets(&guard.record.undo.changes);
        watch_until(&guard.cluster, &originals, async |target, original| {
            // This comes first, since until then the copy takes calls as the original was.
            copies.follow(guard, target, &original).await;
            let end = ended_by_others(guard).await;
            if end.is_none() {
                reported.warn_of_new(guard, target, &original);
            }
            end
        })
        .await
    }

    /// Names whoever has reverted the bypass since the last look, restores, and cleans up.
    async fn end(mut self) -> Result<()> {
        let guard = &self.guard;
        if !guard.is_ended().await {
            for target in targets(&guard.record.undo.changes) {
                if let Ok(original) = target.get_object(&guard.cluster).await {
                    self.reported.warn_of_new(guard, target, &original);
                }
            }
        }
        guard.restore().await?;
        let coverage = guard.wait_for_apiservers().await;
        guard.close().await?;
        let coverage =
            coverage.context("what the bypass changed is restored, but it is not over")?;
        if coverage.is_complete() {
            tracing::info!("the bypass is over on {coverage}, and what it changed is restored");
        } else {
            tracing::warn!(
                "what the bypass changed is restored, and it is over on {coverage}. The others are \
                 down or hidden by the balancer, and may learn of that later"
            );
        }
        Ok(())
    }
}

/// How the bypass ended, if `detach` or a janitor has begun to restore it.
async fn ended_by_others(guard: &SessionGuard) -> Option<EarlyEnd> {
    if !guard.is_ended().await {
        None
    } else if guard.janitor.found_command_silent() {
        Some(EarlyEnd::CommandWasSilent)
    } else {
        Some(EarlyEnd::Detached)
    }
}

/// The webhooks of whose reverted bypass the user has been told, by their place in the plan.
#[derive(Default)]
struct ReportedReversions(BTreeSet<usize>);

impl ReportedReversions {
    fn warn_of_new(&mut self, guard: &SessionGuard, target: ObjectField<'_>, original: &Value) {
        for (index, change) in guard.record.undo.changes.iter().enumerate() {
            if change.target() == target
                && let Some(reversion) = change.reverted_by_others(original)
                && self.0.insert(index)
            {
                let reverted = RevertedChange::new(&guard.record, change, original, reversion);
                tracing::warn!(
                    "{reverted}, which ends the bypass there; its value is left as it is"
                );
            }
        }
    }
}

/// Tells the user what now goes unchecked.
fn announce(plan: &BypassPlan, ttl: Duration, coverage: Coverage) {
    let names: Vec<_> = plan
        .undo
        .webhooks
        .iter()
        .map(|webhook| webhook.name.as_str())
        .collect();
    let whose = match &plan.users[..] {
        [] => "ANYONE'S OBJECTS".into(),
        users => format!(
            "the objects of {}, and not those that controllers create for them,",
            users.join(" and ")
        ),
    };
    tracing::warn!(
        "{}: failurePolicy is Ignore until the command ends, for at most {}. Meanwhile {whose} GO \
         UNCHECKED whenever a call fails; a denial still holds",
        names.join(", "),
        humantime::format_duration(ttl),
    );
    if !coverage.is_complete() {
        tracing::warn!(
            "it is proven to be in force on {coverage}. The others are down or hidden by the \
             balancer, and may still refuse a request"
        );
    }
    tracing::warn!(
        "if this whole machine vanishes, nothing can restore it until someone runs `{}`",
        suggest("detach")
    );
}
