//! Getting every call to the proxy, and counting those that go round it.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::options::Via;
use super::plan::Plan;
use super::records::Arrivals;
use super::{OWNER_WATCH, endpoints, redial};
use crate::session::guard::Guard;
use crate::session::undo_record::{Change, Step};
use crate::session::watch::until_damaged;
use crate::util::text::counted;
use crate::webhooks::Counters;

/// kube-proxy writes its rules at most once a second.
const KUBE_PROXY_DELAY: Duration = Duration::from_millis(1200);
const RECORD_DELAY: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Each may reach another apiserver.
const MORE_REDIALS: u8 = 4;

/// After a Service was repointed. Returns the edits of the path that keep the calls with us.
pub async fn move_connections(guard: &Guard, plan: &Plan, arrivals: &Arrivals) -> Vec<Change> {
    endpoints::wait_until_repointed(&guard.cluster, plan).await;
    sleep(KUBE_PROXY_DELAY).await;
    if plan.way.may_edit_path && guard.make(Step::Redial).await.is_ok() {
        let edits = plan.undo.changes_of(Step::Redial);
        let reverted = until_damaged(guard, &edits, |change, object| change.damage(object));
        if timeout(OWNER_WATCH, reverted).await.is_err() {
            return edits;
        }
    }
    close_connections(guard, plan, arrivals).await;
    Vec::new()
}

/// An owner that puts the path back brings back the connections that went with it. It never ends.
pub async fn follow_path<Never>(
    guard: &Guard,
    plan: &Plan,
    edits: &[Change],
    arrivals: &Arrivals,
) -> Never {
    let damage = until_damaged(guard, edits, |change, object| change.damage(object)).await;
    if !guard.is_ended().await {
        tracing::debug!("{}", damage.blame);
        close_connections(guard, plan, arrivals).await;
    }
    std::future::pending().await
}

async fn close_connections(guard: &Guard, plan: &Plan, arrivals: &Arrivals) {
    let _one_at_a_time = arrivals.probing.lock().await;
    match redial::redial(guard, plan, arrivals).await {
        Ok(true) => tracing::info!("the apiserver's open connections have moved to the proxy"),
        Ok(false) => {
            tracing::warn!("some of the apiserver's open connections may still go round the proxy")
        }
        Err(error) => {
            tracing::warn!("the apiserver's open connections still go round the proxy: {error:#}")
        }
    }
}

/// The calls that an apiserver has made, and that the proxy had seen just before.
#[derive(Clone, Copy)]
struct Reading {
    made: u64,
    seen: u64,
}

/// The metrics do not name the configuration, so webhooks of one name count once.
fn calls_made(plan: &Plan, counters: &Counters) -> u64 {
    let chosen = plan.situation.chosen.iter();
    let by_name: BTreeMap<_, _> = chosen
        .map(|webhook| ((&webhook.name, webhook.webhook_type), webhook))
        .collect();
    by_name
        .values()
        .map(|webhook| counters.of(webhook).calls)
        .sum()
}

/// Says when an apiserver counts calls that the proxy has not seen. The
/// proxy sees those of every apiserver, so the number is a lower bound. It never ends.
pub async fn count<Never>(guard: &Guard, plan: &Plan, arrivals: &Arrivals) -> Never {
    let seen = || arrivals.calls.load(Relaxed);
    let (mut earlier, mut pause, mut redials) =
        (HashMap::<String, Reading>::new(), Duration::ZERO, 0);
    loop {
        let before = seen();
        let counters = guard.cluster.counters().await.ok();
        let readings = counters.and_then(|counters| {
            let now = Reading {
                made: calls_made(plan, &counters),
                seen: before,
            };
            Some((earlier.insert(counters.apiserver, now)?, now))
        });
        let missed = || {
            readings.map_or(0, |(then, now)| {
                now.made
                    .saturating_sub(then.made)
                    .saturating_sub(seen() - then.seen)
            })
        };
        sleep(RECORD_DELAY).await;
        let may_hang = seen() == 0 || arrivals.has_timeout.load(Relaxed);
        if missed() > 0 && may_hang {
            // The record of a call that timed out waits for its late answer.
            sleep(plan.options.late_answer_grace).await;
        }
        if missed() > 0 && plan.way.via == Via::Service && redials < MORE_REDIALS {
            warn_of(missed(), "moving them again");
            close_connections(guard, plan, arrivals).await;
            (redials, pause) = (redials + 1, Duration::ZERO);
            earlier.clear();
            continue;
        } else if missed() > 0 {
            warn_of(
                missed(),
                "they move when they close: after 90 s idle, or when the webhook's pods restart",
            );
        }
        pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        sleep(pause).await;
    }
}

/// It never ends.
pub async fn hint_while_idle<Never>(arrivals: &Arrivals) -> Never {
    sleep(FIRST_PAUSE + RECORD_DELAY).await;
    while arrivals.calls.load(Relaxed) == 0 {
        tracing::warn!(
            "no call has arrived yet; make a request that the webhook matches, such as with `kubectl apply --dry-run=server`"
        );
        sleep(LONGEST_PAUSE).await;
    }
    std::future::pending().await
}

fn warn_of(missed: u64, remedy: &str) {
    let calls = counted(missed, "call");
    tracing::warn!(
        "about {calls} went round the proxy, over connections that were open before the switch; {remedy}"
    );
}
