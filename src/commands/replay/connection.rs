//! Telling a target that cannot be reached from one that fails a call.

use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::admission::Verdict;
use crate::load::LoadTarget;
use crate::record::Cause;
use crate::upstream::ReviewClient;
use crate::util::units::show_duration;

/// How long the handshakes may take that show a target to be there.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);
/// How often a handshake or an undelivered call is tried. One lost connection does not mean that
/// the target is gone.
const ATTEMPTS: usize = 3;

/// The error for a target that takes no connections.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach {target}: {}: {detail}. {}", cause.as_str(), cause.next_step())]
pub struct Unreachable {
    target: String,
    cause: Cause,
    detail: String,
}

impl Unreachable {
    fn at(target: &LoadTarget, cause: Cause, detail: String) -> Self {
        Self {
            target: target.name.clone(),
            cause,
            detail,
        }
    }
}

/// Whether a call that failed in this way never got as far as the webhook.
pub fn is_undelivered(cause: Cause) -> bool {
    matches!(
        cause,
        Cause::DnsFailed
            | Cause::ConnectRefused
            | Cause::ConnectTimeout
            | Cause::ConnectFailed
            | Cause::HttpInsteadOfHttps
            | Cause::HttpsInsteadOfHttp
            | Cause::NotTls
            | Cause::TlsHandshakeTimeout
            | Cause::TlsHandshakeClosed
            | Cause::TlsIncompatible
            | Cause::TlsClientCertRequired
            | Cause::CertUnknownAuthority
            | Cause::CertExpired
            | Cause::CertNotYetValid
            | Cause::CertNameMismatch
            | Cause::CertInvalid
    )
}

/// Whether a call ended with no whole answer. A bug in one handler looks like this, and so does a
/// process that has gone.
fn is_cut_off(cause: Cause) -> bool {
    matches!(
        cause,
        Cause::EofBeforeResponse
            | Cause::EofInResponse
            | Cause::ConnectionReset
            | Cause::TlsAlert
            | Cause::Timeout
    )
}

/// Makes a handshake, which sends the webhook no call.
pub async fn ensure_reachable(
    client: &ReviewClient,
    target: &LoadTarget,
) -> Result<(), Unreachable> {
    let limit = target.timeout.min(HANDSHAKE_TIMEOUT);
    let attempts = async {
        for _ in 1..ATTEMPTS {
            if client.handshake().await.is_ok() {
                return Ok(());
            }
        }
        client.handshake().await
    };
    let failure = match tokio::time::timeout(limit, attempts).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(failure)) => failure,
        Err(_) => Cause::ConnectTimeout.because(format!(
            "no connection and handshake in {}",
            show_duration(limit)
        )),
    };
    Err(Unreachable::at(target, failure.cause, failure.detail))
}

/// Sends a review, and gives the verdict and its latency. Only a call that the webhook never got is
/// sent again.
pub async fn call(
    client: &ReviewClient,
    body: Bytes,
    target: &LoadTarget,
) -> Result<(Verdict, Duration), Unreachable> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        let start = Instant::now();
        let verdict = client.call(body.clone()).await;
        let latency = start.elapsed();
        match verdict.cause {
            Some(cause) if is_undelivered(cause) && attempts == ATTEMPTS => {
                return Err(Unreachable::at(
                    target,
                    cause,
                    verdict.detail.unwrap_or_default(),
                ));
            }
            Some(cause) if is_undelivered(cause) => {
                ensure_reachable(client, target).await?;
                continue;
            }
            Some(cause) if is_cut_off(cause) => ensure_reachable(client, target).await?,
            _ => {}
        }
        return Ok((verdict, latency));
    }
}
