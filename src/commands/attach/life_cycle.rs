//! The states of one attach, from the moment that its undo record exists until it has gone.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::local::LocalProxy;
use super::monitor::{self, EndTrigger};
use super::options::RedirectMethod;
use super::outcome::{AttachEnd, AttachFault, AttachOutcome};
use super::plan::AttachPlan;
use super::records::RecordCounts;
use super::refusal::{Obstacle, RuledOut};
use super::{endpoints, missed_calls, pods, probe};
use crate::capture::CaptureWriter;
use crate::session::copies::WebhookCopies;
use crate::session::guard::SessionGuard;
use crate::session::undo_record::{Change, ChangePhase, Reversion};
use crate::session::watch::{RevertedChange, until_reverted};
use crate::util::json::typed;
use crate::webhooks::ClientConfig;

/// How long a controller that rewrites a field takes, at most, to do so.
pub const CONTROLLER_REACTION_TIME: Duration = Duration::from_secs(2);
/// How long most controllers take. Waiting for this long first saves starting pods in vain.
const USUAL_REACTION_TIME: Duration = Duration::from_millis(400);

/// Where an attach is in its life.
///
/// ```text
/// AppendingCa -> Preparing -> Switching -> Settling -> Attached
///      |             |            |           |           |
///      +-------------+------------+-----------+-----------+-> Restoring -> CleaningUp -> Finished
/// ```
///
/// Ctrl-C or an error in any state of the first row leads to `Restoring`. Nothing cancels the
/// states after that, and `Finished` is reached only through them.
enum AttachState<'a> {
    /// Our CA is appended to `caBundle`, which moves no call. Most plans start after this state.
    AppendingCa,
    /// The pods are started, and dry runs prove that the apiserver reaches and trusts the proxy.
    /// No call has moved yet.
    Preparing,
    /// The TTL starts, and the changes that move the calls are written.
    Switching,
    /// Calls have begun to move. Depending on the method, this gives a controller time to revert
    /// the change, or moves the apiserver's open connections.
    Settling {
        expires: Timestamp,
        /// Yields when the session must end. It runs on into `Attached`, so nothing is missed.
        monitor: LocalBoxFuture<'a, EndTrigger>,
    },
    /// The user has been told that the proxy is in the path. It stays until `monitor` yields.
    Attached {
        monitor: LocalBoxFuture<'a, EndTrigger>,
        /// The changes of `clientConfig.service.path` that keep the apiserver off old connections.
        path_changes: Vec<Change>,
    },
    /// The changes that move calls are taken back, while the proxy still serves.
    Restoring(Result<AttachOutcome>),
    /// The calls drain, and what was created is deleted, the undo record last.
    CleaningUp(Result<AttachOutcome>),
    /// This command has nothing left to do. After an error, the janitor may have.
    Finished(Result<AttachOutcome>),
}

impl AttachState<'_> {
    fn first(plan: &AttachPlan) -> Self {
        if plan.appends_ca_first() {
            Self::AppendingCa
        } else {
            Self::Preparing
        }
    }

    /// The state that follows the work of a state before `Restoring`. `None` stands for Ctrl-C.
    fn after_work(result: Option<Result<Self>>) -> Self {
        match result {
            Some(Ok(next)) => next,
            Some(Err(error)) => Self::Restoring(Err(error)),
            None => Self::Restoring(Ok(AttachOutcome::Ended(AttachEnd::Interrupted))),
        }
    }

    /// The state that follows an attempt to restore. `must_keep_serving` says that the proxy is in
    /// this process, whose exit would leave the webhook pointing at a closed port.
    fn after_restore(
        outcome: Result<AttachOutcome>,
        restored: Result<()>,
        must_keep_serving: bool,
    ) -> Self {
        match restored {
            Ok(()) => Self::CleaningUp(outcome),
            Err(error) if must_keep_serving => {
                for line in format!("{error:#}").lines() {
                    tracing::warn!("{line}");
                }
                tracing::warn!("the proxy keeps serving until it is restored, or until Ctrl-C");
                Self::Restoring(outcome)
            }
            Err(error) => Self::Finished(Err(error)),
        }
    }
}

/// An attach whose undo record has been written, and all that its states work with.
pub struct AttachSession<'a> {
    pub guard: &'a SessionGuard,
    pub plan: &'a AttachPlan,
    /// The proxy, if it runs in this process.
    pub local: Option<&'a LocalProxy>,
    pub counts: &'a RecordCounts,
    pub capture: Option<&'a CaptureWriter>,
    pub interrupted: &'a CancellationToken,
}

impl<'a> AttachSession<'a> {
    /// Goes through the states. Whatever happens in between, it restores before it returns.
    pub async fn run(&self) -> Result<AttachOutcome> {
        let mut state = AttachState::first(self.plan);
        loop {
            state = match self.step(state).await {
                AttachState::Finished(outcome) => return outcome,
                next => next,
            };
        }
    }

    /// Does the work of one state, and returns the next.
    async fn step(&self, state: AttachState<'a>) -> AttachState<'a> {
        match state {
            AttachState::AppendingCa => self.unless_interrupted(self.append_ca()).await,
            AttachState::Preparing => self.unless_interrupted(self.prepare()).await,
            AttachState::Switching => self.unless_interrupted(self.switch()).await,
            AttachState::Settling { expires, monitor } => {
                self.unless_interrupted(self.settle(expires, monitor)).await
            }
            AttachState::Attached {
                monitor,
                path_changes,
            } => {
                self.unless_interrupted(self.stay_attached(monitor, &path_changes))
                    .await
            }
            AttachState::Restoring(outcome) => {
                let restored = self.guard.restore().await;
                let must_keep_serving = self.local.is_some() && !self.interrupted.is_cancelled();
                AttachState::after_restore(outcome, restored, must_keep_serving)
            }
            AttachState::CleaningUp(outcome) => {
                tracing::info!("restored the webhook; draining and cleaning up");
                AttachState::Finished(self.guard.close().await.and(outcome))
            }
            AttachState::Finished(outcome) => AttachState::Finished(outcome),
        }
    }

    async fn unless_interrupted(
        &self,
        work: impl Future<Output = Result<AttachState<'a>>>,
    ) -> AttachState<'a> {
        AttachState::after_work(self.interrupted.run_until_cancelled(work).await)
    }

    async fn append_ca(&self) -> Result<AttachState<'a>> {
        let append = |change: &Change, object: &mut Value| {
            let Some(change) = change.as_client_config() else {
                return false;
            };
            change.append_ca(object);
            true
        };
        self.guard.edit(&self.plan.undo.changes, append).await?;
        tracing::info!("appended our CA to caBundle, and watching whether it stays");
        Ok(AttachState::Preparing)
    }

    async fn prepare(&self) -> Result<AttachState<'a>> {
        let obstacle = if self.plan.appends_ca_first() {
            let set_up = async {
                sleep(USUAL_REACTION_TIME).await;
                self.set_up_proxy().await
            };
            tokio::select! {
                reverted = until_reverted(self.guard, &self.plan.undo.changes, find_ca_removed) => {
                    return Ok(self.after_revert(reverted, true).await);
                }
                (result, ()) = join(set_up, sleep(CONTROLLER_REACTION_TIME)) => result?,
            }
        } else {
            self.set_up_proxy().await?
        };
        if let Some(obstacle) = obstacle {
            let ruled_out = RuledOut::new(self.plan.redirect.method, obstacle);
            return Ok(AttachState::Restoring(Ok(AttachOutcome::RuledOut(
                ruled_out,
            ))));
        }
        if !self.guard.janitor.is_running() {
            bail!("the janitor process has gone, so no traffic was moved");
        }
        Ok(AttachState::Switching)
    }

    /// Does all that moves no call. Returns the obstacle if only another method can work.
    async fn set_up_proxy(&self) -> Result<Option<Obstacle>> {
        let Self { guard, plan, .. } = *self;
        guard.make(ChangePhase::Preparation).await?;
        if self.local.is_none() {
            pods::start(guard, plan).await?;
        }
        if plan.redirect.method == RedirectMethod::Port {
            endpoints::publish(&guard.cluster, plan, &mut Vec::new()).await?;
        }
        if let Some(capture) = self.capture {
            for path in &plan.undo.proxies {
                tokio::spawn(pods::fetch_capture(
                    guard.cluster.clone(),
                    path.clone(),
                    capture.clone(),
                ));
            }
        }
        tracing::info!("the proxy and the janitor are running");
        let obstacle = probe::prove(guard, plan).await?;
        if obstacle.is_none() {
            tracing::info!("the apiserver reaches and trusts the proxy");
        }
        Ok(obstacle)
    }

    async fn switch(&self) -> Result<AttachState<'a>> {
        let Self {
            guard, plan, local, ..
        } = *self;
        let copies = WebhookCopies::new(&plan.undo, move |entry| {
            let path = typed::<ClientConfig>(&entry["clientConfig"]).path();
            entry["clientConfig"] = plan.trusted_client_config(&path);
        });
        let expires = guard.switch(plan.options.ttl, &copies).await?;
        let monitor = monitor::until_end(guard, plan, local, copies).boxed_local();
        Ok(AttachState::Settling { expires, monitor })
    }

    async fn settle(
        &self,
        expires: Timestamp,
        mut monitor: LocalBoxFuture<'a, EndTrigger>,
    ) -> Result<AttachState<'a>> {
        let method = self.plan.redirect.method;
        // The other methods have had their trial before the switch, or are the last resort.
        let is_on_trial = matches!(method, RedirectMethod::Port | RedirectMethod::Copy);
        let settling = async {
            if is_on_trial {
                sleep(CONTROLLER_REACTION_TIME).await;
            }
            if method == RedirectMethod::Service {
                missed_calls::move_connections(self.guard, self.plan, self.counts).await
            } else {
                Vec::new()
            }
        };
        tokio::select! {
            biased;
            path_changes = settling => {
                tracing::info!("attached until {expires:.0}; Ctrl-C restores");
                Ok(AttachState::Attached { monitor, path_changes })
            }
            trigger = &mut monitor => Ok(self.after_trigger(trigger, is_on_trial).await),
        }
    }

    async fn stay_attached(
        &self,
        monitor: LocalBoxFuture<'a, EndTrigger>,
        path_changes: &[Change],
    ) -> Result<AttachState<'a>> {
        let Self {
            guard,
            plan,
            counts,
            ..
        } = *self;
        let keep_calls_coming = async {
            tokio::join!(
                missed_calls::redial_if_path_is_reverted(guard, plan, path_changes, counts),
                missed_calls::watch_metrics(guard, plan, counts),
                missed_calls::hint_while_idle(counts),
                endpoints::keep_published(&guard.cluster, plan),
            );
            std::future::pending().await
        };
        let trigger = tokio::select! {
            trigger = monitor => trigger,
            never = keep_calls_coming => never,
        };
        Ok(self.after_trigger(trigger, false).await)
    }

    /// The state that follows what the monitor saw.
    async fn after_trigger(&self, trigger: EndTrigger, is_on_trial: bool) -> AttachState<'a> {
        let end = match trigger {
            EndTrigger::Reverted(reverted) => {
                return self.after_revert(reverted, is_on_trial).await;
            }
            EndTrigger::CopyDeleted(deleted) => monitor::ended_by_others(self.guard)
                .await
                .unwrap_or(AttachEnd::Fault(AttachFault::CopyDeleted(deleted))),
            EndTrigger::End(end) => end,
        };
        AttachState::Restoring(Ok(AttachOutcome::Ended(end)))
    }

    /// The state that follows a reverted change, which may also be the work of `detach` or a janitor.
    async fn after_revert(&self, reverted: RevertedChange, is_on_trial: bool) -> AttachState<'a> {
        let outcome = match monitor::ended_by_others(self.guard).await {
            Some(end) => AttachOutcome::Ended(end),
            None => AttachOutcome::of_revert(self.plan.redirect.method, reverted, is_on_trial),
        };
        AttachState::Restoring(Ok(outcome))
    }
}

/// Finds that the CA which was appended for this change is no longer in `caBundle`.
fn find_ca_removed(change: &Change, object: &Value) -> Option<Reversion> {
    let (_, has_ours) = change.as_client_config()?.their_bundle(object)?;
    (!has_ours).then_some(Reversion::CaRemovedBeforeSwitch)
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::AttachState::{AppendingCa, CleaningUp, Finished, Preparing, Restoring, Switching};
    use super::*;
    use crate::commands::attach::plan_tests::{BY_URL, VIA_SERVICE, plan};

    const EXPIRED: Result<AttachOutcome> = Ok(AttachOutcome::Ended(AttachEnd::Expired));

    #[test]
    fn a_ca_is_appended_first_only_to_a_bundle_whose_client_config_is_edited() {
        assert!(matches!(
            AttachState::first(&plan(&[]).unwrap()),
            AppendingCa
        ));
        assert!(matches!(
            AttachState::first(&plan(&[BY_URL]).unwrap()),
            Preparing
        ));
        assert!(matches!(
            AttachState::first(&plan(&[VIA_SERVICE]).unwrap()),
            Preparing
        ));
    }

    #[test]
    fn an_error_and_ctrl_c_both_lead_to_a_restore() {
        assert!(matches!(
            AttachState::after_work(Some(Ok(Switching))),
            Switching
        ));
        assert!(matches!(
            AttachState::after_work(Some(Err(anyhow!("no")))),
            Restoring(Err(_))
        ));
        assert!(matches!(
            AttachState::after_work(None),
            Restoring(Ok(AttachOutcome::Ended(AttachEnd::Interrupted)))
        ));
    }

    #[test]
    fn nothing_is_cleaned_up_before_it_is_restored_and_a_local_proxy_keeps_trying() {
        let failed = || Err(anyhow!("the apiserver is away"));
        assert!(matches!(
            AttachState::after_restore(EXPIRED, Ok(()), true),
            CleaningUp(Ok(_))
        ));
        assert!(matches!(
            AttachState::after_restore(EXPIRED, failed(), true),
            Restoring(Ok(_))
        ));
        assert!(matches!(
            AttachState::after_restore(EXPIRED, failed(), false),
            Finished(Err(_))
        ));
    }
}
