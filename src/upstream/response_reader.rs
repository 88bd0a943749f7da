//! The plaintext side of a connection to the webhook. It says how the connection ended, so that
//! no failure is told by its error text.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::AsyncBufRead;

use super::Stream;
use super::response_head::{BodyFraming, HeadReader, ResponseHead, UnreadableResponse};

/// A connection whose bytes can be looked at before they are taken, over TLS or not.
pub trait BufferedStream: Stream + AsyncBufRead {}
impl<S: Stream + AsyncBufRead> BufferedStream for S {}

/// Why a connection to the webhook can give no more of an answer.
#[derive(Debug)]
pub enum ConnectionEnd {
    Closed,
    Reset,
    Unreadable(UnreadableResponse),
    Tls(rustls::Error),
    /// Any other I/O error, in words.
    Other(String),
}

impl From<io::Error> for ConnectionEnd {
    fn from(error: io::Error) -> Self {
        match (crate::tls::error_in(&error), error.kind()) {
            (Some(tls), _) => Self::Tls(tls.clone()),
            // Go takes a FIN without close_notify as a plain end, and Python's servers rely on it.
            (None, io::ErrorKind::UnexpectedEof) => Self::Closed,
            (None, io::ErrorKind::ConnectionReset | io::ErrorKind::ConnectionAborted) => {
                Self::Reset
            }
            (None, _) => Self::Other(error.to_string()),
        }
    }
}

/// A connection from which answers are read.
pub struct ResponseReader {
    pub stream: Box<dyn BufferedStream>,
    /// The bytes that were read in the present exchange.
    pub received: u64,
}

impl ResponseReader {
    /// Whether the webhook has neither closed an idle connection nor sent anything on it. `waker`
    /// is woken when that may have changed.
    pub fn is_open_and_silent(&mut self, waker: &Waker) -> bool {
        Pin::new(&mut self.stream)
            .poll_fill_buf(&mut Context::from_waker(waker))
            .is_pending()
    }

    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        reader: &mut HeadReader,
    ) -> Poll<Result<ResponseHead, ConnectionEnd>> {
        loop {
            match ready!(self.poll_feed(cx, |bytes| reader.feed(bytes))) {
                Ok(None) => {}
                Ok(Some(head)) => return Poll::Ready(Ok(head)),
                Err(ConnectionEnd::Closed) => {
                    let end = match reader.fault_at_eof() {
                        Some(fault) => ConnectionEnd::Unreadable(fault),
                        None => ConnectionEnd::Closed,
                    };
                    return Poll::Ready(Err(end));
                }
                Err(end) => return Poll::Ready(Err(end)),
            }
        }
    }

    /// Appends what one read holds of the body, and returns whether the body has ended.
    pub fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        framing: &mut BodyFraming,
        out: &mut Vec<u8>,
    ) -> Poll<Result<bool, ConnectionEnd>> {
        let read = ready!(self.poll_feed(cx, |bytes| {
            let wanted = match framing {
                BodyFraming::Chunked(chunks) => {
                    return chunks
                        .decode(bytes, out)
                        .map_err(UnreadableResponse::Malformed);
                }
                BodyFraming::Length(left) => (*left).min(bytes.len() as u64) as usize,
                BodyFraming::UntilClose => bytes.len(),
            };
            out.extend_from_slice(bytes.split_off(..wanted).unwrap_or_default());
            let BodyFraming::Length(left) = framing else {
                return Ok(false);
            };
            *left -= wanted as u64;
            Ok(*left == 0)
        }));
        Poll::Ready(match (read, framing) {
            (Err(ConnectionEnd::Closed), BodyFraming::UntilClose) => Ok(true),
            (read, _) => read,
        })
    }

    /// Shows `take` the bytes that have arrived. Those that it leaves stay unread.
    fn poll_feed<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&mut &[u8]) -> Result<T, UnreadableResponse>,
    ) -> Poll<Result<T, ConnectionEnd>> {
        let mut bytes = ready!(Pin::new(&mut self.stream).poll_fill_buf(cx))?;
        let arrived = bytes.len();
        if arrived == 0 {
            return Poll::Ready(Err(ConnectionEnd::Closed));
        }
        let taken = take(&mut bytes);
        let used = if taken.is_ok() {
            arrived - bytes.len()
        } else {
            arrived
        };
        Pin::new(&mut self.stream).consume(used);
        self.received += used as u64;
        Poll::Ready(taken.map_err(ConnectionEnd::Unreadable))
    }
}
