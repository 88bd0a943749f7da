//! When callers' connections are let go. The apiserver picks a replica only when it dials, so a
//! connection to us that outlived the webhook would pin it to a dead one.
//!
//! Closing an idle connection races with the caller's next request, so that is done only when
//! the request would fail anyway. Otherwise a connection is retired: its next answer ends it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::Proxy;
use crate::record::Cause;
use crate::upstream::UpstreamPool;
use crate::util::sync::lock;

/// The pause between two probes of a webhook that may have died.
const PROBE_PAUSE: Duration = Duration::from_millis(40);
/// How long one probe may take. A webhook that is merely slow does not count as dead.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// The state that says which of the callers' connections are not to be kept alive.
#[derive(Default)]
pub struct KeepAlivePolicy {
    /// How many connections there have been, which is the next one's ID.
    opened: AtomicU64,
    /// Connections with a lower ID are retired.
    first_current: AtomicU64,
    /// Until this time, new connections are retired too.
    retiring_until: Mutex<Option<Instant>>,
    webhook_died: watch::Sender<()>,
}

impl KeepAlivePolicy {
    /// Returns a new connection's ID, and the signal that the webhook has died.
    pub fn register(&self) -> (u64, watch::Receiver<()>) {
        (
            self.opened.fetch_add(1, Relaxed),
            self.webhook_died.subscribe(),
        )
    }

    /// Whether this connection is to be closed after its next answer.
    pub fn is_retired(&self, id: u64) -> bool {
        id < self.first_current.load(Relaxed)
            || lock(&self.retiring_until).is_some_and(|until| Instant::now() < until)
    }

    fn retire_all(&self) {
        self.first_current.store(self.opened.load(Relaxed), Relaxed);
    }

    /// Retires every connection, and those that open within this time.
    pub fn retire_for(&self, duration: Duration) {
        self.retire_all();
        let mut until = lock(&self.retiring_until);
        *until = (*until).max(Some(Instant::now() + duration));
    }

    /// Retires every connection if the failure suggests that the webhook is gone. Returns whether
    /// it does.
    pub fn on_failure(&self, cause: Cause, upstream: &UpstreamPool) -> bool {
        let is_gone =
            means_gone(cause) || matches!(cause, Cause::EofBeforeResponse | Cause::EofInResponse);
        if is_gone {
            self.retire_all();
            // With no other connection open there is nothing to close, and so nothing to ask.
            if self.webhook_died.receiver_count() > 1 {
                upstream.connection_lost.notify_one();
            }
        }
        is_gone
    }
}

/// Whether a dial that fails with this cause shows that no webhook is there.
fn means_gone(cause: Cause) -> bool {
    matches!(
        cause,
        Cause::ConnectRefused | Cause::TlsHandshakeClosed | Cause::ConnectionReset
    )
}

/// After the webhook drops a connection, checks whether it still takes new ones. Only a webhook
/// in this pod counts: behind a Service, another replica of ours would fare no better.
pub async fn close_when_webhook_dies(proxy: &Proxy) {
    let is_dead = async || {
        let probed = tokio::time::timeout(PROBE_TIMEOUT, proxy.upstream.probe()).await;
        matches!(probed, Ok(Err(failure)) if means_gone(failure.cause))
    };
    loop {
        proxy.upstream.connection_lost.notified().await;
        if !proxy.settings.target.is_loopback()
            || proxy.keep_alive.webhook_died.receiver_count() == 0
        {
            continue;
        }
        // A dying process may close its connections before its listener, so the second look decides.
        let was_dead = is_dead().await;
        if !was_dead {
            tokio::time::sleep(PROBE_PAUSE).await;
        }
        if is_dead().await && (was_dead || is_dead().await) {
            proxy.keep_alive.webhook_died.send_replace(());
        }
        tokio::time::sleep(PROBE_PAUSE).await;
    }
}
