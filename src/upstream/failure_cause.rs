//! Which cause a call gets when dialling, the TLS handshake or the exchange fails, or runs out of
//! time. It is decided from the kind of error and the bytes seen, never from an error's text.
//!
//! Faults in certificates and TLS alerts get their cause in `tls`, and those in an answer that
//! arrived whole get theirs in `admission`.

use std::io;

use super::CallProgress;
use super::response_head::UnreadableResponse;
use super::response_reader::ConnectionEnd;
use crate::record::{Cause, Detail, Failure, Phase};
use crate::tls::{self, ObservedHandshake};
use crate::util::text::first_bytes;
use crate::util::units::show_duration;

/// The failure of a TCP connection attempt to `authority`.
pub fn of_dial(error: &io::Error, authority: &str) -> Failure {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Cause::ConnectRefused.because(format!(
            "nothing listens at {authority}: the connection was refused"
        )),
        io::ErrorKind::TimedOut => Cause::ConnectTimeout.because(format!(
            "nothing at {authority} replied to the connection attempt"
        )),
        // The peer accepted and reset before the kernel had told us of the connection.
        io::ErrorKind::ConnectionReset => {
            Cause::ConnectionReset.because(format!("{authority} reset the connection as it opened"))
        }
        _ => Cause::ConnectFailed.because(format!("cannot connect to {authority}: {error}")),
    }
}

/// The failure of a TLS handshake in which the webhook sent `received` bytes, `first` among them.
pub fn of_handshake(
    error: &io::Error,
    first: &[u8],
    received: u64,
    handshake: &ObservedHandshake,
) -> Failure {
    if let Some(failure) = of_answer_to_hello(first) {
        return failure;
    }
    if let Some(error) = tls::error_in(error) {
        return tls::diagnose_webhook(error, handshake);
    }
    let how = match error.kind() {
        io::ErrorKind::ConnectionReset => "reset",
        _ => "closed",
    };
    if let Some(failure) = handshake.client_certificate_refused(&format!("{how} the connection")) {
        return failure;
    }
    Cause::TlsHandshakeClosed.because(format!(
        "the webhook {how} the connection during the TLS handshake, after sending {received} bytes"
    ))
}

/// The failure that the first bytes after our TLS hello show, unless they may be TLS.
fn of_answer_to_hello(first: &[u8]) -> Option<Failure> {
    // A TLS record starts with its type and the major version 3.
    if matches!(first, [] | [0x14..=0x17] | [0x14..=0x17, 0x03, ..]) {
        return None;
    }
    let may_start_with = |start: &[u8]| {
        let length = first.len().min(start.len());
        first[..length].eq_ignore_ascii_case(&start[..length])
    };
    let shown = first_bytes(first);
    // Python's http.server takes the hello for HTTP/0.9, and sends its error page with no head.
    if may_start_with(b"HTTP/") || may_start_with(b"<!DOCTYPE") || may_start_with(b"<html") {
        let detail = format!("the webhook answered our TLS hello in plain HTTP: {shown}");
        return Some(Cause::HttpInsteadOfHttps.because(detail));
    }
    let detail = format!("the webhook answered our TLS hello with {shown}, which is not TLS");
    Some(Cause::NotTls.because(detail))
}

/// The failure of a call whose connection ended before its answer did. `handshake` is `None` over
/// plain HTTP.
pub fn of_exchange(
    end: ConnectionEnd,
    handshake: Option<&ObservedHandshake>,
    progress: &CallProgress,
) -> Failure {
    let when = match progress.began(Phase::Wait) {
        Some(sent) => format!("{} after the request", show_duration(sent.elapsed())),
        None => "before it had taken the whole request".to_owned(),
    };
    match (end, handshake) {
        (ConnectionEnd::Tls(error), Some(handshake)) => tls::diagnose_webhook(&error, handshake),
        (ConnectionEnd::Unreadable(UnreadableResponse::Tls), None) => https_instead_of_http(),
        (ConnectionEnd::Unreadable(UnreadableResponse::Tls), Some(_)) => {
            Cause::MalformedHttp.because("the webhook's answer is TLS inside TLS, not HTTP")
        }
        (ConnectionEnd::Unreadable(UnreadableResponse::Malformed(why)), _) => {
            let start = Detail::from("the webhook's answer is not HTTP that Go accepts: ");
            Cause::MalformedHttp.quoting(start.then(why))
        }
        (ConnectionEnd::Reset, _) => {
            Cause::ConnectionReset.because(format!("the webhook reset the connection {when}"))
        }
        (ConnectionEnd::Other(why), _) => Cause::ConnectionReset
            .because(format!("the connection to the webhook broke {when}: {why}")),
        (ConnectionEnd::Closed | ConnectionEnd::Tls(_), _) => of_eof(progress, &when),
    }
}

/// Tells `eof_before_response` from `eof_in_response`.
fn of_eof(progress: &CallProgress, when: &str) -> Failure {
    let closed = format!("the webhook closed the connection {when}");
    if progress.received == 0 {
        return Cause::EofBeforeResponse.because(format!("{closed}, without answering"));
    }
    let part = if progress.status.is_some() {
        "body"
    } else {
        "headers"
    };
    Cause::EofInResponse.because(format!("{closed}, in the middle of its answer's {part}"))
}

/// The cause of running out of time in this phase.
pub fn of_timeout(phase: Phase) -> Cause {
    match phase {
        Phase::Dns => Cause::DnsFailed,
        Phase::Connect => Cause::ConnectTimeout,
        Phase::Tls => Cause::TlsHandshakeTimeout,
        Phase::Accept | Phase::Send | Phase::Wait | Phase::Receive => Cause::Timeout,
    }
}

/// The failure of plain HTTP that was sent to a TLS port.
pub fn https_instead_of_http() -> Failure {
    Cause::HttpsInsteadOfHttp.because(
        "the webhook's port speaks TLS, \
         but was sent plain HTTP because its URL starts with http://",
    )
}

#[cfg(test)]
mod tests {
    use io::ErrorKind;

    use super::*;

    #[test]
    fn a_failed_dial_gets_its_cause_from_the_kind_of_error() {
        for (kind, cause) in [
            (ErrorKind::ConnectionRefused, Cause::ConnectRefused),
            (ErrorKind::TimedOut, Cause::ConnectTimeout),
            (ErrorKind::ConnectionReset, Cause::ConnectionReset),
            (ErrorKind::HostUnreachable, Cause::ConnectFailed),
        ] {
            assert_eq!(of_dial(&kind.into(), "a:1").cause, cause);
        }
    }

    #[test]
    fn the_first_bytes_after_our_hello_tell_http_and_other_protocols_from_tls() {
        for (first, cause) in [
            (&b""[..], None),
            (b"\x15", None),
            (b"\x16\x03\x03", None),
            (b"HTTP/1.1 400", Some(Cause::HttpInsteadOfHttps)),
            (b"HT", Some(Cause::HttpInsteadOfHttps)),
            (b"<!doctype html>", Some(Cause::HttpInsteadOfHttps)),
            (b"SSH-2.0-", Some(Cause::NotTls)),
            (b"\x16\x04", Some(Cause::NotTls)),
        ] {
            let found = of_answer_to_hello(first).map(|failure| failure.cause);
            assert_eq!(found, cause, "{first:?}");
        }
    }

    #[test]
    fn an_eof_is_before_the_response_only_if_no_byte_of_it_came() {
        for (received, status, cause, ending) in [
            (0, None, Cause::EofBeforeResponse, "without answering"),
            (1, None, Cause::EofInResponse, "headers"),
            (40, Some(200), Cause::EofInResponse, "body"),
        ] {
            let mut progress = CallProgress::default();
            progress.received = received;
            progress.status = status;
            let failure = of_exchange(ConnectionEnd::Closed, None, &progress);
            assert_eq!(failure.cause, cause);
            assert!(failure.detail.ends_with(ending), "{failure}");
        }
    }

    #[test]
    fn a_broken_exchange_gets_its_cause_from_how_the_connection_ended() {
        let malformed = UnreadableResponse::Malformed("it is odd".into());
        for (end, cause) in [
            // Go takes a FIN without close_notify as a plain end.
            (
                io::Error::from(ErrorKind::UnexpectedEof).into(),
                Cause::EofBeforeResponse,
            ),
            (
                io::Error::from(ErrorKind::ConnectionAborted).into(),
                Cause::ConnectionReset,
            ),
            (
                io::Error::from(ErrorKind::TimedOut).into(),
                Cause::ConnectionReset,
            ),
            (
                ConnectionEnd::Unreadable(UnreadableResponse::Tls),
                Cause::HttpsInsteadOfHttp,
            ),
            (ConnectionEnd::Unreadable(malformed), Cause::MalformedHttp),
        ] {
            assert_eq!(
                of_exchange(end, None, &CallProgress::default()).cause,
                cause
            );
        }
    }

    #[test]
    fn a_timeout_is_named_for_the_last_phase_that_the_call_reached() {
        let mut progress = CallProgress::default();
        for (phase, cause) in [
            (Phase::Dns, Cause::DnsFailed),
            (Phase::Connect, Cause::ConnectTimeout),
            (Phase::Tls, Cause::TlsHandshakeTimeout),
            (Phase::Wait, Cause::Timeout),
            (Phase::Connect, Cause::Timeout),
        ] {
            progress.enter(phase);
            assert_eq!(progress.timeout_cause(), cause);
        }
    }
}
