//! Lines written by a thread of their own, so that a full disk or an unread pipe blocks nobody.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::util::sync::lock;
use crate::util::worker::{Batch, LossCounter, QueueItem, QueueSize, Worker, WorkerOptions};

/// The queue of one file.
const QUEUE: WorkerOptions = WorkerOptions {
    thread_name: "write",
    capacity: QueueSize {
        count: 65_536,
        bytes: 4 << 20,
    },
    batch: QueueSize {
        count: 512,
        bytes: 256 << 10,
    },
    delay: Duration::ZERO,
};
/// What a pipe takes whole or not at all, so that a write that blocks has delivered no line.
const PIPE_BUF: usize = 4096;
/// The pause before another write to a full pipe that does not block.
const FULL_PIPE_PAUSE: Duration = Duration::from_millis(10);

/// A file, pipe or terminal that lines are appended to.
pub struct LineFile {
    pub file: File,
    /// Whether an earlier write was cut short. That line is ended first, so that it spoils no other.
    pub ends_mid_line: bool,
}

impl From<File> for LineFile {
    fn from(file: File) -> Self {
        Self {
            file,
            ends_mid_line: false,
        }
    }
}

/// Whole lines that wait to be written.
struct QueuedLines(Box<[u8]>);

impl QueueItem for QueuedLines {
    fn bytes(&self) -> usize {
        self.0.len()
    }

    fn count(&self) -> u64 {
        count_lines(&self.0)
    }
}

/// A handle to the thread that writes to one file.
#[derive(Clone)]
pub struct LineWriter {
    worker: Worker<QueuedLines>,
    /// The file to go on with. It is not queued, since a full queue must not drop it.
    next_file: Arc<Mutex<Option<LineFile>>>,
}

impl LineWriter {
    /// Starts the thread. Lines wait up to `delay` for more. `on_error` is called for the first of
    /// each run of failed writes.
    pub fn start(
        mut file: LineFile,
        delay: Duration,
        lost: LossCounter,
        on_error: fn(&io::Error),
    ) -> io::Result<Self> {
        let next_file = Arc::<Mutex<Option<LineFile>>>::default();
        let offered = next_file.clone();
        let mut is_failing = false;
        let worker = Worker::start(WorkerOptions { delay, ..QUEUE }, lost, move |batch| {
            if let Some(next) = lock(&offered).take() {
                file = next;
            }
            let result = file.write_batch(batch);
            if !is_failing && let Err(error) = &result {
                on_error(error);
            }
            is_failing = result.is_err();
        })?;
        Ok(Self { worker, next_file })
    }

    /// Queues whole lines. Returns false if they had to be dropped.
    pub fn write(&self, lines: &[u8]) -> bool {
        self.worker.push(QueuedLines(lines.into()))
    }

    /// Goes on with another file. That takes effect between batches, so no line is lost or split.
    pub fn switch_to(&self, file: LineFile) {
        *lock(&self.next_file) = Some(file);
        // This wakes the thread, so that the old file is closed even if no line follows.
        self.write(&[]);
    }

    /// Waits until the lines so far are written. Those left at the deadline count as lost.
    pub fn flush(&self, deadline: Instant) {
        self.worker.flush(deadline);
    }

    /// Like [`Self::flush`], but the lines left at the deadline may still be written later.
    pub fn wait_until_written(&self, deadline: Instant) {
        self.worker.wait_until_idle(deadline);
    }
}

impl LineFile {
    fn write_batch(&mut self, batch: &mut Batch<'_, QueuedLines>) -> io::Result<()> {
        if self.ends_mid_line {
            self.file.write_all(b"\n")?;
            self.ends_mid_line = false;
        }
        // A plain file waits for no reader, and fewer writes are cheaper.
        let is_plain_file = self.file.metadata().is_ok_and(|file| file.is_file());
        while let Some(lines) = batch.next() {
            let mut rest = &lines.0[..];
            while !rest.is_empty() {
                let piece = if is_plain_file {
                    rest
                } else {
                    pipe_sized(rest)
                };
                let written = self.write_some(piece)?;
                batch.done(count_lines(&rest[..written]));
                rest = &rest[written..];
            }
        }
        Ok(())
    }

    /// Writes at least one byte, and returns how many.
    fn write_some(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.file.write(bytes) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => {
                    self.ends_mid_line = bytes[written - 1] != b'\n';
                    return Ok(written);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // Whoever shares this pipe may have made it non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    std::thread::sleep(FULL_PIPE_PAUSE);
                }
                Err(error) => return Err(error),
            }
        }
    }
}

fn count_lines(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

/// As many whole lines as a pipe takes at once, or one that is longer.
fn pipe_sized(lines: &[u8]) -> &[u8] {
    let fitting = memchr::memrchr(b'\n', &lines[..lines.len().min(PIPE_BUF)]);
    let end = fitting.or_else(|| memchr::memchr(b'\n', lines));
    end.map_or(lines, |end| &lines[..=end])
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn lines_behind_a_blocked_write_are_counted() {
        let (mut reader, pipe) = io::pipe().unwrap();
        let lost = LossCounter::default();
        let file = File::from(OwnedFd::from(pipe));
        let writer = LineWriter::start(file.into(), Duration::ZERO, lost.clone(), |_| {}).unwrap();
        let line = format!("{}\n", "a".repeat(999));
        writer.write(line.repeat(4000).as_bytes());
        // Once a byte has come, the thread holds them all, and these are queued behind them.
        reader.read_exact(&mut [0]).unwrap();
        writer.write(line.repeat(4000).as_bytes());

        writer.flush(Instant::now());
        let counted = lost.load(Relaxed);
        // No pipe holds more than 1 MiB.
        assert!((6900..=8000).contains(&counted), "{counted}");
    }
}
