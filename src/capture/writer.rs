//! Redacting and writing on a thread of their own, so that a capture never holds up a record.

use std::fs::{File, OpenOptions, Permissions};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use serde_json::json;
use serde_json::value::RawValue;

use super::{CapturedAnswer, CapturedCall, EnvValues, HEADER_KEY, Redactor, VERSION, version_of};
use crate::admission::{ReviewScanner, Verdict};
use crate::output::FileKind;
use crate::record::Record;
use crate::util::json_pointer::PointerPattern;
use crate::util::memory_budget::{MemoryBudget, POOL, Priority, Share};
use crate::util::sync::lock;
use crate::util::units::show_size;

const QUEUE_MEMORY: u64 = 32 << 20;
/// For the record that waits with each body.
const JOB_OVERHEAD: u64 = 2 << 10;
/// The redacted copy of a call, and the line that grows from it.
const COPIES: u64 = 3;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct CaptureOptions {
    pub file: Option<PathBuf>,
    pub size_limit: u64,
    /// More places in the object to redact.
    pub redact: Vec<String>,
    pub keep_env: bool,
}

enum Job {
    Call(Box<Record>, Bytes, Option<String>),
    /// Already redacted, by a proxy in the cluster.
    Line(Vec<u8>),
}

#[derive(Clone)]
pub struct CaptureWriter {
    jobs: mpsc::Sender<(Job, Share)>,
    queue_memory: Arc<MemoryBudget>,
    backlog: Arc<Mutex<Backlog>>,
    lost: Arc<AtomicU64>,
}

#[derive(Default)]
struct Backlog {
    /// Queued, or being written.
    calls: u64,
    /// What was left has been counted as lost, and so must not be written.
    is_abandoned: bool,
}

impl CaptureOptions {
    pub(super) fn env_values(&self) -> EnvValues {
        if self.keep_env {
            EnvValues::Kept
        } else {
            EnvValues::Checksums
        }
    }

    pub fn open(&self, lost: Arc<AtomicU64>) -> Result<Option<CaptureWriter>> {
        let Some(path) = &self.file else {
            return Ok(None);
        };
        let mut file = open(path, self.env_values())
            .map_err(|error| anyhow!("--capture {}: {error}", path.display()))?;
        if self.keep_env {
            tracing::warn!(
                "with --keep-env, {} holds every `env` value in the clear, passwords too; use it only on a test cluster",
                path.display()
            );
        }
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
    pub fn serve(&self, port: u16, lost: Arc<AtomicU64>) -> Result<CaptureWriter> {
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
    ) -> Result<CaptureWriter> {
        let also_secret = self.redact.iter().filter(|path| !path.trim().is_empty());
        let also_secret: Vec<PointerPattern> = also_secret
            .map(|path| {
                path.parse()
                    .map_err(|why| anyhow!("--redact {path}: {why}"))
            })
            .collect::<Result<_>>()?;
        let (jobs, waiting) = mpsc::channel();
        let capture = CaptureWriter {
            jobs,
            queue_memory: MemoryBudget::of(QUEUE_MEMORY),
            backlog: Arc::default(),
            lost: lost.clone(),
        };
        let (backlog, options) = (capture.backlog.clone(), self.clone());
        let write_each = move || {
            let mut warned = false;
            for (job, _queued) in waiting {
                let mut working = POOL.share(Priority::Optional);
                let has_room = working.grow_to(COPIES * job.size());
                if !has_room && !std::mem::replace(&mut warned, true) {
                    tracing::warn!(
                        "calls that there is no memory to redact are left out of the capture; raise the memory limit to keep them"
                    );
                }
                let line = has_room
                    .then(|| job.into_line(&also_secret, &options))
                    .flatten();
                let is_wanted = !lock(&backlog).is_abandoned;
                let is_written = is_wanted && line.is_some_and(|line| write(&ended(line)));
                let mut backlog = lock(&backlog);
                if backlog.is_abandoned {
                    return;
                }
                backlog.calls -= 1;
                lost.fetch_add(u64::from(!is_written), Relaxed);
            }
        };
        let thread = std::thread::Builder::new().name("capture".into());
        thread.spawn(write_each)?;
        Ok(capture)
    }
}

fn ended(mut line: Vec<u8>) -> Vec<u8> {
    line.truncate(line.trim_ascii_end().len());
    line.push(b'\n');
    line
}

impl Job {
    fn size(&self) -> u64 {
        let bytes = match self {
            Self::Call(_, body, changes) => body.len() + changes.as_ref().map_or(0, String::len),
            Self::Line(line) => line.len(),
        };
        bytes as u64
    }

    fn into_line(
        self,
        also_secret: &[PointerPattern],
        options: &CaptureOptions,
    ) -> Option<Vec<u8>> {
        match self {
            Self::Call(record, body, changes) => {
                let redact = AssertUnwindSafe(|| {
                    redacted_call(*record, &body, changes, also_secret, options)
                });
                let call = catch_unwind(redact).ok()??;
                serde_json::to_vec(&call).ok()
            }
            Self::Line(line) => Some(line),
        }
    }
}

/// The call as a capture holds it, or `None` if the request is not JSON.
fn redacted_call(
    record: Record,
    body: &[u8],
    changes: Option<String>,
    also_secret: &[PointerPattern],
    options: &CaptureOptions,
) -> Option<CapturedCall<Box<RawValue>>> {
    let review = ReviewScanner::read(body);
    let mut redactor = Redactor::with_options(&review, also_secret, options.env_values());
    let request = RawValue::from_string(redactor.review(body)?).ok()?;
    let redacted = redactor.changed;
    let verdict = Verdict {
        outcome: record.outcome,
        cause: record.cause,
        response: record.response,
        changes,
        ..Verdict::default()
    };
    Some(CapturedCall {
        time: record.time,
        webhook: record.webhook,
        webhook_type: record.webhook_type,
        path: record.path?,
        latency_ms: record.timing.total_ms,
        redacted,
        env_values: options.env_values(),
        redact: options.redact.clone(),
        request,
        answer: CapturedAnswer::of(verdict, &mut redactor),
    })
}

/// Appends to an earlier capture, and to nothing else.
fn open(path: &Path, env_values: EnvValues) -> Result<File> {
    const CAPTURE: FileKind = FileKind {
        name: "a capture of this version or an earlier one",
        starts_like: |start| matches!(version_of(start), Some(1..=VERSION)),
    };
    let mut options = OpenOptions::new();
    let mut file = CAPTURE.open(
        path,
        options.read(true).append(true).create(true).mode(0o600),
    )?;
    if !file.metadata()?.is_file() {
        bail!("it is not a plain file, and bodies must stay out of logs; give a file");
    }
    let header = json!({HEADER_KEY: VERSION, "env_values": env_values}).to_string();
    if file.metadata()?.len() == 0 {
        writeln!(file, "{header}")?;
    }
    let mut start = vec![0; header.len()];
    let has_header = file.read_exact_at(&mut start, 0).is_ok() && start == header.as_bytes();
    if !has_header && env_values == EnvValues::Kept {
        bail!(
            "its first line says that it holds no `env` values; with --keep-env, give a new file"
        );
    }
    let mut last = [b'\n'];
    file.read_exact_at(&mut last, file.metadata()?.len() - 1)?;
    file.write_all(if last == *b"\n" { b"" } else { b"\n" })?;
    if !has_header {
        writeln!(file, "{header}")?;
    }
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file)
}

impl CaptureWriter {
    /// `body` is `None` for a request that was too large to keep.
    pub fn add(&self, record: &Record, body: Option<Bytes>, changes: Option<String>) {
        match body {
            Some(body) => self.queue(Job::Call(Box::new(record.clone()), body, changes)),
            None => drop(self.lost.fetch_add(1, Relaxed)),
        }
    }

    pub fn add_line(&self, line: Vec<u8>) {
        self.queue(Job::Line(line));
    }

    fn queue(&self, job: Job) {
        let mut share = self.queue_memory.share();
        let mut backlog = lock(&self.backlog);
        if share.grow_to(job.size() + JOB_OVERHEAD) && self.jobs.send((job, share)).is_ok() {
            backlog.calls += 1;
        } else {
            self.lost.fetch_add(1, Relaxed);
        }
    }

    /// Waits a while for the backlog to be written, and counts the rest as lost.
    pub fn flush(&self) {
        let start = Instant::now();
        while lock(&self.backlog).calls > 0 && start.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(5));
        }
        let mut backlog = lock(&self.backlog);
        let unwritten = std::mem::take(&mut backlog.calls);
        backlog.is_abandoned |= unwritten > 0;
        self.lost.fetch_add(unwritten, Relaxed);
    }
}
