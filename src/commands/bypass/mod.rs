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
use crate::session::copies::{CopyDeleted, WebhookCopies};
use crate::session::guard::SessionGuard;
use crate::session::undo_record::{ObjectField, Reversion, new_session_id, targets};
use crate::session::watch::{RevertedChange, watch_until};
use crate::telemetry::Telemetry;
use crate::webhooks::WebhookSelector;
use plan::BypassPlan;

/// How long every apiserver is given to see the change before the command starts.
const PROPAGATION_DELAY: Duration = Duration::from_millis(500);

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
    #[error("{0}, so the bypass ends")]
    CopyDeleted(CopyDeleted),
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
        Err(error) => return bypass.end().await.and(Err(error)),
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
    let plan = BypassPlan::new(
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
    }
    Ok(plan)
}

/// A bypass that is in force.
struct ActiveBypass<'a> {
    guard: SessionGuard,
    copies: WebhookCopies<'a>,
    reported: ReportedReversions,
}

impl<'a> ActiveBypass<'a> {
    /// Makes the changes. If that fails or is interrupted, it restores before it returns.
    #[tracing::instrument(name = "bypass", skip_all)]
    async fn begin(
        cluster: &Cluster,
        plan: &'a BypassPlan,
        ttl: Duration,
        interrupted: &CancellationToken,
    ) -> Result<Self> {
        let guard = SessionGuard::open(cluster, &plan.undo, ttl).await?;
        let copies =
            WebhookCopies::new(&plan.undo, |entry| entry["failurePolicy"] = "Ignore".into());
        let switched = interrupted
            .run_until_cancelled(guard.switch(ttl, &copies))
            .await;
        if let Err(error) = switched.unwrap_or_else(|| Err(InterruptedEarly.into())) {
            guard.restore().await?;
            guard.close().await?;
            return Err(error);
        }
        announce(plan, ttl);
        sleep(PROPAGATION_DELAY).await;
        Ok(Self {
            guard,
            copies,
            reported: ReportedReversions::default(),
        })
    }

    /// Keeps each copy like its original, which the command may be mending, and names whoever
    /// reverts the bypass. It returns if the bypass must not go on.
    async fn watch(&mut self) -> EarlyEnd {
        let Self {
            guard,
            copies,
            reported,
        } = self;
        let originals = targets(&guard.record.undo.changes);
        watch_until(&guard.cluster, &originals, async |target, original| {
            if let Some(end) = ended_by_others(guard).await {
                return Some(end);
            }
            reported.warn_of_new(guard, target, &original);
            let deleted = copies
                .follow(&guard.cluster, target, &original)
                .await
                .err()?;
            // Whoever has just begun to restore deletes the copy too.
            Some(
                ended_by_others(guard)
                    .await
                    .unwrap_or(EarlyEnd::CopyDeleted(deleted)),
            )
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
        guard.close().await?;
        tracing::info!("the bypass is over, and what it changed is restored");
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

/// What other writers have done to each configuration, as far as the user has been told.
#[derive(Default)]
struct ReportedReversions(BTreeSet<(String, Reversion)>);

impl ReportedReversions {
    fn warn_of_new(&mut self, guard: &SessionGuard, target: ObjectField<'_>, original: &Value) {
        for reverted in RevertedChange::all_in(&guard.record, target, original) {
            if self.0.insert((reverted.object.clone(), reverted.reversion)) {
                tracing::warn!(
                    "{reverted}, which ends the bypass there; its value is left as it is"
                );
            }
        }
    }
}

/// Tells the user what now goes unchecked.
fn announce(plan: &BypassPlan, ttl: Duration) {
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
    tracing::warn!(
        "if this whole machine vanishes, nothing can restore it until someone runs `{}`",
        suggest("detach")
    );
}
