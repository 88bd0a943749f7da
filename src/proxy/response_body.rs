//! The answer on its way to the caller. It holds the call, which ends when hyper lets go of it.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::PollSemaphore;

use super::call::ProxiedCall;
use super::finished_call::CallEnd;
use super::limits::bytes::STREAMED_ANSWER;
use super::limits::stalled_answers::{self, PieceState};
use crate::upstream::UpstreamResponse;
use crate::util::memory_budget::MemoryReservation;

/// The most that is handed to hyper at once, so that a hang-up in a large answer is seen.
const PIECE: usize = 256 << 10;
/// The most pieces of a streamed answer that hyper may hold. Its own limit for HTTP/2 counts only
/// their bytes, and a piece of one byte takes hundreds.
const MAX_UNSENT_PIECES: usize = 32;

/// The body of the answer that the caller gets.
pub struct ResponseBody {
    call: ProxiedCall,
    source: ResponseSource,
    /// How the call ends once the last byte is handed over. Until then, to leave is to hang up.
    end: Option<CallEnd>,
    _buffers: Option<MemoryReservation>,
}

/// Where the bytes of an answer come from.
enum ResponseSource {
    /// What is left of a body that is in memory.
    Buffered(Bytes),
    /// The connection to the webhook, and a permit for each piece that hyper may hold.
    Streaming(Box<UpstreamResponse>, PollSemaphore),
}

/// A piece of a streamed answer, which holds its permit until hyper has written it.
struct UnsentPiece {
    bytes: Bytes,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for UnsentPiece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl ResponseBody {
    pub fn buffered(mut call: ProxiedCall, body: Bytes, mut end: Option<CallEnd>) -> Self {
        if body.len() <= PIECE {
            call.end = end.take();
        }
        Self {
            call,
            source: ResponseSource::Buffered(body),
            end,
            _buffers: None,
        }
    }

    pub fn streaming(mut call: ProxiedCall, response: Box<UpstreamResponse>, end: CallEnd) -> Self {
        let mut end = Some(end);
        // A caller may leave a watch whenever it likes.
        if matches!(end, Some(CallEnd::Streamed)) {
            call.end = end.take();
        }
        let permits = PollSemaphore::new(Arc::new(Semaphore::new(MAX_UNSENT_PIECES)));
        Self {
            call,
            source: ResponseSource::Streaming(response, permits),
            end,
            _buffers: Some(MemoryReservation::overdraw(STREAMED_ANSWER)),
        }
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        stalled_answers::set_piece_state(PieceState::Taken);
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        // While this waits, the last piece still counts as not taken.
        let permit = match &mut this.source {
            ResponseSource::Buffered(_) => None,
            ResponseSource::Streaming(_, permits) => ready!(permits.poll_acquire(cx)),
        };
        stalled_answers::set_piece_state(PieceState::Taken);
        let piece = match &mut this.source {
            ResponseSource::Buffered(body) if body.is_empty() => None,
            ResponseSource::Buffered(body) => Some(body.split_to(body.len().min(PIECE))),
            ResponseSource::Streaming(response, _) => {
                match ready!(response.poll_data(cx, &this.call.state.progress)) {
                    Ok(piece) => piece.map(|bytes| {
                        Bytes::from_owner(UnsentPiece {
                            bytes,
                            _permit: permit,
                        })
                    }),
                    Err(failure) => {
                        this.call.end = Some(CallEnd::Failed(failure));
                        return Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into())));
                    }
                }
            }
        };
        if this.end.is_some() && this.is_end_stream() {
            this.call.end = this.end.take();
        }
        if piece.is_some() {
            stalled_answers::set_piece_state(PieceState::Offered);
        }
        Poll::Ready(piece.map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            ResponseSource::Buffered(body) => body.is_empty(),
            ResponseSource::Streaming(response, _) => response.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            ResponseSource::Buffered(body) => SizeHint::with_exact(body.len() as u64),
            ResponseSource::Streaming(..) => SizeHint::default(),
        }
    }
}
