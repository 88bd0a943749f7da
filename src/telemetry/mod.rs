//! The log, spans and metrics, each made from the record. Nothing here holds up a call: every
//! queue has a bound and a loss counter.

mod computed_trace;
mod diagnostics;
mod line_writer;
mod log;
mod log_file;
mod metrics;
mod otlp;
mod patient_exporter;
mod recorder;
mod sampler;
mod spans;
mod variables;
mod verbose;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use crate::capture::{self, CaptureWriter};
use crate::record::Record;
use crate::util::worker::LossCounter;
pub use computed_trace::ComputedSpan;
pub use diagnostics::WARNING_LABEL;
use line_writer::LineWriter;
use variables::{OtelVariables, variable};

pub use log::{LogDestination, LogWriter};
pub use metrics::Metrics;
#[cfg(any(test, fuzzing))]
pub use otlp::parse_headers as otlp_headers;
pub use patient_exporter::PatientExporter;
pub use recorder::Recorder;
pub use sampler::Sampler;
pub use spans::SpanAttributes;

/// The time for flushing everything at exit. With the time that ending the last call takes, this
/// keeps exit within 10 s of it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// How much of each kind of telemetry could not be written or exported.
#[derive(Default)]
pub struct LossCounters {
    records: LossCounter,
    log_lines: LossCounter,
    spans: LossCounter,
    metric_exports: LossCounter,
    captured_calls: LossCounter,
}

/// The process's outputs: its diagnostics, logs, spans, metrics and capture. It flushes them at
/// exit.
pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub sampler: Sampler,
    losses: Arc<LossCounters>,
    otlp: otlp::OtlpExporters,
    stderr: LineWriter,
    recorders: Vec<Recorder>,
    logs: Vec<LineWriter>,
    capture: Option<CaptureWriter>,
}

/// A function that is given each finished record, after the log.
pub type RecordListener = Box<dyn FnMut(&Record) + Send>;

impl Telemetry {
    /// Reads `RUST_LOG` and the `OTEL_*` variables, and takes over the process's diagnostics. Call
    /// it once. `verbose` is how often `-v` was given. `own_spans` exports the program's
    /// operations.
    pub fn start(serve_metrics: bool, own_spans: bool, verbose: u8) -> Result<Self> {
        let rust_log = variable("RUST_LOG").unwrap_or_default();
        let verbosity = verbose::Verbosity::new(verbose, &rust_log);
        Self::with(serve_metrics, |spans| {
            let spans = if own_spans { spans } else { None };
            diagnostics::install(spans, &verbosity)
        })
    }

    /// Leaves the process's diagnostics to the test harness.
    #[cfg(test)]
    pub fn silent() -> Result<Self> {
        Self::with(true, |_| {
            Ok(LineWriter::start(
                std::fs::File::create("/dev/null")?.into(),
                Duration::ZERO,
                Arc::default(),
                |_| {},
            )?)
        })
    }

    fn with(
        serve_metrics: bool,
        diagnostics: impl FnOnce(Option<otlp::SpanQueue>) -> Result<LineWriter>,
    ) -> Result<Self> {
        let losses = Arc::<LossCounters>::default();
        let mut variables = OtelVariables::default();
        let mut otlp = otlp::OtlpExporters::from_env(&mut variables, &losses)?;
        let sampler = Sampler::from_env(&mut variables, otlp.spans.is_some());
        let metrics = Metrics::new(
            serve_metrics,
            otlp.metrics.take(),
            otlp.resource.clone(),
            &losses,
        )?;
        if sampler.is_off() {
            otlp.spans = None;
        }
        let stderr = diagnostics(otlp.spans.clone())?;
        variables.log_warnings();
        Ok(Self {
            metrics: Arc::new(metrics),
            sampler,
            losses,
            otlp,
            stderr,
            recorders: Vec::new(),
            logs: Vec::new(),
            capture: None,
        })
    }

    /// Starts the thread that turns finished calls into records, and hands those on.
    pub fn recorder(
        &mut self,
        log: Option<LogDestination>,
        slow: Duration,
        listeners: Vec<RecordListener>,
    ) -> Result<Recorder> {
        let outputs = recorder::RecordOutputs {
            log: log
                .map(|log| log.start(self.losses.log_lines.clone()))
                .transpose()?,
            spans: self.otlp.spans.clone(),
            metrics: self.metrics.clone(),
            slow,
            listeners,
        };
        let recorder = Recorder::start(outputs, self.losses.records.clone())?;
        self.recorders.push(recorder.clone());
        Ok(recorder)
    }

    /// Queues one trace, and returns its ID unless export is off. It was asked for, so no ratio
    /// drops it.
    pub fn export(
        &self,
        start: SystemTime,
        root: ComputedSpan,
        children: Vec<ComputedSpan>,
    ) -> Option<String> {
        let queue = self.otlp.spans.as_ref()?;
        let (trace_id, spans) = computed_trace::as_trace(start, root, children);
        queue.add(spans);
        Some(trace_id.to_string())
    }

    /// An exporter that loses nothing, unless export is off.
    pub fn patient_exporter(&self) -> Option<PatientExporter> {
        let queue = self.otlp.spans.clone()?;
        queue.retry_failed_batches();
        Some(PatientExporter {
            queue,
            lost: self.losses.spans.clone(),
        })
    }

    /// Starts a log for records that were made elsewhere.
    pub fn log(&mut self, log: LogDestination) -> Result<LogWriter> {
        let writer = log.start(self.log_losses())?;
        self.logs.push(writer.lines.clone());
        Ok(writer)
    }

    /// Starts the capture: to whoever connects to `port`, or else to the file that the options
    /// name.
    pub fn capture(
        &mut self,
        options: &capture::CaptureOptions,
        port: Option<u16>,
    ) -> Result<Option<CaptureWriter>> {
        let lost = self.losses.captured_calls.clone();
        self.capture = match port {
            Some(port) => Some(options.serve(port, lost)?),
            None => options.open(lost)?,
        };
        Ok(self.capture.clone())
    }

    pub fn log_losses(&self) -> LossCounter {
        self.losses.log_lines.clone()
    }

    /// Waits for stderr to be written, before another program writes to the same terminal.
    pub fn flush_diagnostics(&self) {
        self.stderr
            .wait_until_written(Instant::now() + Duration::from_millis(500));
    }

    /// Writes and exports what is queued, and gives up on whatever is stuck.
    pub fn finish(self) {
        let start = Instant::now();
        for recorder in &self.recorders {
            recorder.finish(start + FLUSH_TIMEOUT / 2);
        }
        for log in &self.logs {
            log.flush(start + FLUSH_TIMEOUT / 2);
        }
        self.capture.iter().for_each(CaptureWriter::flush);
        self.otlp
            .finish(start + FLUSH_TIMEOUT, self.metrics.clone());
        for (what, count) in self.losses.counts() {
            if count > 0 {
                tracing::warn!("dropped {what}: {count}");
            }
        }
        self.flush_diagnostics();
    }
}

impl LossCounters {
    /// Each count, with its value of the metric's label `what`.
    fn counts(&self) -> [(&'static str, u64); 5] {
        [
            ("records", &self.records),
            ("log_lines", &self.log_lines),
            ("spans", &self.spans),
            ("metric_exports", &self.metric_exports),
            ("captured_calls", &self.captured_calls),
        ]
        .map(|(what, count)| (what, count.load(std::sync::atomic::Ordering::Relaxed)))
    }
}
