//! A caller's TLS handshake, and what else may arrive on the TLS port.

use std::io;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use super::Proxy;
use super::connection_limit::Slot;
use super::failed_handshakes::Refusal;
use super::read_size::Buffered;
use crate::record::{Cause, Failure, Version};
use crate::tls;
use crate::util::text::first_bytes;

/// Go gives up on a handshake after 10 s.
const TIMEOUT: Duration = Duration::from_secs(11);
const TIMEOUT_AT_SHUTDOWN: Duration = Duration::from_secs(1);
/// A certificate that is about to be mounted is worth a short wait.
const CERTIFICATE_WAIT: Duration = Duration::from_secs(2);
/// While others wait for a slot, a caller gets this long for its hello, and then this long for its first request.
pub const HELLO_GRACE: Duration = Duration::from_millis(100);
const REQUEST_GRACE: Duration = Duration::from_secs(1);
/// Below the shortest `timeoutSeconds`, so that a caller who leaves within it has not timed out.
const SPARE_DIAL: Duration = Duration::from_millis(800);
const HANDSHAKE_RECORD: u8 = 0x16;

/// `Err(None)` is a connection that closed without a word, as health checks and spare dials do.
pub async fn accept(
    proxy: &Proxy,
    socket: TcpStream,
    slot: &mut Slot,
    evicted: &Notify,
) -> Result<TlsStream<Buffered<TcpStream>>, Option<Refusal>> {
    crate::upstream::tune(&socket);
    let identity = &proxy.settings.identity;
    let (start, mut spoke, mut said_hello, mut host) = (Instant::now(), false, false, None);
    let steps = async {
        let mut first = [0; 32];
        let length = socket.peek(&mut first).await?;
        spoke = length > 0;
        if spoke && first[0] != HANDSHAKE_RECORD {
            return Ok(Err(refuse(socket, &first[..length]).await));
        }
        let hello =
            LazyConfigAcceptor::new(rustls::server::Acceptor::default(), Buffered::new(socket))
                .await?;
        said_hello = true;
        slot.extend(REQUEST_GRACE);
        host = hello.client_hello().server_name().map(str::to_owned);
        if identity.get().is_err() {
            let _ = timeout(CERTIFICATE_WAIT, identity.available()).await;
        }
        hello.into_stream(proxy.server_tls.clone()).await.map(Ok)
    };
    let result = tokio::select! {
        biased;
        result = steps => result,
        () = sleep(TIMEOUT) => Err(io::ErrorKind::TimedOut.into()),
        () = evicted.notified() => return Err(None),
        () = proxy.stopping.cancelled().then(|()| sleep(TIMEOUT_AT_SHUTDOWN)) => return Err(None),
    };
    match result {
        Ok(result) => result.map_err(|failure| {
            Some(Refusal {
                failure,
                like_apiserver: false,
            })
        }),
        Err(error) if said_hello && is_dropped_spare(proxy, &error, start) => Err(None),
        Err(error) => Err(spoke.then(|| Refusal {
            failure: tls::diagnose_caller(&error, host.as_deref(), identity),
            like_apiserver: tls::error_in(&error)
                == Some(&rustls::Error::AlertReceived(
                    rustls::AlertDescription::BadCertificate,
                )),
        })),
    }
}

/// Go dials for a call that finds no idle connection, and uses one that comes free meanwhile. An
/// older apiserver then hangs up on the new one when the call ends, which may be at another replica.
fn is_dropped_spare(proxy: &Proxy, error: &io::Error, start: Instant) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let settings = &proxy.settings;
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
        && start.elapsed() < SPARE_DIAL
        && settings.identity.get().is_ok()
        && (settings.kube_version).is_none_or(|version| version < Version::FINISHES_SPARE_DIALS)
}

async fn refuse(mut socket: TcpStream, first: &[u8]) -> Failure {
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
    // Only up to the query, which could hold a token.
    let start = first
        .split(|byte| matches!(byte, b'?' | b'\r' | b'\n'))
        .next()
        .unwrap_or_default();
    Cause::CallerSpokeHttp.because(format!(
        "the caller sent plain HTTP to the TLS port: {}",
        first_bytes(start)
    ))
}
