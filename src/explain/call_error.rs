//! Why the apiserver's call to a webhook or a Service failed, read from Go's error text.

use super::pattern;
use crate::record::Cause;

/// The error of one call that the apiserver made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallError<'a> {
    pub kind: CallErrorKind,
    /// The apiserver's words, after the name of the webhook.
    pub text: &'a str,
}

/// How a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallErrorKind {
    /// The Service has no ready endpoint, so nothing was dialled.
    NoEndpoints,
    Dns,
    ConnectionRefused,
    /// The TLS hello was answered with something other than TLS.
    NotTls,
    TlsHandshakeTimeout,
    /// The apiserver refused the server's certificate.
    Certificate,
    /// The server sent a TLS alert, for example for want of a client certificate.
    TlsAlert,
    /// The connection was closed or reset.
    ConnectionClosed,
    /// The call used up its time, whatever held it up.
    Timeout,
    /// No whole answer came, for a reason that is not listed here.
    Unanswered,
    /// Our own proxy answered with its 502, which names this cause.
    Proxy(Cause),
    /// The webhook answered HTTP 401 or 403.
    Unauthorized,
    /// The webhook's patch is not a JSON Patch.
    UndecodablePatch,
    /// The webhook answered with another HTTP error, or with a review that is not valid.
    BadAnswer,
}

impl<'a> CallError<'a> {
    /// Reads what follows `failed calling webhook "NAME": `. The start of the text decides who is
    /// speaking, since an HTTP error of the webhook's may quote a network error of its own.
    pub(super) fn of_webhook(text: &'a str) -> Self {
        let reason = text.trim_start_matches("failed to call webhook: ");
        let from_the_client = pattern!(
            "^(?:(?:Post|Get) |could not get REST client|context |client rate limiter\
             |(?:unexpected|stream) error when reading response body)"
        );
        let unauthorized =
            pattern!(r"provide credentials|^unknown|Unauthorized|[Ff]orbidden|\(post");
        let kind = if let Some((cause, _)) = from_proxy(reason) {
            CallErrorKind::Proxy(cause)
        } else if from_the_client.is_match(reason) {
            Self::of_transport(reason).kind
        } else if reason.starts_with("received undecodable patch") {
            CallErrorKind::UndecodablePatch
        } else if unauthorized.is_match(reason) {
            CallErrorKind::Unauthorized
        } else {
            CallErrorKind::BadAnswer
        };
        Self { kind, text }
    }

    /// Reads an error of Go's HTTP client, whole or only its end.
    pub fn of_transport(text: &'a str) -> Self {
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
        let closed = [
            "connection reset",
            "broken pipe",
            "closed idle connection",
            "GOAWAY",
            "connection lost",
        ];
        let kind = if has(&["no endpoints available"]) {
            CallErrorKind::NoEndpoints
        } else if has(&["x509: "]) {
            CallErrorKind::Certificate
        } else if has(&["remote error: tls"]) {
            CallErrorKind::TlsAlert
        } else if has(&["server gave HTTP response", "does not look like a TLS"]) {
            CallErrorKind::NotTls
        } else if has(&["TLS handshake timeout"]) {
            CallErrorKind::TlsHandshakeTimeout
        } else if text.ends_with("EOF") || has(&closed) {
            CallErrorKind::ConnectionClosed
        } else if has(&["lookup "]) {
            CallErrorKind::Dns
        } else if has(&["connection refused"]) {
            CallErrorKind::ConnectionRefused
        } else if has(&["deadline exceeded", "Client.Timeout", "request canceled"]) {
            CallErrorKind::Timeout
        } else {
            CallErrorKind::Unanswered
        };
        Self { kind, text }
    }

    /// Whether the webhook itself sent a whole HTTP response.
    pub fn was_answered(&self) -> bool {
        use CallErrorKind::{BadAnswer, Unauthorized, UndecodablePatch};
        matches!(self.kind, Unauthorized | UndecodablePatch | BadAnswer)
    }

    /// What our proxy said after the name of the cause, without the trace id.
    pub fn proxy_detail(&self) -> Option<&'a str> {
        let (_, detail) = from_proxy(self.text.trim_start_matches("failed to call webhook: "))?;
        detail.split(" (trace ").next()
    }

    /// The names in the certificate that was served, if it lacks the one that was dialled.
    pub fn certificate_names(&self) -> Vec<&'a str> {
        let names = pattern!("x509: certificate is valid for (.*?), not ").captures(self.text);
        let names = names.and_then(|names| names.get(1));
        names.map_or(Vec::new(), |names| names.as_str().split(", ").collect())
    }
}

/// The cause and the detail in the message of our proxy's 502.
fn from_proxy(reason: &str) -> Option<(Cause, &str)> {
    let (cause, detail) = reason.strip_prefix("webhook-tap: ")?.split_once(": ")?;
    Some((cause.parse().ok()?, detail))
}

#[cfg(test)]
mod tests {
    use super::CallErrorKind as Kind;
    use super::*;

    #[test]
    fn each_error_of_gos_client_has_its_kind() {
        for (end, kind) in [
            (
                "no endpoints available for service \"w\"",
                Kind::NoEndpoints,
            ),
            (
                "dial tcp: lookup w on 127.0.0.1:53: read: connection refused",
                Kind::Dns,
            ),
            (
                "dial tcp 127.0.0.1:1: connect: connection refused",
                Kind::ConnectionRefused,
            ),
            (
                "http: server gave HTTP response to HTTPS client",
                Kind::NotTls,
            ),
            ("net/http: TLS handshake timeout", Kind::TlsHandshakeTimeout),
            (
                "x509: certificate signed by unknown authority",
                Kind::Certificate,
            ),
            ("remote error: tls: certificate required", Kind::TlsAlert),
            ("EOF", Kind::ConnectionClosed),
            ("context deadline exceeded", Kind::Timeout),
            ("No agent available", Kind::Unanswered),
        ] {
            let text = format!("failed to call webhook: Post \"https://w.n.svc:443/\": {end}");
            assert_eq!(CallError::of_webhook(&text).kind, kind, "{end}");
            assert_eq!(CallError::of_transport(end).kind, kind, "{end}");
        }
    }

    #[test]
    fn a_network_error_that_the_webhook_quotes_is_an_answer() {
        for (reason, kind) in [
            (
                r#"an error on the server ("Post \"x\": context deadline exceeded")"#,
                Kind::BadAnswer,
            ),
            (
                "the server has asked for the client to provide credentials",
                Kind::Unauthorized,
            ),
        ] {
            let text = format!("failed to call webhook: {reason}");
            let error = CallError::of_webhook(&text);
            assert_eq!((error.kind, error.was_answered()), (kind, true), "{reason}");
        }
    }

    #[test]
    fn the_proxys_detail_and_a_certificates_names_are_read() {
        let text = "failed to call webhook: webhook-tap: cert_invalid: SHA-1 (trace 1f)";
        let error = CallError::of_webhook(text);
        assert_eq!(error.kind, Kind::Proxy(Cause::CertInvalid));
        assert_eq!(error.proxy_detail(), Some("SHA-1"));
        let error = CallError::of_transport("x509: certificate is valid for a, b, not c");
        assert_eq!(error.certificate_names(), ["a", "b"]);
    }
}
