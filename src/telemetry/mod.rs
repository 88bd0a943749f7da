//! The log, spans and metrics, each made from the record. Nothing here holds up a call: every
//! queue has a bound and a loss counter.

mod diagnostics;
#[path = "variables.rs"]
mod environment;
#[path = "computed_trace.rs"]
mod intervals;
mod line_writer;
mod log;
mod log_file;
mod metrics;
mod otlp;
mod recorder;
mod sampler;
mod spans;
mod verbose;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use crate::capture::{self, Capture};
use crate::record::Record;
use crate::util::worker::LossCounter;
use environment::{Environment, variable};
pub use intervals::Interval;
use line_writer::LineWriter;
pub use line_writer::style_of;
pub use log::{Format, Log, LogWriter};
pub use metrics::Metrics;
#[cfg(any(test, fuzzing))]
pub use otlp::parse_headers as otlp_headers;
pub use recorder::Recorder;
pub use sampler::Sampler;
pub use spans::Attributes;

/// With the time that ending the last call takes, this keeps exit within 10 s of it.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// What could not be written or exported.
#[derive(Default)]
pub struct Losses {
    records: LossCounter,
    log_lines: LossCounter,
    spans: LossCounter,
    metric_exports: LossCounter,
    captured_calls: LossCounter,
}

pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub sampler: Sampler,
    losses: Arc<Losses>,
    otlp: otlp::Exporters,
    stderr: LineWriter,
    recorders: Vec<Recorder>,
    logs: Vec<LineWriter>,
    capture: Option<Capture>,
}

/// Takes each finished record, after the log has.
pub type Listener = Box<dyn FnMut(&Record) + Send>;

impl Telemetry {
    /// Reads `RUST_LOG` and the `OTEL_*` variables, and takes over the process's diagnostics.
    /// Call it once. `verbose` is how often `-v` was given. `own_spans` exports the program's operations.
    pub fn start(serve_metrics: bool, own_spans: bool, verbose: u8) -> Result<Self> {
        let rust_log = variable("RUST_LOG").unwrap_or_default();
        let verbosity = verbose::Verbosity::new(verbose, &rust_log);
        Self::with(serve_metrics, |spans| {
            diagnostics::install(spans.filter(|_| own_spans), &verbosity)
        })
    }

    /// Leaves the process's diagnostics to the test harness.
    #[cfg(test)]
    pub fn silent() -> Result<Self> {
        Self::with(true, |_| {
            Ok(LineWriter::start(
                std::fs::File::create("/dev/null")?.into(),
                Arc::default(),
                |_| {},
            )?)
        })
    }

    fn with(
        serve_metrics: bool,
        diagnostics: impl FnOnce(Option<otlp::SpanQueue>) -> Result<LineWriter>,
    ) -> Result<Self> {
        let losses = Arc::<Losses>::default();
        let mut environment = Environment::default();
        let mut otlp = otlp::Exporters::from_env(&mut environment, &losses)?;
        let sampler = Sampler::from_env(&mut environment, otlp.spans.is_some());
        let metrics = Metrics::new(
            serve_metrics,
            otlp.metrics.take(),
            otlp.resource.clone(),
            &losses,
        )?;
        let stderr = diagnostics(otlp.spans.clone().filter(|_| !sampler.is_off()))?;
        environment.log_warnings();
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
        log: Option<Log>,
        slow: Duration,
        listeners: Vec<Listener>,
    ) -> Result<Recorder> {
        let outputs = recorder::RecordOutputs {
            log: log
                .map(|log| log.start(self.losses.log_lines.clone()))
                .transpose()?,
            spans: self.otlp.spans.clone().filter(|_| !self.sampler.is_off()),
            metrics: self.metrics.clone(),
            slow,
            listeners,
        };
        let recorder = Recorder::start(outputs, self.losses.records.clone())?;
        self.recorders.push(recorder.clone());
        Ok(recorder)
    }

    /// Queues one trace, and returns its ID unless export is off. It was asked for, so no ratio drops it.
    pub fn export(
        &self,
        start: SystemTime,
        root: Interval,
        children: Vec<Interval>,
    ) -> Option<String> {
        let queue = (self.otlp.spans.as_ref()).filter(|_| !self.sampler.is_off())?;
        let (trace_id, spans) = intervals::as_trace(start, root, children);
        spans.into_iter().for_each(|span| queue.add([span]));
        Some(trace_id.to_string())
    }

    /// A log for records that were made elsewhere.
    pub fn log(&mut self, log: Log) -> Result<LogWriter> {
        log.start(self.log_losses())
            .inspect(|writer| self.logs.push(writer.lines.clone()))
    }

    /// To the file that the options name, or else to whoever connects to `port`.
    pub fn capture(
        &mut self,
        options: &capture::Options,
        port: Option<u16>,
    ) -> Result<Option<Capture>> {
        let lost = self.losses.captured_calls.clone();
        self.capture = port.map_or_else(
            || options.open(lost.clone()),
            |port| options.serve(port, lost.clone()).map(Some),
        )?;
        Ok(self.capture.clone())
    }

    pub fn log_losses(&self) -> LossCounter {
        self.losses.log_lines.clone()
    }

    /// Before another program writes to the same terminal.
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
        self.logs
            .iter()
            .for_each(|log| log.flush(start + FLUSH_TIMEOUT / 2));
        self.capture.iter().for_each(Capture::flush);
        self.otlp
            .finish(start + FLUSH_TIMEOUT, self.metrics.clone());
        for (what, count) in self
            .losses
            .counts()
            .into_iter()
            .filter(|(_, count)| *count > 0)
        {
            tracing::warn!("dropped {what}: {count}");
        }
        self.flush_diagnostics();
    }
}

impl Losses {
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
