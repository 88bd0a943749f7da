//! Opening a connection to the webhook: DNS, TCP and TLS.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::counting_socket::CountingSocket;
use super::response_head::is_tls_answer;
use super::response_reader::BufferedStream;
use super::{CallProgress, Stream, failure_cause};
use crate::net::Origin;
use crate::net::set_socket_options;
use crate::record::{Cause, Failure, Phase};
use crate::tls::{self, ClientTls, ObservedHandshake};
use crate::util::sync::lock;

use crate::util::units::show_duration;

/// Go's limit on dialling.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Go's limit on the TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long Go tries one address before it also tries the next.
const HEAD_START: Duration = Duration::from_millis(300);
/// What rustls may hold for a full socket: one read from the caller, and a head.
const UNSENT: usize = 36 << 10;
/// The time for each step of finding out whether a port speaks TLS.
const TLS_PROBE_TIMEOUT: Duration = Duration::from_millis(300);

/// Resolves the webhook's name, and opens a TCP connection to it.
pub async fn dial(target: &Origin, progress: &Mutex<CallProgress>) -> Result<TcpStream, Failure> {
    let start = Instant::now();
    tracing::trace!("dialling {}", target.authority());
    let result = connect(target, progress).await;
    let address = lock(progress).address;
    tracing::debug!(
        address = address.map(tracing::field::display),
        result = %result_word(&result),
        took = ?start.elapsed(),
        "dialled {}",
        target.authority()
    );
    result
}

/// A result as a debug line shows it. A failure's detail stays out, since it can quote the peer.
fn result_word<T>(result: &Result<T, Failure>) -> &'static str {
    match result {
        Ok(_) => "ok",
        Err(failure) => failure.cause.as_str(),
    }
}

async fn connect(target: &Origin, progress: &Mutex<CallProgress>) -> Result<TcpStream, Failure> {
    let addresses = resolve(target, progress).await?;
    lock(progress).enter(Phase::Connect);
    lock(progress).address = addresses.first().copied();
    let connected = timeout(CONNECT_TIMEOUT, first_to_connect(&addresses)).await;
    let socket = connected
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map_err(|error| failure_cause::of_dial(&error, &target.authority()))?;
    lock(progress).address = socket.peer_addr().ok();
    set_socket_options(&socket);
    Ok(socket)
}

async fn resolve(
    target: &Origin,
    progress: &Mutex<CallProgress>,
) -> Result<Vec<SocketAddr>, Failure> {
    if let Ok(ip) = target.host.parse::<IpAddr>() {
        return Ok(vec![(ip, target.port).into()]);
    }
    lock(progress).enter(Phase::Dns);
    let found = tokio::net::lookup_host((target.host.as_str(), target.port)).await;
    found.map(Iterator::collect).map_err(|error| {
        Cause::DnsFailed.because(format!("the name {} did not resolve: {error}", target.host))
    })
}

/// Tries the addresses in order, without letting a silent one hold up the next.
async fn first_to_connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut waiting = addresses.iter();
    let mut attempts = FuturesUnordered::new();
    let mut error = None;
    loop {
        attempts.extend(waiting.next().map(TcpStream::connect));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(socket))) => return Ok(socket),
            Ok(Some(Err(new))) => {
                // A refusal says more than an address family that this host lacks.
                if error.is_none() || new.kind() == io::ErrorKind::ConnectionRefused {
                    error = Some(new);
                }
            }
            Ok(None) => return Err(error.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into())),
            Err(_) => {}
        }
    }
}

/// Starts TLS on a connection. Also returns what was seen of the webhook's certificate.
pub async fn tls_handshake(
    socket: impl Stream,
    settings: &ClientTls,
) -> Result<(Box<dyn BufferedStream>, Arc<ObservedHandshake>), Failure> {
    let start = Instant::now();
    let result = try_tls_handshake(socket, settings, rustls::ALL_VERSIONS).await;
    tracing::debug!(
        result = %result_word(&result),
        took = ?start.elapsed(),
        "TLS handshake with {}",
        settings.server_name.to_str()
    );
    result
}

async fn try_tls_handshake(
    socket: impl Stream,
    settings: &ClientTls,
    versions: tls::TlsVersions<'_>,
) -> Result<(Box<dyn BufferedStream>, Arc<ObservedHandshake>), Failure> {
    let (config, handshake) = settings
        .begin_with(versions)
        .map_err(|error| Cause::TlsIncompatible.because(error.to_string()))?;
    let socket = CountingSocket::new(socket);
    let received = socket.received();
    let connecting = TlsConnector::from(config).connect(settings.server_name.clone(), socket);
    match timeout(HANDSHAKE_TIMEOUT, connecting).await {
        Ok(Ok(mut stream)) => {
            stream.get_mut().1.set_buffer_limit(Some(UNSENT));
            Ok((Box::new(stream), handshake))
        }
        Ok(Err(error)) => Err(failure_cause::of_handshake(
            &error,
            &received.first(),
            received.count(),
            &handshake,
        )),
        Err(_) => Err(Cause::TlsHandshakeTimeout.because(format!(
            "the webhook accepted the connection, but {} after our TLS hello it had sent {} bytes",
            show_duration(HANDSHAKE_TIMEOUT),
            received.count(),
        ))),
    }
}

/// The certificates that a webhook presents when asked for `name`, to be verified later.
pub async fn served_by(stream: impl Stream, name: &str) -> Result<tls::ServedChain, Failure> {
    let server_name = name
        .to_owned()
        .try_into()
        .map_err(|_| Cause::DnsFailed.because(format!("{name:?} is not a host name")))?;
    let settings = ClientTls {
        server_name,
        verification: tls::Verification::Skip,
        identity: None,
    };
    served_with(stream, &settings, rustls::ALL_VERSIONS).await
}

/// As `served_by`, with a client certificate or only some versions of TLS.
pub async fn served_with(
    stream: impl Stream,
    settings: &ClientTls,
    versions: tls::TlsVersions<'_>,
) -> Result<tls::ServedChain, Failure> {
    let (mut stream, handshake) = try_tls_handshake(stream, settings, versions).await?;
    let _ = tokio::io::AsyncWriteExt::shutdown(&mut stream).await;
    handshake
        .outcome()
        .ok_or_else(|| Cause::CertInvalid.because("no certificate was presented"))
}

/// Whether a port that we were told to send plain HTTP to answers a TLS hello in kind. Returns
/// `None` if it cannot be reached.
pub async fn speaks_tls(target: &Origin) -> Option<bool> {
    let dialled = timeout(TLS_PROBE_TIMEOUT, dial(target, &Mutex::default())).await;
    let socket = CountingSocket::new(dialled.ok()?.ok()?);
    let received = socket.received();
    let _ = timeout(TLS_PROBE_TIMEOUT, served_by(socket, &target.host)).await;
    Some(is_tls_answer(&received.first()))
}
