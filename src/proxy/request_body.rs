//! The caller's request body: scanned, and kept if there is room, as it streams to the webhook.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::read_ahead::{READ_AHEAD, ReadAhead};
use crate::admission::Scanner;
use crate::upstream::Progress;
use crate::util::memory_budget::{MemoryBudget, Share};
use crate::util::sync::lock;

/// After a failure the rest of the request is read, or closing would reset the connection before
/// the caller had seen our answer. These bound that.
const DRAIN_PAUSE: Duration = Duration::from_millis(250);
const DRAIN_TOTAL: Duration = Duration::from_secs(2);

/// A copy of the request, within `--check-memory`. Holding hyper's own pieces would pin its larger buffers.
pub struct Kept {
    bytes: Vec<u8>,
    share: Share,
}

impl Kept {
    fn push(&mut self, piece: &[u8], declared: Option<u64>) -> bool {
        let needed = (self.bytes.len() + piece.len()) as u64;
        if needed > self.bytes.capacity() as u64 {
            // With no declared length it grows by an eighth, so that little of the share lies unused.
            let room = declared.unwrap_or(needed + needed / 8).max(needed);
            if !self.share.grow_to(room) {
                return false;
            }
            self.bytes.reserve_exact(room as usize - self.bytes.len());
        }
        self.bytes.extend_from_slice(piece);
        true
    }

    pub fn size(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.bytes).into()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Open,
    Complete,
    /// The caller hung up, or sent a body that is not valid HTTP.
    Broken,
}

pub struct Inbound {
    body: Incoming,
    ahead: ReadAhead,
    pub state: State,
    pub declared: Option<u64>,
    pub received: u64,
    limit: u64,
    forwarding: bool,
    /// `None` once taken, or after a panic.
    pub scanner: Option<Scanner>,
    pub kept: Option<Kept>,
    always_kept: bool,
    /// Whether the last poll found that the caller had sent nothing more yet.
    pub starved: bool,
}

/// What the call, its drop guard and the connection to the webhook all work on.
pub struct Shared {
    pub inbound: Mutex<Inbound>,
    pub progress: Mutex<Progress>,
    /// Held here, since the buffers may outlive the call. `None` for a call that was refused.
    pub memory: Option<Share>,
}

impl Inbound {
    pub fn new(body: Incoming, limit: u64, memory: &Arc<MemoryBudget>, always_kept: bool) -> Self {
        let declared = body.size_hint().exact();
        Self {
            state: if body.is_end_stream() {
                State::Complete
            } else {
                State::Open
            },
            kept: Some(Kept {
                bytes: Vec::new(),
                share: memory.share(),
            }),
            body,
            ahead: ReadAhead::default(),
            declared,
            received: 0,
            limit,
            forwarding: true,
            scanner: Some(Scanner::default()),
            always_kept,
            starved: false,
        }
    }

    pub fn is_too_large(&self) -> bool {
        self.received.max(self.declared.unwrap_or(0)) > self.limit
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Frame<Bytes>>> {
        if self.state != State::Open {
            return Poll::Ready(None);
        }
        self.starved = true;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.starved = false;
        self.state = match &frame {
            Some(Err(_)) => State::Broken,
            Some(Ok(_)) if !self.body.is_end_stream() => State::Open,
            _ => State::Complete,
        };
        let frame = frame.and_then(Result::ok);
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            self.observe(data);
        }
        Poll::Ready(frame)
    }

    fn observe(&mut self, data: &Bytes) {
        self.received += data.len() as u64;
        let scan = |scanner: &mut Scanner| {
            #[cfg(test)]
            assert_ne!(
                data,
                super::panic_tests::PANIC_IN_SCANNER,
                "this panic is planted"
            );
            scanner.feed(data);
        };
        self.scanner
            .take_if(|scanner| catch_unwind(AssertUnwindSafe(|| scan(scanner))).is_err());
        let needless = !self.always_kept
            && self
                .scanner
                .as_ref()
                .is_some_and(Scanner::is_plain_admission);
        self.kept
            .take_if(|kept| needless || !kept.push(data, self.declared));
    }

    /// With no room in `memory` the rest waits in the kernel, and a hang-up is seen only later.
    pub fn read_ahead(&mut self, cx: &mut Context<'_>, memory: &Arc<MemoryBudget>) {
        let end = self.declared.unwrap_or(u64::MAX).min(READ_AHEAD);
        while self.state == State::Open
            && self.received < READ_AHEAD
            && self
                .ahead
                .make_room(end.saturating_sub(self.received), memory)
            && let Poll::Ready(Some(frame)) = self.poll_next(cx)
        {
            self.ahead.push(frame);
        }
    }

    fn is_forwarded(&self) -> bool {
        self.state == State::Complete && self.ahead.is_empty()
    }
}

impl Shared {
    /// Stops forwarding, and reads what the caller is still sending.
    pub async fn drain(&self) {
        let start = Instant::now();
        lock(&self.inbound).forwarding = false;
        while lock(&self.inbound).state == State::Open && start.elapsed() < DRAIN_TOTAL {
            let next = std::future::poll_fn(|cx| lock(&self.inbound).poll_next(cx));
            if tokio::time::timeout(DRAIN_PAUSE, next).await.is_err() {
                return;
            }
        }
    }
}

/// The request body as the webhook's connection sees it.
pub struct Forwarded(pub Arc<Shared>);

impl Body for Forwarded {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut inbound = lock(&self.0.inbound);
        let frame = match inbound.ahead.pop() {
            None if inbound.forwarding => ready!(inbound.poll_next(cx)),
            frame => frame,
        };
        // An error, so that the webhook never takes a part of a request for the whole.
        if !inbound.forwarding || inbound.state == State::Broken || inbound.is_too_large() {
            return Poll::Ready(Some(Err(io::Error::other("the request's body broke off"))));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.0.inbound).is_forwarded()
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0.inbound)
            .declared
            .map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
