//! Export over OTLP, by the OpenTelemetry SDK and its exporter, on a runtime of its own.

mod collector;
mod feedback;
mod resource;
mod settings;
mod span_queue;
mod transport;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use opentelemetry_otlp::{MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::SpanExporter as _;

use super::{LossCounters, Metrics, OtelVariables};
use crate::util::worker::LossCounter;
use collector::{CollectorHealth, OtlpCollector};
#[cfg(any(test, fuzzing))]
pub use settings::parse_headers;
use settings::{ExportSettings, OtlpSignal};
pub use span_queue::SpanQueue;
use transport::{over_grpc, over_http};

/// The advice for an exporter that cannot be built.
const CANNOT_SET_UP: &str = "check the OTEL_EXPORTER_OTLP_* variables";

/// The exporter of each signal that is switched on.
pub struct OtlpExporters {
    pub resource: Resource,
    pub spans: Option<SpanQueue>,
    pub metrics: Option<MetricPusher>,
}

fn span_exporter(settings: &ExportSettings) -> Result<SpanExporter> {
    let builder = SpanExporter::builder();
    let built = if settings.grpc {
        over_grpc(builder.with_tonic(), settings)?.build()
    } else {
        over_http(builder.with_http(), settings)?.build()
    };
    built.context(CANNOT_SET_UP)
}

fn metric_exporter(settings: &ExportSettings) -> Result<MetricExporter> {
    let builder = MetricExporter::builder();
    let built = if settings.grpc {
        over_grpc(builder.with_tonic(), settings)?.build()
    } else {
        over_http(builder.with_http(), settings)?.build()
    };
    built.context(CANNOT_SET_UP)
}

/// Turns an export that cannot be made as asked into a warning. It is then off, since to go on
/// unverified, or elsewhere, would be worse.
fn unless_failed<T>(
    result: Result<T>,
    signal: OtlpSignal,
    variables: &mut OtelVariables,
) -> Option<T> {
    let warn = |error| variables.warn(format!("not exporting {}: {error:#}", signal.name()));
    result.map_err(warn).ok()
}

impl OtlpExporters {
    pub fn from_env(variables: &mut OtelVariables, losses: &LossCounters) -> Result<Self> {
        let [traces, metrics] = [OtlpSignal::Traces, OtlpSignal::Metrics].map(|signal| {
            let settings = ExportSettings::from_env(signal, variables);
            unless_failed(settings, signal, variables).flatten()
        });
        let mut exporters = Self {
            resource: resource::from_env(variables),
            spans: None,
            metrics: None,
        };
        if traces.is_none() && metrics.is_none() {
            return Ok(exporters);
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let _context = handle.enter();
        let health = Arc::<Mutex<CollectorHealth>>::default();
        if let Some(settings) = traces
            && let Some(mut exporter) =
                unless_failed(span_exporter(&settings), OtlpSignal::Traces, variables)
        {
            exporter.set_resource(&exporters.resource);
            let collector = OtlpCollector::new(settings, health.clone());
            let lost = losses.spans.clone();
            exporters.spans = Some(SpanQueue::start(exporter, collector, lost, variables)?);
        }
        exporters.metrics = metrics.and_then(|settings| {
            let interval = variables.number("OTEL_METRIC_EXPORT_INTERVAL");
            Some(MetricPusher {
                exporter: unless_failed(
                    metric_exporter(&settings),
                    OtlpSignal::Metrics,
                    variables,
                )?,
                collector: OtlpCollector::new(settings, health),
                lost: losses.metric_exports.clone(),
                interval: Duration::from_millis(interval.unwrap_or(60_000)),
            })
        });
        std::thread::Builder::new()
            .name("otlp".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(exporters)
    }

    /// Exports what is left, and gives up at the deadline.
    pub fn finish(&self, deadline: Instant, metrics: Arc<Metrics>) {
        let (done, pushed) = mpsc::channel::<()>();
        // The last push of metrics has no deadline of its own, so it gets a thread.
        let _ = std::thread::Builder::new().spawn(move || {
            metrics.finish();
            let _ = done.send(());
        });
        if let Some(spans) = &self.spans {
            spans.finish(deadline);
        }
        let _ = pushed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

/// The metric exporter, with a count of the exports that failed.
pub struct MetricPusher {
    exporter: MetricExporter,
    collector: OtlpCollector,
    lost: LossCounter,
    pub interval: Duration,
}

impl PushMetricExporter for MetricPusher {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let export = self.exporter.export(metrics);
        if self.collector.attempt(export).is_err() {
            self.lost.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        Ok(())
    }

    fn temporality(&self) -> Temporality {
        self.exporter.temporality()
    }
}
