//! Merging the records of proxy pods, across replicas and restarts. It only reads.

mod held;
pub mod line;
mod pod_events;
mod reader;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::PodFields;
use super::spec::CONTAINER;
use crate::cluster::{Cluster, Object};
use crate::record::Record;
pub use held::{AWAIT_REASON, Held};
pub use pod_events::History;
use reader::LogReader;

/// Records are gathered this long, so that those of several pods come out in order.
const GATHER: Duration = Duration::from_millis(200);

/// A deleted pod's last lines may still be on their way.
const LINGER: Duration = Duration::from_secs(15);

#[derive(Default)]
struct Followed {
    uid: String,
    history: History,
    reader: Option<AbortOnDropHandle<()>>,
    gone: Option<Instant>,
}

pub struct Follower {
    api: Api<Pod>,
    events: BoxStream<'static, Result<Event<Pod>, watcher::Error>>,
    since: Timestamp,
    pods: HashMap<String, Followed>,
    sender: mpsc::Sender<Record>,
    records: mpsc::Receiver<Record>,
    held: Held,
    watch_is_failing: bool,
    max_wait: Duration,
}

impl Follower {
    pub fn new(cluster: &Cluster, namespace: &str, selector: &str, since: Timestamp) -> Self {
        let api = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
        let events = watcher::watcher(api.clone(), watcher::Config::default().labels(selector))
            .default_backoff()
            .boxed();
        let (sender, records) = mpsc::channel(4096);
        Self {
            api,
            events,
            since,
            pods: HashMap::new(),
            sender,
            records,
            held: Held::default(),
            watch_is_failing: false,
            max_wait: AWAIT_REASON,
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
    pub async fn backlog(
        &mut self,
        pods: &[Pod],
        wanted: impl Fn(&Record) -> bool,
    ) -> Result<Vec<Record>> {
        let mut all = Vec::new();
        for pod in pods {
            let (mut reader, mut history) = (self.reader(pod), History::default());
            history.update(pod);
            let (sender, mut records) = mpsc::channel(4096);
            reader.records = sender;
            let reading = async move {
                reader.read_previous().await;
                let result = reader.read_current().await;
                result.map(|()| reader.seen)
            };
            let gathering = async {
                while let Some(record) = records.recv().await {
                    all.extend(wanted(&record).then(|| explained(record, &history)));
                }
            };
            let seen = match tokio::join!(reading, gathering).0 {
                Ok(seen) => seen,
                Err(kube::Error::Api(status)) if status.code == 403 => {
                    return Err(anyhow!(
                        "permission denied: grant the verb get on pods/log in the namespace {}",
                        pod.namespace()
                    ));
                }
                Err(error) => {
                    tracing::warn!("cannot read the log of {}: {error}", pod.name());
                    self.since
                }
            };
            let follow = LogReader {
                seen,
                ..self.reader(pod)
            }
            .follow();
            let reader = Some(AbortOnDropHandle::new(tokio::spawn(follow)));
            self.pods.insert(
                pod.name().into(),
                Followed {
                    uid: pod.uid().into(),
                    history,
                    reader,
                    gone: None,
                },
            );
        }
        all.sort_by_key(|record| record.time);
        Ok(all)
    }

    /// Waits for more records that `wanted` admits. Dropping the future loses none.
    pub async fn next(&mut self, wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        let mut tick = tokio::time::interval_at(tokio::time::Instant::now() + GATHER, GATHER);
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
        self.pods
            .retain(|_, pod| pod.gone.is_none_or(|since| since.elapsed() < LINGER));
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
                return self
                    .pods
                    .values_mut()
                    .for_each(|pod| pod.gone = pod.gone.or(Some(Instant::now())));
            }
            Err(error) if !was_failing => {
                return tracing::warn!("cannot watch the pods, and will keep trying: {error}");
            }
            _ => return,
        };
        let mut reader = self.reader(&pod);
        let followed = self.pods.entry(pod.name().into()).or_default();
        if followed.uid != pod.uid() {
            *followed = Followed {
                uid: pod.uid().into(),
                ..Followed::default()
            };
        }
        followed.history.update(&pod);
        followed.gone = is_gone.then(Instant::now);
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

fn explained(mut record: Record, history: &History) -> Record {
    if pod_events::may_explain(&record) {
        record.pod_event = history.explain(&record);
    }
    record
}
