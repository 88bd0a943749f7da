//! The plaintext side of a connection to the webhook. It hands hyper each head as Go would read
//! it, and remembers how the connection ended, so that no failure is told by its error text.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Stream;
use super::chunks::Chunks;
use super::head::{self, StatusLine};
use crate::sync::lock;

#[derive(Clone, Debug)]
pub enum Ending {
    Closed,
    Reset,
    SpokeTls,
    Malformed(String),
    Tls(rustls::Error),
    Other(String),
}

/// The exchange now on a connection.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
    pub ending: Option<Ending>,
    /// False while the connection idles, when any byte that arrives must reach hyper at once.
    pub expects_head: bool,
}

pub struct Link {
    stream: Box<dyn Stream>,
    traffic: Arc<Mutex<Traffic>>,
    /// The start of a head, and how far its end has been looked for.
    partial: Vec<u8>,
    searched: usize,
    /// Present from a head that announces chunks until their end.
    chunks: Option<Chunks>,
    /// Bytes that are ready for hyper, and how many it has taken.
    ready: Vec<u8>,
    taken: usize,
}

impl Link {
    pub fn new(stream: Box<dyn Stream>, traffic: Arc<Mutex<Traffic>>) -> Self {
        Self { stream, traffic, partial: Vec::new(), searched: 0, chunks: None, ready: Vec::new(), taken: 0 }
    }

    /// Moves each whole head from `partial` to `ready`. Returns whether the final one is there.
    fn take_heads(&mut self) -> Result<bool, Ending> {
        if matches!(self.partial[..], [0x15 | 0x16, 0x03, ..]) {
            return Err(Ending::SpokeTls);
        }
        while let Some(length) = memchr::memchr(b'\n', &self.partial[self.searched..]) {
            let end = self.searched + length + 1;
            let so_far = &self.partial[..end];
            let first_line = memchr::memrchr(b'\n', &so_far[..end - 1]).is_none();
            self.searched = end;
            if first_line {
                StatusLine::parse(head::without_line_end(so_far)).map_err(Ending::Malformed)?;
            } else if so_far.ends_with(b"\n\r\n") || so_far.ends_with(b"\n\n") {
                let (status, chunked) = head::respell(so_far, &mut self.ready).map_err(Ending::Malformed)?;
                self.partial.drain(..end);
                self.searched = 0;
                if status >= 200 || status == 101 {
                    self.chunks = chunked.then(Chunks::default);
                    self.take_body()?;
                    return Ok(true);
                }
            }
        }
        self.searched = self.partial.len();
        if self.partial.len() > head::MAX_BYTES {
            return Err(Ending::Malformed("its headers are larger than 10 MiB".into()));
        }
        Ok(false)
    }

    fn take_body(&mut self) -> Result<(), Ending> {
        match self.chunks.as_mut().map(|chunks| chunks.respell(&self.partial, &mut self.ready)) {
            None => self.ready.extend_from_slice(&self.partial),
            Some(Ok(false)) => {}
            Some(Ok(true)) => self.chunks = None,
            Some(Err(why)) => return Err(Ending::Malformed(why)),
        }
        self.partial.clear();
        Ok(())
    }

    fn ending_of(&self, read: io::Result<()>) -> Ending {
        let Err(error) = read else {
            let start = &self.partial[..self.partial.len().min(5)];
            return match StatusLine::parse(&self.partial) {
                Err(why) if !b"HTTP/".starts_with(start) => Ending::Malformed(why),
                _ => Ending::Closed,
            };
        };
        match (crate::tls::error_in(&error), error.kind()) {
            (Some(tls), _) => Ending::Tls(tls.clone()),
            // Go takes a FIN without close_notify as a plain end, and Python's servers rely on it.
            (None, io::ErrorKind::UnexpectedEof) => self.ending_of(Ok(())),
            (None, io::ErrorKind::ConnectionReset | io::ErrorKind::ConnectionAborted) => Ending::Reset,
            (None, _) => Ending::Other(error.to_string()),
        }
    }

    fn end(&self, ending: Ending) -> io::Result<()> {
        let clean = matches!(ending, Ending::Closed);
        lock(&self.traffic).ending.get_or_insert(ending);
        if clean { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    fn count_sent(&self, written: io::Result<usize>) -> Poll<io::Result<usize>> {
        let mut traffic = lock(&self.traffic);
        match &written {
            Ok(count) => traffic.sent += *count as u64,
            Err(error) => drop(traffic.ending.get_or_insert(Ending::Other(error.to_string()))),
        }
        Poll::Ready(written)
    }
}

impl AsyncRead for Link {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let link = self.get_mut();
        while link.ready.is_empty() {
            let before = buf.filled().len();
            let read = ready!(Pin::new(&mut link.stream).poll_read(cx, buf));
            let fresh = &buf.filled()[before..];
            if fresh.is_empty() {
                return Poll::Ready(link.end(link.ending_of(read)));
            }
            let mut traffic = lock(&link.traffic);
            traffic.received += fresh.len() as u64;
            let expects_head = traffic.expects_head;
            drop(traffic);
            if !expects_head && link.chunks.is_none() {
                return Poll::Ready(Ok(()));
            }
            link.partial.extend_from_slice(fresh);
            buf.set_filled(before);
            let taken = match expects_head {
                true => link.take_heads().map(|complete| lock(&link.traffic).expects_head = !complete),
                false => link.take_body(),
            };
            if let Err(ending) = taken {
                return Poll::Ready(link.end(ending));
            }
        }
        let count = buf.remaining().min(link.ready.len() - link.taken);
        buf.put_slice(&link.ready[link.taken..][..count]);
        link.taken += count;
        if link.taken == link.ready.len() {
            link.taken = 0;
            for buffer in [&mut link.ready, &mut link.partial] {
                buffer.shrink_to(1024);
            }
            link.ready.clear();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, buf));
        self.count_sent(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, bufs));
        self.count_sent(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
