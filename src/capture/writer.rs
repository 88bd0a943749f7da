//! Redacting and writing on a thread of their own, so that a capture never holds up a record.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use serde_json::value::RawValue;

use super::file::CaptureFile;
use super::{
    CaptureKey, CapturedAnswer, CapturedCall, Checksummer, EnvValues, Redactor, RuleChanges,
};
use crate::admission::{ReviewScanner, Verdict};
use crate::record::Record;
use crate::util::json_pointer::PointerPattern;
use crate::util::memory_budget::{MemoryBudget, MemoryPriority, MemoryReservation, POOL};
use crate::util::worker::{Batch, LossCounter, QueueItem, QueueSize, Worker, WorkerOptions};

/// The most bytes that the calls may hold which wait or are being written.
const QUEUE_MEMORY: usize = 32 << 20;
/// The bytes that are counted for the record that waits with each body.
const RECORD_SIZE: u64 = 2 << 10;
/// How many times its size a call takes while it is redacted and made into a line.
const COPIES: u64 = 3;
/// How long the calls that still wait at the end of the process get to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// The flags that say what to capture, and where.
#[derive(Clone, Default)]
pub struct CaptureOptions {
    pub file: Option<PathBuf>,
    pub size_limit: u64,
    /// More fields of the object to redact, as the user wrote them.
    pub redact: Vec<String>,
    /// The fields whose free text is kept, as the user wrote them.
    pub keep: Vec<String>,
    pub keep_env: bool,
}

/// A handle to the thread that redacts calls and writes them to a capture.
#[derive(Clone)]
pub struct CaptureWriter {
    worker: Worker<QueuedCall>,
    memory: Arc<MemoryBudget>,
}

/// A call that waits to be written, with its share of the process's memory.
struct QueuedCall {
    content: CallContent,
    _memory: MemoryReservation,
}

/// What there is of a call before it is written.
enum CallContent {
    Unredacted {
        record: Box<Record>,
        body: Bytes,
        /// The patch or the converted objects.
        changes: Option<String>,
    },
    /// A line that a proxy in the cluster has redacted already, with digests for checksums.
    Line(Vec<u8>),
}

impl QueueItem for QueuedCall {
    fn bytes(&self) -> usize {
        self.content.size() as usize
    }
}

impl CaptureOptions {
    fn env_values(&self) -> EnvValues {
        if self.keep_env {
            EnvValues::Kept
        } else {
            EnvValues::Checksums
        }
    }

    /// Starts a capture to the file, if one is named.
    pub fn open(&self, lost: LossCounter) -> Result<Option<CaptureWriter>> {
        let Some(path) = &self.file else {
            return Ok(None);
        };
        let about = |error| anyhow!("--capture {}: {error}", path.display());
        let mut file =
            CaptureFile::open(path, self.env_values(), self.size_limit).map_err(about)?;
        let key = CaptureKey::for_writing(path).map_err(about)?;
        if self.keep_env {
            tracing::warn!(
                "with --keep-env, {} holds every `env` value in the clear, passwords too; \
                 use it only on a test cluster",
                path.display()
            );
        }
        self.start(Some(key), lost, move |line| file.append(line))
            .map(Some)
    }

    /// Starts a capture to whoever connects to a loopback port. `attach` reads it through a
    /// port-forward, which keeps the lines out of the pod's log.
    pub fn serve(&self, port: u16, lost: LossCounter) -> Result<CaptureWriter> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        let mut reader: Option<TcpStream> = None;
        self.start(None, lost, move |line| {
            if reader.is_none() {
                reader = listener.accept().ok().map(|(socket, _)| socket);
            }
            reader.take_if(|socket| socket.write_all(line).is_err());
            reader.is_some()
        })
    }

    /// `write` takes one line, and returns whether it was written. With no key, lines keep digests.
    fn start(
        &self,
        key: Option<CaptureKey>,
        lost: LossCounter,
        mut write: impl FnMut(&[u8]) -> bool + Send + 'static,
    ) -> Result<CaptureWriter> {
        let rule_changes = RuleChanges {
            also_secret: patterns("--redact", &self.redact)?,
            also_shown: patterns("--keep", &self.keep)?,
            shows_env: self.keep_env,
            shows_free_text: false,
        };
        let options = self.clone();
        let mut has_warned = false;
        // The worker counts each call that is not reported as done.
        let write_batch = move |batch: &mut Batch<'_, QueuedCall>| {
            while let Some(call) = batch.next() {
                let mut working_memory = POOL.reservation(MemoryPriority::Optional);
                if working_memory.grow_to(COPIES * call.content.size()) {
                    let line = call
                        .content
                        .into_line(&rule_changes, &options, key.as_ref());
                    if !batch.is_abandoned() && line.is_some_and(|line| write(&line)) {
                        batch.done(1);
                    }
                } else if !has_warned {
                    has_warned = true;
                    tracing::warn!(
                        "calls that there is no memory to redact are left out of the capture; \
                         raise the memory limit to keep them"
                    );
                }
            }
        };
        let limits = WorkerOptions {
            thread_name: "capture",
            capacity: QueueSize {
                count: u64::MAX,
                bytes: QUEUE_MEMORY,
            },
            batch: QueueSize {
                count: 1,
                bytes: usize::MAX,
            },
            delay: Duration::ZERO,
        };
        Ok(CaptureWriter {
            worker: Worker::start(limits, lost, write_batch)?,
            memory: MemoryBudget::of(QUEUE_MEMORY as u64),
        })
    }
}

impl CaptureWriter {
    /// Queues a call. `body` is `None` for a request that was too large to keep.
    pub fn add(&self, record: &Record, body: Option<Bytes>, changes: Option<String>) {
        match body {
            Some(body) => self.queue(CallContent::Unredacted {
                record: Box::new(record.clone()),
                body,
                changes,
            }),
            None => self.worker.count_lost(1),
        }
    }

    /// Queues a line that another proxy captured.
    pub fn add_line(&self, line: Vec<u8>) {
        self.queue(CallContent::Line(line));
    }

    fn queue(&self, content: CallContent) {
        let mut memory = self.memory.reservation();
        if memory.grow_to(content.size() + RECORD_SIZE) {
            self.worker.push(QueuedCall {
                content,
                _memory: memory,
            });
        } else {
            self.worker.count_lost(1);
        }
    }

    /// Waits a while for the queue to be written, and counts the rest as lost.
    pub fn flush(&self) {
        self.worker.flush(Instant::now() + FLUSH_TIMEOUT);
    }
}

impl CallContent {
    fn size(&self) -> u64 {
        let bytes = match self {
            Self::Unredacted { body, changes, .. } => {
                body.len() + changes.as_ref().map_or(0, String::len)
            }
            Self::Line(line) => line.len(),
        };
        bytes as u64
    }

    /// The redacted call with its line break, or `None` if the request is not JSON.
    fn into_line(
        self,
        rule_changes: &RuleChanges,
        options: &CaptureOptions,
        key: Option<&CaptureKey>,
    ) -> Option<Vec<u8>> {
        let mut call = match self {
            Self::Unredacted {
                record,
                body,
                changes,
            } => redacted_call(*record, &body, changes, rule_changes, options)?,
            Self::Line(line) => serde_json::from_slice(&line).ok()?,
        };
        if let Some(key) = key {
            let signed = key.sign_digests(call.answer.changes.get(), call.time);
            call.answer.changes = RawValue::from_string(signed).ok()?;
            call.key_id = Some(key.id());
        }
        let mut line = serde_json::to_vec(&call).ok()?;
        line.push(b'\n');
        Some(line)
    }
}

/// Parses the paths that were given with this flag.
fn patterns(flag: &str, paths: &[String]) -> Result<Vec<PointerPattern>> {
    let paths = paths.iter().filter(|path| !path.trim().is_empty());
    let parse = |path: &String| path.parse().map_err(|why| anyhow!("{flag} {path}: {why}"));
    paths.map(parse).collect()
}

/// The redacted call with digests for checksums, or `None` if the request is not JSON.
fn redacted_call(
    record: Record,
    body: &[u8],
    changes: Option<String>,
    rule_changes: &RuleChanges,
    options: &CaptureOptions,
) -> Option<CapturedCall<Box<RawValue>>> {
    let review = ReviewScanner::read(body);
    let mut redactor =
        Redactor::with_rule(rule_changes.rule_for(&review), Some(Checksummer::Digest));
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
        keep: options.keep.clone(),
        free_text_redacted: true,
        key_id: None,
        request,
        answer: CapturedAnswer::of(verdict, &mut redactor),
    })
}
