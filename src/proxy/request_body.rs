//! The caller's request body: scanned, and kept if there is room, as it streams to the webhook.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::limits::bytes::ByteLimit;
use super::limits::frames::StreamBacklog;
use super::read_ahead::{READ_AHEAD, ReadAhead};
use crate::admission::ReviewScanner;
use crate::record::Phase;
use crate::upstream::CallProgress;
use crate::util::memory_budget::{MemoryBudget, MemoryReservation};
use crate::util::sync::lock;

/// How long `drain` waits for the next piece of a request.
const DRAIN_PAUSE: Duration = Duration::from_millis(250);
/// How long `drain` takes at most.
const DRAIN_TOTAL: Duration = Duration::from_secs(2);

/// A copy of the request's body, against which a patch is checked. Holding hyper's own pieces
/// instead would pin its larger buffers.
pub struct RequestCopy {
    bytes: Vec<u8>,
    reservation: MemoryReservation,
}

impl RequestCopy {
    /// Returns whether there was memory for the piece.
    fn push(&mut self, piece: &[u8], declared: Option<u64>) -> bool {
        let needed = (self.bytes.len() + piece.len()) as u64;
        if needed > self.bytes.capacity() as u64 {
            // With no declared length it grows by an eighth, so that little of the share lies unused.
            let room = declared.unwrap_or(needed + needed / 8).max(needed);
            if !self.reservation.grow_to(room) {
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

/// How much of a request's body has arrived.
#[derive(Clone, Copy, PartialEq)]
pub enum BodyState {
    /// More is to come.
    Open,
    /// The caller has sent all of it.
    Complete,
    /// The caller hung up, or sent a body that is not valid HTTP.
    Broken,
}

/// The body of a caller's request, and what has been learnt from it so far.
pub struct RequestBody {
    body: Incoming,
    /// Its frames that wait to be read, if it comes over HTTP/2.
    pub frames: Option<StreamBacklog>,
    ahead: ReadAhead,
    pub state: BodyState,
    /// Its Content-Length.
    pub declared: Option<u64>,
    pub received: u64,
    limit: u64,
    is_forwarding: bool,
    /// This is `None` once taken, or after a panic.
    pub scanner: Option<ReviewScanner>,
    /// This is `None` if there was no memory for it, or it is not needed.
    pub copy: Option<RequestCopy>,
    /// Whether the last poll found that the caller had sent nothing more yet.
    pub is_waiting_for_caller: bool,
}

/// What the call, its drop guard and the connection to the webhook all work on.
pub struct CallState {
    pub request: Mutex<RequestBody>,
    pub progress: Mutex<CallProgress>,
    /// The call's memory, or `None` if it was refused. It is held here, since the buffers may
    /// outlive the call.
    pub memory: Option<MemoryReservation>,
}

impl RequestBody {
    pub fn new(body: Incoming, limit: &ByteLimit) -> Self {
        let declared = body.size_hint().exact();
        Self {
            state: if body.is_end_stream() {
                BodyState::Complete
            } else {
                BodyState::Open
            },
            copy: Some(RequestCopy {
                bytes: Vec::new(),
                reservation: limit.request_copies.reservation(),
            }),
            body,
            frames: None,
            ahead: ReadAhead::default(),
            declared,
            received: 0,
            limit: limit.max_body,
            is_forwarding: true,
            scanner: Some(ReviewScanner::default()),
            is_waiting_for_caller: false,
        }
    }

    pub fn is_too_large(&self) -> bool {
        self.received.max(self.declared.unwrap_or(0)) > self.limit
    }

    /// What the proxy is waiting for, as the end of the sentence "the proxy was still …".
    pub fn describe_activity(&self, progress: &CallProgress) -> String {
        if progress.phase() == Phase::Send && self.is_waiting_for_caller {
            let received = self.received;
            format!(
                "waiting for the caller to send the rest of its request, after {received} bytes"
            )
        } else {
            progress.describe_activity().to_owned()
        }
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Frame<Bytes>>> {
        if self.state != BodyState::Open {
            return Poll::Ready(None);
        }
        self.is_waiting_for_caller = true;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.is_waiting_for_caller = false;
        self.state = match &frame {
            Some(Err(_)) => BodyState::Broken,
            Some(Ok(_)) if !self.body.is_end_stream() => BodyState::Open,
            _ => BodyState::Complete,
        };
        let frame = frame.and_then(Result::ok);
        // Trailers go on counting, since they may wait here for the webhook.
        if self.state != BodyState::Open && !frame.as_ref().is_some_and(Frame::is_trailers) {
            self.frames = None;
        }
        if let Some(data) = frame.as_ref().and_then(Frame::data_ref) {
            if let Some(frames) = &self.frames {
                frames.remove(data.len());
            }
            self.observe(data);
        }
        Poll::Ready(frame)
    }

    /// Scans and copies a piece. A panic in the scanner costs the record, and never the call.
    fn observe(&mut self, data: &Bytes) {
        self.received += data.len() as u64;
        let scan = |scanner: &mut ReviewScanner| {
            #[cfg(test)]
            assert_ne!(
                data,
                super::panic_tests::PANIC_IN_SCANNER,
                "this panic is planted"
            );
            scanner.feed(data);
        };
        if let Some(scanner) = &mut self.scanner
            && catch_unwind(AssertUnwindSafe(|| scan(scanner))).is_err()
        {
            self.scanner = None;
        }
        if let Some(copy) = &mut self.copy
            && !copy.push(data, self.declared)
        {
            self.copy = None;
        }
    }

    /// Reads on while the webhook takes nothing, so that a hang-up is seen. With no room in
    /// `memory` the rest waits in the kernel, and a hang-up is seen only later.
    pub fn read_ahead(&mut self, cx: &mut Context<'_>, memory: &Arc<MemoryBudget>) {
        let end = self.declared.unwrap_or(u64::MAX).min(READ_AHEAD);
        while self.state == BodyState::Open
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
        self.state == BodyState::Complete && self.ahead.is_empty()
    }
}

impl CallState {
    /// Stops forwarding, and reads what the caller is still sending. Closing with that unread would
    /// reset the connection before the caller had seen our answer.
    pub async fn drain(&self) {
        let start = Instant::now();
        lock(&self.request).is_forwarding = false;
        while lock(&self.request).state == BodyState::Open && start.elapsed() < DRAIN_TOTAL {
            let next = std::future::poll_fn(|cx| lock(&self.request).poll_next(cx));
            if tokio::time::timeout(DRAIN_PAUSE, next).await.is_err() {
                return;
            }
        }
    }
}

/// The request body as the webhook's connection sees it.
pub struct ForwardedBody(pub Arc<CallState>);

impl Body for ForwardedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut request = lock(&self.0.request);
        let frame = match request.ahead.pop() {
            None if request.is_forwarding => ready!(request.poll_next(cx)),
            frame => frame,
        };
        // This is an error, so that the webhook never takes a part of a request for the whole.
        if !request.is_forwarding || request.state == BodyState::Broken || request.is_too_large() {
            return Poll::Ready(Some(Err(io::Error::other("the request's body broke off"))));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.0.request).is_forwarded()
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0.request)
            .declared
            .map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
