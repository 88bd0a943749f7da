//! The records' way from the proxy to the user.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::plan::AttachPlan;
use super::redial;
use crate::cluster::{Cluster, HasMetadata, ServiceFields};
use crate::pods::logs::{HeldRecords, LogFollower, POD_STATUS_WAIT, PodHistory};
use crate::record::{Cause, Record};

/// The pause between two batches of records to the user.
const BATCH_INTERVAL: Duration = Duration::from_millis(50);
/// The most pods of the webhook whose history is kept.
const MAX_PODS: usize = 1000;
/// How long a record may take to come out of a pod's log.
pub const RECORD_DELAY: Duration = Duration::from_secs(1);

/// How many records have come from the proxy.
#[derive(Default)]
pub struct RecordCounts {
    /// The calls on the paths of the chosen webhooks.
    pub calls: AtomicU64,
    /// Whether any call has timed out.
    pub has_timeout: AtomicBool,
    /// Our own calls that show whether the apiserver has dialled anew.
    pub redial_calls: AtomicU64,
    /// Held by whoever sends those calls and counts them.
    pub redial_lock: tokio::sync::Mutex<()>,
}

/// Sends on the records in the proxy pods' logs, until `done` is cancelled.
pub async fn read_pod_logs(
    cluster: &Cluster,
    plan: &AttachPlan,
    to: &mpsc::Sender<Record>,
    done: &CancellationToken,
) {
    let follower = LogFollower::new(
        cluster,
        &plan.namespace,
        &plan.proxy_selector(),
        Timestamp::UNIX_EPOCH,
    );
    let mut follower = follower.without_waiting_for_reasons();
    while let Some(batch) = done.run_until_cancelled(follower.next(|_| true)).await {
        send(to, batch).await;
    }
    send(to, follower.release(Duration::ZERO)).await;
}

/// Loses none: the receiver outlasts the session, and never waits for stdout.
async fn send(to: &mpsc::Sender<Record>, records: Vec<Record>) {
    for record in records {
        let _ = to.send(record).await;
    }
}

/// Yields each of the webhook's pods whenever it changes.
fn webhook_pods(cluster: &Cluster, plan: &AttachPlan) -> BoxStream<'static, Pod> {
    let service = plan.state.service();
    let Some((service, selector)) = service.and_then(|found| Some((found, found.pod_selector()?)))
    else {
        return stream::pending().boxed();
    };
    let config = watcher::Config::default().labels_from(&selector);
    cluster
        .watch(service.namespace(), config)
        .default_backoff()
        .touched_objects()
        .filter_map(async |pod| pod.ok())
        .boxed()
}

/// Counts the records, leaves out our own probes, and joins a failure to what happened to the
/// webhook's pods. The proxy calls them through a Service, so it cannot say which one it had.
pub async fn relay(
    cluster: &Cluster,
    plan: &AttachPlan,
    mut from: mpsc::Receiver<Record>,
    to: &mpsc::Sender<Record>,
    counts: &RecordCounts,
    done: &CancellationToken,
) {
    let mut pods = webhook_pods(cluster, plan);
    let mut histories = HashMap::<String, PodHistory>::new();
    let mut held = HeldRecords::default();
    let mut tick = tokio::time::interval(BATCH_INTERVAL);
    let redial_budget_ms = Some(redial::call_timeout_seconds(plan) * 1000);
    let paths: Vec<String> = plan
        .state
        .chosen
        .iter()
        .map(|webhook| webhook.path())
        .collect();
    loop {
        tokio::select! {
            biased;
            _ = tick.tick() => {
                let is_last = done.is_cancelled() && from.is_empty();
                let can_wait = !is_last && !histories.is_empty();
                let max_wait = if can_wait { POD_STATUS_WAIT } else { Duration::ZERO };
                let batch = held.release(max_wait, |record| explain(&histories, record));
                send(to, batch).await;
                if is_last {
                    return;
                }
            }
            Some(pod) = pods.next(), if histories.len() < MAX_PODS => {
                histories.entry(pod.name().into()).or_default().update(&pod);
            }
            Some(record) = from.recv(), if held.has_space() => {
                if record.is_own_probe() {
                    let is_redial = record.timing.budget_ms == redial_budget_ms;
                    counts.redial_calls.fetch_add(is_redial.into(), Relaxed);
                    continue;
                }
                let is_chosen = record.path.as_ref().is_none_or(|path| paths.contains(path));
                counts.calls.fetch_add(is_chosen.into(), Relaxed);
                counts.has_timeout.fetch_or(record.cause == Some(Cause::Timeout), Relaxed);
                held.add(record);
            }
        }
    }
}

/// What happened to any pod of the webhook that could explain this failure. An exit during the call
/// comes first.
fn explain(histories: &HashMap<String, PodHistory>, record: &Record) -> Option<String> {
    let events = histories.iter().filter_map(|(pod, history)| {
        let event = history.explain_in_service(record)?;
        Some((history.exited_during(record), event, pod))
    });
    let (_, event, pod) = events.max_by_key(|(exited_during_call, ..)| *exited_during_call)?;
    Some(format!("{event}, in the pod {pod}"))
}
