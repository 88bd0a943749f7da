//! Whether the proxy can stand in front of a webhook, found out before it is put there.

use std::fmt;

use futures_util::future::join_all;
use jiff::Timestamp;

use super::handshake::{HandshakeResult, REPLICAS_TRIED, WebhookEndpoint};
use crate::cluster::{Cluster, ObjectName, suggest};
use crate::record::{Cause, Failure};
use crate::tls::{ServedChain, TlsIdentity, TrustRoots};

/// What the proxy cannot do with a webhook's TLS.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnsupportedTlsStep {
    Speak,
    /// The sidecar leaves the chain to the apiserver, so this stops only `attach`.
    Verify,
    Serve,
}

/// A limit of the proxy's TLS that keeps it from fronting a webhook.
#[derive(Debug)]
pub struct TlsIncompatibility {
    pub unable: UnsupportedTlsStep,
    /// `pod web-0`, an address, or a Secret.
    pub subject: String,
    pub failure: Failure,
}

impl TlsIncompatibility {
    /// If the proxy would not load this pair, both in PEM.
    pub fn to_serve(secret: &ObjectName, chain: &[u8], key: &[u8]) -> Option<Self> {
        Some(Self {
            unable: UnsupportedTlsStep::Serve,
            subject: format!("the Secret {secret}"),
            failure: TlsIdentity::why_unusable(chain, key)?,
        })
    }

    pub fn reason(&self) -> String {
        let what = match self.unable {
            UnsupportedTlsStep::Speak => "speak TLS to",
            UnsupportedTlsStep::Verify => "verify the certificate of",
            UnsupportedTlsStep::Serve => "serve the certificate in",
        };
        let (subject, detail) = (&self.subject, &self.failure.detail);
        format!("it cannot {what} {subject}: {detail}")
    }

    pub fn next_step(&self) -> String {
        let mend = match self.unable {
            UnsupportedTlsStep::Verify => {
                "add the sidecar, which verifies no chain, with `webhook-tap inject`, or issue the \
                 certificate from another CA"
            }
            UnsupportedTlsStep::Speak if self.failure.cause == Cause::TlsIncompatible => {
                "give the webhook TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM, and an ECDSA key or \
                 RSA of at least 2048 bits"
            }
            _ => "issue the certificate again, with a new ECDSA key or RSA of at least 2048 bits",
        };
        format!(
            "`{}` and `{}` need no proxy. To use one, {mend}",
            suggest("top"),
            suggest("trace -f FILE")
        )
    }
}

impl fmt::Display for TlsIncompatibility {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the proxy would fail this webhook's calls, so it was not put in: {}. {}",
            self.reason(),
            self.next_step()
        )
    }
}

impl std::error::Error for TlsIncompatibility {}

/// What the handshakes with a webhook's endpoints gave, when none showed a limit of the proxy.
#[derive(Default)]
pub struct HandshakeSummary {
    pub served: Vec<ServedChain>,
    /// Whether any of them asked for a client certificate.
    pub needs_client_certificate: bool,
    /// Why any endpoint could not be checked.
    pub not_checked: Vec<String>,
}

impl Cluster {
    /// Shakes hands with each endpoint as the proxy would, which verifies it if it has `roots`.
    pub async fn require_fit(
        &self,
        endpoints: &[WebhookEndpoint<'_>],
        name: &str,
        roots: Option<&TrustRoots>,
    ) -> Result<HandshakeSummary, TlsIncompatibility> {
        let mut handshakes = HandshakeSummary::default();
        if endpoints.is_empty() {
            handshakes.not_checked.push("no pod is ready".into());
            return Ok(handshakes);
        }
        let version = self.version().await.ok();
        let tried = endpoints.iter().take(REPLICAS_TRIED);
        let results =
            join_all(tried.map(|endpoint| self.tls_handshake(*endpoint, name, version))).await;
        for (endpoint, result) in endpoints.iter().zip(results) {
            let unfit = |unable, failure| TlsIncompatibility {
                unable,
                subject: endpoint.to_string(),
                failure,
            };
            match result {
                HandshakeResult::Completed(served) => {
                    if let Some(roots) = roots
                        && let Err(limit) =
                            roots.verify_server(&served.chain(), name, Timestamp::now())
                        && limit.apiserver_may_accept(version)
                    {
                        return Err(unfit(UnsupportedTlsStep::Verify, limit));
                    }
                    handshakes.served.push(served);
                }
                HandshakeResult::UnsupportedByUs(limit, _) => {
                    return Err(unfit(UnsupportedTlsStep::Speak, limit));
                }
                // The apiserver should fail too, but it may be built or set up to accept more.
                HandshakeResult::Failed(failure)
                    if matches!(failure.cause, Cause::TlsIncompatible | Cause::CertInvalid) =>
                {
                    let detail = format!("{}; the apiserver cannot call it either", failure.detail);
                    return Err(unfit(
                        UnsupportedTlsStep::Speak,
                        failure.cause.because(detail),
                    ));
                }
                HandshakeResult::Failed(failure) => {
                    handshakes.needs_client_certificate |=
                        failure.cause == Cause::TlsClientCertRequired;
                    handshakes
                        .not_checked
                        .push(format!("a handshake with {endpoint} fails: {failure}"));
                }
                HandshakeResult::NotTried { reason, .. } => handshakes.not_checked.push(reason),
            }
        }
        handshakes.needs_client_certificate |= handshakes
            .served
            .iter()
            .any(|chain| chain.wants_client_certificate);
        handshakes.not_checked.dedup();
        Ok(handshakes)
    }
}
