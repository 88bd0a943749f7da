//! Telling a target that cannot be reached from one that fails a call.

use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::admission::Verdict;
use crate::load::destination::Destination;
use crate::record::Cause;
use crate::upstream::ReviewClient;
use crate::util::units::show_duration;

const LONGEST_HANDSHAKE: Duration = Duration::from_secs(4);
/// One lost connection does not mean that the target is gone.
const ATTEMPTS: usize = 3;

#[derive(Debug, thiserror::Error)]
#[error("cannot reach {target}: {}: {detail}. {}", cause.as_str(), cause.next_step())]
pub struct Unreachable {
    target: String,
    cause: Cause,
    detail: String,
}

impl Unreachable {
    fn at(destination: &Destination, cause: Cause, detail: String) -> Self {
        Self {
            target: destination.name.clone(),
            cause,
            detail,
        }
    }
}

/// Whether a call that failed in this way never got as far as the webhook.
pub fn is_undelivered(cause: Cause) -> bool {
    use Cause::*;
    matches!(
        cause,
        DnsFailed
            | ConnectRefused
            | ConnectTimeout
            | ConnectFailed
            | HttpInsteadOfHttps
            | HttpsInsteadOfHttp
            | NotTls
            | TlsHandshakeTimeout
            | TlsHandshakeClosed
            | TlsIncompatible
            | TlsClientCertRequired
            | CertUnknownAuthority
            | CertExpired
            | CertNotYetValid
            | CertNameMismatch
            | CertInvalid
    )
}

/// A bug in one handler looks like this, and so does a process that has gone.
fn is_cut_off(cause: Cause) -> bool {
    use Cause::*;
    matches!(
        cause,
        EofBeforeResponse | EofInResponse | ConnectionReset | TlsAlert | Timeout
    )
}

pub async fn check(caller: &ReviewClient, destination: &Destination) -> Result<(), Unreachable> {
    let limit = destination.timeout.min(LONGEST_HANDSHAKE);
    let attempts = async {
        for _ in 1..ATTEMPTS {
            if caller.handshake().await.is_ok() {
                return Ok(());
            }
        }
        caller.handshake().await
    };
    let failure = match tokio::time::timeout(limit, attempts).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(failure)) => failure,
        Err(_) => Cause::ConnectTimeout.because(format!(
            "no connection and handshake in {}",
            show_duration(limit)
        )),
    };
    Err(Unreachable::at(destination, failure.cause, failure.detail))
}

/// The verdict and its latency. Only a call that the webhook never got is sent again.
pub async fn call(
    caller: &ReviewClient,
    body: Bytes,
    destination: &Destination,
) -> Result<(Verdict, Duration), Unreachable> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        let start = Instant::now();
        let verdict = caller.call(body.clone()).await;
        let latency = start.elapsed();
        match verdict.cause {
            Some(cause) if is_undelivered(cause) && attempts == ATTEMPTS => {
                return Err(Unreachable::at(
                    destination,
                    cause,
                    verdict.detail.unwrap_or_default(),
                ));
            }
            Some(cause) if is_undelivered(cause) => {
                check(caller, destination).await?;
                continue;
            }
            Some(cause) if is_cut_off(cause) => check(caller, destination).await?,
            _ => {}
        }
        return Ok((verdict, latency));
    }
}
