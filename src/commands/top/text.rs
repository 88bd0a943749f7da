//! `top`'s report as lines that fit a screen.

use std::time::Duration;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::{Report, Row};
use crate::output::stdout::table_within;
use crate::record::table::{BOLD, CYAN, DIM, RED, Style, YELLOW, fitted};
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;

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
/// The order in which columns give way on a narrow screen.
const DISPENSABLE: [&str; 7] = [
    "P50",
    "TYPE",
    "P99",
    "DENIED",
    "TIMEOUT",
    "FAILED OPEN",
    "CALLS/S",
];
/// Names are cut to this before a column goes.
const SHORTEST_NAME: usize = 22;

#[derive(Clone, Copy)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub const UNLIMITED: Self = Self {
        width: usize::MAX,
        height: usize::MAX,
    };
}

pub struct Frame<'a> {
    pub report: &'a Report,
    pub style: Style,
    pub size: Size,
    /// The report's age, if the next one is overdue.
    pub stale_for: Option<Duration>,
}

impl Frame<'_> {
    pub fn lines(&self) -> Vec<String> {
        let (mut lines, notes) = (self.heading(), self.notes());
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
        let (report, seen) = (self.report, self.report.apiservers);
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
        self.paragraph(colour, &text, "")
    }

    fn table(&self, height: usize) -> Vec<String> {
        let all = &self.report.webhooks;
        if all.is_empty() {
            let none = (self.report.apiservers > 0).then(|| self.line(DIM, "No webhook to show."));
            return Vec::from_iter(none);
        }
        let rows = if all.len() < height {
            Vec::from_iter(all)
        } else {
            most_pressing(all, height.saturating_sub(2))
        };
        let text = narrowed(&rows, self.size.width);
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
                None => "0",
            };
            lines.push(self.line(colour, line));
        }
        if rows.len() < all.len() {
            lines.push(self.line(DIM, &format!("… and {} more", all.len() - rows.len())));
        }
        lines
    }

    /// Each is shown whole or not at all, since half a command is of no use.
    fn notes(&self) -> Vec<Vec<String>> {
        let troubles = self.report.webhooks.iter().filter_map(|row| {
            let text = format!("{}: {}", row.webhook, row.trouble.as_ref()?);
            let command = format!("  {}", row.next.as_ref()?);
            let parts = [(YELLOW, text, ""), (CYAN, command, "\\")];
            let parts = parts.map(|(colour, text, mark)| self.paragraph(colour, &text, mark));
            Some(parts.concat())
        });
        let gaps = self.report.not_checked.iter().map(|gap| {
            let text = format!("not checked: {}: {}", gap.what, gap.reason);
            self.paragraph(DIM, &text, "")
        });
        let mut notes: Vec<_> = troubles.chain(gaps).collect();
        if let Some(first) = notes.first_mut() {
            first.insert(0, String::new());
        }
        notes
    }

    fn line(&self, colour: &str, text: &str) -> String {
        let width = text.width().min(self.size.width);
        self.style.paint(colour, &fitted(text, width))
    }

    fn paragraph(&self, colour: &str, text: &str, mark: &str) -> Vec<String> {
        let lines = wrapped(&printable(text), self.size.width, mark);
        lines
            .iter()
            .map(|line| self.style.paint(colour, line))
            .collect::<Vec<_>>()
    }
}

/// In their order, but a row in trouble is the last to be left out.
fn most_pressing(rows: &[Row], count: usize) -> Vec<&Row> {
    let mut kept: Vec<_> = rows.iter().enumerate().collect();
    kept.sort_by_key(|(_, row)| row.trouble.is_none());
    kept.truncate(count);
    kept.sort_by_key(|(index, _)| *index);
    kept.into_iter().map(|(_, row)| row).collect()
}

/// The table with as many columns, and as much of each name, as the width allows.
fn narrowed(rows: &[&Row], width: usize) -> String {
    let render = |dropped: &[&str], name_width: usize| {
        let is_kept = |title: &&str| !dropped.contains(title);
        let kept = |row: &&Row| {
            let cells = TITLES.into_iter().zip(cells(row, name_width));
            let cells = cells.filter(|(title, _)| is_kept(title));
            cells.map(|(_, cell)| cell).collect()
        };
        let titles: Vec<_> = TITLES.into_iter().filter(is_kept).collect();
        table_within(&titles, rows.iter().map(kept), "  ", usize::MAX)
    };
    let names = rows.iter().map(|row| printable(&row.webhook).width());
    let longest_name = names.max().unwrap_or(0).max(TITLES[0].len());
    let mut dropped = &DISPENSABLE[..0];
    loop {
        let whole = render(dropped, longest_name);
        let widest = whole.lines().map(UnicodeWidthStr::width).max();
        let excess = widest.unwrap_or(0).saturating_sub(width);
        let name_width = longest_name.saturating_sub(excess);
        if name_width >= SHORTEST_NAME.min(longest_name) || dropped.len() == DISPENSABLE.len() {
            return render(dropped, name_width.max(TITLES[0].len()));
        }
        dropped = &DISPENSABLE[..=dropped.len()];
    }
}

fn cells(row: &Row, name_width: usize) -> [String; 10] {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    let latency = &row.latency_ms;
    [
        fitted(&row.webhook, name_width),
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

fn range((lower, upper): (f64, f64)) -> String {
    let (scale, unit) = if upper < 1e3 { (1.0, "ms") } else { (1e3, "s") };
    match (lower / scale, upper / scale) {
        (0.0, upper) => format!("≤ {upper} {unit}"),
        // Calls that ran into a timeout which is also a bucket's edge.
        (lower, upper) if lower >= upper => format!("≥ {lower} {unit}"),
        (lower, upper) => format!("{lower}–{upper} {unit}"),
    }
}

/// Broken after a space where there is one. `mark` ends each line but the last.
fn wrapped(mut text: &str, width: usize, mark: &str) -> Vec<String> {
    let mut lines = Vec::new();
    while text.width() > width {
        let mut used = mark.len();
        let overflow = text.char_indices().find(|(index, c)| {
            used += c.width().unwrap_or(0);
            used > width && *index > 0
        });
        let Some((limit, _)) = overflow else { break };
        let end = text[..limit].rfind(' ').map_or(limit, |space| space + 1);
        lines.push(format!("{}{mark}", &text[..end]));
        text = &text[end..];
    }
    lines.push(text.into());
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
            Row::new(&series, &[], &[])
        };
        let mut report = Report {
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
            let frame = Frame {
                report: &report,
                style: Style::default(),
                size: Size { width, height },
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
