//! The plaintext side of a connection to the webhook. It says how the connection ended, so that
//! no failure is told by its error text.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::AsyncBufRead;

use super::Stream;
use super::head::{Framing, Head, HeadReader, Unreadable};

pub trait Plaintext: Stream + AsyncBufRead {}
impl<S: Stream + AsyncBufRead> Plaintext for S {}

#[derive(Debug)]
pub enum Ending {
    Closed,
    Reset,
    Unreadable(Unreadable),
    Tls(rustls::Error),
    Other(String),
}

impl From<io::Error> for Ending {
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

pub struct ResponseReader {
    pub stream: Box<dyn Plaintext>,
    /// In the present exchange.
    pub received: u64,
}

impl ResponseReader {
    /// Whether the webhook has neither closed nor spoken out of turn. `waker` hears when that may have changed.
    pub fn is_quiet(&mut self, waker: &Waker) -> bool {
        Pin::new(&mut self.stream)
            .poll_fill_buf(&mut Context::from_waker(waker))
            .is_pending()
    }

    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        reader: &mut HeadReader,
    ) -> Poll<Result<Head, Ending>> {
        loop {
            match ready!(self.poll_feed(cx, |bytes| reader.feed(bytes))) {
                Ok(None) => {}
                Ok(Some(head)) => return Poll::Ready(Ok(head)),
                Err(Ending::Closed) => {
                    return Poll::Ready(Err(reader
                        .fault()
                        .map_or(Ending::Closed, Ending::Unreadable)));
                }
                Err(ending) => return Poll::Ready(Err(ending)),
            }
        }
    }

    /// Appends what one read holds of the body, and returns whether the body has ended.
    pub fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        framing: &mut Framing,
        out: &mut Vec<u8>,
    ) -> Poll<Result<bool, Ending>> {
        let read = ready!(self.poll_feed(cx, |bytes| {
            let wanted = match framing {
                Framing::Chunked(chunks) => {
                    return chunks.decode(bytes, out).map_err(Unreadable::Malformed);
                }
                Framing::Length(left) => (*left).min(bytes.len() as u64) as usize,
                Framing::UntilClose => bytes.len(),
            };
            out.extend_from_slice(bytes.split_off(..wanted).unwrap_or_default());
            let Framing::Length(left) = framing else {
                return Ok(false);
            };
            *left -= wanted as u64;
            Ok(*left == 0)
        }));
        Poll::Ready(match (read, framing) {
            (Err(Ending::Closed), Framing::UntilClose) => Ok(true),
            (read, _) => read,
        })
    }

    /// Shows `take` the bytes that have arrived. Those that it leaves stay unread.
    fn poll_feed<T>(
        &mut self,
        cx: &mut Context<'_>,
        take: impl FnOnce(&mut &[u8]) -> Result<T, Unreadable>,
    ) -> Poll<Result<T, Ending>> {
        let mut bytes = ready!(Pin::new(&mut self.stream).poll_fill_buf(cx))?;
        let arrived = bytes.len();
        if arrived == 0 {
            return Poll::Ready(Err(Ending::Closed));
        }
        let taken = take(&mut bytes);
        let used = if taken.is_ok() {
            arrived - bytes.len()
        } else {
            arrived
        };
        Pin::new(&mut self.stream).consume(used);
        self.received += used as u64;
        Poll::Ready(taken.map_err(Ending::Unreadable))
    }
}
