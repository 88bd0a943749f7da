//! The records' way from the proxy to the user.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::plan::Plan;
use super::redial;
use crate::cluster::{Cluster, Object, ServiceFields};
use crate::pods::logs::{AWAIT_REASON, Follower, Held, History};
use crate::record::{Cause, Record};

const GATHER: Duration = Duration::from_millis(50);
const REMEMBERED_PODS: usize = 1000;

/// How many records have come from the proxy.
#[derive(Default)]
pub struct Arrivals {
    /// On the paths of the chosen webhooks.
    pub calls: AtomicU64,
    pub has_timeout: AtomicBool,
    /// Those that show whether the apiserver has dialled anew.
    pub probes: AtomicU64,
    /// Held by whoever sends probes and counts them.
    pub probing: tokio::sync::Mutex<()>,
}

pub async fn read_pod_logs(
    cluster: &Cluster,
    plan: &Plan,
    to: &mpsc::Sender<Record>,
    done: &CancellationToken,
) {
    let follower = Follower::new(
        cluster,
        &plan.namespace,
        &plan.proxy_selector(),
        Timestamp::UNIX_EPOCH,
    );
    let mut follower = follower.without_waiting_for_reasons();
    while let Some(batch) = done.run_until_cancelled(follower.next(|_| true)).await {
        send(to, batch, done).await;
    }
    send(to, follower.release(Duration::ZERO), done).await;
}

/// Waits for a slow reader, but not once the session is done.
async fn send(to: &mpsc::Sender<Record>, records: Vec<Record>, done: &CancellationToken) {
    for record in records {
        done.run_until_cancelled(to.reserve()).await;
        let _ = to.try_send(record);
    }
}

fn webhook_pods(cluster: &Cluster, plan: &Plan) -> BoxStream<'static, Pod> {
    let service = plan.situation.backend.service.as_ref();
    let Some((service, selector)) = service.and_then(|found| Some((found, found.pod_selector()?)))
    else {
        return stream::pending().boxed();
    };
    let api = Api::namespaced(cluster.client.clone(), service.namespace());
    let events = watcher(api, watcher::Config::default().labels_from(&selector));
    events
        .default_backoff()
        .touched_objects()
        .filter_map(async |pod| pod.ok())
        .boxed()
}

/// Counts the records, leaves out our own probes, and joins a failure to what happened to the
/// webhook's pods. The proxy calls them through a Service, so it cannot say which one it had.
pub async fn relay(
    cluster: &Cluster,
    plan: &Plan,
    (mut from, to): (mpsc::Receiver<Record>, &mpsc::Sender<Record>),
    arrivals: &Arrivals,
    done: &CancellationToken,
) {
    let (mut pods, mut histories) = (
        webhook_pods(cluster, plan),
        HashMap::<String, History>::new(),
    );
    let (mut held, mut tick) = (Held::default(), tokio::time::interval(GATHER));
    let paths: Vec<String> = plan
        .situation
        .chosen
        .iter()
        .map(|webhook| webhook.path())
        .collect();
    loop {
        tokio::select! {
            biased;
            _ = tick.tick() => {
                let is_last = done.is_cancelled() && from.is_empty();
                let max_wait = if is_last || histories.is_empty() { Duration::ZERO } else { AWAIT_REASON };
                send(to, held.release(max_wait, |record| explain(&histories, record)), done).await;
                if is_last {
                    return;
                }
            }
            Some(pod) = pods.next(), if histories.len() < REMEMBERED_PODS => {
                histories.entry(pod.name().into()).or_default().update(&pod);
            }
            Some(record) = from.recv(), if held.has_space() => {
                if record.is_own_probe() {
                    let is_redial = record.timing.budget_ms == Some(redial::call_timeout(plan) * 1000);
                    arrivals.probes.fetch_add(is_redial.into(), Relaxed);
                    continue;
                }
                let is_chosen = record.path.as_ref().is_none_or(|path| paths.contains(path));
                arrivals.calls.fetch_add(is_chosen.into(), Relaxed);
                arrivals.has_timeout.fetch_or(record.cause == Some(Cause::Timeout), Relaxed);
                held.add(record);
            }
        }
    }
}

fn explain(histories: &HashMap<String, History>, record: &Record) -> Option<String> {
    let events = histories
        .iter()
        .filter_map(|(pod, history)| Some((history.explain_in_service(record)?, pod)));
    let (event, pod) = events.min_by_key(|(event, _)| !event.contains("at that moment"))?;
    Some(format!("{event}, in the pod {pod}"))
}
