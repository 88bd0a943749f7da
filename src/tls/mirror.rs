//! The proxy's side of mirroring the webhook's TLS: its certificate, and its oldest version.
//!
//! `webhooks::serving_certificate::mirror` does the looking, since that may need the API.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};

/// How long a caller's handshake waits for a fresh look at the webhook's certificate.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(500);
/// How many handshakes may wait for one look. Any more go on with the certificate at hand.
const MAX_WAITING: usize = 256;

/// What the last look at the webhook showed, besides its certificate.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MirrorState {
    /// Why the certificate that we serve may be refused where the webhook's is not.
    pub fault: Option<String>,
    pub needs_tls13: bool,
}

/// The proxy's handle on the task that mirrors the webhook's TLS.
#[derive(Clone)]
pub struct TlsMirror {
    requests: mpsc::Sender<oneshot::Sender<()>>,
    state: watch::Receiver<MirrorState>,
}

/// That task's ends of the two channels. It answers a request by dropping it.
pub struct MirrorChannels {
    pub requests: mpsc::Receiver<oneshot::Sender<()>>,
    pub state: watch::Sender<MirrorState>,
}

impl TlsMirror {
    pub fn new() -> (Self, MirrorChannels) {
        let (ask, requests) = mpsc::channel(MAX_WAITING);
        let (state, seen) = watch::channel(MirrorState::default());
        (
            Self {
                requests: ask,
                state: seen,
            },
            MirrorChannels { requests, state },
        )
    }

    /// Waits until the webhook's certificate has been looked at again. When a CA is replaced, the
    /// apiserver dials at once and trusts only the new one, so a poll would always be too late.
    pub async fn refresh(&self) {
        let (request, done) = oneshot::channel();
        if self.requests.try_send(request).is_ok() {
            let _ = tokio::time::timeout(REFRESH_TIMEOUT, done).await;
        }
    }

    pub fn fault(&self) -> Option<String> {
        self.state.borrow().fault.clone()
    }

    pub fn needs_tls13(&self) -> bool {
        self.state.borrow().needs_tls13
    }
}
