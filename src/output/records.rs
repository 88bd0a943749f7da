//! Records as rows for a terminal.

use std::fmt::Write;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::{Effect, Outcome, Record};
use crate::util::text::{printable, some_of};
use crate::util::units::show_millis;
use crate::util::wrap::fitted_lines;

/// The columns of a row up to its object.
const BEFORE_SUBJECT: usize = 72;
pub const RED: &str = "31";
pub const GREEN: &str = "32";
pub const YELLOW: &str = "33";
pub const CYAN: &str = "36";
pub const DIM: &str = "2";
pub const BOLD: &str = "1";

#[derive(Clone, Copy, Default)]
pub struct Style {
    pub colour: bool,
    /// Of the terminal, if it is one.
    pub width: Option<usize>,
}

/// Whether a line is the header of such a table, or starts one of its rows.
pub fn is_line(line: &str) -> bool {
    let is_row = |(time, rest): (&str, &str)| {
        let outcome = rest.split(' ').next().unwrap_or_default();
        time.parse::<jiff::civil::Time>().is_ok() && outcome.parse::<Outcome>().is_ok()
    };
    line.starts_with("TIME (UTC)    OUTCOME") || line.split_once("  ").is_some_and(is_row)
}

impl Style {
    pub fn paint(self, code: &str, text: &str) -> String {
        if self.colour {
            format!("\x1b[{code}m{text}\x1b[0m")
        } else {
            text.to_owned()
        }
    }

    pub fn fit(self, text: String) -> String {
        self.width
            .map(|width| fitted_lines(&text, width))
            .unwrap_or(text)
    }

    pub fn header(self) -> String {
        let titles = format!(
            "{:12}  {:9}  {:>8}  {:26}  {:7}  OBJECT",
            "TIME (UTC)", "OUTCOME", "TOOK", "WEBHOOK", "VERB"
        );
        self.paint(BOLD, &titles) + "\n"
    }

    /// One line for the call, then an indented line for each thing there is to say about it.
    pub fn row(self, record: &Record) -> String {
        let colour = match record.outcome {
            Outcome::Allowed | Outcome::Converted => GREEN,
            Outcome::Patched => CYAN,
            Outcome::Denied => YELLOW,
            Outcome::Failed => RED,
            Outcome::Forwarded => DIM,
        };
        let verb = record.request.operation.as_ref().or(record.method.as_ref());
        let webhook = record.webhook.as_ref().or(record.path.as_ref());
        let subject = printable(&subject(record)).into_owned();
        let has_room = self
            .width
            .is_none_or(|width| BEFORE_SUBJECT + subject.width() <= width);
        let mut row = format!(
            "{}  {}  {:>8}  {}  {}{}{subject}\n",
            self.paint(DIM, &record.time.strftime("%H:%M:%S%.3f").to_string()),
            self.paint(colour, &format!("{:9}", record.outcome)),
            show_millis(record.timing.total_ms),
            fitted(webhook.map_or("-", String::as_str), 26),
            fitted(verb.map_or("-", String::as_str), 7),
            if has_room {
                "  ".into()
            } else {
                format!("\n{:14}", "")
            },
        );
        let mut line = |colour: &str, label: &str, text: &str| {
            let _ = writeln!(
                row,
                "{:14}{} {}",
                "",
                self.paint(colour, label),
                printable(text)
            );
        };
        if let Some(cause) = record.cause {
            line(
                RED,
                &format!("{cause}:"),
                record.detail.as_deref().unwrap_or(cause.meaning()),
            );
        } else if let Some(detail) = &record.detail {
            line(DIM, "detail:", detail);
        }
        if let (Some(event), Some(pod)) = (&record.pod_event, &record.pod) {
            line(RED, "pod:", &format!("{pod}: {event}"));
        }
        if record.effect == Effect::FailedOpen {
            line(
                RED,
                "failed open:",
                "the apiserver went on without this webhook's check",
            );
        }
        if let Some(message) = &record.response.message
            && !matches!(record.outcome, Outcome::Allowed | Outcome::Patched)
        {
            line(colour, "message:", message);
        }
        for warning in &record.response.warnings {
            line(YELLOW, "warning:", warning);
        }
        if !record.response.patch.is_empty() {
            let steps = record
                .response
                .patch
                .iter()
                .map(|step| format!("{} {}", step.op, step.path));
            line(CYAN, "patch:", &some_of(&steps.collect::<Vec<_>>(), 3));
        }
        if !record.notes.is_empty() {
            let notes: Vec<&str> = record.notes.iter().map(|note| note.as_str()).collect();
            line(YELLOW, "notes:", &notes.join(", "));
        }
        if let Some(cause) = record.cause {
            line(DIM, "next:", cause.next_step());
        }
        self.fit(row)
    }
}

/// What the call was about: `Pod shop/web- by alice`.
pub fn subject(record: &Record) -> String {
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

/// Printable text, padded or cut to exactly `width` columns.
pub fn fitted(text: &str, width: usize) -> String {
    let mut text = printable(text).into_owned();
    if text.width() > width {
        let mut used = 0;
        text = (text.chars())
            .take_while(|c| {
                used += c.width().unwrap_or(0);
                used < width
            })
            .chain(['…'])
            .collect();
    }
    let padding = width.saturating_sub(text.width());
    text + &" ".repeat(padding)
}
