//! Opening a connection to the webhook, and naming the step at which that fails.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::counting_socket::{CountingSocket, Evidence};
use super::response_reader::Plaintext;
use super::{Progress, Stream, Target};
use crate::record::{Cause, Failure, Phase};
use crate::tls::{self, ClientTls, Handshake};
use crate::util::sync::lock;
use crate::util::text::first_bytes;
use crate::util::units::show_duration;

/// Go's limits on dialling and on the handshake, and its head start for each address.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const HEAD_START: Duration = Duration::from_millis(300);
/// What rustls may hold for a full socket: one read from the caller, and a head.
const UNSENT: usize = 36 << 10;

pub async fn dial(target: &Target, progress: &Mutex<Progress>) -> Result<TcpStream, Failure> {
    let start = Instant::now();
    tracing::trace!("dialling {}", target.authority());
    let result = connect(target, progress).await;
    let address = lock(progress).address;
    tracing::debug!(
        address = address.map(tracing::field::display),
        result = %ending(&result),
        took = ?start.elapsed(),
        "dialled {}",
        target.authority()
    );
    result
}

/// For a debug line. A failure's detail stays out, since it can quote what the peer sent.
fn ending<T>(result: &Result<T, Failure>) -> &'static str {
    match result {
        Ok(_) => "ok",
        Err(failure) => failure.cause.as_str(),
    }
}

async fn connect(target: &Target, progress: &Mutex<Progress>) -> Result<TcpStream, Failure> {
    let addresses = resolve(target, progress).await?;
    lock(progress).enter(Phase::Connect);
    lock(progress).address = addresses.first().copied();
    let connected = timeout(CONNECT_TIMEOUT, first_to_connect(&addresses)).await;
    let socket = connected
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map_err(|error| connect_failure(&error, &target.authority()))?;
    lock(progress).address = socket.peer_addr().ok();
    super::tune(&socket);
    Ok(socket)
}

fn connect_failure(error: &io::Error, place: &str) -> Failure {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Cause::ConnectRefused.because(format!(
            "nothing listens at {place}: the connection was refused"
        )),
        io::ErrorKind::TimedOut => Cause::ConnectTimeout.because(format!(
            "nothing at {place} replied to the connection attempt"
        )),
        // The peer accepted and reset before the kernel had told us of the connection.
        io::ErrorKind::ConnectionReset => {
            Cause::ConnectionReset.because(format!("{place} reset the connection as it opened"))
        }
        _ => Cause::ConnectFailed.because(format!("cannot connect to {place}: {error}")),
    }
}

async fn resolve(target: &Target, progress: &Mutex<Progress>) -> Result<Vec<SocketAddr>, Failure> {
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
    use futures_util::stream::{FuturesUnordered, StreamExt};
    let mut waiting = addresses.iter();
    let mut attempts = FuturesUnordered::new();
    let mut error = None;
    loop {
        attempts.extend(waiting.next().map(TcpStream::connect));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(socket))) => return Ok(socket),
            // A refusal says more than an address family that this host lacks.
            Ok(Some(Err(new)))
                if error.is_none() || new.kind() == io::ErrorKind::ConnectionRefused =>
            {
                error = Some(new)
            }
            Ok(None) => return Err(error.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into())),
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}

pub async fn secure(
    socket: impl Stream,
    settings: &ClientTls,
) -> Result<(Box<dyn Plaintext>, Arc<Handshake>), Failure> {
    let start = Instant::now();
    let result = shake_hands(socket, settings).await;
    tracing::debug!(
        result = %ending(&result),
        took = ?start.elapsed(),
        "TLS handshake with {}",
        settings.server_name.to_str()
    );
    result
}

async fn shake_hands(
    socket: impl Stream,
    settings: &ClientTls,
) -> Result<(Box<dyn Plaintext>, Arc<Handshake>), Failure> {
    let (config, handshake) = settings
        .begin()
        .map_err(|error| Cause::TlsIncompatible.because(error.to_string()))?;
    let socket = CountingSocket::new(socket);
    let evidence = socket.evidence();
    match timeout(
        HANDSHAKE_TIMEOUT,
        TlsConnector::from(config).connect(settings.server_name.clone(), socket),
    )
    .await
    {
        Ok(Ok(mut stream)) => {
            stream.get_mut().1.set_buffer_limit(Some(UNSENT));
            Ok((Box::new(stream), handshake))
        }
        Ok(Err(error)) => Err(diagnose(&error, &evidence, &handshake)),
        Err(_) => Err(Cause::TlsHandshakeTimeout.because(format!(
            "the webhook accepted the connection, but {} after our TLS hello it had sent {} bytes",
            show_duration(HANDSHAKE_TIMEOUT),
            evidence.received(),
        ))),
    }
}

fn diagnose(error: &io::Error, evidence: &Evidence, handshake: &Handshake) -> Failure {
    let first = evidence.first_bytes();
    // Python's http.server takes the hello for HTTP/0.9, and sends its error page with no head.
    let is_http = [&b"HTTP/"[..], b"<!DOCTYPE", b"<html"].iter().any(|start| {
        let shared = first.len().min(start.len());
        first[..shared].eq_ignore_ascii_case(&start[..shared])
    });
    match (first.as_slice(), tls::error_in(error)) {
        ([] | [0x14..=0x17] | [0x14..=0x17, 0x03, ..], Some(error)) => {
            tls::diagnose_webhook(error, handshake)
        }
        ([] | [0x14..=0x17] | [0x14..=0x17, 0x03, ..], None) => {
            let how = if error.kind() == io::ErrorKind::ConnectionReset {
                "reset"
            } else {
                "closed"
            };
            handshake.client_certificate_refused(&format!("{how} the connection")).unwrap_or_else(|| {
                let received = evidence.received();
                Cause::TlsHandshakeClosed.because(format!(
                    "the webhook {how} the connection during the TLS handshake, after sending {received} bytes"
                ))
            })
        }
        _ if is_http => Cause::HttpInsteadOfHttps.because(format!(
            "the webhook answered our TLS hello in plain HTTP: {}",
            first_bytes(&first)
        )),
        _ => Cause::NotTls.because(format!(
            "the webhook answered our TLS hello with {}, which is not TLS",
            first_bytes(&first)
        )),
    }
}

/// The certificates that a webhook presents when asked for `name`, to be verified later.
pub async fn served_by(stream: impl Stream, name: &str) -> Result<tls::Served, Failure> {
    let server_name = name
        .to_owned()
        .try_into()
        .map_err(|_| Cause::DnsFailed.because(format!("{name:?} is not a host name")))?;
    let settings = ClientTls {
        server_name,
        verification: tls::Verification::Compare(tls::Current::waiting(String::new())),
        identity: None,
    };
    let (mut stream, handshake) = secure(stream, &settings).await?;
    let _ = tokio::io::AsyncWriteExt::shutdown(&mut stream).await;
    handshake
        .served
        .get()
        .cloned()
        .ok_or_else(|| Cause::CertInvalid.because("no certificate was presented"))
}

/// Whether a port that we were told to send plain HTTP to answers a TLS hello in kind.
pub async fn speaks_tls(target: &Target) -> Option<bool> {
    const TIMEOUT: Duration = Duration::from_millis(300);
    let socket = CountingSocket::new(
        timeout(TIMEOUT, dial(target, &Mutex::default()))
            .await
            .ok()?
            .ok()?,
    );
    let evidence = socket.evidence();
    let _ = timeout(TIMEOUT, served_by(socket, &target.host)).await;
    Some(matches!(
        evidence.first_bytes()[..],
        [0x15 | 0x16, 0x03, ..]
    ))
}
