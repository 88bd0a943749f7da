//! `top`'s report as lines that fit a screen.

use std::time::Duration;

use textwrap::{Options, WordSplitter};
use unicode_width::UnicodeWidthStr;

use super::{TopReport, WebhookRow};
use crate::output::Style;
use crate::output::screen::ScreenSize;
use crate::output::table::{pad_or_cut, table_within};
use crate::output::terminal::{BOLD, CYAN, Colour, DIM, RED, YELLOW};
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;

/// The table's columns.
const TITLES: [&str; 10] = [
    "WEBHOOK",
    "TYPE",
    "CALLS/S",
    "MEAN",
    "P50",
    "P99",
    "TIMEOUT",
    "DENIED",
    "FAILED",
    "FAILED OPEN",
];
/// The columns that a narrow screen does without, in the order in which they go.
const OPTIONAL_COLUMNS: [&str; 7] = [
    "P50",
    "TYPE",
    "P99",
    "DENIED",
    "TIMEOUT",
    "FAILED OPEN",
    "CALLS/S",
];
/// The width to which names are cut before a column goes.
const MIN_NAME_WIDTH: usize = 22;

/// The whole report, as wide as the stream allows.
pub fn render(report: &TopReport, style: Style) -> String {
    let size = ScreenSize {
        width: style.width.unwrap_or(usize::MAX),
        height: usize::MAX,
    };
    let frame = TopFrame {
        report,
        style,
        size,
        stale_for: None,
    };
    frame.lines().join("\n") + "\n"
}

/// A report as it is drawn on a screen of one size.
pub struct TopFrame<'a> {
    pub report: &'a TopReport,
    pub style: Style,
    pub size: ScreenSize,
    /// The report's age, if the next one is overdue.
    pub stale_for: Option<Duration>,
}

impl TopFrame<'_> {
    pub fn lines(&self) -> Vec<String> {
        let mut lines = self.heading();
        let notes = self.notes();
        let free = self.size.height.saturating_sub(lines.len());
        let for_notes = notes.iter().map(Vec::len).sum::<usize>().min(free / 2);
        lines.extend(self.table(free - for_notes));
        for (index, note) in notes.iter().enumerate() {
            let is_last = index + 1 == notes.len();
            if lines.len() + note.len() + usize::from(!is_last) > self.size.height {
                lines.push(self.line(DIM, "… --once prints the rest"));
                break;
            }
            lines.extend_from_slice(note);
        }
        lines.truncate(self.size.height);
        lines
    }

    fn heading(&self) -> Vec<String> {
        let report = self.report;
        let seen = report.apiservers;
        let time = report.time.strftime("%H:%M:%S UTC");
        let window = format!("{time}, the last {:.1} s", report.window_s);
        let (colour, text) = match (self.stale_for, report.apiservers_expected) {
            (Some(age), _) => {
                let age = age.as_secs();
                let text = format!("NOT LIVE: {age} s old, and waiting for the apiserver");
                (RED, text)
            }
            _ if seen == 0 => (RED, format!("{time}: no figures for this window")),
            (_, Some(all)) if all > seen => {
                (YELLOW, format!("{window}, only {seen} of {all} apiservers"))
            }
            (_, Some(_)) => (DIM, format!("{window}, {}", counted(seen, "apiserver"))),
            (_, None) => {
                let apiservers = counted(seen, "apiserver");
                (DIM, format!("{window}, {apiservers} of perhaps more"))
            }
        };
        self.paragraph(colour, &text)
    }

    fn table(&self, height: usize) -> Vec<String> {
        let all = &self.report.webhooks;
        if self.report.apiservers == 0 {
            return Vec::new();
        }
        if all.is_empty() {
            return vec![self.line(DIM, "No webhook to show.")];
        }
        let rows = if all.len() < height {
            all.iter().collect()
        } else {
            rows_to_keep(all, height.saturating_sub(2))
        };
        let text = table_of_width(&rows, self.size.width);
        let mut lines: Vec<_> = text
            .lines()
            .take(1)
            .map(|line| self.line(BOLD, line))
            .collect();
        for (line, row) in text.lines().skip(1).zip(&rows) {
            let colour = match row.trouble {
                Some(_) if row.failed > 0 => RED,
                Some(_) => YELLOW,
                None if row.calls == 0 => DIM,
                None => Colour::new(),
            };
            lines.push(self.line(colour, line));
        }
        if rows.len() < all.len() {
            lines.push(self.line(DIM, &format!("… and {} more", all.len() - rows.len())));
        }
        lines
    }

    /// The lines of each note below the table. A note is shown whole or not at all, since half a
    /// command is of no use.
    fn notes(&self) -> Vec<Vec<String>> {
        let troubles = self.report.webhooks.iter().filter_map(|row| {
            let text = format!("{}: {}", row.webhook, row.trouble.as_ref()?);
            let command = format!("  {}", printable(row.next.as_ref()?));
            let mut lines = self.paragraph(YELLOW, &text);
            let command = wrap_command(&command, self.size.width);
            lines.extend(command.iter().map(|line| self.line(CYAN, line)));
            Some(lines)
        });
        let not_checked = self.report.not_checked.iter();
        let not_checked = not_checked.map(|one| self.paragraph(DIM, &one.to_string()));
        let mut notes: Vec<_> = troubles.chain(not_checked).collect();
        if let Some(first) = notes.first_mut() {
            first.insert(0, String::new());
        }
        notes
    }

    fn line(&self, colour: Colour, text: &str) -> String {
        let width = text.width().min(self.size.width);
        self.style.paint(colour, &pad_or_cut(text, width))
    }

    fn paragraph(&self, colour: Colour, text: &str) -> Vec<String> {
        let text = printable(text);
        let lines = textwrap::wrap(&text, wrap_options(self.size.width));
        lines.iter().map(|line| self.line(colour, line)).collect()
    }
}

/// At most `count` rows, in their order. A row in trouble is the last to be left out.
fn rows_to_keep(rows: &[WebhookRow], count: usize) -> Vec<&WebhookRow> {
    let mut kept: Vec<_> = rows.iter().enumerate().collect();
    kept.sort_by_key(|(_, row)| row.trouble.is_none());
    kept.truncate(count);
    kept.sort_by_key(|(index, _)| *index);
    kept.into_iter().map(|(_, row)| row).collect()
}

/// The table with as many columns, and as much of each name, as the width allows.
fn table_of_width(rows: &[&WebhookRow], width: usize) -> String {
    let render = |dropped: &[&str], name_width: usize| {
        let is_kept = |title: &&str| !dropped.contains(title);
        let kept = |row: &&WebhookRow| {
            let cells = TITLES.into_iter().zip(cells(row, name_width));
            let cells = cells.filter(|(title, _)| is_kept(title));
            cells.map(|(_, cell)| cell).collect()
        };
        let titles: Vec<_> = TITLES.into_iter().filter(is_kept).collect();
        table_within(&titles, rows.iter().map(kept), "  ", usize::MAX)
    };
    let names = rows.iter().map(|row| printable(&row.webhook).width());
    let longest_name = names.max().unwrap_or(0).max(TITLES[0].len());
    let mut dropped = &OPTIONAL_COLUMNS[..0];
    loop {
        let whole = render(dropped, longest_name);
        let widest = whole.lines().map(UnicodeWidthStr::width).max();
        let excess = widest.unwrap_or(0).saturating_sub(width);
        let name_width = longest_name.saturating_sub(excess);
        if name_width >= MIN_NAME_WIDTH.min(longest_name) || dropped.len() == OPTIONAL_COLUMNS.len()
        {
            return render(dropped, name_width.max(TITLES[0].len()));
        }
        dropped = &OPTIONAL_COLUMNS[..=dropped.len()];
    }
}

fn cells(row: &WebhookRow, name_width: usize) -> [String; 10] {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    let latency = &row.latency_ms;
    [
        pad_or_cut(&row.webhook, name_width),
        row.webhook_type.to_string(),
        match row.calls_per_s {
            _ if row.calls == 0 => "0".into(),
            ..0.1 => "< 0.1".into(),
            rate => format!("{rate:.1}"),
        },
        or_dash(latency.mean.map(show_millis)),
        or_dash(latency.p50_lower.zip(latency.p50).map(range)),
        or_dash(latency.p99_lower.zip(latency.p99).map(range)),
        or_dash(row.timeout_ms.map(|ms| show_millis(ms as f64))),
        row.denied.to_string(),
        row.failed.to_string(),
        row.failed_open.to_string(),
    ]
}

/// The bounds of a percentile, such as `25–100 ms`.
fn range((lower, upper): (f64, f64)) -> String {
    let (scale, unit) = if upper < 1e3 { (1.0, "ms") } else { (1e3, "s") };
    match (lower / scale, upper / scale) {
        (0.0, upper) => format!("≤ {upper} {unit}"),
        // Calls that ran into a timeout which is also a bucket's edge.
        (lower, upper) if lower >= upper => format!("≥ {lower} {unit}"),
        (lower, upper) => format!("{lower}–{upper} {unit}"),
    }
}

fn wrap_options(width: usize) -> Options<'static> {
    Options::new(width.max(1)).word_splitter(WordSplitter::NoHyphenation)
}

/// The command on lines that end in a backslash, so that it can still be pasted. A frame may not
/// leave wrapping to the terminal, because it has to know its height.
fn wrap_command(command: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    let mut rest = command;
    for line in textwrap::wrap(command, wrap_options(width.saturating_sub(" \\".len()))) {
        rest = &rest[line.len()..];
        let ending = match rest.chars().next() {
            None => "",
            Some(' ') => " \\",
            Some(_) => "\\",
        };
        lines.push(format!("{line}{ending}"));
        rest = rest.trim_start_matches(' ');
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::WebhookType;
    use crate::webhooks::WebhookSeries;

    #[test]
    fn a_percentile_is_never_one_number() {
        let shown = [(0.0, 5.0), (25.0, 100.0), (500.0, 1e3), (1e3, 1e3)].map(range);
        assert_eq!(shown, ["≤ 5 ms", "25–100 ms", "0.5–1 s", "≥ 1 s"]);
    }

    #[test]
    fn any_screen_is_fitted_and_trouble_stays_on_it() {
        let row = |index| {
            let series = WebhookSeries {
                name: format!("w{index}.a-long-name-of-a-webhook.admission.example.com"),
                webhook_type: WebhookType::Validating,
            };
            WebhookRow::new(&series, &[], &[])
        };
        let mut report = TopReport {
            time: jiff::Timestamp::UNIX_EPOCH,
            window_s: 2.0,
            apiservers: 1,
            apiservers_expected: Some(3),
            webhooks: (0..50).map(row).collect(),
            not_checked: Vec::new(),
        };
        let command = format!("webhook-tap check {} --probe", report.webhooks[49].webhook);
        report.webhooks[49].trouble = Some("1 call failed open".into());
        report.webhooks[49].next = Some(command.clone());
        for (width, height) in [(2, 1), (10, 5), (39, 23), (79, 23), (200, 9)] {
            let frame = TopFrame {
                report: &report,
                style: Style::default(),
                size: ScreenSize { width, height },
                stale_for: None,
            };
            let lines = frame.lines();
            assert!(lines.len() <= height && lines.iter().all(|line| line.width() <= width));
            let text = lines.join("\n").replace("\\\n", "");
            let has_all = text.contains(&command) && text.matches("\nw49.").count() == 2;
            assert!(has_all || width <= 10, "{text}");
        }
    }
}
