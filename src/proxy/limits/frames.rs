//! The part of the limit on bytes that HTTP/2's flow control misses. A window counts only payload,
//! but h2 keeps each unread DATA frame apart, with the whole buffer that it arrived in, and a few
//! bytes of a header block can decode to thousands of fields. So a frame is handed to h2 only once
//! there is room for what it will hold.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncBufRead, AsyncRead, ReadBuf};

use super::bytes::{H2_FRAME_OVERHEAD, H2_STREAM_ENTRY, HEADER_FIELD};
use crate::proxy::read_size::writes_pass_through;
use crate::util::memory_budget::{MemoryBudget, MemoryReservation, POOL};
use crate::util::sync::lock;

/// The length of what a caller sends before its first frame.
const PREFACE: usize = 24;
/// The length of a frame's header.
const FRAME_HEADER: usize = 9;
/// The type of a frame with a piece of a body.
const DATA: u8 = 0;
/// The type of the frame that starts a head or trailers.
const HEADERS: u8 = 1;
/// The type of a frame that continues them.
const CONTINUATION: u8 = 9;
/// The flag of the frame that ends them.
const END_HEADERS: u8 = 4;
/// The flag of a frame whose first byte is the length of its padding.
const PADDED: u8 = 8;

/// The buffer that one unread DATA frame can keep alive, which is the size of a full frame.
const READ_BUFFER: u64 = 16 << 10;
/// The memory of the largest header block once it is decoded.
const LARGEST_HEADER_BLOCK: u64 = 768 << 10;
/// The most overhead of one stream. It holds a whole window of frames of 4 KiB.
const MAX_OVERHEAD: u64 = 1 << 20;
/// The entries in h2's tables that a connection's own reservation covers.
const FREE_ENTRIES: usize = 16;

/// The memory that an unread DATA frame can hold beyond its payload.
fn data_overhead(payload: usize) -> u64 {
    match payload {
        // h2 does not keep an empty frame.
        0 => 0,
        _ => READ_BUFFER.saturating_sub(payload as u64),
    }
}

/// The overhead of the frames that wait in h2, for each call of one connection.
#[derive(Clone)]
pub struct FrameBacklog {
    state: Arc<Mutex<BacklogState>>,
    /// The memory for overhead beyond what each call has reserved.
    budget: Arc<MemoryBudget>,
}

/// The part of a [`FrameBacklog`] that changes.
#[derive(Default)]
struct BacklogState {
    streams: HashMap<u32, StreamOverhead>,
    /// The stream of the head that h2 got last, which is that of the next call to begin.
    newest_stream: u32,
    /// The stream whose next frame has no room, and the connection's task, which waits for it.
    blocked: Option<(u32, Waker)>,
    /// The most entries that h2's tables have had, which they keep room for.
    peak_entries: usize,
    /// The memory of those beyond [`FREE_ENTRIES`].
    tables: Option<MemoryReservation>,
}

/// What one stream's unread frames hold beyond their payload.
struct StreamOverhead {
    bytes: u64,
    reservation: MemoryReservation,
}

/// One call's entry in a [`FrameBacklog`]. It is dropped once h2 keeps no more of the stream's frames.
pub struct StreamBacklog {
    state: Arc<Mutex<BacklogState>>,
    stream: u32,
}

impl FrameBacklog {
    pub fn new(budget: Arc<MemoryBudget>) -> Self {
        Self {
            state: Arc::default(),
            budget,
        }
    }

    /// Starts to count for the call that hyper is beginning.
    pub fn begin_stream(&self) -> StreamBacklog {
        let mut state = lock(&self.state);
        let stream = state.newest_stream;
        let overhead = StreamOverhead {
            bytes: 0,
            reservation: self.budget.reservation(),
        };
        state.streams.insert(stream, overhead);
        StreamBacklog {
            state: self.state.clone(),
            stream,
        }
    }

    /// Counts the growth of h2's tables, where a call has an entry and so do its unread frames.
    pub fn count_entries(&self, open_calls: usize) {
        let mut state = lock(&self.state);
        let entries = open_calls + state.streams.len();
        if entries > state.peak_entries.max(FREE_ENTRIES) {
            state.peak_entries = entries;
            let bytes = (entries - FREE_ENTRIES) as u64 * H2_STREAM_ENTRY;
            state.tables = Some(MemoryReservation::overdraw(bytes));
        }
    }

    /// Whether memory is short, and closing the connection would free tables that have grown.
    pub fn holds_needed_memory(&self) -> bool {
        lock(&self.state).tables.is_some() && POOL.is_under_pressure()
    }

    /// Counts a frame of `stream`, once there is room for it.
    fn poll_add(&self, cx: &Context<'_>, stream: u32, bytes: u64) -> Poll<()> {
        let mut state = lock(&self.state);
        state.blocked = None;
        let Some(overhead) = state.streams.get_mut(&stream) else {
            return Poll::Ready(());
        };
        let total = overhead.bytes + bytes;
        let beyond_call = total.saturating_sub(H2_FRAME_OVERHEAD);
        if total <= MAX_OVERHEAD && overhead.reservation.grow_to(beyond_call) {
            overhead.bytes = total;
            return Poll::Ready(());
        }
        state.blocked = Some((stream, cx.waker().clone()));
        Poll::Pending
    }
}

impl BacklogState {
    fn unblock(&mut self, stream: u32) {
        if let Some((_, task)) = self.blocked.take_if(|(blocked, _)| *blocked == stream) {
            task.wake();
        }
    }
}

impl StreamBacklog {
    /// Stops counting a DATA frame that the call has read.
    pub fn remove(&self, payload: usize) {
        let mut state = lock(&self.state);
        if let Some(overhead) = state.streams.get_mut(&self.stream) {
            overhead.bytes = overhead.bytes.saturating_sub(data_overhead(payload));
        }
        state.unblock(self.stream);
    }

    /// Whether the connection is not being read, because this stream's next frame has no room.
    pub fn blocks_connection(&self) -> bool {
        matches!(lock(&self.state).blocked, Some((stream, _)) if stream == self.stream)
    }
}

impl Drop for StreamBacklog {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.streams.remove(&self.stream);
        state.unblock(self.stream);
    }
}

/// The start of a frame: its header, and for padded DATA the length of the padding.
#[derive(Default)]
struct FrameStart {
    bytes: [u8; FRAME_HEADER + 1],
    filled: usize,
}

impl FrameStart {
    fn length(&self) -> usize {
        u32::from_be_bytes([0, self.bytes[0], self.bytes[1], self.bytes[2]]) as usize
    }

    fn kind(&self) -> u8 {
        self.bytes[3]
    }

    fn has_flag(&self, flag: u8) -> bool {
        self.bytes[4] & flag != 0
    }

    fn stream(&self) -> u32 {
        let [.., a, b, c, d, _] = self.bytes;
        u32::from_be_bytes([a, b, c, d]) & (u32::MAX >> 1)
    }

    /// How many of its bytes have yet to arrive.
    fn missing(&self) -> usize {
        let is_padded = self.kind() == DATA && self.has_flag(PADDED) && self.length() > 0;
        FRAME_HEADER + usize::from(is_padded) - self.filled
    }

    /// The length of the rest of the frame.
    fn rest(&self) -> usize {
        FRAME_HEADER + self.length() - self.filled
    }

    fn ends_header_block(&self) -> bool {
        matches!(self.kind(), HEADERS | CONTINUATION) && self.has_flag(END_HEADERS)
    }

    /// The memory that the frame can hold beyond what flow control counts.
    fn overhead(&self) -> u64 {
        let padding = usize::from(self.bytes[FRAME_HEADER]);
        match self.kind() {
            DATA => data_overhead(self.rest().saturating_sub(padding)),
            // One byte can stand for a whole field.
            HEADERS if self.has_flag(END_HEADERS) => {
                LARGEST_HEADER_BLOCK.min(self.length() as u64 * HEADER_FIELD)
            }
            HEADERS => LARGEST_HEADER_BLOCK,
            _ => 0,
        }
    }
}

/// Where a connection's bytes have got to.
enum FramePosition {
    Start(FrameStart),
    /// In the rest of a frame, or in the preface.
    Rest {
        left: usize,
        ends_header_block: bool,
    },
    /// Just after a header block. Reading pauses once, so that hyper begins the call, and it is
    /// counted or refused, before any more is decoded.
    AfterHeaderBlock,
}

/// An HTTP/2 connection whose frames are read only as its [`FrameBacklog`] has room for them.
pub struct PacedFrames<S> {
    stream: S,
    backlog: FrameBacklog,
    position: FramePosition,
    /// The memory of a header block in several frames, which h2 decodes before it is whole.
    unfinished_block: Option<MemoryReservation>,
}

impl<S> PacedFrames<S> {
    pub fn new(stream: S, backlog: FrameBacklog) -> Self {
        Self {
            stream,
            backlog,
            position: FramePosition::Rest {
                left: PREFACE,
                ends_header_block: false,
            },
            unfinished_block: None,
        }
    }

    /// Moves on as far as is possible with no more bytes. Returns how many may be read next.
    fn poll_wanted(&mut self, cx: &Context<'_>, is_first: bool) -> Poll<io::Result<usize>> {
        loop {
            self.position = match &self.position {
                FramePosition::Start(frame) if frame.missing() > 0 => {
                    return Poll::Ready(Ok(frame.missing()));
                }
                FramePosition::Start(frame) => {
                    ready!(self.backlog.poll_add(cx, frame.stream(), frame.overhead()));
                    if frame.kind() == HEADERS {
                        lock(&self.backlog.state).newest_stream = frame.stream();
                    }
                    if frame.kind() == HEADERS && !frame.ends_header_block() {
                        let mut reservation = self.backlog.budget.reservation();
                        if !reservation.grow_to(LARGEST_HEADER_BLOCK) {
                            return Poll::Ready(Err(io::ErrorKind::OutOfMemory.into()));
                        }
                        self.unfinished_block = Some(reservation);
                    }
                    FramePosition::Rest {
                        left: frame.rest(),
                        ends_header_block: frame.ends_header_block(),
                    }
                }
                FramePosition::Rest {
                    left: left @ 1.., ..
                } => return Poll::Ready(Ok(*left)),
                FramePosition::Rest {
                    ends_header_block: true,
                    ..
                } => FramePosition::AfterHeaderBlock,
                FramePosition::Rest { .. } => FramePosition::Start(FrameStart::default()),
                FramePosition::AfterHeaderBlock => {
                    // h2 reads again only when it has decoded all that it got.
                    if is_first {
                        self.position = FramePosition::Start(FrameStart::default());
                        self.unfinished_block = None;
                        cx.waker().wake_by_ref();
                    }
                    return Poll::Pending;
                }
            };
        }
    }
}

impl<S: AsyncBufRead + Unpin> PacedFrames<S> {
    /// Reads within one part of one frame. Returns how many bytes that gave.
    fn poll_part(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
        is_first: bool,
    ) -> Poll<io::Result<usize>> {
        let wanted = ready!(self.poll_wanted(cx, is_first))?;
        let arrived = ready!(Pin::new(&mut self.stream).poll_fill_buf(cx))?;
        let count = wanted.min(arrived.len()).min(out.remaining());
        out.put_slice(&arrived[..count]);
        match &mut self.position {
            FramePosition::Start(frame) => {
                frame.bytes[frame.filled..][..count].copy_from_slice(&arrived[..count]);
                frame.filled += count;
            }
            FramePosition::Rest { left, .. } => *left -= count,
            FramePosition::AfterHeaderBlock => {}
        }
        Pin::new(&mut self.stream).consume(count);
        Poll::Ready(Ok(count))
    }
}

impl<S: AsyncBufRead + Unpin> AsyncRead for PacedFrames<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut count = ready!(self.poll_part(cx, out, true))?;
        // Whatever stops a later part, an error too, is met again by the next read.
        while count > 0
            && out.remaining() > 0
            && let Poll::Ready(Ok(more)) = self.poll_part(cx, out, false)
        {
            count = more;
        }
        Poll::Ready(Ok(()))
    }
}

writes_pass_through!(PacedFrames);

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, BufReader};

    use super::*;

    fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        let length = (payload.len() as u32).to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }

    /// How many bytes are given before the first pause.
    fn read_on(connection: &mut (impl AsyncRead + Unpin)) -> usize {
        let mut total = 0;
        while let Some(Ok(count @ 1..)) = connection.read(&mut [0; 4096]).now_or_never() {
            total += count;
        }
        total
    }

    #[test]
    fn short_frames_wait_until_earlier_ones_are_read_however_they_arrive() {
        let head = [vec![0; PREFACE], frame(HEADERS, END_HEADERS, 1, b"head")].concat();
        let full = frame(DATA, 0, 1, &[0; 16 << 10]).repeat(3);
        let free = [
            frame(DATA, PADDED, 1, &[2, 0, 0]),
            frame(DATA, 0, 7, b"a"),
            full,
        ]
        .concat();
        let short = frame(DATA, PADDED, 1, &[1, b'a', 0]);
        let sent = [head.clone(), free.clone(), short.repeat(5)].concat();
        for piece in [1, 7, 1 << 20] {
            let backlog = FrameBacklog::new(MemoryBudget::of(0));
            let socket = BufReader::with_capacity(piece, sent.as_slice());
            let mut connection = PacedFrames::new(socket, backlog.clone());
            assert_eq!(read_on(&mut connection), head.len());

            let call = backlog.begin_stream();
            assert_eq!(read_on(&mut connection), free.len() + 3 * short.len() - 2);
            assert!(call.blocks_connection());
            call.remove(1);
            assert_eq!(read_on(&mut connection), short.len());
            drop(call);
            assert_eq!(read_on(&mut connection), short.len() + 2);
        }
    }
}
