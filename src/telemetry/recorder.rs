//! The thread that judges finished calls and emits their records, off the calls' own path.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::line_writer::Sink;
use super::otlp::CountingProcessor;
use super::{Listener, Metrics, log, spans};
use crate::record::{Note, Outcome, Record};
use crate::util::sync::lock;
use crate::util::units::millis;

const MAX_CALLS: usize = 16_384;
const MAX_BYTES: usize = 80 << 20;
/// Calls are gathered for this long, since waking a thread costs more than one record does.
const GATHER: Duration = Duration::from_millis(100);
/// More than this is not left to pile up for that long.
const URGENT_CALLS: usize = 512;
const URGENT_BYTES: usize = 512 << 10;

type Job = Box<dyn FnOnce() -> Record + Send>;

pub(super) struct Outputs {
    pub log: Option<log::Writer>,
    pub spans: Option<CountingProcessor>,
    pub metrics: Arc<Metrics>,
    pub slow: Duration,
    pub listeners: Vec<Listener>,
}

#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Calls that have left the queue, and whose lines the log has yet to get.
    in_hand: AtomicUsize,
    lost: Arc<AtomicU64>,
    log: Option<Sink>,
}

#[derive(Default)]
struct Queue {
    jobs: Vec<Job>,
    bytes: usize,
    working: bool,
    /// While calls keep coming the thread wakes by itself, so that none of them pays for waking it.
    is_parked: bool,
}

impl Queue {
    fn is_urgent(&self) -> bool {
        self.jobs.len() >= URGENT_CALLS || self.bytes > URGENT_BYTES
    }
}

impl Recorder {
    pub(super) fn start(mut outputs: Outputs, lost: Arc<AtomicU64>) -> std::io::Result<Self> {
        let log = outputs.log.as_ref().map(|log| log.sink.clone());
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            changed: Condvar::new(),
            in_hand: AtomicUsize::new(0),
            lost,
            log,
        });
        let recorder = Self(shared.clone());
        std::thread::Builder::new()
            .name("record".into())
            .spawn(move || {
                let mut jobs = Vec::new();
                loop {
                    shared.next_batch(&mut jobs);
                    shared.work_off(&mut jobs, &mut outputs);
                }
            })?;
        Ok(recorder)
    }

    /// Queues the work of making one record. `bytes` is the memory that it holds meanwhile.
    pub fn submit(&self, bytes: usize, job: impl FnOnce() -> Record + Send + 'static) {
        let mut queue = lock(&self.0.queue);
        let was_urgent = queue.is_urgent();
        if queue.jobs.len() >= MAX_CALLS || queue.bytes > MAX_BYTES {
            return self.count_lost();
        }
        queue.jobs.push(Box::new(job));
        queue.bytes += bytes;
        if std::mem::take(&mut queue.is_parked) || queue.is_urgent() != was_urgent {
            self.0.changed.notify_all();
        }
    }

    /// Writes the records to this log from now on, in the format that they had.
    pub fn switch_log(&self, log: log::Log) {
        if let Some(sink) = &self.0.log {
            log.take_over(sink);
        }
    }

    pub fn count_lost(&self) {
        self.0.lost.fetch_add(1, Relaxed);
    }

    /// Waits until every record so far is written, or until the deadline. The rest count as lost.
    pub fn finish(&self, deadline: Instant) {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let busy = |queue: &mut Queue| queue.working || !queue.jobs.is_empty();
        let waited = self
            .0
            .changed
            .wait_timeout_while(lock(&self.0.queue), timeout, busy);
        let (queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let unfinished = queue.jobs.len() + self.0.in_hand.load(Relaxed);
        drop(queue);
        self.0.lost.fetch_add(unfinished as u64, Relaxed);
        self.0.log.iter().for_each(|log| log.flush(deadline));
    }
}

impl Shared {
    fn next_batch(&self, jobs: &mut Vec<Job>) {
        let mut queue = lock(&self.queue);
        queue.working = false;
        self.changed.notify_all();
        loop {
            let gathered = self
                .changed
                .wait_timeout_while(queue, GATHER, |queue| !queue.is_urgent());
            queue = gathered.unwrap_or_else(PoisonError::into_inner).0;
            if !queue.jobs.is_empty() {
                break;
            }
            queue.is_parked = true;
            queue = self
                .changed
                .wait_while(queue, |queue| queue.is_parked)
                .unwrap_or_else(PoisonError::into_inner);
        }
        std::mem::swap(&mut queue.jobs, jobs);
        (queue.bytes, queue.working) = (0, true);
        self.in_hand.store(jobs.len(), Relaxed);
    }

    fn work_off(&self, jobs: &mut Vec<Job>, outputs: &mut Outputs) {
        let mut unsent = 0;
        for job in jobs.drain(..) {
            if catch_unwind(AssertUnwindSafe(|| outputs.emit(job()))).is_ok() {
                unsent += 1;
            } else {
                self.lost.fetch_add(1, Relaxed);
                self.in_hand.fetch_sub(1, Relaxed);
            }
            if outputs.log.as_ref().is_none_or(log::Writer::is_sent) {
                self.in_hand.fetch_sub(std::mem::take(&mut unsent), Relaxed);
            }
        }
        outputs.log.iter_mut().for_each(log::Writer::send);
        self.in_hand.store(0, Relaxed);
    }
}

impl Outputs {
    fn emit(&mut self, record: Record) {
        self.metrics.count(&record);
        if let Some(log) = &mut self.log {
            log.add(&record);
        }
        self.listeners
            .iter_mut()
            .for_each(|listener| listener(&record));
        let slow = record.timing.total_ms >= millis(self.slow)
            || record.notes.contains(&Note::NearDeadline);
        if let Some(processor) = &self.spans
            && (record.trace.sampled
                || slow
                || matches!(record.outcome, Outcome::Failed | Outcome::Denied))
        {
            processor.add(spans::of_call(record, slow));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use opentelemetry_sdk::Resource;

    use super::*;

    /// One call is done, one is stuck with another behind it, and a fourth is still queued.
    fn lost_at_the_deadline(log: Option<log::Writer>) -> u64 {
        let resource = Resource::builder_empty().build();
        let outputs = Outputs {
            log,
            spans: None,
            metrics: Metrics::new(true, None, resource, &Arc::default())
                .unwrap()
                .into(),
            slow: Duration::from_secs(1),
            listeners: Vec::new(),
        };
        let lost = Arc::new(AtomicU64::new(0));
        let recorder = Recorder::start(outputs, lost.clone()).unwrap();
        let (begun, has_begun) = channel();
        let submit_stuck = || {
            let (begun, (release, released)) = (begun.clone(), channel::<()>());
            recorder.submit(0, move || {
                begun.send(()).unwrap();
                let _ = released.recv();
                Record::default()
            });
            release
        };
        // This one holds the thread, so that the next three make one batch.
        let earlier = submit_stuck();
        has_begun.recv().unwrap();
        recorder.submit(0, Record::default);
        let _stuck = submit_stuck();
        recorder.submit(0, Record::default);
        drop(earlier);
        has_begun.recv().unwrap();
        recorder.submit(0, Record::default);
        recorder.finish(Instant::now());
        lost.load(Relaxed)
    }

    #[test]
    fn the_batch_in_hand_counts_as_lost_when_shutdown_overruns() {
        assert_eq!(lost_at_the_deadline(None), 3);
        // The line of the call that is done waits for the rest of its batch.
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = log::Log::append_to(file.path(), None).unwrap();
        assert_eq!(lost_at_the_deadline(log.start(Arc::default()).ok()), 4);
    }
}
