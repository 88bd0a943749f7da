//! One set of instruments, read by Prometheus and by OTLP alike. Every label's values come from
//! a fixed list or from the flags, never from a caller.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::metrics::{Counter, Histogram, MeterProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{PeriodicReader, SdkMeterProvider};

use super::LossCounters;
use super::otlp::MetricPusher;
use crate::record::{Phase, Record};
use crate::util::sync::lock;

/// The buckets of a call's duration.
const SECONDS: [f64; 16] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0,
    30.0,
];
/// The buckets of the share of its timeout that a call used.
const RATIOS: [f64; 9] = [0.01, 0.05, 0.1, 0.25, 0.5, 0.65, 0.8, 0.9, 1.0];

/// A function that says when a certificate in use expires.
type ReadExpiry = Box<dyn Fn() -> Option<Timestamp> + Send>;

/// The proxy's instruments.
pub struct Metrics {
    provider: SdkMeterProvider,
    registry: prometheus::Registry,
    /// Whether anything scrapes or exports them. If not, nothing is counted.
    is_read: bool,
    calls: Counter<u64>,
    duration: Histogram<f64>,
    budget_used: Histogram<f64>,
    empty_connections: Counter<u64>,
    certificates: Arc<Mutex<Vec<(&'static str, ReadExpiry)>>>,
}

impl Metrics {
    pub(super) fn new(
        scraped: bool,
        pusher: Option<MetricPusher>,
        resource: Resource,
        losses: &Arc<LossCounters>,
    ) -> Result<Self> {
        let registry = prometheus::Registry::new();
        let is_read = scraped || pusher.is_some();
        let provider = meter_provider(scraped, &registry, pusher, resource)?;
        let meter = provider.meter("webhook-tap");

        let losses = losses.clone();
        meter
            .u64_observable_counter("webhook_tap_dropped_total")
            .with_description("Telemetry that was lost rather than hold up a call.")
            .with_unit("{item}")
            .with_callback(move |out| {
                for (what, count) in losses.counts() {
                    out.observe(count, &[KeyValue::new("what", what)]);
                }
            })
            .build();
        let certificates = Arc::<Mutex<Vec<(&'static str, ReadExpiry)>>>::default();
        let watched = certificates.clone();
        meter
            .i64_observable_gauge("webhook_tap_certificate_expiry_timestamp_seconds")
            .with_description("When each certificate in use expires.")
            .with_unit("s")
            .with_callback(move |out| {
                for (which, expiry) in lock(&watched).iter() {
                    if let Some(time) = expiry() {
                        out.observe(time.as_second(), &[KeyValue::new("certificate", *which)]);
                    }
                }
            })
            .build();
        let empty_connections = meter
            .u64_counter("webhook_tap_empty_connections_total")
            .with_description("Connections that closed without a request. They are no failure.")
            .with_unit("{connection}")
            .build();
        empty_connections.add(0, &[]);
        Ok(Self {
            calls: meter
                .u64_counter("webhook_tap_calls_total")
                .with_description("Calls, by how they ended.")
                .with_unit("{call}")
                .build(),
            duration: meter
                .f64_histogram("webhook_tap_call_duration_seconds")
                .with_description("Time from a request's arrival to the end of its answer.")
                .with_unit("s")
                .with_boundaries(SECONDS.to_vec())
                .build(),
            budget_used: meter
                .f64_histogram("webhook_tap_budget_used_ratio")
                .with_description("The share of its timeout that a call used.")
                .with_unit("1")
                .with_boundaries(RATIOS.to_vec())
                .build(),
            provider,
            registry,
            is_read,
            empty_connections,
            certificates,
        })
    }

    pub(super) fn count(&self, record: &Record) {
        if !self.is_read {
            return;
        }
        let labels = [
            KeyValue::new("webhook", record.webhook.clone().unwrap_or_default()),
            KeyValue::new("outcome", record.outcome.as_str()),
            KeyValue::new("cause", record.cause.map_or("", |cause| cause.as_str())),
            KeyValue::new("effect", record.effect.as_str()),
        ];
        self.calls.add(record.repeats.unwrap_or(1), &labels);
        // A failed handshake says nothing of how long the webhook takes.
        if record.phase != Some(Phase::Accept) {
            self.duration
                .record(record.timing.total_ms / 1e3, &labels[..2]);
        }
        if let Some(used) = record.budget_used() {
            self.budget_used.record(used, &labels[..1]);
        }
    }

    pub fn count_empty_connection(&self) {
        self.empty_connections.add(1, &[]);
    }

    /// Reports a certificate's expiry under the label `which`.
    pub fn watch_certificate(
        &self,
        which: &'static str,
        expiry: impl Fn() -> Option<Timestamp> + Send + 'static,
    ) {
        lock(&self.certificates).push((which, Box::new(expiry)));
    }

    /// The metrics in Prometheus' text format.
    pub fn render(&self) -> String {
        prometheus::TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .unwrap_or_default()
    }

    /// Pushes once more. Blocks while the collector does.
    pub(super) fn finish(&self) {
        let _ = self.provider.shutdown();
    }
}

/// A provider with a reader for `/metrics` if that is `scraped`, and one for OTLP if there is a pusher.
fn meter_provider(
    scraped: bool,
    registry: &prometheus::Registry,
    pusher: Option<MetricPusher>,
    resource: Resource,
) -> Result<SdkMeterProvider> {
    let mut builder = SdkMeterProvider::builder().with_resource(resource);
    if scraped {
        // The names below are complete, so that they are the same over both routes.
        let reader = opentelemetry_prometheus::exporter().with_registry(registry.clone());
        builder = builder.with_reader(
            reader
                .without_units()
                .without_counter_suffixes()
                .without_target_info()
                .scope_info_enabled(false)
                .build()?,
        );
    }
    if let Some(pusher) = pusher {
        let interval = pusher.interval;
        let reader = PeriodicReader::builder(pusher).with_interval(interval);
        builder = builder.with_reader(reader.build());
    }
    Ok(builder.build())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_distinct_paths_kinds_and_users_make_one_series() {
        let metrics = Metrics::new(
            true,
            None,
            Resource::builder_empty().build(),
            &Arc::default(),
        )
        .unwrap();
        let mut record = Record::default();
        for number in 0..1_000_000 {
            let name = Some(number.to_string());
            record.path = name.clone();
            record.request.kind = name.clone();
            record.request.user = name;
            metrics.count(&record);
        }
        let page = metrics.render();
        for name in [
            "webhook_tap_calls_total",
            "webhook_tap_call_duration_seconds_count",
        ] {
            let series: Vec<_> = page.lines().filter(|line| line.starts_with(name)).collect();
            assert!(
                matches!(series[..], [only] if only.ends_with(" 1000000")),
                "{page}"
            );
        }
    }
}
