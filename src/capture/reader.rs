//! Reading a capture one call at a time, since a parsed call takes ten times the size of its line.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{CapturedCall, VERSION, version_of, version1};
use crate::input;
use crate::input::{Line, Lines};
use crate::util::json::weight_of_text;
use crate::util::text::{counted, lossy};
use crate::util::units::show_size;

/// A longer line is skipped.
const MAX_LINE_BYTES: usize = 24 << 20;
/// A call that would take more memory once parsed is skipped. `replay` holds three copies of a
/// call's object while it compares answers.
const MAX_CALL_MEMORY: usize = 80 << 20;
/// The most that is held in memory of a capture that cannot be read twice. This is the default
/// `--capture-limit`.
const MAX_HELD_BYTES: usize = 256 << 20;

/// Reads the calls of a capture in order, and can come back to each.
pub struct CaptureReader {
    path: PathBuf,
    lines: Lines,
    /// The file, if its lines lie in it just as they are read.
    plain_file: Option<File>,
    /// The bytes of the lines that bookmarks hold.
    held: usize,
    /// The number of lines that were skipped because they do not parse.
    damaged: usize,
    /// The number of lines that were skipped for their size.
    too_large: usize,
}

/// What it takes to read a call again: its position in the file, or else its line.
pub enum Bookmark {
    InFile { offset: u64, length: usize },
    Held(Box<[u8]>),
}

impl Bookmark {
    pub fn length(&self) -> usize {
        match self {
            Self::InFile { length, .. } => *length,
            Self::Held(line) => line.len(),
        }
    }
}

impl CaptureReader {
    /// `None` if the file is not a capture.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let unreadable = || format!("cannot read {}; check the path", path.display());
        let file = input::open(path).with_context(unreadable)?;
        let mut first = [0];
        let is_plain = file.read_exact_at(&mut first, 0).is_ok() && first == *b"{";
        let plain_file = if is_plain {
            Some(file.try_clone()?)
        } else {
            None
        };
        let mut lines = Lines::of(file, MAX_LINE_BYTES).with_context(unreadable)?;
        let version = match lines.read().with_context(unreadable)? {
            Some(Line::Text(line)) => stated_version(line),
            _ => None,
        };
        match version {
            None => Ok(None),
            Some(1..=VERSION) => Ok(Some(Self {
                path: path.into(),
                lines,
                plain_file,
                held: 0,
                damaged: 0,
                too_large: 0,
            })),
            Some(other) => bail!(
                "{} is a capture of version {other}; upgrade webhook-tap to read it",
                path.display()
            ),
        }
    }

    pub fn next_call(&mut self) -> Result<Option<CapturedCall>> {
        Ok(self.advance(false)?.map(|(call, _)| call))
    }

    pub fn next_with_bookmark(&mut self) -> Result<Option<(CapturedCall, Bookmark)>> {
        let next = self.advance(self.plain_file.is_none())?;
        ensure!(
            self.held <= MAX_HELD_BYTES,
            "{} is over {}, the limit for a capture that is piped, gzipped or has a BOM; \
             save it as a plain UTF-8 file",
            self.path.display(),
            show_size(MAX_HELD_BYTES as u64)
        );
        Ok(next)
    }

    pub fn call_at(&self, bookmark: &Bookmark) -> Result<CapturedCall> {
        let call = match bookmark {
            Bookmark::Held(line) => parse(line),
            &Bookmark::InFile { offset, length } => self.plain_file.as_ref().and_then(|file| {
                let mut line = vec![0; length];
                file.read_exact_at(&mut line, offset).ok()?;
                parse(&line)
            }),
        };
        call.with_context(|| {
            format!(
                "{} changed while it was read; use a copy",
                self.path.display()
            )
        })
    }

    /// Reads the next call. A line that a crash cut short is passed over. With `hold`, the bookmark
    /// keeps the line.
    fn advance(&mut self, hold: bool) -> Result<Option<(CapturedCall, Bookmark)>> {
        loop {
            let line = self.lines.read();
            let line = match line.with_context(|| format!("cannot read {}", self.path.display()))? {
                None => return Ok(None),
                Some(Line::Text(line)) if weight_of_text(line) <= MAX_CALL_MEMORY => line,
                Some(_) => {
                    self.too_large += 1;
                    continue;
                }
            };
            let Some(call) = parse(line) else {
                let is_harmless = line.trim_ascii().is_empty() || stated_version(line).is_some();
                self.damaged += usize::from(!is_harmless);
                continue;
            };
            let length = line.len();
            let bookmark = if hold {
                self.held += length;
                Bookmark::Held(line.into())
            } else {
                let offset = self.lines.offset() - length as u64;
                Bookmark::InFile { offset, length }
            };
            return Ok(Some((call, bookmark)));
        }
    }

    /// Says what the reading so far has left out.
    pub fn warn_of_skipped(&self) {
        let path = self.path.display();
        if self.damaged > 0 {
            let lines = counted(self.damaged, "line");
            tracing::warn!("{path}: skipped {lines} cut short or damaged");
        }
        if self.too_large > 0 {
            tracing::warn!(
                "{path}: skipped {} over the limit of {} or about 400,000 values",
                counted(self.too_large, "call"),
                show_size(MAX_LINE_BYTES as u64)
            );
        }
    }
}

/// The call on a line, in the current format.
fn parse(line: &[u8]) -> Option<CapturedCall> {
    let mut call = serde_json::from_str(&lossy(line)).ok()?;
    version1::convert(&mut call);
    Some(call)
}

fn stated_version(line: &[u8]) -> Option<u64> {
    version_of(&lossy(&line[..line.len().min(256)]))
}
