//! Every file that a flag names is opened for writing here. A slip such as
//! `report --html a.jsonl b.jsonl` must not cost anyone a log, a key or a kubeconfig.

use std::collections::BTreeMap;
use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, anyhow, bail, ensure};

use crate::util::sync::lock;

/// How much of a file is read to tell its kind.
const SNIFF_BYTES: u64 = 64 << 10;

/// The kind of each file that this process has opened, since two flags may name one empty file.
static OPENED: Mutex<BTreeMap<PathBuf, &str>> = Mutex::new(BTreeMap::new());

/// A kind of file that we write. The caller puts the flag and the path before an error.
pub struct FileKind {
    /// The kind's name, as in "it holds something other than …".
    pub name: &'static str,
    /// Whether a file that starts with this text is one.
    pub starts_like: fn(&str) -> bool,
}

impl FileKind {
    /// Fails if `append_to` and `replace` would refuse the file, so that no work is done in vain.
    pub fn check(&self, path: &Path) -> Result<()> {
        if redirected_to(path).is_some() {
            return Ok(());
        }
        self.check_content(path)
    }

    /// As `check`, for a file that is opened only when the work is over.
    pub fn check_with_folder(&self, path: &Path) -> Result<()> {
        let has_folder = std::path::absolute(path)?
            .parent()
            .is_some_and(Path::is_dir);
        ensure!(!path.is_dir(), "it is a folder; name a file");
        ensure!(has_folder, "its folder does not exist; create it first");
        self.check(path)
    }

    /// Passes a file of this kind, one that is new or empty, a pipe and a terminal.
    fn check_content(&self, path: &Path) -> Result<()> {
        let (Ok(found), Ok(real_path)) = (path.metadata(), path.canonicalize()) else {
            return Ok(());
        };
        ensure!(
            !found.file_type().is_block_device(),
            "it is a disk; choose a file"
        );
        if !found.is_file() {
            return Ok(());
        }
        if let Some(other) = lock(&OPENED).get(&real_path)
            && *other != self.name
        {
            bail!("another flag names it as {other}; give each a file of its own");
        }
        if found.len() == 0 {
            return Ok(());
        }
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(SNIFF_BYTES).read_to_end(&mut start));
        read.map_err(|error| {
            anyhow!("cannot read it to see what it holds: {error}; choose another file")
        })?;
        ensure!(
            (self.starts_like)(&String::from_utf8_lossy(&start)),
            "it holds something other than {}, and is left as it is; \
             choose another file, or remove this one",
            self.name
        );
        Ok(())
    }

    /// Opens the file, unless it holds something of another kind.
    pub fn open(&self, path: &Path, options: &OpenOptions) -> Result<File> {
        self.check_content(path)?;
        let file = options.open(path).map_err(|error| {
            anyhow!(
                "cannot open it: {error}; \
                 check that its folder exists and that this user may write there"
            )
        })?;
        if let Ok(real_path) = path.canonicalize() {
            lock(&OPENED).insert(real_path, self.name);
        }
        Ok(file)
    }

    /// Opens or creates the file, to add to its end.
    pub fn append_to(&self, path: &Path) -> Result<File> {
        match redirected_to(path) {
            Some(stream) => Ok(stream),
            None => self.open(path, File::options().append(true).create(true)),
        }
    }

    /// Writes the whole file.
    pub fn replace(&self, path: &Path, content: &str) -> Result<()> {
        let mut file = match redirected_to(path) {
            Some(stream) => stream,
            None => self.open(
                path,
                File::options().write(true).create(true).truncate(true),
            )?,
        };
        file.write_all(content.as_bytes())
            .map_err(|error| anyhow!("cannot write it: {error}; check the space on its disk"))
    }
}

/// Our stdout or stderr, if the shell has sent it to this file. Opening `/dev/stdout` afresh
/// would empty a file that `>>` was meant to keep.
fn redirected_to(path: &Path) -> Option<File> {
    let named = path.metadata().ok().filter(Metadata::is_file)?;
    let is_named = |file: Metadata| file.dev() == named.dev() && file.ino() == named.ino();
    [io::stdout().as_fd(), io::stderr().as_fd()]
        .into_iter()
        .filter_map(|stream| stream.try_clone_to_owned().ok().map(File::from))
        .find(|stream| stream.metadata().is_ok_and(is_named))
}
