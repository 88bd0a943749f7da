//! The log of records: a table on a terminal, JSON lines anywhere else.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::line_writer::{LineFile, LineWriter};
use super::log_file::LOG_FILE;
use crate::output::{RecordFormat, Style, records};
use crate::record::Record;
use crate::util::worker::LossCounter;

/// The size from which buffered lines are handed to the writing thread.
const MAX_BUFFERED: usize = 128 << 10;
/// How long lines wait for more. Large requests fill the recorder's batches after a few calls, and
/// each batch would otherwise wake the writing thread.
const WRITE_DELAY: Duration = Duration::from_millis(20);

/// An open file or stream that records are to be written to, and their format.
pub struct LogDestination {
    output: LineFile,
    /// The style of the table, or `None` for JSON lines.
    table: Option<Style>,
}

impl LogDestination {
    pub fn stdout(format: Option<RecordFormat>) -> Result<Self> {
        let file = io::stdout().as_fd().try_clone_to_owned()?.into();
        Ok(Self::of(file, false, format))
    }

    /// Opens the file of `--log`, where `-` is stdout.
    pub fn append_to(path: &Path, format: Option<RecordFormat>) -> Result<Self> {
        if path == Path::new("-") {
            return Self::stdout(format);
        }
        let file = LOG_FILE
            .append_to(path)
            .map_err(|error| anyhow!("--log {}: {error}", path.display()))?;
        let mut last = [b'\n'];
        if let Some(end) = file.metadata()?.len().checked_sub(1) {
            let _ = File::open(path).and_then(|earlier| earlier.read_exact_at(&mut last, end));
        }
        Ok(Self::of(file, last != *b"\n", format))
    }

    fn of(file: File, ends_mid_line: bool, format: Option<RecordFormat>) -> Self {
        Self {
            table: records::table_style(format, &file),
            output: LineFile {
                file,
                ends_mid_line,
            },
        }
    }

    /// Becomes the file of a log that is already being written.
    pub(super) fn take_over(self, writer: &LineWriter) {
        let mut file = &self.output.file;
        let is_new = file.metadata().is_ok_and(|file| file.len() == 0);
        if is_new && let Some(style) = self.table {
            // A file that refuses this refuses the rows too, which is reported.
            let _ = file.write_all(records::header(style).as_bytes());
        }
        writer.switch_to(self.output);
    }

    pub(super) fn start(self, lost: LossCounter) -> Result<LogWriter> {
        let failed = |error: &io::Error| {
            tracing::warn!(
                "cannot write the log, so records are dropped until it works again: {error}"
            )
        };
        let writer = LineWriter::start(self.output, WRITE_DELAY, lost, failed)?;
        let buffer = self
            .table
            .map(|style| records::header(style).into_bytes())
            .unwrap_or_default();
        Ok(LogWriter {
            lines: writer,
            table: self.table,
            buffer,
            is_stalled: false,
        })
    }
}

/// A log that is being written. It buffers lines until they are sent to its thread.
pub struct LogWriter {
    pub(super) lines: LineWriter,
    table: Option<Style>,
    buffer: Vec<u8>,
    /// Whether the last lines were dropped, so that this is said only once.
    is_stalled: bool,
}

impl LogWriter {
    pub fn add(&mut self, record: &Record) {
        match self.table {
            Some(style) => self.buffer.extend(records::row(record, style).as_bytes()),
            None => record.write_json(&mut self.buffer),
        }
        if self.buffer.len() > MAX_BUFFERED {
            self.send();
        }
    }

    /// Whether no line is buffered.
    pub(super) fn is_sent(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Hands the buffered lines to the writing thread.
    pub fn send(&mut self) {
        if self.is_sent() {
            return;
        }
        let is_stalled = !self.lines.write(&self.buffer);
        if is_stalled && !self.is_stalled {
            tracing::warn!(
                "nothing is reading the log, so records are dropped until something does"
            );
        }
        self.is_stalled = is_stalled;
        self.buffer.clear();
    }
}
