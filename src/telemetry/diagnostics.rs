//! The program's own events and spans: to stderr, and to the collector if there is one.

use std::fmt::{self, Write};
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::line_writer::LineWriter;
use super::otlp::SpanQueue;
use super::verbose::Verbosity;
use crate::output::terminal::{RED, YELLOW};
use crate::output::{Style, style_of};
use crate::util::text::printable;

/// What a warning's line starts with. `attach` and `tail` find a proxy's warnings in its log by it.
pub const WARNING_LABEL: &str = "warning: ";

/// A filter for this crate's events. Libraries stay out at every level: their events could quote a
/// body or a token, or feed the exporter its own spans.
pub fn own_events(level: Level) -> Targets {
    Targets::new().with_target("webhook_tap", level)
}

/// Sets the process's `tracing` subscriber and panic hook. Returns the writer of stderr.
pub fn install(spans: Option<SpanQueue>, verbosity: &Verbosity) -> Result<LineWriter> {
    let stderr = std::io::stderr();
    let file = File::from(stderr.as_fd().try_clone_to_owned()?);
    let writer = LineWriter::start(file.into(), Duration::ZERO, Arc::default(), |_| {})?;
    let traces = spans.map(|processor| {
        let provider = SdkTracerProvider::builder()
            .with_sampler(Sampler::AlwaysOn)
            .with_span_processor(processor)
            .build();
        tracing_opentelemetry::layer()
            .with_tracer(provider.tracer_with_scope(super::spans::scope()))
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(own_events(Level::INFO))
    });
    let lines = StderrLayer {
        writer: writer.clone(),
        style: style_of(&stderr),
    };
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry()
            .with(traces)
            .with(lines.with_filter(own_events(Level::INFO)))
            .with(verbosity.layer(writer.clone())),
    )?;
    for part in &verbosity.unreadable {
        tracing::warn!("ignoring {part:?} in RUST_LOG; write it like webhook_tap=debug, or use -v");
    }
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    tracing::debug!("webhook-tap {} on {os}/{arch}", env!("CARGO_PKG_VERSION"));

    report_panics_to(writer.clone());
    Ok(writer)
}

/// Replaces the default panic hook, which writes to stderr itself and so may block, and whose
/// message may quote a body.
fn report_panics_to(stderr: LineWriter) {
    std::panic::set_hook(Box::new(move |panic| {
        let location = panic
            .location()
            .map(ToString::to_string)
            .unwrap_or_default();
        stderr.write(
            format!("error: a bug in webhook-tap panicked at {location}; please report it\n")
                .as_bytes(),
        );
        if std::thread::current().name() == Some("main") {
            stderr.wait_until_written(
                std::time::Instant::now() + std::time::Duration::from_millis(20),
            );
        }
    }));
}

/// The layer that prints events from `info` up, as plain sentences.
struct StderrLayer {
    writer: LineWriter,
    style: Style,
}

impl<S: Subscriber> Layer<S> for StderrLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = EventMessage(String::new());
        event.record(&mut message);
        let label = match *event.metadata().level() {
            Level::ERROR => self.style.paint(RED, "error: "),
            Level::WARN => self.style.paint(YELLOW, WARNING_LABEL),
            _ => String::new(),
        };
        let line = format!("{label}{}\n", printable(&message.0));
        self.writer.write(self.style.fit(line).as_bytes());
    }
}

/// The message of an event, without its other fields.
struct EventMessage(String);

impl Visit for EventMessage {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if field.name() == "message" {
            let _ = write!(self.0, "{value:?}");
        }
    }
}
