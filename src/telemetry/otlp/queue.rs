//! Spans waiting for export. The SDK's batch processor cannot say what it lost, so this is ours.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{Span, SpanData, SpanExporter, SpanProcessor};
use tokio::sync::Notify;

use super::health::Health;
use super::settings::{Settings, number};
use crate::record::Record;
use crate::sync::lock;
use crate::telemetry::spans;

/// Calls with long messages would otherwise fill memory, or pass gRPC's 4 MiB for a message.
const MAX_QUEUED_TEXT: usize = 8 << 20;
const MAX_BATCH_TEXT: usize = 1 << 20;

/// A call waits as its record, which is smaller than its spans.
enum Item {
    Call(Box<Record>),
    Own(Box<SpanData>),
}

#[derive(Clone, Copy, Default)]
struct Weight {
    spans: u64,
    text: usize,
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
    items: VecDeque<(Item, Weight)>,
    queued: Weight,
    exporting: u64,
    finishing: bool,
}

impl SpanQueue {
    /// Must be called within the exporter's runtime.
    pub(super) fn start(
        exporter: impl SpanExporter + 'static,
        settings: Settings,
        health: Arc<Health>,
        lost: Arc<AtomicU64>,
    ) -> Result<Self> {
        let delay = Duration::from_millis(number("OTEL_BSP_SCHEDULE_DELAY")?.unwrap_or(1000));
        let capacity = number("OTEL_BSP_MAX_QUEUE_SIZE")?.unwrap_or(16_384);
        let batch_size = number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE")?.unwrap_or(512).min(capacity);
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
                let is_due = tokio::time::timeout(delay, shared.wake.notified()).await.is_err();
                while let Some(batch) = shared.next_batch(is_due) {
                    let exported = health.attempt(&settings, exporter.export(batch)).await;
                    shared.settle(exported);
                }
            }
        });
        Ok(queue)
    }

    pub fn add_call(&self, record: Record) {
        let response = &record.response;
        let texts =
            response.message.iter().chain(&response.warnings).chain(response.patch.iter().map(|step| &step.path));
        let weight = Weight { spans: spans::count(&record), text: texts.map(|text| text.len() + 48).sum() };
        self.add(Item::Call(Box::new(record)), weight);
    }

    fn add(&self, item: Item, weight: Weight) {
        let mut state = lock(&self.0.state);
        if state.queued.spans + weight.spans > self.0.capacity || state.queued.text > MAX_QUEUED_TEXT {
            self.0.lost.fetch_add(weight.spans, Relaxed);
            return;
        }
        state.items.push_back((item, weight));
        state.queued = Weight { spans: state.queued.spans + weight.spans, text: state.queued.text + weight.text };
        if self.0.fills_batch(state.queued) {
            self.0.wake.notify_one();
        }
    }

    pub(super) fn finish(&self, deadline: Instant) {
        let mut state = lock(&self.0.state);
        state.finishing = true;
        self.0.wake.notify_one();
        let patience = deadline.saturating_duration_since(Instant::now());
        let waited =
            self.0.drained.wait_timeout_while(state, patience, |state| state.queued.spans + state.exporting > 0);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        self.0.lost.fetch_add(state.queued.spans + state.exporting, Relaxed);
    }
}

impl Shared {
    fn fills_batch(&self, weight: Weight) -> bool {
        weight.spans >= self.batch_size || weight.text >= MAX_BATCH_TEXT
    }

    fn next_batch(&self, is_due: bool) -> Option<Vec<SpanData>> {
        let mut state = lock(&self.state);
        if state.items.is_empty() || !(is_due || state.finishing || self.fills_batch(state.queued)) {
            return None;
        }
        let (mut items, mut taken) = (Vec::new(), Weight::default());
        while !self.fills_batch(taken)
            && let Some((item, weight)) = state.items.pop_front()
        {
            items.push(item);
            taken = Weight { spans: taken.spans + weight.spans, text: taken.text + weight.text };
        }
        state.queued = Weight { spans: state.queued.spans - taken.spans, text: state.queued.text - taken.text };
        state.exporting = taken.spans;
        drop(state);

        let mut batch = Vec::with_capacity(taken.spans as usize);
        for item in items {
            match item {
                Item::Call(record) => spans::build(*record, &mut batch),
                Item::Own(span) => batch.push(*span),
            }
        }
        Some(batch)
    }

    fn settle(&self, exported: bool) {
        let mut state = lock(&self.state);
        let spans = std::mem::take(&mut state.exporting);
        if !exported {
            self.lost.fetch_add(spans, Relaxed);
        }
        self.drained.notify_all();
    }
}

/// How the program's own `tracing` spans join the queue.
impl SpanProcessor for SpanQueue {
    fn on_start(&self, _: &mut Span, _: &opentelemetry::Context) {}

    fn on_end(&self, span: SpanData) {
        self.add(Item::Own(Box::new(span)), Weight { spans: 1, text: 0 });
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
