//! Call records as rows of a table, or as JSON lines.

use std::fmt::Write;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use anstream::stream::RawStream;
use anyhow::Result;
use unicode_width::UnicodeWidthStr;

use super::table::pad_or_cut;
use super::terminal::{BOLD, CYAN, Colour, DIM, GREEN, RED, Style, YELLOW, print, style_of};
use crate::record::{Effect, Outcome, Record};
use crate::util::text::{printable, some_of};
use crate::util::units::show_millis;

/// The columns that a row takes before its object.
const OBJECT_COLUMN: usize = 72;
/// What comes before each further line of a row, so that it starts under the outcome.
const INDENT: &str = "              ";

/// The value of `--output` for a command that prints a stream of records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordFormat {
    Table,
    Json,
}

/// The style of the table if records go to this stream as one, and `None` if they go as JSON
/// lines. Unless a format is asked for, only a terminal gets a table.
pub fn table_style(
    format: Option<RecordFormat>,
    stream: &(impl RawStream + IsTerminal + AsFd),
) -> Option<Style> {
    match format {
        Some(RecordFormat::Table) => Some(style_of(stream)),
        None if IsTerminal::is_terminal(stream) => Some(style_of(stream)),
        Some(RecordFormat::Json) | None => None,
    }
}

/// Prints records on stdout as they arrive.
pub struct RecordPrinter {
    table: Option<Style>,
    has_header: bool,
}

impl RecordPrinter {
    pub fn new(format: Option<RecordFormat>) -> Self {
        Self {
            table: table_style(format, &io::stdout()),
            has_header: false,
        }
    }

    /// Returns false if the reader has gone.
    pub async fn print(&mut self, records: &[Record]) -> Result<bool> {
        let mut text = Vec::new();
        for record in records {
            let Some(style) = self.table else {
                record.write_json(&mut text);
                continue;
            };
            if !self.has_header {
                text.extend(header(style).bytes());
                self.has_header = true;
            }
            text.extend(row(record, style).bytes());
        }
        print(text).await
    }
}

/// Whether a line is the header of the table, or starts one of its rows.
pub fn is_table_line(line: &str) -> bool {
    let line = anstream::adapter::strip_str(line).to_string();
    if line.starts_with("TIME (UTC)    OUTCOME") {
        return true;
    }
    let Some((time, rest)) = line.split_once("  ") else {
        return false;
    };
    let outcome = rest.split(' ').next().unwrap_or_default();
    time.parse::<jiff::civil::Time>().is_ok() && outcome.parse::<Outcome>().is_ok()
}

/// The table's first line.
pub fn header(style: Style) -> String {
    let titles = format!(
        "{:12}  {:9}  {:>8}  {:26}  {:7}  OBJECT",
        "TIME (UTC)", "OUTCOME", "TOOK", "WEBHOOK", "VERB"
    );
    style.paint(BOLD, &titles) + "\n"
}

/// One line for the call, then an indented line for each thing there is to say about it.
pub fn row(record: &Record, style: Style) -> String {
    let verb = record.request.operation.as_ref().or(record.method.as_ref());
    let webhook = record.webhook.as_ref().or(record.path.as_ref());
    let outcome = format!("{:9}", record.outcome);
    let mut row = format!(
        "{}  {}  {:>8}  {}  {}",
        style.paint(DIM, &record.time.strftime("%H:%M:%S%.3f").to_string()),
        style.paint(colour_of(record.outcome), &outcome),
        show_millis(record.timing.total_ms),
        pad_or_cut(webhook.map_or("-", String::as_str), 26),
        pad_or_cut(verb.map_or("-", String::as_str), 7),
    );
    let object = printable(&describe_request(record)).into_owned();
    let width = OBJECT_COLUMN + object.width();
    if style.width.is_none_or(|columns| width <= columns) {
        let _ = writeln!(row, "  {object}");
    } else {
        let _ = writeln!(row, "\n{INDENT}{object}");
    }
    write_details(&mut row, record, style);
    style.fit(row)
}

fn colour_of(outcome: Outcome) -> Colour {
    match outcome {
        Outcome::Allowed | Outcome::Converted => GREEN,
        Outcome::Patched => CYAN,
        Outcome::Denied => YELLOW,
        Outcome::Failed => RED,
        Outcome::Forwarded => DIM,
    }
}

fn write_details(row: &mut String, record: &Record, style: Style) {
    let mut line = |colour: Colour, label: &str, text: &str| {
        let label = style.paint(colour, label);
        let _ = writeln!(row, "{INDENT}{label} {}", printable(text));
    };
    if let Some(cause) = record.cause {
        let detail = record.detail.as_deref().unwrap_or(cause.meaning());
        line(RED, &format!("{cause}:"), detail);
    } else if let Some(detail) = &record.detail {
        line(DIM, "detail:", detail);
    }
    if let (Some(event), Some(pod)) = (&record.pod_event, &record.pod) {
        line(RED, "pod:", &format!("{pod}: {event}"));
    }
    if record.effect == Effect::FailedOpen {
        let meaning = "the apiserver went on without this webhook's check";
        line(RED, "failed open:", meaning);
    }
    if let Some(message) = &record.response.message
        && !matches!(record.outcome, Outcome::Allowed | Outcome::Patched)
    {
        line(colour_of(record.outcome), "message:", message);
    }
    for warning in &record.response.warnings {
        line(YELLOW, "warning:", warning);
    }
    if !record.response.patch.is_empty() {
        let patch = record.response.patch.iter();
        let steps: Vec<_> = patch
            .map(|step| format!("{} {}", step.op, step.path))
            .collect();
        line(CYAN, "patch:", &some_of(&steps, 3));
    }
    if !record.notes.is_empty() {
        let notes: Vec<&str> = record.notes.iter().map(|note| note.as_str()).collect();
        line(YELLOW, "notes:", &notes.join(", "));
    }
    if let Some(cause) = record.cause {
        line(DIM, "next:", cause.next_step());
    }
}

/// What the call was about: `Pod shop/web- by alice`.
pub fn describe_request(record: &Record) -> String {
    let request = &record.request;
    let Some(mut text) = request.kind.clone() else {
        return match (&record.path, record.connection.caller) {
            (Some(path), _) => path.clone(),
            (None, Some(caller)) => format!("connection from {caller}"),
            (None, None) => "-".to_owned(),
        };
    };
    let _ = match (&request.namespace, &request.name) {
        (Some(namespace), Some(name)) => write!(text, " {namespace}/{name}"),
        (None, Some(name)) | (Some(name), None) => write!(text, " {name}"),
        (None, None) => Ok(()),
    };
    if let Some(user) = &request.user {
        let _ = write!(text, " by {user}");
    }
    if request.dry_run == Some(true) {
        text.push_str(" (dry run)");
    }
    text
}
