//! Watching a change that is in force, for whatever should end it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::stream::{StreamExt, select_all};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::guard::Guard;
use super::objects::UPSTREAM_CA;
use super::options::Via;
use super::owners::last_writer;
use super::plan::Plan;
use super::pods::is_alive;
use super::restore::by_object;
use super::session::Ending;
use crate::k8s::kinds;
use crate::k8s::undo_record::Change;
use crate::k8s::undo_record::State;
use crate::tls::{Bundle, Current};
use crate::util::json::typed;
use crate::util::text::counted;

const LOOK: Duration = Duration::from_secs(1);
const FIRST_HINT: Duration = Duration::from_secs(5);
const LATER_HINTS: Duration = Duration::from_secs(60);

/// Calls `inspect` with each changed object: at once, on every change to it, and now and then in
/// case watching is not allowed. Ends with the first finding.
pub async fn inspect_until<T>(
    guard: &Guard,
    mut inspect: impl AsyncFnMut(&Change, &Value) -> Option<T>,
) -> T {
    let groups: Vec<&[Change]> = by_object(&guard.entry.undo.changes).collect();
    let mut hints = select_all(
        groups
            .iter()
            .map(|changes| changes[0].object())
            .map(|(kind, namespace, name)| guard.cluster.changes(kind, namespace, name)),
    );
    loop {
        for changes in &groups {
            let (kind, namespace, name) = changes[0].object();
            let Ok(object) = guard.cluster.get_json(kind, namespace, name).await else {
                continue;
            };
            for change in *changes {
                if let Some(finding) = inspect(change, &object).await {
                    return finding;
                }
            }
        }
        let _ = timeout(LOOK, hints.next()).await;
    }
}

pub fn blame(change: &Change, object: &Value, deed: &str) -> String {
    let field = if matches!(change, Change::Selector { .. }) {
        "selector"
    } else {
        "caBundle"
    };
    format!(
        "{} wrote {} and {deed}",
        last_writer(&typed(&object["metadata"]), field),
        change.title()
    )
}

/// Whether a janitor or `detach` has begun to restore.
pub async fn is_ended(guard: &Guard) -> bool {
    guard
        .current()
        .await
        .is_ok_and(|entry| entry.is_none_or(|entry| entry.state > State::Switched))
}

pub async fn until_reverted(
    guard: &Guard,
    plan: &Plan,
    local_bundle: Option<&Current<Bundle>>,
) -> Ending {
    let mut trusted = plan.bundle();
    let reverted = inspect_until(guard, async |change, object| {
        if let Some(deed) = change.damage(object) {
            return Some(blame(change, object, deed));
        }
        // A CA that is rotated meanwhile must be trusted by the proxy too.
        let (bundle, _) = change
            .their_bundle(object)
            .filter(|_| *change == plan.undo.changes[0])?;
        if bundle.trim_ascii() != trusted.trim_ascii() {
            match local_bundle {
                Some(current) => current.offer("the webhook's caBundle", Bundle::from_pem(&bundle)),
                None => drop(
                    guard
                        .cluster
                        .patch(
                            kinds::SECRETS,
                            &plan.namespace,
                            &plan.name(),
                            &json!({"data": {UPSTREAM_CA: BASE64_STANDARD.encode(&bundle)}}),
                        )
                        .await,
                ),
            }
            trusted = bundle;
        }
        None
    })
    .await;
    match fault(guard).await {
        _ if !is_ended(guard).await => Ending::Fault(reverted),
        Some(fault) => Ending::Fault(fault),
        None => Ending::Detached,
    }
}

async fn fault(guard: &Guard) -> Option<String> {
    let undo = &guard.entry.undo;
    let mut alive = undo.proxies.is_empty();
    for path in &undo.proxies {
        alive = alive || is_alive(&guard.cluster, path).await;
    }
    match undo.created.iter().find(|path| path.ends_with("-janitor")) {
        _ if !alive => Some("the proxy has died".into()),
        Some(janitor) => {
            (!is_alive(&guard.cluster, janitor).await).then(|| "the janitor pod has gone".into())
        }
        None => (!guard.has_janitor()).then(|| "the janitor process has gone".into()),
    }
}

pub async fn until_broken(guard: &Guard) -> Ending {
    loop {
        sleep(LOOK).await;
        if let Some(fault) = fault(guard).await {
            return Ending::Fault(fault);
        }
        if guard.current().await.is_ok_and(|entry| entry.is_none()) {
            return Ending::Detached;
        }
    }
}

/// Says when nothing arrives, and when the apiserver counts calls that the proxy has not seen.
pub async fn give_hints(guard: &Guard, plan: &Plan, arrived: &AtomicU64) -> Ending {
    let made = async || match plan.way.via {
        Via::Service => guard.cluster.counters().await.ok().map(|counters| {
            plan.situation
                .chosen
                .iter()
                .map(|webhook| counters.of(webhook).calls)
                .sum::<u64>()
        }),
        Via::ClientConfig => None,
    };
    let (mut before, mut seen_before, mut pause) = (made().await, 0, FIRST_HINT);
    loop {
        sleep(std::mem::replace(&mut pause, LATER_HINTS)).await;
        let now = made().await;
        sleep(LOOK).await;
        let seen = arrived.load(Relaxed);
        match now.zip(before).map(|(now, before)| {
            now.saturating_sub(before)
                .saturating_sub(seen - seen_before)
        }) {
            Some(missed @ 1..) => tracing::warn!(
                "about {} went round the proxy, over connections that were open before the switch; they move when they close: after 90 s idle, or when the webhook's pods restart",
                counted(missed, "call"),
            ),
            _ if seen == 0 => tracing::warn!(
                "no call has arrived yet; make a request that the webhook matches, such as with `kubectl apply --dry-run=server`"
            ),
            _ => {}
        }
        (before, seen_before) = (now, seen);
    }
}
