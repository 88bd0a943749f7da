//! A socket that keeps evidence: how much was exchanged, and what came first.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::write_pieces;

const FIRST_BYTES: usize = 32;

#[derive(Default)]
pub struct Evidence {
    received: AtomicU64,
    first: [OnceLock<u8>; FIRST_BYTES],
}

impl Evidence {
    pub fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    pub fn first_bytes(&self) -> Vec<u8> {
        self.first
            .iter()
            .map_while(|byte| byte.get().copied())
            .collect()
    }
}

pub struct CountingSocket<S> {
    socket: S,
    evidence: Arc<Evidence>,
    write_error: Option<io::ErrorKind>,
}

impl<S> CountingSocket<S> {
    pub fn new(socket: S) -> Self {
        Self {
            socket,
            evidence: Arc::default(),
            write_error: None,
        }
    }

    pub fn evidence(&self) -> Arc<Evidence> {
        self.evidence.clone()
    }

    /// A webhook may answer, or send an alert, and close before it has read everything. As in Go,
    /// the failed write is set aside so that its last words are still read.
    fn forgive(&mut self, result: io::Result<usize>, offered: usize) -> io::Result<usize> {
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
        let earlier = self
            .evidence
            .received
            .fetch_add(fresh.len() as u64, Relaxed);
        for (slot, byte) in self
            .evidence
            .first
            .iter()
            .skip(earlier.min(FIRST_BYTES as u64) as usize)
            .zip(fresh)
        {
            let _ = slot.set(*byte);
        }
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
        Poll::Ready(self.forgive(result, buf.len()))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = ready!(write_pieces(&mut self.socket, cx, bufs));
        Poll::Ready(self.forgive(result, bufs.iter().map(|buf| buf.len()).sum()))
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
