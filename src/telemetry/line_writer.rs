//! Lines written by a thread of their own, so that a full disk or an unread pipe blocks nobody.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::record::table::Style;
use crate::util::sync::lock;

const MAX_QUEUED: usize = 4 << 20;
/// A pipe takes this much whole or not at all, so a write that blocks has delivered no line.
const PIPE_BUF: usize = 4096;

#[derive(Clone)]
pub struct Sink(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    /// The lines of the thread's batch that are still to be written.
    in_hand: AtomicU64,
    lost: Arc<AtomicU64>,
}

#[derive(Default)]
struct State {
    queued: Vec<u8>,
    writing: bool,
    /// The file to go on with, and whether it ends in half a line.
    next_file: Option<(File, bool)>,
}

pub fn style_of(stream: &(impl IsTerminal + std::os::fd::AsFd)) -> Style {
    let plain =
        super::variable("NO_COLOR").is_some() || super::variable("TERM").as_deref() == Some("dumb");
    Style {
        colour: stream.is_terminal() && !plain,
        width: terminal_size::terminal_size_of(stream).map(|(width, _)| width.0.into()),
    }
}

fn lines_in(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

impl Sink {
    /// `torn` says that the file ends in half a line. `failed` hears the first error of a run.
    pub fn start(
        mut file: File,
        mut torn: bool,
        lost: Arc<AtomicU64>,
        failed: fn(&io::Error),
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            state: Mutex::default(),
            changed: Condvar::new(),
            in_hand: AtomicU64::new(0),
            lost,
        });
        let sink = Self(shared.clone());
        std::thread::Builder::new()
            .name("write".into())
            .spawn(move || {
                let (mut batch, mut failing) = (Vec::new(), false);
                loop {
                    if let Some(next) = shared.exchange(&mut batch) {
                        (file, torn) = next;
                    }
                    let result = write_lines(&mut file, &batch, &mut torn, &shared.in_hand);
                    let unwritten = shared.in_hand.swap(0, Relaxed);
                    shared.lost.fetch_add(unwritten, Relaxed);
                    if let (Err(error), false) = (&result, failing) {
                        failed(error);
                    }
                    failing = result.is_err();
                }
            })?;
        Ok(sink)
    }

    /// Queues whole lines. Returns false if they had to be dropped.
    pub fn write(&self, lines: &[u8]) -> bool {
        let mut state = lock(&self.0.state);
        let fits = state.queued.len() + lines.len() <= MAX_QUEUED;
        if fits {
            state.queued.extend_from_slice(lines);
            self.0.changed.notify_all();
        } else {
            self.0.lost.fetch_add(lines_in(lines), Relaxed);
        }
        fits
    }

    /// Takes effect between batches, so that no line is lost or split.
    pub fn switch_to(&self, file: File, torn: bool) {
        lock(&self.0.state).next_file = Some((file, torn));
        self.0.changed.notify_all();
    }

    /// What is still unwritten at the deadline counts as lost.
    pub fn flush(&self, deadline: Instant) {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let busy = |state: &mut State| state.writing || !state.queued.is_empty();
        let waited = self
            .0
            .changed
            .wait_timeout_while(lock(&self.0.state), timeout, busy);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let unwritten = lines_in(&state.queued) + self.0.in_hand.load(Relaxed);
        self.0.lost.fetch_add(unwritten, Relaxed);
    }
}

impl Shared {
    /// Swaps a written batch for the next one. Returns the file to write it to, if that is a new one.
    fn exchange(&self, batch: &mut Vec<u8>) -> Option<(File, bool)> {
        batch.clear();
        batch.shrink_to(256 << 10);
        let mut state = lock(&self.state);
        state.writing = false;
        self.changed.notify_all();
        let mut state = self
            .changed
            .wait_while(state, |state| {
                state.queued.is_empty() && state.next_file.is_none()
            })
            .unwrap_or_else(PoisonError::into_inner);
        std::mem::swap(&mut state.queued, batch);
        self.in_hand.store(lines_in(batch), Relaxed);
        state.writing = true;
        state.next_file.take()
    }
}

/// As many whole lines as a pipe takes at once, or one that is longer.
fn next_piece(rest: &[u8]) -> &[u8] {
    let fitting = memchr::memrchr(b'\n', &rest[..rest.len().min(PIPE_BUF)]);
    let end = fitting.or_else(|| memchr::memchr(b'\n', rest));
    end.map_or(rest, |end| &rest[..=end])
}

/// Counts `unwritten` down. A line cut short by an earlier error is ended first, so that it spoils no other.
fn write_lines(
    file: &mut File,
    mut rest: &[u8],
    torn: &mut bool,
    unwritten: &AtomicU64,
) -> io::Result<()> {
    if *torn {
        file.write_all(b"\n")?;
        *torn = false;
    }
    // A file waits for no reader, and fewer writes are cheaper.
    let is_file = file.metadata().is_ok_and(|metadata| metadata.is_file());
    while !rest.is_empty() {
        match file.write(if is_file { rest } else { next_piece(rest) }) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => {
                *torn = rest[written - 1] != b'\n';
                unwritten.fetch_sub(lines_in(&rest[..written]), Relaxed);
                rest = &rest[written..];
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // Whoever shares this pipe may have made it non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(Duration::from_millis(10))
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn lines_behind_a_blocked_write_are_counted() {
        let ((mut reader, writer), lost) = (io::pipe().unwrap(), Arc::<AtomicU64>::default());
        let sink = Sink::start(OwnedFd::from(writer).into(), false, lost.clone(), |_| {}).unwrap();
        let line = format!("{}\n", "a".repeat(999));
        sink.write(line.repeat(4000).as_bytes());
        // Once a byte has come, the thread holds them all, and these are queued behind them.
        reader.read_exact(&mut [0]).unwrap();
        sink.write(line.repeat(4000).as_bytes());

        sink.flush(Instant::now());
        let counted = lost.load(Relaxed);
        // No pipe holds more than 1 MiB.
        assert!((6900..=8000).contains(&counted), "{counted}");
    }
}
