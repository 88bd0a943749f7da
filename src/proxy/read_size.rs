//! The size of the reads from a caller. Left alone, rustls takes 4 KiB from its socket at a time,
//! and hyper up to 128 KiB.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

/// The size of a read from the socket, which is two full TLS records. Larger reads save little
/// time, and every busy connection holds their memory.
const SOCKET_READ: usize = 33 << 10;
/// The most that hyper gets from one read. It doubles its buffers whenever a read fills one, so a
/// read stops just short of 32 KiB.
const LARGEST_READ: u64 = (32 << 10) - 1;

thread_local! {
    /// The buffer for the next read. A connection keeps it only while there is something in it.
    static SPARE: Cell<Option<Box<[u8]>>> = const { Cell::new(None) };
}

/// A socket that is read in large pieces. It goes under TLS.
pub struct BufferedReads<S> {
    stream: S,
    unread: Option<(Box<[u8]>, Range<usize>)>,
}

/// A stream whose reads stop at [`LARGEST_READ`]. It goes above TLS, which joins as many records as
/// a read has room for.
pub struct CappedReads<S> {
    stream: S,
    has_read: Arc<AtomicBool>,
}

impl<S> BufferedReads<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            unread: None,
        }
    }
}

impl<S> CappedReads<S> {
    /// `has_read` is set whenever bytes arrive.
    pub fn new(stream: S, has_read: Arc<AtomicBool>) -> Self {
        Self { stream, has_read }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for BufferedReads<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (buffer, mut unread, result) = match self.unread.take() {
            Some((buffer, unread)) => (buffer, unread, Poll::Ready(Ok(()))),
            None => {
                let mut buffer = SPARE.take().unwrap_or_else(|| vec![0; SOCKET_READ].into());
                let mut read = ReadBuf::new(&mut buffer);
                let result = Pin::new(&mut self.stream).poll_read(cx, &mut read);
                let unread = 0..read.filled().len();
                (buffer, unread, result)
            }
        };
        let count = unread.len().min(out.remaining());
        out.put_slice(&buffer[unread.start..][..count]);
        unread.start += count;
        if unread.is_empty() {
            SPARE.set(Some(buffer));
        } else {
            self.unread = Some((buffer, unread));
        }
        result
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for CappedReads<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut (&mut self.stream).take(LARGEST_READ)).poll_read(cx, out))?;
        self.has_read.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

/// Implements `AsyncWrite` for a wrapper that only changes reads.
macro_rules! writes_pass_through {
    ($wrapper:ident) => {
        impl<S: tokio::io::AsyncWrite + Unpin> tokio::io::AsyncWrite for $wrapper<S> {
            fn poll_write(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.stream).poll_write(cx, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                pieces: &[io::IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                $crate::net::write_pieces(&mut self.stream, cx, pieces)
            }

            fn is_write_vectored(&self) -> bool {
                self.stream.is_write_vectored()
            }

            fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_flush(cx)
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.stream).poll_shutdown(cx)
            }
        }
    };
}
pub(super) use writes_pass_through;

writes_pass_through!(BufferedReads);
writes_pass_through!(CappedReads);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn reads_stop_at_a_size_that_keeps_hyper_from_growing() {
        let sent: Vec<u8> = (0..70_000_u32).map(|index| (index % 251) as u8).collect();
        let mut capped = CappedReads::new(sent.as_slice(), Arc::default());
        let (mut buffer, mut received) = (vec![0; 128 << 10], Vec::new());
        for expected in [32_767, 32_767, 4_466, 0] {
            assert_eq!(capped.read(&mut buffer).await.unwrap(), expected);
            received.extend_from_slice(&buffer[..expected]);
        }
        assert!(received == sent);
    }
}
