//! The debug lines that `-v` and `RUST_LOG` add to stderr.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::filter::{Directive, EnvFilter, FilterExt, filter_fn};
use tracing_subscriber::layer::Layer;
use tracing_subscriber::registry::LookupSpan;

use super::diagnostics::own_events;
use super::line_writer::LineWriter;
use crate::util::text::printable;

/// Which debug lines the user asked for.
pub struct Verbosity {
    level: LevelFilter,
    directives: Vec<Directive>,
    /// The parts of `RUST_LOG` that are no directive.
    pub unreadable: Vec<String>,
}

impl Verbosity {
    /// `flags` is how often `-v` was given.
    pub fn new(flags: u8, rust_log: &str) -> Self {
        let level = match flags {
            0 => LevelFilter::OFF,
            1 => LevelFilter::DEBUG,
            _ => LevelFilter::TRACE,
        };
        // `EnvFilter`'s own lenient parser complains straight to stderr, which may block.
        let (mut directives, mut unreadable) = (Vec::new(), Vec::new());
        let parts = rust_log.split(',').map(str::trim);
        for part in parts.filter(|part| !part.is_empty()) {
            match part.parse() {
                Ok(directive) => directives.push(directive),
                Err(_) => unreadable.push(part.to_owned()),
            }
        }
        Self {
            level,
            directives,
            unreadable,
        }
    }

    /// The layer that prints them, if any are wanted. It only adds lines, so no setting can hide a
    /// warning.
    pub fn layer<S>(&self, writer: LineWriter) -> Option<impl Layer<S> + use<S>>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        if self.level == LevelFilter::OFF && self.directives.is_empty() {
            return None;
        }
        let directives = self.directives.iter().cloned();
        let rust_log = directives.fold(EnvFilter::default(), EnvFilter::add_directive);
        let asked_for = FilterExt::<S>::or(rust_log, self.level);
        let filter = asked_for
            .and(own_events(Level::TRACE))
            .and(filter_fn(is_shown));
        let lines =
            tracing_subscriber::fmt::layer().with_writer(move || DebugLineWriter(writer.clone()));
        Some(lines.with_filter(filter))
    }
}

/// Whether this layer shows an event or a span. Events from `info` up are printed anyway. A span
/// with no fields is a step of a command, and names the lines within it.
fn is_shown(metadata: &Metadata<'_>) -> bool {
    if metadata.is_span() {
        metadata.fields().is_empty()
    } else {
        *metadata.level() > Level::INFO
    }
}

/// A writer that is given one whole event, and makes it printable, since it may quote a peer.
struct DebugLineWriter(LineWriter);

impl io::Write for DebugLineWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let line = format!("{}\n", printable(text.trim_end()));
        self.0.write(line.as_bytes());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
