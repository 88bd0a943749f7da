//! Why a call failed, what that means, and what to do next.

use crate::util::string_enum;

/// Defines [`Cause`] from a table of each one's code, meaning and next step.
macro_rules! causes {
    ($($variant:ident = $code:literal, $meaning:literal, $next:literal;)+) => {
        string_enum! {
            /// Why a call failed, as a code that stays the same between releases.
            Cause { $(#[doc = $meaning] $variant = $code,)+ }
        }

        impl Cause {
            #[cfg(test)]
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)+
                }
            }

            pub fn next_step(self) -> &'static str {
                match self {
                    $(Self::$variant => $next,)+
                }
            }
        }
    };
}

causes! {
    CallerSpokeHttp = "caller_spoke_http",
        "A caller sent plain HTTP to the proxy's TLS port.",
        "The apiserver always uses TLS, so look for a probe or scraper without `scheme: HTTPS`, \
         or a mesh that strips TLS.";
    CallerRejectedCertificate = "caller_rejected_certificate",
        "The caller refused the certificate that the proxy serves.",
        "Renew the certificate, add the missing name, or put its issuer in the webhook's \
         `caBundle`, as the detail suggests.";
    CallerTlsFailed = "caller_tls_failed",
        "The TLS handshake with the caller failed.",
        "Check that the caller speaks TLS 1.2 or 1.3, and has a client certificate if \
         `--client-ca` is set.";
    CallerCancelled = "caller_cancelled",
        "The caller hung up well before its deadline.",
        "Usually the API client went away. If it repeats, look for a tunnel or load balancer \
         that drops connections.";
    DnsFailed = "dns_failed",
        "The webhook's host name did not resolve.",
        "Check the spelling of the name, that its Service exists, and that DNS is reachable.";
    ConnectRefused = "connect_refused",
        "Nothing listens on the webhook's port.",
        "Check that the webhook is running, and that it listens on this port and address.";
    ConnectTimeout = "connect_timeout",
        "The connection attempt got no reply.",
        "Look for a firewall or NetworkPolicy that drops the port, or a webhook too busy to \
         accept.";
    ConnectFailed = "connect_failed",
        "The connection attempt failed on the way.",
        "Check the route to the webhook's address, and the limit on open files.";
    HttpInsteadOfHttps = "http_instead_of_https",
        "The webhook answered the TLS hello in plain HTTP.",
        "Turn on TLS in the webhook or use its TLS port. If it does speak TLS, a mesh or proxy \
         in between answered.";
    HttpsInsteadOfHttp = "https_instead_of_http",
        "The webhook speaks TLS, but the proxy was told to use plain HTTP.",
        "Change `--upstream` to `https://`.";
    NotTls = "not_tls",
        "The port answered with something that is neither TLS nor HTTP.",
        "Check the port: another program is listening on it.";
    TlsHandshakeTimeout = "tls_handshake_timeout",
        "The connection opened, but the TLS handshake did not finish.",
        "Look for a frozen or CPU-starved webhook, or a path that drops large packets (MTU).";
    TlsHandshakeClosed = "tls_handshake_closed",
        "The connection was closed during the TLS handshake.",
        "Look for a webhook that is shutting down, or a mesh sidecar that demands its own mTLS \
         on this port. If only we fail, `check` tells whether it needs older TLS than ours.";
    TlsAlert = "tls_alert",
        "The webhook broke off TLS with an alert, or sent records that do not decrypt.",
        "Read the webhook's log. A Go server sends `internal_error` when it has no certificate \
         loaded.";
    TlsIncompatible = "tls_incompatible",
        "The two sides share no TLS version, cipher or key type.",
        "Enable TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM, with an ECDSA key or RSA of at least \
         2048 bits.";
    TlsClientCertRequired = "tls_client_cert_required",
        "The webhook demands a client certificate, and got none that it accepts.",
        "Give the proxy `--upstream-client-cert` and `--upstream-client-key`, or the apiserver a \
         kubeconfig in its AdmissionConfiguration.";
    CertUnknownAuthority = "cert_unknown_authority",
        "The webhook's certificate is not signed by a CA in the bundle.",
        "Put the issuing CA in `caBundle` or `--upstream-ca`, and give every replica the same \
         certificate source.";
    CertExpired = "cert_expired",
        "The webhook's certificate, or a CA above it, has expired.",
        "Issue a new certificate, and check that the webhook reloads it.";
    CertNotYetValid = "cert_not_yet_valid",
        "The webhook's certificate, or a CA above it, is not valid yet.",
        "Compare the clocks of the issuer and the caller.";
    CertNameMismatch = "cert_name_mismatch",
        "The webhook's certificate does not list the name that was dialled.",
        "Issue it with that name as a subject alternative name: `NAME.NAMESPACE.svc` for a \
         Service.";
    CertInvalid = "cert_invalid",
        "The webhook's certificate breaks a rule that Go enforces.",
        "Issue it again, signed with SHA-256 or better by a CA certificate, and allowing server \
         authentication.";
    EofBeforeResponse = "eof_before_response",
        "The webhook closed the connection without answering.",
        "Look for a crash, panic or OOM kill at that moment. On a reused connection, check that \
         its idle timeout is above 90 s.";
    EofInResponse = "eof_in_response",
        "The webhook closed the connection in the middle of its answer.",
        "Look for a crash, a write timeout in the webhook's server, or a wrong Content-Length.";
    ConnectionReset = "connection_reset",
        "The connection to the webhook was reset.",
        "Look for a webhook that was killed or closed without reading the request, or a NAT \
         entry that expired.";
    MalformedHttp = "malformed_http",
        "The webhook's answer is not valid HTTP/1.1.",
        "Check the port, and that the webhook's server speaks HTTP/1.1.";
    Timeout = "timeout",
        "The webhook did not answer within the call's time budget.",
        "See which phase took the time. Look for CPU throttling or slow calls that the webhook \
         makes, before raising `timeoutSeconds`.";
    HttpStatus = "http_status",
        "The webhook answered with an HTTP status outside 200 to 206.",
        "For 404, compare the configured path with the paths that the webhook serves. Otherwise \
         read its log.";
    UndecodableReview = "undecodable_review",
        "The answer does not decode as a review.",
        "Make the webhook answer with a JSON review whose fields have the right types.";
    MissingResponse = "missing_response",
        "The answer has no `response`.",
        "Make the webhook put its verdict under the key `response`, in lower case.";
    UidMismatch = "uid_mismatch",
        "The answer's `response.uid` is not the request's.",
        "Make the webhook copy `request.uid` to `response.uid`, on its error paths too.";
    WrongReviewType = "wrong_review_type",
        "The answer's `apiVersion` or `kind` is missing, or is not the request's.",
        "Make the webhook copy both from the request, or list only the versions that it speaks \
         in its configuration.";
    InvalidPatch = "invalid_patch",
        "The answer's `patch` or `patchType` breaks the rules.",
        "Return a base64 JSON Patch together with `patchType: JSONPatch`, and only from a \
         mutating webhook.";
    PatchDoesNotApply = "patch_does_not_apply",
        "The patch does not apply to the object, or leaves a value of the wrong type. \
         `failurePolicy: Ignore` does not cover this.",
        "Fix the operation or the value named in the detail. Most often it adds under a map or \
         list that does not exist yet, or sets a number where a string belongs.";
    ConversionFailed = "conversion_failed",
        "The conversion webhook reported a failure, or returned the wrong objects.",
        "Read its message and log. Reads of this resource fail too until it is fixed.";
    TooLarge = "too_large",
        "The request or the answer is larger than the proxy's limit.",
        "Raise `--max-body`.";
    Overloaded = "overloaded",
        "The proxy already holds as many calls as it may, or as its memory has room for.",
        "Find out why calls pile up at the webhook, then add replicas or raise `--max-in-flight` \
         or the memory limit.";
}

#[cfg(test)]
mod tests {
    use super::Cause;

    #[test]
    fn the_manual_has_every_cause_with_its_meaning_and_next_step() {
        let manual = include_str!("../../docs/reference/failures.md");
        let causes = manual
            .split("\n## Causes\n")
            .nth(1)
            .unwrap()
            .split("\n## ")
            .next()
            .unwrap();
        let rows: Vec<Vec<&str>> = causes
            .lines()
            .filter(|line| line.starts_with("| `"))
            .map(|line| line.trim_matches('|').split(" | ").map(str::trim).collect())
            .collect();
        assert_eq!(rows.len(), Cause::ALL.len());
        for (row, cause) in rows.iter().zip(Cause::ALL) {
            assert_eq!(row[0], format!("`{cause}`"));
            assert_eq!(row[1], cause.meaning());
            assert!(!row[2].is_empty(), "what does kubectl show for {cause}?");
            assert_eq!(row[3], cause.next_step());
        }
    }
}
