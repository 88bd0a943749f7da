//! Setting up a socket, and writing to it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWrite;
use tokio::net::TcpStream;

/// The pause after a failed `accept`, which mostly means that no file can be opened for now.
pub const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Sets Go's socket options: no delay, and keep-alive probes that find a vanished peer.
pub fn set_socket_options(socket: &TcpStream) {
    let probes = TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(15));
    let _ = socket.set_nodelay(true);
    let _ = SockRef::from(socket).set_tcp_keepalive(&probes);
}

/// A vectored write that is a plain one for a single piece. rustls offers even one record as a
/// list, and `writev` costs the kernel more than `send` does.
pub fn write_pieces(
    stream: &mut (impl AsyncWrite + Unpin),
    cx: &mut Context<'_>,
    pieces: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    match pieces {
        [only] => Pin::new(stream).poll_write(cx, only),
        _ => Pin::new(stream).poll_write_vectored(cx, pieces),
    }
}
