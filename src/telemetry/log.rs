//! The log of records: a table on a terminal, JSON lines anywhere else.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, anyhow};

use super::line_writer::{LineFile, LineWriter, style_of};
use super::log_file::LOG_FILE;
use crate::record::Record;
use crate::record::table::Style;
use crate::util::worker::LossCounter;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Table,
    Json,
}

pub struct Log {
    output: LineFile,
    table: Option<Style>,
}

impl Log {
    pub fn stdout(format: Option<Format>) -> Result<Self> {
        Ok(Self::of(
            io::stdout().as_fd().try_clone_to_owned()?.into(),
            false,
            format,
        ))
    }

    pub fn append_to(path: &Path, format: Option<Format>) -> Result<Self> {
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

    fn of(file: File, ends_mid_line: bool, format: Option<Format>) -> Self {
        let is_table = format.map_or(file.is_terminal(), |format| format == Format::Table);
        Self {
            table: is_table.then(|| style_of(&file)),
            output: LineFile {
                file,
                ends_mid_line,
            },
        }
    }

    pub(super) fn take_over(self, sink: &LineWriter) {
        let is_new = self
            .output
            .file
            .metadata()
            .is_ok_and(|file| file.len() == 0);
        if let Some(style) = self.table.filter(|_| is_new) {
            // A file that refuses this refuses the rows too, which is reported.
            let _ = io::Write::write_all(&mut &self.output.file, style.header().as_bytes());
        }
        sink.switch_to(self.output);
    }

    pub(super) fn start(self, lost: LossCounter) -> Result<LogWriter> {
        let failed = |error: &io::Error| {
            tracing::warn!(
                "cannot write the log, so records are dropped until it works again: {error}"
            )
        };
        let sink = LineWriter::start(self.output, lost, failed)?;
        let batch = self
            .table
            .map(|style| style.header().into_bytes())
            .unwrap_or_default();
        Ok(LogWriter {
            lines: sink,
            table: self.table,
            batch,
            stalled: false,
        })
    }
}

pub struct LogWriter {
    pub(super) lines: LineWriter,
    table: Option<Style>,
    batch: Vec<u8>,
    stalled: bool,
}

impl LogWriter {
    pub fn add(&mut self, record: &Record) {
        match self.table {
            Some(style) => self.batch.extend(style.row(record).as_bytes()),
            None => record.write_json(&mut self.batch),
        }
        if self.batch.len() > 128 << 10 {
            self.send();
        }
    }

    pub(super) fn is_sent(&self) -> bool {
        self.batch.is_empty()
    }

    pub fn send(&mut self) {
        if self.is_sent() {
            return;
        }
        let stalled = !self.lines.write(&self.batch);
        if stalled && !self.stalled {
            tracing::warn!(
                "nothing is reading the log, so records are dropped until something does"
            );
        }
        self.stalled = stalled;
        self.batch.clear();
    }
}
