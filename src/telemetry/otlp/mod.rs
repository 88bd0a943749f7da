//! Export over OTLP, on a thread and a runtime of its own.

mod health;
mod queue;
mod settings;
mod traces;
mod transport;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::TryFutureExt;
use opentelemetry::KeyValue;
use opentelemetry_otlp::{
    MetricExporter, Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use tokio::runtime::Handle;

use super::{Losses, Metrics, variable};
use health::Health;
pub use queue::SpanQueue;
use settings::{Settings, Signal};
use traces::TraceExporter;
use transport::Transport;

const USER_AGENT: &str = concat!("webhook-tap/", env!("CARGO_PKG_VERSION"));

pub struct Exporters {
    pub resource: Resource,
    pub spans: Option<SpanQueue>,
    pub metrics: Option<MetricPusher>,
}

fn metric_exporter(settings: &Settings) -> Result<MetricExporter> {
    let builder = MetricExporter::builder();
    match Transport::to(settings)? {
        Transport::Grpc(channel) => builder
            .with_tonic()
            .with_protocol(Protocol::Grpc)
            .with_channel(channel)
            .build(),
        Transport::Http(client) => {
            let builder = builder.with_http().with_protocol(Protocol::HttpBinary);
            builder
                .with_endpoint(settings.url.to_string())
                .with_http_client(*client)
                .build()
        }
    }
    .context("cannot set up OTLP export; check the OTEL_EXPORTER_OTLP_* variables")
}

impl Exporters {
    pub fn from_env(losses: &Losses) -> Result<Self> {
        let (traces, metrics) = (
            Settings::from_env(Signal::Traces)?,
            Settings::from_env(Signal::Metrics)?,
        );
        let mut exporters = Self {
            resource: resource(),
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
        let health = Arc::<Health>::default();
        if let Some(settings) = traces {
            let exporter = TraceExporter::new(settings, &exporters.resource)?;
            exporters.spans = Some(SpanQueue::start(
                exporter,
                health.clone(),
                losses.spans.clone(),
            )?);
        }
        if let Some(settings) = metrics {
            let exporter = metric_exporter(&settings)?;
            let lost = losses.metric_exports.clone();
            exporters.metrics = Some(MetricPusher {
                exporter,
                settings,
                runtime: handle.clone(),
                health,
                lost,
            });
        }
        std::thread::Builder::new()
            .name("otlp".into())
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(exporters)
    }

    pub fn finish(&self, deadline: Instant, metrics: Arc<Metrics>) {
        let (done, pushed) = mpsc::channel::<()>();
        let _ = std::thread::Builder::new().spawn(move || (metrics.finish(), drop(done)));
        self.spans.iter().for_each(|spans| spans.finish(deadline));
        let _ = pushed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

fn resource() -> Resource {
    let builder = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let attributes = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
    let is_named = attributes.split(',').any(|pair| {
        pair.split('=')
            .next()
            .is_some_and(|key| key.trim() == "service.name")
    });
    match variable("OTEL_SERVICE_NAME") {
        None if is_named => builder.build(),
        name => builder
            .with_service_name(name.unwrap_or("webhook-tap".into()))
            .build(),
    }
}

/// Lets the SDK's reader, a plain thread, use an exporter that needs a runtime.
pub struct MetricPusher {
    exporter: MetricExporter,
    settings: Settings,
    runtime: Handle,
    health: Arc<Health>,
    lost: Arc<AtomicU64>,
}

impl PushMetricExporter for MetricPusher {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let export = self
            .exporter
            .export(metrics)
            .map_err(|error| error.to_string());
        if self
            .runtime
            .block_on(self.health.attempt(&self.settings, export))
            .is_none()
        {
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
