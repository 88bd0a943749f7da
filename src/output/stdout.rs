//! Data on stdout.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::io::AsyncWriteExt;
use unicode_width::UnicodeWidthStr;

use crate::record::Record;
use crate::record::table::{Style, fitted};
use crate::telemetry::{Format, style_of};
use crate::util::text::printable;

const NARROWEST_COLUMN: usize = 4;

/// Returns false if the reader has gone, as `head` does, which is no error.
pub async fn print(text: impl AsRef<[u8]>) -> Result<bool> {
    let mut stdout = tokio::io::stdout();
    match async {
        stdout
            .write_all(text.as_ref())
            .await
            .and(stdout.flush().await)
    }
    .await
    {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true).context("cannot write the output"),
    }
}

/// Prints records as a table on a terminal, and as JSON lines otherwise.
pub struct Records {
    table: Option<Style>,
    started: bool,
}

impl Records {
    pub fn new(format: Option<Format>) -> Self {
        let is_table = format.map_or(io::stdout().is_terminal(), |format| format == Format::Table);
        Self {
            table: is_table.then(|| style_of(&io::stdout())),
            started: false,
        }
    }

    pub async fn print(&mut self, records: &[Record]) -> Result<bool> {
        let mut text = Vec::new();
        for record in records {
            match self.table {
                Some(style) if !std::mem::replace(&mut self.started, true) => {
                    text.extend((style.header() + &style.row(record)).bytes())
                }
                Some(style) => text.extend(style.row(record).bytes()),
                None => record.write_json(&mut text),
            }
        }
        print(text).await
    }
}

/// The format of a command that prints one document.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Document {
    #[value(alias = "table")]
    Text,
    Json,
}

impl Document {
    /// Text is fitted to the terminal.
    pub async fn print(self, document: String) -> Result<bool> {
        match self {
            Self::Text => print(style_of(&io::stdout()).fit(document)).await,
            Self::Json => print(document).await,
        }
    }
}

/// Takes from the widest column until all fit.
fn narrowed(mut widths: Vec<usize>, room: usize) -> Vec<usize> {
    while widths.iter().sum::<usize>() > room {
        match widths.iter_mut().max() {
            Some(widest) if *widest > NARROWEST_COLUMN => *widest -= 1,
            _ => break,
        }
    }
    widths
}

/// Columns as kubectl prints them. On a narrow terminal a long cell goes on in the next line.
pub fn table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let room = style_of(&io::stdout()).width.unwrap_or(usize::MAX);
    table_within(titles, rows, "   ", room)
}

pub fn table_within(
    titles: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
    gap: &str,
    room: usize,
) -> String {
    let header = titles.iter().map(ToString::to_string).collect();
    let rows: Vec<Vec<String>> = [header].into_iter().chain(rows).collect();
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| printable(cell).width())
            .max()
            .unwrap_or(0)
    };
    let gaps = gap.len() * titles.len().saturating_sub(1);
    let widths = narrowed(
        (0..titles.len()).map(width).collect(),
        room.saturating_sub(gaps),
    );
    let mut out = String::new();
    for row in &rows {
        let texts: Vec<_> = row.iter().map(|cell| printable(cell)).collect();
        let cells = texts.iter().zip(&widths);
        let cells: Vec<_> = cells
            .map(|(text, width)| textwrap::wrap(text, *width))
            .collect();
        for index in 0..cells.iter().map(Vec::len).max().unwrap_or(0) {
            let parts = cells
                .iter()
                .zip(&widths)
                .map(|(lines, width)| fitted(lines.get(index).map_or("", |line| line), *width));
            out += parts.collect::<Vec<_>>().join(gap).trim_end();
            out.push('\n');
        }
    }
    out
}

/// On stderr, and only if that is a terminal. It clears itself when it is dropped.
pub fn progress_bar(length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} {bar:30} {pos}/{len}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::new(length)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear);
    bar.enable_steady_tick(std::time::Duration::from_millis(150));
    bar
}
