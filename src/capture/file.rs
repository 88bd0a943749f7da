//! The file that `--capture` names: opening it, and adding lines up to its size limit.

use std::fs::{File, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{EnvValues, HEADER_KEY, VERSION, version_of};
use crate::output::FileKind;
use crate::util::units::show_size;

/// The only kind of existing file that is added to.
const CAPTURE: FileKind = FileKind {
    name: "a capture of this version or an earlier one",
    starts_like: |start| matches!(version_of(start), Some(1..=VERSION)),
};
/// The file's mode: only its owner may read it.
const MODE: u32 = 0o600;

/// A capture that is open for appending.
pub struct CaptureFile {
    file: File,
    size: u64,
    size_limit: u64,
    /// Whether nothing more is written, because of the limit or of half a line at the end.
    is_stopped: bool,
    /// Whether the last write failed. Only the first of a run of failures is reported.
    is_failing: bool,
}

impl CaptureFile {
    /// Creates the file, or opens an earlier capture, and makes sure that it has our header.
    pub fn open(path: &Path, env_values: EnvValues, size_limit: u64) -> Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).append(true).create(true).mode(MODE);
        let mut file = CAPTURE.open(path, &options)?;
        ensure!(
            file.metadata()?.is_file(),
            "it is not a plain file, and bodies must stay out of logs; give a file"
        );
        let header = json!({HEADER_KEY: VERSION, "env_values": env_values}).to_string();
        if file.metadata()?.len() == 0 {
            writeln!(file, "{header}")?;
        }
        let mut start = vec![0; header.len()];
        let has_header = file.read_exact_at(&mut start, 0).is_ok() && start == header.as_bytes();
        // The first line of an earlier version differs only in that number.
        let says_kept = start.ends_with(br#""kept"}"#);
        ensure!(
            says_kept || env_values != EnvValues::Kept,
            "its first line says that it holds no `env` values; with --keep-env, give a new file"
        );
        // A crash may have left half a line.
        let mut last = [b'\n'];
        file.read_exact_at(&mut last, file.metadata()?.len() - 1)?;
        if last != *b"\n" {
            writeln!(file)?;
        }
        if !has_header {
            writeln!(file, "{header}")?;
        }
        file.set_permissions(Permissions::from_mode(MODE))?;
        Ok(Self {
            size: file.metadata()?.len(),
            file,
            size_limit,
            is_stopped: false,
            is_failing: false,
        })
    }

    /// Returns whether the line was written.
    pub fn append(&mut self, line: &[u8]) -> bool {
        if !self.is_stopped && self.size + line.len() as u64 > self.size_limit {
            tracing::warn!(
                "the capture has reached its limit of {}, and stops here; \
                 raise --capture-limit for more",
                show_size(self.size_limit)
            );
            self.is_stopped = true;
        }
        if self.is_stopped {
            return false;
        }
        let end = self.file.metadata().map_or(self.size, |file| file.len());
        let Err(error) = self.file.write_all(line) else {
            self.size += line.len() as u64;
            self.is_failing = false;
            return true;
        };
        // Half a line would spoil the next one.
        self.is_stopped = self.file.set_len(end).is_err();
        if !self.is_failing {
            tracing::warn!(
                "cannot write the capture, so calls are left out until it works again: {error}"
            );
        }
        self.is_failing = true;
        false
    }
}
