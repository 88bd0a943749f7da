//! Getting every call to the proxy, and counting those that go round it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::life_cycle::CONTROLLER_REACTION_TIME;
use super::options::RedirectMethod;
use super::plan::AttachPlan;
use super::records::{RECORD_DELAY, RecordCounts};
use super::{endpoints, redial};
use crate::session::guard::SessionGuard;
use crate::session::undo_record::{Change, ChangePhase};
use crate::session::watch::until_reverted;
use crate::util::text::counted;
use crate::webhooks::Apiservers;

/// How long kube-proxy may take to follow new endpoints. It writes its rules at most once a second.
const KUBE_PROXY_DELAY: Duration = Duration::from_millis(1200);
/// The first pause between two reads of the apiservers' metrics. Each later one is twice as long.
const FIRST_PAUSE: Duration = Duration::from_secs(4);
/// The longest of those pauses, and the pause between two hints.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How often the connections are moved again. Each time may reach another apiserver.
const MAX_EXTRA_REDIALS: u8 = 4;

/// Moves the apiserver's open connections after a Service was repointed. Returns the changes of the
/// path, if it was those that did it.
pub async fn move_connections(
    guard: &SessionGuard,
    plan: &AttachPlan,
    counts: &RecordCounts,
) -> Vec<Change> {
    endpoints::wait_until_repointed(&guard.cluster, plan).await;
    sleep(KUBE_PROXY_DELAY).await;
    if plan.redirect.may_edit_path && guard.make(ChangePhase::Redial).await.is_ok() {
        let path_changes = plan.undo.changes_in(&[ChangePhase::Redial]);
        let reverted = until_reverted(guard, &path_changes, Change::reverted_by_others);
        if timeout(CONTROLLER_REACTION_TIME, reverted).await.is_err() {
            return path_changes;
        }
    }
    close_connections(guard, plan, counts).await;
    Vec::new()
}

/// Closes the old connections if an owner puts the path back, which brings them back into use.
pub async fn redial_if_path_is_reverted(
    guard: &SessionGuard,
    plan: &AttachPlan,
    path_changes: &[Change],
    counts: &RecordCounts,
) {
    let reverted = until_reverted(guard, path_changes, Change::reverted_by_others).await;
    if !guard.is_ended().await {
        tracing::debug!("{reverted}");
        close_connections(guard, plan, counts).await;
    }
}

async fn close_connections(guard: &SessionGuard, plan: &AttachPlan, counts: &RecordCounts) {
    let _one_at_a_time = counts.redial_lock.lock().await;
    match redial::redial(guard, plan, counts).await {
        Ok(true) => tracing::info!("the apiserver's open connections have moved to the proxy"),
        Ok(false) => {
            tracing::warn!("some of the apiserver's open connections may still go round the proxy")
        }
        Err(error) => {
            tracing::warn!("the apiserver's open connections still go round the proxy: {error:#}")
        }
    }
}

/// A running count of the calls that the apiservers made and the proxy has not seen.
///
/// It compares totals and not single windows, since an apiserver that misses a read reports its
/// calls in a later one. The proxy also sees the calls of apiservers that were not found, so the
/// count is a lower bound.
struct MissedCalls {
    /// The calls that the apiservers have counted since this was made.
    made: u64,
    /// The calls that the proxy had seen just before that.
    seen_at_start: u64,
    /// The missed calls that the user has been told of.
    reported: u64,
}

impl MissedCalls {
    fn unreported(&self, seen_now: u64) -> u64 {
        let seen = seen_now - self.seen_at_start;
        self.made.saturating_sub(seen + self.reported)
    }
}

/// Warns whenever the apiservers count calls that the proxy has not seen, and moves the connections
/// again where that can help. It never ends.
pub async fn watch_metrics(guard: &SessionGuard, plan: &AttachPlan, counts: &RecordCounts) {
    let seen = || counts.calls.load(Relaxed);
    let mut redials = 0;
    loop {
        let mut missed = MissedCalls {
            made: 0,
            seen_at_start: seen(),
            reported: 0,
        };
        let Ok(mut apiservers) = Apiservers::find(&guard.cluster).await else {
            sleep(LONGEST_PAUSE).await;
            continue;
        };
        let mut pause = FIRST_PAUSE;
        loop {
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
            if let Some(window) = apiservers.next_window().await {
                missed.made += window.total(&plan.state.chosen).calls;
            }
            sleep(RECORD_DELAY).await;
            let may_hang = seen() == 0 || counts.has_timeout.load(Relaxed);
            if missed.unreported(seen()) > 0 && may_hang {
                // The record of a call that timed out waits for its late answer.
                sleep(plan.options.late_answer_grace).await;
            }
            let calls = missed.unreported(seen());
            if calls == 0 {
                continue;
            }
            if plan.redirect.method == RedirectMethod::Service && redials < MAX_EXTRA_REDIALS {
                warn_of(calls, "moving them again");
                break;
            }
            warn_of(
                calls,
                "they move when they close: after 90 s idle, or when the webhook's pods restart",
            );
            missed.reported += calls;
        }
        close_connections(guard, plan, counts).await;
        redials += 1;
    }
}

fn warn_of(missed: u64, remedy: &str) {
    let calls = counted(missed, "call");
    tracing::warn!(
        "about {calls} went round the proxy, over connections that were open before the switch; \
         {remedy}"
    );
}

/// Tells the user how to cause a call, until the first one arrives.
pub async fn hint_while_idle(counts: &RecordCounts) {
    sleep(FIRST_PAUSE + RECORD_DELAY).await;
    while counts.calls.load(Relaxed) == 0 {
        tracing::warn!(
            "no call has arrived yet; make a request that the webhook matches, such as with \
             `kubectl apply --dry-run=server`"
        );
        sleep(LONGEST_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missed_call_is_reported_once_and_one_that_is_counted_late_never() {
        let mut missed = MissedCalls {
            made: 0,
            seen_at_start: 100,
            reported: 0,
        };
        assert_eq!(missed.unreported(110), 0);
        missed.made += 20;
        assert_eq!(missed.unreported(120), 0);
        missed.made += 5;
        assert_eq!(missed.unreported(122), 3);
        missed.reported += 3;
        assert_eq!(missed.unreported(122), 0);
    }
}
