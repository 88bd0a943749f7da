//! The states of one attach, from the moment that its undo record exists until it has gone.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::end_triggers::{self, EndTrigger};
use super::local::LocalProxy;
use super::options::RedirectMethod;
use super::outcome::{AttachEnd, AttachFault, AttachOutcome};
use super::plan::AttachPlan;
use super::probe::RouteProof;
use super::records::RecordCounts;
use super::refusal::RuledOut;
use super::separate_copy::SeparateCopy;
use super::{endpoints, missed_calls, pods, probe};
use crate::capture::CaptureWriter;
use crate::session::guard::SessionGuard;
use crate::session::propagation::Coverage;
use crate::session::undo_record::{Change, ChangePhase, Reversion};
use crate::session::watch::{RevertedChange, until_reverted};

/// How long a controller that rewrites a field takes, at most, to do so.
pub const CONTROLLER_REACTION_TIME: Duration = Duration::from_secs(2);
/// How long most controllers take. Waiting for this long first saves starting pods in vain.
const USUAL_REACTION_TIME: Duration = Duration::from_millis(400);
/// How long no call must have come before the proxy goes, once every apiserver has the restore.
const QUIET_TIME: Duration = Duration::from_millis(1200);
/// The same where that is not proven for every apiserver, so that silence is the only sign.
const QUIET_TIME_UNPROVEN: Duration = Duration::from_secs(10);
/// How long the proxy keeps serving calls that still come after the restore.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(120);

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
    /// Our CA is appended to `caBundle`, or an idle copy is added with it, which moves no call.
    /// Some plans start after this state.
    AppendingCa,
    /// The pods are started, and dry runs prove that each apiserver reaches and trusts the proxy.
    /// No call has moved yet.
    Preparing,
    /// The TTL starts, and the changes that move the calls are written.
    Switching(Coverage),
    /// Calls have begun to move, and this waits for every apiserver. Depending on the method, it
    /// gives a controller time to revert the change, or moves the apiserver's open connections.
    Settling {
        expires: Timestamp,
        /// Yields when the session must end. It runs on into `Attached`, so nothing is missed.
        next_trigger: LocalBoxFuture<'a, EndTrigger>,
    },
    /// The user has been told that the proxy is in the path. It stays until `next_trigger` yields.
    Attached {
        next_trigger: LocalBoxFuture<'a, EndTrigger>,
        /// The changes of `clientConfig.service.path` that keep the apiserver off old connections.
        path_changes: Vec<Change>,
    },
    /// The changes that move calls are taken back, while the proxy still serves.
    Restoring(Result<AttachOutcome>),
    /// The proxy serves until no apiserver calls it any more. Then what was created is deleted,
    /// the undo record last.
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
    /// Whether any call may have moved.
    pub has_switched: Cell<bool>,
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
            AttachState::Switching(proven_on) => {
                self.unless_interrupted(self.switch(proven_on)).await
            }
            AttachState::Settling {
                expires,
                next_trigger,
            } => {
                self.unless_interrupted(self.settle(expires, next_trigger))
                    .await
            }
            AttachState::Attached {
                next_trigger,
                path_changes,
            } => {
                self.unless_interrupted(self.stay_attached(next_trigger, &path_changes))
                    .await
            }
            AttachState::Restoring(outcome) => {
                let restored = self.guard.restore().await;
                let must_keep_serving = self.local.is_some() && !self.interrupted.is_cancelled();
                AttachState::after_restore(outcome, restored, must_keep_serving)
            }
            AttachState::CleaningUp(outcome) => {
                tracing::info!("restored the webhook; draining and cleaning up");
                if self.has_switched.get() {
                    self.drain().await;
                }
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
        let append = |change: &Change, object: &mut Value| match change {
            Change::ClientConfig(change) => {
                change.append_ca(object);
                true
            }
            Change::Copy(copy) => copy.add_idle_copy(object),
            _ => false,
        };
        self.guard.edit(&self.plan.undo.changes, append).await?;
        tracing::info!("appended our CA to caBundle, and watching whether it stays");
        Ok(AttachState::Preparing)
    }

    async fn prepare(&self) -> Result<AttachState<'a>> {
        let proof = if self.plan.appends_ca_first() {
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
        let proven_on = match proof {
            RouteProof::Proven(coverage) => coverage,
            RouteProof::Obstructed(obstacle) => {
                let ruled_out = RuledOut::new(self.plan.redirect.method, obstacle);
                return Ok(AttachState::Restoring(Ok(AttachOutcome::RuledOut(
                    ruled_out,
                ))));
            }
        };
        if !self.guard.janitor.is_running() {
            bail!("the janitor process has gone, so no traffic was moved");
        }
        Ok(AttachState::Switching(proven_on))
    }

    /// Does all that moves no call.
    async fn set_up_proxy(&self) -> Result<RouteProof> {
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
        let proof = probe::prove(guard, plan).await?;
        match proof {
            RouteProof::Proven(Coverage { expected: ..=1, .. }) => {
                tracing::info!("the apiserver reaches and trusts the proxy");
            }
            RouteProof::Proven(coverage) if coverage.is_complete() => {
                tracing::info!("{coverage} reach and trust the proxy");
            }
            RouteProof::Proven(coverage) => tracing::warn!(
                "the route to the proxy is proven from {coverage}. The others are down or hidden \
                 by the balancer; if one turns up and cannot reach the proxy, the session ends"
            ),
            RouteProof::Obstructed(_) => {}
        }
        Ok(proof)
    }

    #[tracing::instrument(skip_all)]
    async fn switch(&self, proven_on: Coverage) -> Result<AttachState<'a>> {
        let Self {
            guard, plan, local, ..
        } = *self;
        let expires = guard.begin(plan.options.ttl).await?;
        self.has_switched.set(true);
        // It comes before the condition, so that no request goes unchecked by both.
        let mut separate_copy = None;
        if plan.redirect.has_separate_copy {
            separate_copy = Some(SeparateCopy::create(guard, plan).await?);
        }
        guard.make(ChangePhase::Switch).await?;
        let next_trigger =
            end_triggers::until_end(guard, plan, local, separate_copy, proven_on).boxed_local();
        Ok(AttachState::Settling {
            expires,
            next_trigger,
        })
    }

    async fn settle(
        &self,
        expires: Timestamp,
        mut next_trigger: LocalBoxFuture<'a, EndTrigger>,
    ) -> Result<AttachState<'a>> {
        let method = self.plan.redirect.method;
        // The other methods have had their trial before the switch, or are the last resort.
        let is_on_trial = method == RedirectMethod::Port || self.plan.redirect.has_separate_copy;
        let settling = async {
            let trial = if is_on_trial {
                CONTROLLER_REACTION_TIME
            } else {
                Duration::ZERO
            };
            if let (Err(error), ()) = join(self.guard.wait_for_apiservers(), sleep(trial)).await {
                tracing::warn!("some calls may go round the proxy: {error}");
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
                Ok(AttachState::Attached { next_trigger, path_changes })
            }
            trigger = &mut next_trigger => Ok(self.after_trigger(trigger, is_on_trial).await),
        }
    }

    async fn stay_attached(
        &self,
        next_trigger: LocalBoxFuture<'a, EndTrigger>,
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
            trigger = next_trigger => trigger,
            never = keep_calls_coming => never,
        };
        Ok(self.after_trigger(trigger, false).await)
    }

    /// Waits until every apiserver has the restore, and calls have stopped coming.
    async fn drain(&self) {
        let quiet_time = match self.guard.wait_for_apiservers().await {
            Ok(coverage) if coverage.is_complete() => QUIET_TIME,
            Ok(coverage) => {
                tracing::warn!("the restore is proven on {coverage}; serving until calls stop");
                QUIET_TIME_UNPROVEN
            }
            Err(error) => {
                tracing::warn!("{error}; serving until calls stop");
                QUIET_TIME_UNPROVEN
            }
        };
        // Open connections ignore a Service that has moved, until the proxy sends them away.
        if self.plan.redirect.method == RedirectMethod::Service {
            return;
        }
        let start = Instant::now();
        while start.elapsed() < MAX_DRAIN_TIME {
            let before = self.counts.calls.load(Relaxed);
            sleep(quiet_time).await;
            if self.counts.calls.load(Relaxed) == before {
                return;
            }
        }
        tracing::warn!("calls still come after the restore, and will fail once the proxy has gone");
    }

    /// The state that follows a trigger.
    async fn after_trigger(&self, trigger: EndTrigger, is_on_trial: bool) -> AttachState<'a> {
        let end = match trigger {
            EndTrigger::Reverted(reverted) => {
                return self.after_revert(reverted, is_on_trial).await;
            }
            EndTrigger::CopyDeleted(deleted) => end_triggers::ended_by_others(self.guard)
                .await
                .unwrap_or(AttachEnd::Fault(AttachFault::CopyDeleted(deleted))),
            EndTrigger::End(end) => end,
        };
        AttachState::Restoring(Ok(AttachOutcome::Ended(end)))
    }

    /// The state that follows a reverted change, which may also be the work of `detach` or a janitor.
    async fn after_revert(&self, reverted: RevertedChange, is_on_trial: bool) -> AttachState<'a> {
        let outcome = match end_triggers::ended_by_others(self.guard).await {
            Some(end) => AttachOutcome::Ended(end),
            None => AttachOutcome::of_revert(self.plan.redirect.method, reverted, is_on_trial),
        };
        AttachState::Restoring(Ok(outcome))
    }
}

/// Finds that the CA which was appended for this change is no longer in `caBundle`.
fn find_ca_removed(change: &Change, object: &Value) -> Option<Reversion> {
    if let Some(copy) = change.as_copy() {
        return copy.idle_copy_reverted(object);
    }
    let (_, has_ours) = change.as_client_config()?.their_bundle(object)?;
    (!has_ours).then_some(Reversion::CaRemovedBeforeSwitch)
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::AttachState::{AppendingCa, CleaningUp, Finished, Preparing, Restoring};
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
            AttachState::after_work(Some(Ok(Preparing))),
            Preparing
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
