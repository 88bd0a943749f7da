//! Whether the proxy can stand in front of a webhook, found out before it is put there.

use std::fmt;

use futures_util::future::join_all;
use jiff::Timestamp;

use super::handshake::{REPLICAS_TRIED, Seen, Server};
use crate::cluster::{Cluster, ObjectName, suggest};
use crate::record::{Cause, Failure};
use crate::tls::{Bundle, Identity};

/// What the proxy cannot do with a webhook's TLS.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unable {
    Speak,
    /// The sidecar leaves the chain to the apiserver, so this stops only `attach`.
    Verify,
    Serve,
}

#[derive(Debug)]
pub struct Unfit {
    pub unable: Unable,
    /// `pod web-0`, an address, or a Secret.
    pub place: String,
    pub failure: Failure,
}

impl Unfit {
    /// If the proxy would not load this pair, both in PEM.
    pub fn to_serve(secret: &ObjectName, chain: &[u8], key: &[u8]) -> Option<Self> {
        Some(Self {
            unable: Unable::Serve,
            place: format!("the Secret {secret}"),
            failure: Identity::why_unusable(chain, key)?,
        })
    }

    pub fn reason(&self) -> String {
        let what = match self.unable {
            Unable::Speak => "speak TLS to",
            Unable::Verify => "verify the certificate of",
            Unable::Serve => "serve the certificate in",
        };
        let (place, detail) = (&self.place, &self.failure.detail);
        format!("it cannot {what} {place}: {detail}")
    }

    pub fn next_step(&self) -> String {
        let mend = match self.unable {
            Unable::Verify => {
                "add the sidecar, which verifies no chain, with `webhook-tap inject`, or issue the certificate from another CA"
            }
            Unable::Speak if self.failure.cause == Cause::TlsIncompatible => {
                "give the webhook TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM, and an ECDSA key or RSA of at least 2048 bits"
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

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the proxy would fail this webhook's calls, so it was not put in: {}. {}",
            self.reason(),
            self.next_step()
        )
    }
}

impl std::error::Error for Unfit {}

impl Cluster {
    /// Shakes hands with each server as the proxy would, which verifies it if it has a `bundle`.
    /// The result says why any of them could not be checked.
    pub async fn require_fit(
        &self,
        servers: &[Server<'_>],
        name: &str,
        bundle: Option<&Bundle>,
    ) -> Result<Vec<String>, Unfit> {
        if servers.is_empty() {
            return Ok(vec!["no pod is ready".into()]);
        }
        let minor = self.minor_version().await;
        let tried = servers.iter().take(REPLICAS_TRIED);
        let seen = join_all(tried.map(|server| self.handshake(*server, name, minor))).await;
        let mut not_checked = Vec::new();
        for (server, seen) in servers.iter().zip(seen) {
            let place = server.place();
            let (unable, failure) = match seen {
                Seen::Served(served) => {
                    let chain = served.chain();
                    match bundle.map(|bundle| bundle.verify_server(&chain, name, Timestamp::now()))
                    {
                        Some(Err(limit)) if limit.is_only_ours(minor) => (Unable::Verify, limit),
                        _ => continue,
                    }
                }
                Seen::BeyondUs(limit, _) => (Unable::Speak, limit),
                // The apiserver should fail too, but it may be built or set up to accept more.
                Seen::Failed(failure)
                    if matches!(failure.cause, Cause::TlsIncompatible | Cause::CertInvalid) =>
                {
                    let detail = format!("{}; the apiserver cannot call it either", failure.detail);
                    (Unable::Speak, failure.cause.because(detail))
                }
                Seen::Failed(failure) => {
                    not_checked.push(format!("a handshake with {place} fails: {failure}"));
                    continue;
                }
                Seen::NotTried(why, _) => {
                    not_checked.push(why);
                    continue;
                }
            };
            return Err(Unfit {
                unable,
                place,
                failure,
            });
        }
        not_checked.dedup();
        Ok(not_checked)
    }
}
