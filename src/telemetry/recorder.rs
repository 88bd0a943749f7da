//! The thread that judges finished calls and emits their records, off the calls' own path.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::line_writer::LineWriter;
use super::otlp::SpanQueue;
use super::{LogDestination, LogWriter, Metrics, RecordListener, spans};
use crate::record::{Note, Outcome, Record};
use crate::util::units::millis;
use crate::util::worker::{Batch, LossCounter, QueueItem, QueueSize, Worker, WorkerOptions};

/// The recorder's queue. Calls wait for a batch, since waking a thread costs more than a record.
const QUEUE: WorkerOptions = WorkerOptions {
    thread_name: "record",
    capacity: QueueSize {
        count: 16_384,
        bytes: 80 << 20,
    },
    batch: QueueSize {
        count: 512,
        bytes: 512 << 10,
    },
    delay: Duration::from_millis(100),
};

/// A call that has ended, and whose record is still to be made.
struct PendingRecord {
    /// The size of the bodies that `make` holds.
    bytes: usize,
    make: Box<dyn FnOnce() -> Record + Send>,
}

impl QueueItem for PendingRecord {
    fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Everything that a finished record goes to.
pub(super) struct RecordOutputs {
    pub log: Option<LogWriter>,
    pub spans: Option<SpanQueue>,
    pub metrics: Arc<Metrics>,
    /// A call that takes this long is exported whatever the sampler says.
    pub slow: Duration,
    pub listeners: Vec<RecordListener>,
}

/// A handle to the thread that makes the records of calls, and emits them.
#[derive(Clone)]
pub struct Recorder {
    worker: Worker<PendingRecord>,
    log: Option<LineWriter>,
}

impl Recorder {
    pub(super) fn start(mut outputs: RecordOutputs, lost: LossCounter) -> std::io::Result<Self> {
        let log = outputs.log.as_ref().map(|log| log.lines.clone());
        let worker = Worker::start(QUEUE, lost, move |batch| outputs.emit_batch(batch))?;
        Ok(Self { worker, log })
    }

    /// Queues the work of making one record. `bytes` is the memory that it holds meanwhile.
    pub fn submit(&self, bytes: usize, make: impl FnOnce() -> Record + Send + 'static) {
        let make = Box::new(make);
        self.worker.push(PendingRecord { bytes, make });
    }

    /// Writes the records to this log from now on, in the format that they had.
    pub fn switch_log(&self, log: LogDestination) {
        if let Some(lines) = &self.log {
            log.take_over(lines);
        }
    }

    /// Counts a call of which no record can be made.
    pub fn count_lost(&self) {
        self.worker.count_lost(1);
    }

    /// Waits until every record so far is written, or until the deadline. The rest count as lost.
    pub fn finish(&self, deadline: Instant) {
        self.worker.flush(deadline);
        if let Some(log) = &self.log {
            log.flush(deadline);
        }
    }
}

impl RecordOutputs {
    /// A record is done only once its line has left the log's buffer, since from there on the log
    /// counts its own losses.
    fn emit_batch(&mut self, batch: &mut Batch<'_, PendingRecord>) {
        let mut buffered = 0;
        while let Some(pending) = batch.next() {
            match catch_unwind(AssertUnwindSafe(|| self.emit((pending.make)()))) {
                Ok(()) => buffered += 1,
                Err(_) => batch.lost(1),
            }
            if self.log.as_ref().is_none_or(LogWriter::is_sent) {
                batch.done(buffered);
                buffered = 0;
            }
        }
        if let Some(log) = &mut self.log {
            log.send();
        }
        batch.done(buffered);
    }

    fn emit(&mut self, record: Record) {
        self.metrics.count(&record);
        if let Some(log) = &mut self.log {
            log.add(&record);
        }
        for listener in &mut self.listeners {
            listener(&record);
        }
        let Some(queue) = &self.spans else {
            return;
        };
        let is_slow = record.timing.total_ms >= millis(self.slow)
            || record.notes.contains(&Note::NearDeadline);
        let went_badly = matches!(record.outcome, Outcome::Failed | Outcome::Denied);
        if record.trace.sampled || is_slow || went_badly {
            queue.add(spans::of_call(record, is_slow).into_iter().flatten());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;
    use std::sync::mpsc::channel;

    use opentelemetry_sdk::Resource;

    use super::*;

    /// One call is done, one is stuck with another behind it, and a fourth is still queued.
    fn lost_at_the_deadline(log: Option<LogWriter>) -> u64 {
        let resource = Resource::builder_empty().build();
        let outputs = RecordOutputs {
            log,
            spans: None,
            metrics: Metrics::new(true, None, resource, &Arc::default())
                .unwrap()
                .into(),
            slow: Duration::from_secs(1),
            listeners: Vec::new(),
        };
        let lost = LossCounter::default();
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
        let log = LogDestination::append_to(file.path(), None).unwrap();
        assert_eq!(lost_at_the_deadline(log.start(Arc::default()).ok()), 4);
    }
}
