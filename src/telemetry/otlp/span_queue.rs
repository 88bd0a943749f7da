//! The one queue before the span exporter. It stands where the SDK's batch processor would, which
//! does not count what it drops, has no limit in bytes, and allocates its whole queue at once.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, io};

use opentelemetry::trace::Status;
use opentelemetry::{Array, KeyValue, Value};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{Span, SpanData, SpanExporter as _, SpanProcessor};
use tokio_util::sync::CancellationToken;

use super::collector::OtlpCollector;
use crate::telemetry::OtelVariables;
use crate::util::worker::{Batch, LossCounter, QueueItem, QueueSize, Worker, WorkerOptions};

/// The most that may be queued, since calls with long messages would otherwise fill memory.
const MAX_QUEUED_BYTES: usize = 10 << 20;
/// The size at which a request is full. With one more span, it stays within the 1 MiB that nginx
/// takes by default.
const MAX_REQUEST_BYTES: usize = 768 << 10;
/// The longest `Retry-After` that is obeyed.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// For how long a batch is sent again, where that is asked for, and the shortest pause in between.
const RETRY_FOR: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A deadline that stands for none. The queue always empties, since retries end.
const FOREVER: Duration = Duration::from_secs(86_400);

/// A handle to the thread that exports spans in batches.
#[derive(Clone)]
pub struct SpanQueue {
    worker: Worker<SpanData>,
    /// Ends a pause that the collector asked for.
    shutdown: CancellationToken,
    /// Whether a batch that failed is sent again.
    retries: Arc<AtomicBool>,
}

impl SpanQueue {
    /// Starts the thread, as the `OTEL_BSP_*` variables say.
    pub(super) fn start(
        exporter: SpanExporter,
        collector: OtlpCollector,
        lost: LossCounter,
        variables: &mut OtelVariables,
    ) -> io::Result<Self> {
        let mut number = |name| variables.number(name);
        let delay_ms = number("OTEL_BSP_SCHEDULE_DELAY").unwrap_or(1000);
        let capacity = number("OTEL_BSP_MAX_QUEUE_SIZE").unwrap_or(16_384);
        let batch_size = number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE").unwrap_or(512);
        let options = WorkerOptions {
            thread_name: "spans",
            capacity: QueueSize {
                count: capacity,
                bytes: MAX_QUEUED_BYTES,
            },
            batch: QueueSize {
                count: batch_size.min(capacity),
                bytes: MAX_REQUEST_BYTES,
            },
            delay: Duration::from_millis(delay_ms),
        };
        let shutdown = CancellationToken::new();
        let cancelled = shutdown.clone();
        let retries = Arc::<AtomicBool>::default();
        let is_retrying = retries.clone();
        let export = move |batch: &mut Batch<'_, SpanData>| {
            let pause = |length: Duration| {
                let pause = async { tokio::time::sleep(length.min(LONGEST_PAUSE)).await };
                collector
                    .runtime
                    .block_on(cancelled.run_until_cancelled(pause));
            };
            let spans: Vec<SpanData> = batch.collect();
            let (count, start) = (spans.len() as u64, Instant::now());
            while is_retrying.load(Relaxed) {
                match collector.attempt(exporter.export(spans.clone())) {
                    Ok(rejected) => return batch.done(count.saturating_sub(rejected)),
                    Err(retry_after) => pause(retry_after.clamp(RETRY_PAUSE, RETRY_FOR / 6)),
                }
                // After one batch is lost, the rest need not be waited for.
                is_retrying.store(start.elapsed() < RETRY_FOR, Relaxed);
            }
            match collector.attempt(exporter.export(spans)) {
                Ok(rejected) => batch.done(count.saturating_sub(rejected)),
                Err(retry_after) => {
                    batch.lost(count);
                    // The exporter forgets a pause that outlasts its timeout, and would send the
                    // next batch at once.
                    pause(retry_after);
                }
            }
        };
        let worker = Worker::start(options, lost, export)?;
        Ok(Self {
            worker,
            shutdown,
            retries,
        })
    }

    /// Queues all of these spans or none, so that no span is exported without its parent.
    pub fn add(&self, spans: impl IntoIterator<Item = SpanData>) {
        self.worker.push_all(spans);
    }

    pub(in crate::telemetry) fn retry_failed_batches(&self) {
        self.retries.store(true, Relaxed);
    }

    /// Like [`Self::add`], for the only thread that adds.
    pub(in crate::telemetry) fn add_when_there_is_room(
        &self,
        spans: impl IntoIterator<Item = SpanData>,
    ) {
        if self.worker.has_full_batch() {
            self.wait_until_sent();
        }
        self.add(spans);
    }

    pub(in crate::telemetry) fn wait_until_sent(&self) {
        self.worker.wait_until_idle(Instant::now() + FOREVER);
    }

    /// Exports what is queued. What is left at the deadline counts as lost.
    pub(super) fn finish(&self, deadline: Instant) {
        self.shutdown.cancel();
        self.worker.flush(deadline);
    }
}

impl fmt::Debug for SpanQueue {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("SpanQueue")
    }
}

/// This is how the program's own `tracing` spans join those of calls. Flushing is left to
/// [`SpanQueue::finish`], since the spans of calls outlive the tracer.
impl SpanProcessor for SpanQueue {
    fn on_start(&self, _: &mut Span, _: &opentelemetry::Context) {}

    fn on_end(&self, span: SpanData) {
        self.add([span]);
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

/// What protobuf takes for the IDs and times of a span or an event, at most.
const IDS_AND_TIMES: usize = 80;
/// What protobuf takes for the tags and lengths around a value, at most.
const TAGS: usize = 12;

impl QueueItem for SpanData {
    /// Slightly more than the span takes in a request.
    fn bytes(&self) -> usize {
        let status = match &self.status {
            Status::Error { description } => description.len(),
            _ => 0,
        };
        let state = self.span_context.trace_state().header().len();
        let mut size = IDS_AND_TIMES + self.name.len() + status + state;
        size += attributes_size(&self.attributes);
        for event in self.events.iter() {
            size += IDS_AND_TIMES + event.name.len() + attributes_size(&event.attributes);
        }
        size
    }
}

fn attributes_size(attributes: &[KeyValue]) -> usize {
    let size = |pair: &KeyValue| TAGS + pair.key.as_str().len() + value_size(&pair.value);
    attributes.iter().map(size).sum()
}

fn value_size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.as_str().len(),
        Value::Array(Array::String(list)) => {
            list.iter().map(|text| TAGS + text.as_str().len()).sum()
        }
        _ => size_of::<f64>(),
    }
}
