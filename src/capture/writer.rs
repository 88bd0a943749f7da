//! Redacting and writing on a thread of their own, so that a capture never holds up a record.

use std::fs::{File, OpenOptions, Permissions};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;

use super::{Call, FieldPath, HEADER_KEY, VERSION, version_of};
use crate::files::FileKind;
use crate::record::Record;
use crate::util::units::show_size;

const MAX_QUEUED: usize = 32 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct Options {
    pub file: Option<PathBuf>,
    pub size_limit: u64,
    /// More places in the object to redact.
    pub redact: Vec<String>,
}

enum Job {
    Call(Box<Record>, Bytes, Option<String>),
    /// Already redacted, by a proxy in the cluster.
    Line(Vec<u8>),
}

#[derive(Clone)]
pub struct Capture {
    jobs: mpsc::Sender<(Job, usize)>,
    queued: Arc<AtomicUsize>,
    lost: Arc<AtomicU64>,
}

impl Options {
    pub fn open(&self, lost: Arc<AtomicU64>) -> Result<Option<Capture>> {
        let Some(path) = &self.file else {
            return Ok(None);
        };
        let mut file =
            open(path).map_err(|error| anyhow!("--capture {}: {error}", path.display()))?;
        let (mut size, limit) = (file.metadata()?.len(), self.size_limit);
        let (mut stopped, mut failing) = (false, false);
        self.start(lost, move |line| {
            if !stopped && size + line.len() as u64 > limit {
                tracing::warn!(
                    "the capture has reached its limit of {}, and stops here; raise --capture-limit for more",
                    show_size(limit)
                );
                stopped = true;
            }
            if stopped {
                return false;
            }
            let end = file.metadata().map_or(size, |metadata| metadata.len());
            let written = file.write_all(line);
            match &written {
                Ok(()) => size += line.len() as u64,
                Err(error) => {
                    // Half a line would spoil the next one.
                    stopped = file.set_len(end).is_err();
                    if !failing {
                        tracing::warn!("cannot write the capture, so calls are left out until it works again: {error}");
                    }
                }
            }
            failing = written.is_err();
            !failing
        })
        .map(Some)
    }

    /// For `attach`, which reads the lines through a port-forward and so keeps them out of pod logs.
    pub fn serve(&self, port: u16, lost: Arc<AtomicU64>) -> Result<Capture> {
        let listener = TcpListener::bind((std::net::Ipv4Addr::LOCALHOST, port))?;
        let mut reader: Option<TcpStream> = None;
        self.start(lost, move |line| {
            reader = reader
                .take()
                .or_else(|| listener.accept().ok().map(|(socket, _)| socket));
            reader.take_if(|socket| socket.write_all(line).is_err());
            reader.is_some()
        })
    }

    fn start(
        &self,
        lost: Arc<AtomicU64>,
        mut write: impl FnMut(&[u8]) -> bool + Send + 'static,
    ) -> Result<Capture> {
        let named = self.redact.iter().filter(|path| !path.trim().is_empty());
        let named: Vec<FieldPath> = named
            .map(|path| {
                path.parse()
                    .map_err(|why| anyhow!("--redact {path}: {why}"))
            })
            .collect::<Result<_>>()?;
        let (jobs, waiting) = mpsc::channel();
        let capture = Capture {
            jobs,
            queued: Arc::default(),
            lost: lost.clone(),
        };
        let queued = capture.queued.clone();
        let write_each = move || {
            for (job, weight) in waiting {
                let line = job.into_line(&named);
                if !line.is_some_and(|line| write(&[line.trim_ascii_end(), b"\n"].concat())) {
                    lost.fetch_add(1, Relaxed);
                }
                queued.fetch_sub(weight, Relaxed);
            }
        };
        let thread = std::thread::Builder::new().name("capture".into());
        thread.spawn(write_each)?;
        Ok(capture)
    }
}

impl Job {
    fn into_line(self, named: &[FieldPath]) -> Option<Vec<u8>> {
        match self {
            Self::Call(record, body, changes) => {
                let redact = AssertUnwindSafe(|| Call::of(*record, &body, changes, named));
                let call = catch_unwind(redact).ok()??;
                serde_json::to_vec(&call).ok()
            }
            Self::Line(line) => Some(line),
        }
    }
}

/// Appends to an earlier capture, and to nothing else.
fn open(path: &Path) -> Result<File> {
    const CAPTURE: FileKind = FileKind {
        name: "a capture of this version",
        starts_like: |start| version_of(start) == Some(VERSION),
    };
    let mut options = OpenOptions::new();
    let mut file = CAPTURE.open(
        path,
        options.read(true).append(true).create(true).mode(0o600),
    )?;
    if !file.metadata()?.is_file() {
        bail!("it is not a plain file, and bodies must stay out of logs; give a file");
    }
    if file.metadata()?.len() == 0 {
        writeln!(file, "{{\"{HEADER_KEY}\":{VERSION}}}")?;
    }
    let mut last = [b'\n'];
    file.read_exact_at(&mut last, file.metadata()?.len() - 1)?;
    file.write_all(if last == *b"\n" { b"" } else { b"\n" })?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file)
}

impl Capture {
    /// `body` is `None` for a request that was too large to keep.
    pub fn add(&self, record: &Record, body: Option<Bytes>, changes: Option<String>) {
        match body {
            Some(body) => self.queue(
                body.len() + changes.as_ref().map_or(0, String::len),
                Job::Call(Box::new(record.clone()), body, changes),
            ),
            None => drop(self.lost.fetch_add(1, Relaxed)),
        }
    }

    pub fn add_line(&self, line: Vec<u8>) {
        self.queue(line.len(), Job::Line(line));
    }

    fn queue(&self, weight: usize, job: Job) {
        if self.queued.fetch_add(weight, Relaxed) > MAX_QUEUED
            || self.jobs.send((job, weight)).is_err()
        {
            self.queued.fetch_sub(weight, Relaxed);
            self.lost.fetch_add(1, Relaxed);
        }
    }

    pub fn flush(&self) {
        let start = Instant::now();
        while self.queued.load(Relaxed) > 0 && start.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
