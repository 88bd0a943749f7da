//! Exporting what a log holds. No call waits for it, so it can wait for the collector.

use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use anyhow::{Result, ensure};

use super::computed_trace::{ComputedSpan, as_trace};
use super::otlp::SpanQueue;
use super::spans;
use crate::record::{Record, TraceContext};
use crate::util::text::counted;
use crate::util::worker::LossCounter;

/// An exporter that waits while its queue is full, and fails once a span is lost.
pub struct PatientExporter {
    pub(super) queue: SpanQueue,
    pub(super) lost: LossCounter,
}

impl PatientExporter {
    pub fn trace(
        &self,
        start: SystemTime,
        root: ComputedSpan,
        children: Vec<ComputedSpan>,
    ) -> Result<()> {
        self.queue
            .add_when_there_is_room(as_trace(start, root, children).1);
        self.ensure_none_lost()
    }

    /// Sends a proxy's record as the proxy would have, in the trace that it names.
    pub fn call(&self, mut record: Record) -> Result<()> {
        record.trace = TraceContext::under(None);
        record.trace.id = u128::from_str_radix(&record.trace_id, 16).unwrap_or(record.trace.id);
        self.queue
            .add_when_there_is_room(spans::of_call(record, false).into_iter().flatten());
        self.ensure_none_lost()
    }

    /// Waits until the collector has taken everything.
    pub fn finish(&self) -> Result<()> {
        self.queue.wait_until_sent();
        self.ensure_none_lost()
    }

    fn ensure_none_lost(&self) -> Result<()> {
        let lost = self.lost.load(Relaxed);
        ensure!(
            lost == 0,
            "the collector did not take {}; see that it runs at OTEL_EXPORTER_OTLP_ENDPOINT, and export again",
            counted(lost, "span")
        );
        Ok(())
    }
}
