//! A caller's TLS handshake, and what else may arrive on the TLS port.

use std::io;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use rustls::AlertDescription;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use super::Proxy;
use super::failed_handshakes::FailedHandshake;
use super::limits::connections::FIRST_REQUEST_GRACE;
use super::limits::eviction::EvictionSlot;
use super::limits::timeouts;
use super::read_size::BufferedReads;
use crate::net::set_socket_options;
use crate::record::{Cause, Failure, KubeVersion};
use crate::tls;
use crate::util::text::first_bytes;

/// The time that a handshake still gets once the proxy is stopping.
const TIMEOUT_AT_SHUTDOWN: Duration = Duration::from_secs(1);
/// How long a handshake waits for a certificate that may be about to be mounted.
const CERTIFICATE_WAIT: Duration = Duration::from_secs(2);
/// The time within which a hang-up may be that of a spare dial. It is below the shortest
/// `timeoutSeconds`, so a caller who leaves within it has not timed out.
const SPARE_DIAL: Duration = Duration::from_millis(800);
/// The first byte of a TLS handshake record.
const HANDSHAKE_RECORD: u8 = 0x16;

/// Why a connection has no TLS session.
pub enum HandshakeError {
    /// The handshake failed, which gets a record.
    Failed(FailedHandshake),
    /// The connection closed with no fault, as health checks and spare dials do, or was evicted.
    Abandoned,
}

/// Completes the TLS handshake of a new connection.
pub async fn accept(
    proxy: &Proxy,
    socket: TcpStream,
    slot: &mut EvictionSlot,
    evicted: &Notify,
) -> Result<TlsStream<BufferedReads<TcpStream>>, HandshakeError> {
    set_socket_options(&socket);
    let identity = &proxy.settings.identity;
    let start = Instant::now();
    let mut has_sent_bytes = false;
    let mut has_sent_hello = false;
    let mut server_name = None;
    let steps = async {
        let mut first = [0; 32];
        let length = socket.peek(&mut first).await?;
        has_sent_bytes = length > 0;
        if has_sent_bytes && first[0] != HANDSHAKE_RECORD {
            return Ok(Err(refuse_plaintext(socket, &first[..length]).await));
        }
        let acceptor = rustls::server::Acceptor::default();
        let hello = LazyConfigAcceptor::new(acceptor, BufferedReads::new(socket)).await?;
        has_sent_hello = true;
        slot.extend(FIRST_REQUEST_GRACE);
        server_name = hello.client_hello().server_name().map(str::to_owned);
        let mirror = proxy.settings.mirror.as_ref();
        if let Some(mirror) = mirror {
            mirror.refresh().await;
        }
        if identity.get().is_err() {
            let _ = timeout(CERTIFICATE_WAIT, identity.available()).await;
        }
        let config = if mirror.is_some_and(tls::TlsMirror::needs_tls13) {
            &proxy.server_tls13
        } else {
            &proxy.server_tls
        };
        hello.into_stream(config.clone()).await.map(Ok)
    };
    let shutdown = proxy
        .stopping
        .cancelled()
        .then(|()| sleep(TIMEOUT_AT_SHUTDOWN));
    let result = tokio::select! {
        biased;
        result = steps => result,
        () = sleep(timeouts::HANDSHAKE) => Err(io::ErrorKind::TimedOut.into()),
        () = evicted.notified() => return Err(HandshakeError::Abandoned),
        () = shutdown => return Err(HandshakeError::Abandoned),
    };
    let failed = match result {
        Ok(Ok(stream)) => return Ok(stream),
        Ok(Err(failure)) => FailedHandshake {
            failure,
            like_apiserver: false,
        },
        Err(error) => {
            if !has_sent_bytes || (has_sent_hello && is_dropped_spare(proxy, &error, start)) {
                return Err(HandshakeError::Abandoned);
            }
            // Go sends this alert whatever is wrong with a certificate.
            let bad_certificate = rustls::Error::AlertReceived(AlertDescription::BadCertificate);
            FailedHandshake {
                failure: tls::diagnose_caller(&error, server_name.as_deref(), identity),
                like_apiserver: tls::error_in(&error) == Some(&bad_certificate),
            }
        }
    };
    Err(HandshakeError::Failed(failed))
}

/// Whether the error may be an apiserver giving up a dial that it no longer needs. Go dials for a
/// call that finds no idle connection, and uses one that comes free meanwhile. Before 1.32 the
/// apiserver then hangs up on the new one when the call ends, which may be at another replica.
fn is_dropped_spare(proxy: &Proxy, error: &io::Error, start: Instant) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let settings = &proxy.settings;
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
        && start.elapsed() < SPARE_DIAL
        && settings.identity.get().is_ok()
        && settings
            .kube_version
            .is_none_or(|version| version < KubeVersion::FINISHES_SPARE_DIALS)
}

/// Says why a connection that does not start with TLS failed, and tells an HTTP caller too.
async fn refuse_plaintext(mut socket: TcpStream, first: &[u8]) -> Failure {
    let method = first.split(|byte| *byte == b' ').next().unwrap_or_default();
    let methods = [
        "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "PRI",
    ];
    let is_http = methods.iter().any(|known| {
        known.as_bytes() == method || (method == first && known.as_bytes().starts_with(method))
    });
    if !is_http {
        return Cause::CallerTlsFailed.because(format!(
            "the caller sent {}, which is not TLS",
            first_bytes(first)
        ));
    }
    let answer = async {
        socket
            .write_all(b"HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n")
            .await?;
        socket
            .write_all(b"webhook-tap: caller_spoke_http: this port speaks TLS, so use https://\n")
            .await?;
        socket.shutdown().await?;
        // Closing with the request unread would reset the connection, and the answer with it.
        tokio::io::copy(&mut socket.take(1 << 20), &mut tokio::io::sink()).await
    };
    let _ = timeout(Duration::from_millis(250), answer).await;
    // The query is left out, since it could hold a token.
    let start = first
        .split(|byte| matches!(byte, b'?' | b'\r' | b'\n'))
        .next()
        .unwrap_or_default();
    Cause::CallerSpokeHttp.because(format!(
        "the caller sent plain HTTP to the TLS port: {}",
        first_bytes(start)
    ))
}
