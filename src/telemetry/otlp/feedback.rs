//! What the collector said to one export. The exporter returns little more than "ok" or "failed",
//! so the rest is gathered from the transport and from the exporter's own events.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tonic_types::StatusExt;
use tracing::field::{Field, Visit};
use tracing::{Dispatch, Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::util::sync::lock;

/// What is known of how one export went.
#[derive(Debug, Default)]
pub struct ExportFeedback {
    /// Why the connection failed, or the HTTP status that refused the export.
    pub problem: Option<String>,
    pub grpc_code: Option<String>,
    /// The collector's own words, with a gRPC status or with rejected spans.
    pub message: String,
    pub rejected_spans: u64,
    /// The pause that `Retry-After` or gRPC's `RetryInfo` asks for.
    pub pause: Duration,
}

/// A subscriber for the exporter alone, whose events must not reach stderr: they can quote headers.
pub fn listener(feedback: Arc<Mutex<ExportFeedback>>) -> Dispatch {
    let exporter = Targets::new().with_target("opentelemetry-otlp", Level::DEBUG);
    let registry = tracing_subscriber::registry();
    registry.with(FeedbackLayer(feedback)).with(exporter).into()
}

/// The layer that reads the exporter's events into the feedback.
struct FeedbackLayer(Arc<Mutex<ExportFeedback>>);

impl<S: Subscriber> Layer<S> for FeedbackLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut *lock(&self.0));
    }
}

impl Visit for ExportFeedback {
    fn record_i64(&mut self, field: &Field, value: i64) {
        if field.name() == "rejected_spans" {
            self.rejected_spans = value.try_into().unwrap_or_default();
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "grpc_code" => self.grpc_code = Some(value.into()),
            "grpc_message" | "error_message" => self.message = value.into(),
            "grpc_details" => self.pause = retry_delay(value).unwrap_or_default(),
            _ => {}
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

/// The pause in a gRPC status's details, which the exporter gives as a list such as `[8, 14]`.
fn retry_delay(details: &str) -> Option<Duration> {
    let bytes: Vec<u8> = serde_json::from_str(details).ok()?;
    let status = tonic::Status::with_details(tonic::Code::Unavailable, "", bytes.into());
    status.get_details_retry_info()?.retry_delay
}
