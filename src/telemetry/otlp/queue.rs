//! Spans waiting for export. The SDK's batch processor cannot say what it lost, so this is ours.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use opentelemetry_proto::tonic::trace::v1 as proto;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{Span, SpanData, SpanProcessor};
use prost::Message;
use tokio::sync::Notify;

use super::health::Health;
use super::settings::number;
use super::traces::TraceExporter;
use crate::record::Record;
use crate::telemetry::protobuf::Fields;
use crate::telemetry::spans;
use crate::util::sync::lock;

/// Calls with long messages would otherwise fill memory.
const MAX_QUEUED_BYTES: usize = 10 << 20;
/// With one more call, this stays within the 1 MiB that nginx takes by default.
const MAX_BATCH_BYTES: usize = 768 << 10;

/// Spans wait encoded, which is their smallest form.
#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    spans: u64,
}

#[derive(Clone)]
pub struct SpanQueue(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    wake: Notify,
    drained: Condvar,
    capacity: u64,
    batch_size: u64,
    lost: Arc<AtomicU64>,
}

#[derive(Default)]
struct State {
    full: VecDeque<Batch>,
    open: Batch,
    queued_spans: u64,
    queued_bytes: usize,
    exporting: u64,
    finishing: bool,
}

impl State {
    fn close_batch(&mut self) {
        self.open.bytes.shrink_to_fit();
        self.full.push_back(std::mem::take(&mut self.open));
    }
}

impl SpanQueue {
    /// Must be called within the exporter's runtime.
    pub(super) fn start(
        exporter: TraceExporter,
        health: Arc<Health>,
        lost: Arc<AtomicU64>,
    ) -> Result<Self> {
        let delay = Duration::from_millis(number("OTEL_BSP_SCHEDULE_DELAY")?.unwrap_or(1000));
        let capacity = number("OTEL_BSP_MAX_QUEUE_SIZE")?.unwrap_or(16_384);
        let batch_size = number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE")?
            .unwrap_or(2048)
            .min(capacity);
        let shared = Arc::new(Shared {
            state: Mutex::default(),
            wake: Notify::new(),
            drained: Condvar::new(),
            capacity,
            batch_size,
            lost,
        });
        let queue = Self(shared.clone());
        tokio::spawn(async move {
            loop {
                let mut is_due = tokio::time::timeout(delay, shared.wake.notified())
                    .await
                    .is_err();
                while let Some(Batch { bytes, spans }) =
                    shared.next_batch(std::mem::take(&mut is_due))
                {
                    let mut rest = Duration::ZERO;
                    let response = health
                        .attempt(&exporter.settings, exporter.export(bytes, &mut rest))
                        .await;
                    let rejected =
                        response.map(|response| health.rejected(response.partial_success));
                    shared.settle(rejected.map_or(spans, |rejected| rejected.min(spans)));
                    shared.rest_for(rest).await;
                }
            }
        });
        Ok(queue)
    }

    pub fn add_call(&self, record: &Record) {
        self.add(|out| spans::write(record, out));
    }

    /// `write` returns how many spans it wrote.
    fn add(&self, write: impl FnOnce(&mut Vec<u8>) -> u64) {
        let mut state = lock(&self.0.state);
        let before = state.open.bytes.len();
        // Half a span would spoil its whole batch.
        let written = catch_unwind(AssertUnwindSafe(|| write(&mut state.open.bytes)));
        let fits = |spans: &u64| {
            state.queued_spans + spans <= self.0.capacity && state.queued_bytes < MAX_QUEUED_BYTES
        };
        let Some(spans) = written.as_ref().ok().copied().filter(fits) else {
            state.open.bytes.truncate(before);
            self.0.lost.fetch_add(written.unwrap_or(1), Relaxed);
            return;
        };
        state.open.spans += spans;
        state.queued_spans += spans;
        state.queued_bytes += state.open.bytes.len() - before;
        if state.open.spans >= self.0.batch_size || state.open.bytes.len() >= MAX_BATCH_BYTES {
            state.close_batch();
            self.0.wake.notify_one();
        }
    }

    pub(super) fn finish(&self, deadline: Instant) {
        let mut state = lock(&self.0.state);
        state.finishing = true;
        self.0.wake.notify_one();
        let timeout = deadline.saturating_duration_since(Instant::now());
        let waited = self.0.drained.wait_timeout_while(state, timeout, |state| {
            state.queued_spans + state.exporting > 0
        });
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        self.0
            .lost
            .fetch_add(state.queued_spans + state.exporting, Relaxed);
    }
}

impl Shared {
    fn next_batch(&self, is_due: bool) -> Option<Batch> {
        let mut state = lock(&self.state);
        if state.open.spans > 0 && (is_due || state.finishing) {
            state.close_batch();
        }
        let batch = state.full.pop_front()?;
        state.queued_spans -= batch.spans;
        state.queued_bytes -= batch.bytes.len();
        state.exporting = batch.spans;
        Some(batch)
    }

    async fn rest_for(&self, pause: Duration) {
        let until = Instant::now() + pause;
        while Instant::now() < until && !lock(&self.state).finishing {
            let _ = tokio::time::timeout_at(until.into(), self.wake.notified()).await;
        }
    }

    fn settle(&self, lost: u64) {
        let mut state = lock(&self.state);
        state.exporting = 0;
        self.lost.fetch_add(lost, Relaxed);
        self.drained.notify_all();
    }
}

/// How the program's own `tracing` spans join the queue.
impl SpanProcessor for SpanQueue {
    fn on_start(&self, _: &mut Span, _: &opentelemetry::Context) {}

    fn on_end(&self, span: SpanData) {
        self.add(|out| {
            out.bytes(spans::SPAN, proto::Span::from(span).encode_to_vec());
            1
        });
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }
}

impl std::fmt::Debug for SpanQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SpanQueue")
    }
}
