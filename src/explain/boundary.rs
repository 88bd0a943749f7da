//! Where a message that a webhook wrote ends. It is free text, so only the layout can tell.

use super::pasted_text::PastedText;
use super::pattern;

/// The most columns at which a terminal is taken to have wrapped a line.
const WIDEST_TERMINAL: usize = 240;

/// The positions in a pasted text at which one message ends and another begins.
pub struct MessageBoundaries {
    /// Where another error or log entry starts.
    entries: Vec<usize>,
    /// Those, and the lines that do not continue the one before.
    lines: Vec<usize>,
    end: usize,
}

/// Whether a line starts as an error, an event or a log entry does.
pub fn starts_entry(line: &str) -> bool {
    let entry = pattern!(concat!(
        r#"^\s*(?:Error\b|error: |ERROR\b|Warning\b|Normal\b|[EWIF]\d{4} |\{"|\* |[$#] "#,
        r#"|\[?\d{4}[-/]\d\d[-/]\d\d|(?:time|ts|level)=|(?:\S+ +)?\d\w* +(?:Warning"#,
        r#"|Normal) |(?:- )?"?[Mm]essage"?:)"#,
    ));
    entry.is_match(line)
}

impl MessageBoundaries {
    pub fn new(paste: &PastedText, starts_error: &regex::Regex) -> Self {
        // How Helm, Argo CD and Go's aggregate errors join several.
        let separator = pattern!(concat!(
            r"&&(?:cannot|failed|admission|internal|conversion)|[,;](?:errorwhen",
            r"|internalerroroccurred|admissionwebhook|failedtocreate|cannotpatch)",
            r"|originalupgradeerror",
        ));
        let mut entries: Vec<usize> = separator
            .find_iter(&paste.normalized)
            .map(|found| found.start())
            .collect();
        let mut lines = Vec::new();
        let width = paste
            .clean
            .lines()
            .map(|line| line.chars().count())
            .max()
            .unwrap_or(0);
        let (mut origin, mut previous) = (0, "");
        for line in paste.clean.split('\n') {
            let (start, end) = (paste.position(origin), paste.position(origin + line.len()));
            origin += line.len() + 1;
            let word = line.split(' ').next().unwrap_or_default();
            let is_wrapped =
                width <= WIDEST_TERMINAL && previous.chars().count() + 1 + word.len() > width;
            let is_introduced = previous.trim_end().ends_with(':');
            let is_fresh =
                !is_wrapped && !is_introduced && !line.starts_with([' ', '\t']) && start < end;
            let repeats_opening = line
                .get(..12)
                .is_some_and(|opening| previous.starts_with(opening));
            if (!is_introduced && starts_entry(line))
                || ((is_fresh || repeats_opening)
                    && starts_error.is_match(&paste.normalized[start..end]))
            {
                entries.push(start);
            } else if is_fresh {
                lines.push(start);
            }
            previous = line;
        }
        entries.sort_unstable();
        lines.extend(&entries);
        lines.sort_unstable();
        Self {
            entries,
            lines,
            end: paste.normalized.len(),
        }
    }

    /// Where the error or log entry that holds this position starts.
    pub fn entry_start(&self, at: usize) -> usize {
        self.entries[..self.entries.partition_point(|start| *start <= at)]
            .last()
            .copied()
            .unwrap_or(0)
    }

    /// Where the error or log entry that holds this position ends.
    pub fn entry_end(&self, at: usize) -> usize {
        self.after(&self.entries, at)
    }

    /// Where the line that holds this position ends, with the lines that it was wrapped onto.
    pub fn line_end(&self, at: usize) -> usize {
        self.after(&self.lines, at)
    }

    fn after(&self, starts: &[usize], at: usize) -> usize {
        starts
            .get(starts.partition_point(|start| *start <= at))
            .copied()
            .unwrap_or(self.end)
    }
}
