//! Merging the records of proxy pods, across replicas and restarts. It only reads.

mod held;
pub mod line;
mod pod_events;
mod reader;
mod recent;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::PodFields;
use super::spec::CONTAINER;
use crate::cluster::{Cluster, HasMetadata, WatchEvents};
use crate::record::Record;
pub use held::{HeldRecords, POD_STATUS_WAIT};
pub use pod_events::PodHistory;
use reader::LogReader;
pub use recent::{has_recent_review, recent_records};

/// How long records are gathered, so that those of several pods come out in order.
const BATCH_INTERVAL: Duration = Duration::from_millis(200);

/// How long a deleted pod is still followed, since its last lines may be on their way.
const DELETED_POD_GRACE: Duration = Duration::from_secs(15);

/// How many records the readers may be ahead.
const QUEUED_RECORDS: usize = 4096;

/// A pod whose log is read, or will be once its proxy runs.
#[derive(Default)]
struct FollowedPod {
    uid: String,
    history: PodHistory,
    reader: Option<AbortOnDropHandle<()>>,
    /// When it was found to be deleted.
    gone: Option<Instant>,
}

/// Follows the proxy's log in every pod that a label selector matches, as pods come and go.
pub struct LogFollower {
    api: Api<Pod>,
    events: WatchEvents<Pod>,
    since: Timestamp,
    pods: HashMap<String, FollowedPod>,
    sender: mpsc::Sender<Record>,
    records: mpsc::Receiver<Record>,
    held: HeldRecords,
    watch_is_failing: bool,
    max_wait: Duration,
}

impl LogFollower {
    pub fn new(cluster: &Cluster, namespace: &str, selector: &str, since: Timestamp) -> Self {
        let api = cluster.api::<Pod>(namespace);
        let events = cluster
            .watch(namespace, watcher::Config::default().labels(selector))
            .default_backoff()
            .boxed();
        let (sender, records) = mpsc::channel(QUEUED_RECORDS);
        Self {
            api,
            events,
            since,
            pods: HashMap::new(),
            sender,
            records,
            held: HeldRecords::default(),
            watch_is_failing: false,
            max_wait: POD_STATUS_WAIT,
        }
    }

    /// For pods that hold only the proxy, where no other container's end can explain a failure.
    pub fn without_waiting_for_reasons(self) -> Self {
        Self {
            max_wait: Duration::ZERO,
            ..self
        }
    }

    fn reader(&self, pod: &Pod) -> LogReader {
        LogReader {
            pods: self.api.clone(),
            pod: pod.name().into(),
            records: self.sender.clone(),
            seen: self.since,
        }
    }

    /// What these pods have logged so far and `wanted` admits, in order.
    pub async fn read_past(
        &mut self,
        pods: &[Pod],
        wanted: impl Fn(&Record) -> bool,
    ) -> Result<Vec<Record>> {
        let mut all = Vec::new();
        for pod in pods {
            let mut history = PodHistory::default();
            history.update(pod);
            let keep = |record| {
                if wanted(&record) {
                    all.push(explained(record, &history));
                }
            };
            let mut reader = self.reader(pod);
            match self.read_to_end(pod, keep).await {
                Ok(last_line) => reader.seen = last_line,
                Err(kube::Error::Api(status)) if status.code == 403 => bail!(
                    "permission denied: grant the verb get on pods/log in the namespace {}",
                    pod.namespace()
                ),
                Err(error) => tracing::warn!("cannot read the log of {}: {error}", pod.name()),
            }
            let followed = FollowedPod {
                uid: pod.uid().into(),
                history,
                reader: Some(AbortOnDropHandle::new(tokio::spawn(reader.follow()))),
                gone: None,
            };
            self.pods.insert(pod.name().into(), followed);
        }
        all.sort_by_key(|record| record.time);
        Ok(all)
    }

    /// Gives `each` the records that the pod has logged so far, and returns the last line's time.
    async fn read_to_end(
        &self,
        pod: &Pod,
        mut each: impl FnMut(Record),
    ) -> kube::Result<Timestamp> {
        let (sender, mut records) = mpsc::channel(QUEUED_RECORDS);
        let mut reader = self.reader(pod);
        reader.records = sender;
        let read = async move {
            reader.read_previous().await;
            reader.read_current().await?;
            Ok(reader.seen)
        };
        let receive = async {
            while let Some(record) = records.recv().await {
                each(record);
            }
        };
        tokio::join!(read, receive).0
    }

    /// Waits for more records that `wanted` admits. Dropping the future loses none.
    pub async fn next(&mut self, wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        let mut tick =
            tokio::time::interval_at(tokio::time::Instant::now() + BATCH_INTERVAL, BATCH_INTERVAL);
        loop {
            tokio::select! {
                Some(event) = self.events.next() => self.on_event(event),
                Some(record) = self.records.recv(), if self.held.has_space() => {
                    if wanted(&record) {
                        self.held.add(record);
                    }
                }
                _ = tick.tick() => {
                    let ready = self.release(self.max_wait);
                    if !ready.is_empty() {
                        return ready;
                    }
                }
            }
        }
    }

    /// The records that are explained, need no explaining, or have waited `max_wait` for it.
    pub fn release(&mut self, max_wait: Duration) -> Vec<Record> {
        self.pods.retain(|_, pod| {
            pod.gone
                .is_none_or(|since| since.elapsed() < DELETED_POD_GRACE)
        });
        self.held.release(max_wait, |record| {
            self.pods.get(record.pod.as_ref()?)?.history.explain(record)
        })
    }

    fn on_event(&mut self, event: Result<Event<Pod>, watcher::Error>) {
        let was_failing = std::mem::replace(&mut self.watch_is_failing, event.is_err());
        let (pod, is_gone) = match event {
            Ok(Event::Apply(pod) | Event::InitApply(pod)) => (pod, false),
            Ok(Event::Delete(pod)) => (pod, true),
            // A pod that was deleted while the watch was down is not in the new list.
            Ok(Event::Init) => {
                for pod in self.pods.values_mut() {
                    pod.gone.get_or_insert_with(Instant::now);
                }
                return;
            }
            Err(error) if !was_failing => {
                return tracing::warn!("cannot watch the pods, and will keep trying: {error}");
            }
            _ => return,
        };
        let mut reader = self.reader(&pod);
        let followed = self.pods.entry(pod.name().into()).or_default();
        if followed.uid != pod.uid() {
            *followed = FollowedPod {
                uid: pod.uid().into(),
                ..FollowedPod::default()
            };
        }
        followed.history.update(&pod);
        followed.gone = if is_gone { Some(Instant::now()) } else { None };
        let has_run = pod
            .statuses()
            .any(|status| status.name == CONTAINER && status.container_id.is_some());
        if has_run && followed.reader.is_none() {
            tracing::info!("following {}", pod.name());
            followed.reader = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                reader.read_previous().await;
                reader.follow().await;
            })));
        }
    }
}

fn explained(mut record: Record, history: &PodHistory) -> Record {
    if pod_events::may_explain(&record) {
        record.pod_event = history.explain(&record);
    }
    record
}
