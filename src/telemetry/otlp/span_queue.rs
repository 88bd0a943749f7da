//! The SDK's batch processor, with what it lacks: a count of lost spans, limits in bytes, and a
//! queue that takes memory only while the collector lags.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::{Duration, Instant};

use opentelemetry::trace::Status;
use opentelemetry::{Array, Value};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Span, SpanData, SpanExporter, SpanProcessor,
};
use tokio_util::sync::CancellationToken;

use super::collector::Collector;
use crate::telemetry::Environment;
use crate::util::sync::lock;

/// Calls with long messages would otherwise fill memory.
const MAX_QUEUED_BYTES: usize = 10 << 20;
/// The SDK allocates its whole queue at once, and more spans than this never fit those bytes.
const MAX_BATCH: u64 = 65_536;
/// With one more span, this stays within the 1 MiB that nginx takes by default.
const MAX_REQUEST_BYTES: usize = 768 << 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct CountingProcessor {
    batches: Arc<BatchSpanProcessor>,
    capacity: usize,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct CountingExporter {
    exporter: opentelemetry_otlp::SpanExporter,
    collector: Collector,
    batches: Weak<BatchSpanProcessor>,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    backlog: Mutex<Backlog>,
    /// Also the size of the SDK's queue.
    batch_size: usize,
    handed_on: Condvar,
    lost: Arc<AtomicU64>,
    finishing: CancellationToken,
}

#[derive(Debug, Default)]
struct Backlog {
    /// Those that the SDK's queue has no room for yet.
    overflow: VecDeque<SpanData>,
    /// Here and in the SDK's queue.
    queued: usize,
    queued_bytes: usize,
    exporting: usize,
}

impl CountingProcessor {
    pub(super) fn start(
        exporter: opentelemetry_otlp::SpanExporter,
        collector: Collector,
        lost: Arc<AtomicU64>,
        environment: &mut Environment,
    ) -> Self {
        let mut number = |name| environment.number(name);
        let delay = number("OTEL_BSP_SCHEDULE_DELAY").unwrap_or(1000);
        let capacity = number("OTEL_BSP_MAX_QUEUE_SIZE").unwrap_or(16_384);
        let batch_size = number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE").unwrap_or(512);
        let batch_size = batch_size.min(capacity).min(MAX_BATCH) as usize;
        let config = BatchConfigBuilder::default()
            .with_scheduled_delay(Duration::from_millis(delay))
            .with_max_queue_size(batch_size)
            .with_max_export_batch_size(batch_size)
            .build();
        let shared = Arc::new(Shared {
            backlog: Mutex::default(),
            batch_size,
            handed_on: Condvar::new(),
            lost,
            finishing: CancellationToken::new(),
        });
        let batches = Arc::new_cyclic(|batches| {
            let exporter = CountingExporter {
                exporter,
                collector,
                batches: batches.clone(),
                shared: shared.clone(),
            };
            BatchSpanProcessor::new(exporter, config)
        });
        Self {
            batches,
            capacity: capacity as usize,
            shared,
        }
    }

    /// Takes all or none.
    pub fn add<const N: usize>(&self, spans: [Option<SpanData>; N]) {
        let count = spans.iter().flatten().count();
        let bytes: usize = spans.iter().flatten().map(encoded_size).sum();
        let mut backlog = lock(&self.shared.backlog);
        if backlog.queued + count > self.capacity || backlog.queued_bytes >= MAX_QUEUED_BYTES {
            self.shared.lost.fetch_add(count as u64, Relaxed);
            return;
        }
        backlog.queued += count;
        backlog.queued_bytes += bytes;
        backlog.overflow.extend(spans.into_iter().flatten());
        backlog.hand_on(&self.batches, self.shared.batch_size);
    }

    pub(super) fn finish(&self, deadline: Instant) {
        self.shared.finishing.cancel();
        let time_left = || deadline.saturating_duration_since(Instant::now());
        let backlog = lock(&self.shared.backlog);
        let overflows = |backlog: &mut Backlog| !backlog.overflow.is_empty();
        drop((self.shared.handed_on).wait_timeout_while(backlog, time_left(), overflows));
        // Its result says nothing of what got through.
        let _ = self.batches.shutdown_with_timeout(time_left());
        let backlog = lock(&self.shared.backlog);
        let unsent = backlog.queued + backlog.exporting;
        self.shared.lost.fetch_add(unsent as u64, Relaxed);
    }
}

impl Backlog {
    /// The SDK's queue would drop a span without telling, so it never gets one too many.
    fn hand_on(&mut self, batches: &BatchSpanProcessor, queue_size: usize) {
        while self.queued - self.overflow.len() < queue_size
            && let Some(span) = self.overflow.pop_front()
        {
            batches.on_end(span);
        }
        if self.overflow.is_empty() {
            self.overflow.shrink_to(2 * queue_size);
        }
    }
}

/// How the program's own `tracing` spans join those of calls.
impl SpanProcessor for CountingProcessor {
    fn on_start(&self, _: &mut Span, _: &opentelemetry::Context) {}

    fn on_end(&self, span: SpanData) {
        self.add([Some(span)]);
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.batches.force_flush()
    }

    /// Left to `finish`, since calls' spans outlive the tracer.
    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

impl SpanExporter for CountingExporter {
    async fn export(&self, mut batch: Vec<SpanData>) -> OTelSdkResult {
        while !batch.is_empty() {
            let (count, bytes) = first_request(batch.iter().map(encoded_size));
            let rest = batch.split_off(count);
            self.send(std::mem::replace(&mut batch, rest), bytes);
        }
        Ok(())
    }
}

impl CountingExporter {
    fn send(&self, spans: Vec<SpanData>, bytes: usize) {
        let count = spans.len();
        let mut backlog = lock(&self.shared.backlog);
        backlog.queued -= count;
        backlog.queued_bytes -= bytes;
        backlog.exporting = count;
        if let Some(batches) = self.batches.upgrade() {
            backlog.hand_on(&batches, self.shared.batch_size);
            self.shared.handed_on.notify_all();
        }
        drop(backlog);

        let result = self.collector.attempt(self.exporter.export(spans));
        let lost = match &result {
            Ok(rejected) => (count as u64).min(*rejected),
            Err(_) => count as u64,
        };
        lock(&self.shared.backlog).exporting = 0;
        self.shared.lost.fetch_add(lost, Relaxed);

        // The exporter forgets a pause that outlasts its timeout, and would send the next batch at once.
        if let Err(asked) = result {
            let pause = async { tokio::time::sleep(asked.min(LONGEST_PAUSE)).await };
            let pause = self.shared.finishing.run_until_cancelled(pause);
            self.collector.runtime.block_on(pause);
        }
    }
}

/// How many spans of these sizes go in one request, and their bytes.
fn first_request(sizes: impl Iterator<Item = usize>) -> (usize, usize) {
    let (mut count, mut bytes) = (0, 0);
    for size in sizes {
        (count, bytes) = (count + 1, bytes + size);
        if bytes >= MAX_REQUEST_BYTES {
            break;
        }
    }
    (count, bytes)
}

/// Slightly more than the span takes in a request.
fn encoded_size(span: &SpanData) -> usize {
    const IDS_AND_TIMES: usize = 80;
    const TAGS: usize = 12;
    let text_size = |value: &Value| match value {
        Value::String(text) => text.as_str().len(),
        Value::Array(Array::String(list)) => {
            list.iter().map(|text| TAGS + text.as_str().len()).sum()
        }
        _ => size_of::<f64>(),
    };
    let size_of_all = |pairs: &[opentelemetry::KeyValue]| -> usize {
        let sizes = pairs
            .iter()
            .map(|pair| TAGS + pair.key.as_str().len() + text_size(&pair.value));
        sizes.sum()
    };
    let attributes = size_of_all(&span.attributes);
    let events = span.events.iter();
    let events =
        events.map(|event| IDS_AND_TIMES + event.name.len() + size_of_all(&event.attributes));
    let status = match &span.status {
        Status::Error { description } => description.len(),
        _ => 0,
    };
    let state = span.span_context.trace_state().header().len();
    IDS_AND_TIMES + span.name.len() + status + state + attributes + events.sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_ends_with_the_span_that_fills_it() {
        let half = MAX_REQUEST_BYTES / 2;
        for (sizes, expected) in [
            (vec![1, 2, 3], (3, 6)),
            (vec![half, half, 1], (2, 2 * half)),
            (vec![4 * half, 1], (1, 4 * half)),
        ] {
            assert_eq!(first_request(sizes.into_iter()), expected);
        }
    }
}
