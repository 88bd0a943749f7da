//! One open connection to the webhook.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::CallProgress;
use super::response_reader::ResponseReader;
use crate::record::{Note, Phase};
use crate::tls::ObservedHandshake;

/// How long a connection is reused if its certificate got a note. A new one then shows whether the
/// note still holds.
const CERTIFICATE_NOTE_LIFETIME: Duration = Duration::from_secs(2);

/// A connection to the webhook, with what is known of it.
pub struct UpstreamConnection {
    pub id: u64,
    pub responses: ResponseReader,
    /// This is `None` over plain HTTP.
    pub handshake: Option<Arc<ObservedHandshake>>,
    pub address: Option<SocketAddr>,
    pub opened: Instant,
    /// This is `None` until it has carried a call.
    pub idle_since: Option<Instant>,
}

impl UpstreamConnection {
    /// Tells a call's progress that it is sent on this connection.
    pub fn begin_exchange(&mut self, progress: &mut CallProgress) {
        self.responses.received = 0;
        progress.address = self.address;
        progress.idle_time_before_call = self.idle_since.map(|since| since.elapsed());
        progress.certificate_note = self.certificate_note().cloned();
        progress.enter(Phase::Send);
    }

    pub fn is_reusable(&self) -> bool {
        self.certificate_note().is_none() || self.opened.elapsed() <= CERTIFICATE_NOTE_LIFETIME
    }

    fn certificate_note(&self) -> Option<&(Note, String)> {
        self.handshake.as_ref()?.finding.get()
    }
}
