//! The answer on its way to the caller. It holds the call, which ends when hyper lets go of it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::call::Call;
use super::call_memory::STREAMED_ANSWER;
use super::observation::Ending;
use super::stalled_answers::{self, Piece};
use crate::upstream::Reply;
use crate::util::memory_budget::Share;

/// A large answer is handed over in pieces, so that a hang-up in the middle of it is seen.
const PIECE: usize = 256 << 10;

pub struct Outbound {
    call: Call,
    source: Source,
    /// Applies once the last byte is handed over.
    ending: Option<Ending>,
    _buffers: Option<Share>,
}

enum Source {
    Whole(Bytes),
    Streaming(Box<Reply>),
}

impl Outbound {
    pub fn whole(mut call: Call, body: Bytes, mut ending: Option<Ending>) -> Self {
        call.ending = ending.take_if(|_| body.len() <= PIECE);
        Self {
            call,
            source: Source::Whole(body),
            ending,
            _buffers: None,
        }
    }

    /// A caller may leave a watch whenever it likes, but to leave a review's answer is to hang up.
    pub fn streaming(mut call: Call, reply: Box<Reply>, mut ending: Option<Ending>) -> Self {
        call.ending = ending.take_if(|ending| matches!(ending, Ending::Streamed));
        Self {
            call,
            source: Source::Streaming(reply),
            ending,
            _buffers: Some(Share::regardless(STREAMED_ANSWER)),
        }
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        stalled_answers::note(Piece::Taken);
    }
}

impl Body for Outbound {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        stalled_answers::note(Piece::Taken);
        let piece = match &mut this.source {
            Source::Whole(body) => (!body.is_empty()).then(|| body.split_to(body.len().min(PIECE))),
            Source::Streaming(reply) => ready!(reply.poll_data(cx, &this.call.shared.progress))
                .map_err(|failure| {
                    this.call.ending = Some(Ending::Failed(failure));
                    io::ErrorKind::ConnectionAborted
                })?,
        };
        if this.ending.is_some() && this.is_end_stream() {
            this.call.ending = this.ending.take();
        }
        if piece.is_some() {
            stalled_answers::note(Piece::Offered);
        }
        Poll::Ready(piece.map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Whole(body) => body.is_empty(),
            Source::Streaming(reply) => reply.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Whole(body) => SizeHint::with_exact(body.len() as u64),
            Source::Streaming(_) => SizeHint::default(),
        }
    }
}
