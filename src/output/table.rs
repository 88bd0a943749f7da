//! Text in columns.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::Style;
use crate::util::text::printable;

/// No column is narrowed below this, however narrow the terminal is.
const MIN_COLUMN_WIDTH: usize = 4;

/// Columns as kubectl prints them. On a narrow terminal a long cell goes on in the next line.
pub fn table(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>, style: Style) -> String {
    table_within(titles, rows, "   ", style.width.unwrap_or(usize::MAX))
}

/// As `table`, with `gap` between the columns, and in at most `width` columns of text.
pub fn table_within(
    titles: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
    gap: &str,
    width: usize,
) -> String {
    let mut lines: Vec<Vec<String>> = vec![titles.iter().map(ToString::to_string).collect()];
    for row in rows {
        lines.push(row.iter().map(|cell| printable(cell).into()).collect());
    }
    let widest_cell = |column: usize| {
        let cells = lines.iter().filter_map(|line| line.get(column));
        cells.map(|cell| cell.width()).max().unwrap_or(0)
    };
    let gaps = gap.len() * titles.len().saturating_sub(1);
    let wanted = (0..titles.len()).map(widest_cell).collect();
    let widths = narrow_to_fit(wanted, width.saturating_sub(gaps));
    lines
        .iter()
        .map(|row| row_text(row, &widths, gap))
        .collect()
}

/// Takes from the widest column until all fit.
fn narrow_to_fit(mut widths: Vec<usize>, total: usize) -> Vec<usize> {
    while widths.iter().sum::<usize>() > total {
        match widths.iter_mut().max() {
            Some(widest) if *widest > MIN_COLUMN_WIDTH => *widest -= 1,
            _ => break,
        }
    }
    widths
}

/// One row, on as many lines as its longest cell needs.
fn row_text(row: &[String], widths: &[usize], gap: &str) -> String {
    let cells: Vec<_> = row
        .iter()
        .zip(widths)
        .map(|(text, width)| textwrap::wrap(text, *width))
        .collect();
    let height = cells.iter().map(Vec::len).max().unwrap_or(0);
    let mut text = String::new();
    for index in 0..height {
        let parts: Vec<_> = cells
            .iter()
            .zip(widths)
            .map(|(lines, width)| pad_or_cut(lines.get(index).map_or("", |line| line), *width))
            .collect();
        text += parts.join(gap).trim_end();
        text.push('\n');
    }
    text
}

/// The text made printable, and padded or cut to exactly `width` columns.
pub fn pad_or_cut(text: &str, width: usize) -> String {
    let mut text = printable(text).into_owned();
    if text.width() > width {
        let mut used = 0;
        let kept = text.chars().take_while(|c| {
            used += c.width().unwrap_or(0);
            used < width
        });
        text = kept.chain(['…']).collect();
    }
    let padding = width.saturating_sub(text.width());
    text + &" ".repeat(padding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widest_column_wraps_when_the_table_does_not_fit() {
        let rows = || [vec!["a".to_owned(), "one two three".to_owned()]];
        let within = |width| table_within(&["ID", "TEXT"], rows(), "  ", width);
        assert_eq!(within(80), "ID  TEXT\na   one two three\n");
        assert_eq!(within(12), "ID  TEXT\na   one two\n    three\n");
    }

    #[test]
    fn a_cell_is_measured_in_columns_and_not_in_characters() {
        assert_eq!(pad_or_cut("日本", 5), "日本 ");
        assert_eq!(pad_or_cut("日本語", 4), "日… ");
    }
}
