//! A socket that keeps what a failed handshake is explained from: how much came, and what first.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::write_pieces;

/// How many of a connection's first bytes are kept.
const FIRST_BYTES: usize = 32;

/// The number of bytes that a socket has received, and the first of them. It outlives the socket,
/// which a failed handshake consumes.
#[derive(Default)]
pub struct ReceivedBytes {
    count: AtomicU64,
    first: [OnceLock<u8>; FIRST_BYTES],
}

impl ReceivedBytes {
    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    fn add(&self, bytes: &[u8]) {
        let earlier = self.count.fetch_add(bytes.len() as u64, Relaxed);
        let unset = &self.first[earlier.min(FIRST_BYTES as u64) as usize..];
        for (slot, byte) in unset.iter().zip(bytes) {
            let _ = slot.set(*byte);
        }
    }

    pub fn first(&self) -> Vec<u8> {
        self.first
            .iter()
            .map_while(|byte| byte.get().copied())
            .collect()
    }
}

/// A socket that counts what it receives.
pub struct CountingSocket<S> {
    socket: S,
    received: Arc<ReceivedBytes>,
    write_error: Option<io::ErrorKind>,
}

impl<S> CountingSocket<S> {
    pub fn new(socket: S) -> Self {
        Self {
            socket,
            received: Arc::default(),
            write_error: None,
        }
    }

    pub fn received(&self) -> Arc<ReceivedBytes> {
        self.received.clone()
    }

    /// Passes a write to a peer that has closed as a success, as Go does. A webhook may answer, or
    /// send an alert, and close before it has read everything, and that must still be read.
    fn ignore_closed_peer(
        &mut self,
        result: io::Result<usize>,
        offered: usize,
    ) -> io::Result<usize> {
        match result {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
                ) =>
            {
                self.write_error.get_or_insert(error.kind());
                Ok(offered)
            }
            other => other,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for CountingSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buf))?;
        let fresh = &buf.filled()[before..];
        // The kernel reports a reset once, and a write may have been the one to hear it.
        if fresh.is_empty() && self.write_error == Some(io::ErrorKind::ConnectionReset) {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        self.received.add(fresh);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for CountingSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let result = ready!(Pin::new(&mut self.socket).poll_write(cx, buf));
        Poll::Ready(self.ignore_closed_peer(result, buf.len()))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = ready!(write_pieces(&mut self.socket, cx, bufs));
        Poll::Ready(self.ignore_closed_peer(result, bufs.iter().map(|buf| buf.len()).sum()))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
