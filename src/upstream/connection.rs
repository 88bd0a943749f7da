//! One open connection to the webhook, and the failures of an exchange on it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hyper::client::conn::http1::SendRequest;
use tokio_util::task::AbortOnDropHandle;

use super::link::{Ending, Traffic};
use super::{Body, Progress};
use crate::record::{Cause, Failure, Phase};
use crate::sync::lock;
use crate::tls::{self, Handshake};
use crate::units::show_duration;

/// A finding about a certificate is looked at again this often, on a new connection.
const FINDING_LIFE: Duration = Duration::from_secs(2);

pub struct Connection {
    pub id: u64,
    pub sender: SendRequest<Body>,
    pub traffic: Arc<Mutex<Traffic>>,
    pub handshake: Option<Arc<Handshake>>,
    pub address: Option<SocketAddr>,
    pub opened: Instant,
    /// `None` until it has carried a call.
    pub idle_since: Option<Instant>,
    /// Dropping the connection closes it, which is how a cancellation is passed on.
    pub _driver: AbortOnDropHandle<()>,
}

impl Connection {
    pub fn begin_exchange(&self, progress: &mut Progress) {
        let mut traffic = lock(&self.traffic);
        (traffic.sent, traffic.received, traffic.expects_head) = (0, 0, true);
        progress.traffic = Some(self.traffic.clone());
        progress.address = self.address;
        progress.idled = self.idle_since.map(|since| since.elapsed());
        progress.finding = self.handshake.as_ref().and_then(|handshake| handshake.finding.get().cloned());
        progress.enter(Phase::Send);
    }

    pub fn is_reusable(&self) -> bool {
        let has_finding = self.handshake.as_ref().is_some_and(|handshake| handshake.finding.get().is_some());
        !(self.sender.is_closed() || has_finding && self.opened.elapsed() > FINDING_LIFE)
    }

    pub fn diagnose(&self, error: &hyper::Error, progress: &Progress) -> Failure {
        let Traffic { received, ending, .. } = lock(&self.traffic).clone();
        let when = match progress.began(Phase::Wait) {
            Some(sent) => format!("{} after the request", show_duration(sent.elapsed())),
            None => "before it had taken the whole request".to_owned(),
        };
        match (ending, &self.handshake) {
            (Some(Ending::Tls(error)), Some(handshake)) => tls::diagnose_webhook(&error, handshake),
            (Some(Ending::SpokeTls), None) => speaks_tls(),
            (Some(Ending::SpokeTls), Some(_)) => {
                Cause::MalformedHttp.because("the webhook's answer is TLS inside TLS, not HTTP")
            }
            (Some(Ending::Malformed(why)), _) => {
                Cause::MalformedHttp.because(format!("the webhook's answer is not HTTP that Go accepts: {why}"))
            }
            (Some(Ending::Reset), _) => {
                Cause::ConnectionReset.because(format!("the webhook reset the connection {when}"))
            }
            (Some(Ending::Other(why)), _) => {
                Cause::ConnectionReset.because(format!("the connection to the webhook broke {when}: {why}"))
            }
            (Some(_), _) if received == 0 => {
                Cause::EofBeforeResponse.because(format!("the webhook closed the connection {when}, without answering"))
            }
            (Some(_), _) => {
                let part = if progress.status.is_some() { "body" } else { "headers" };
                Cause::EofInResponse
                    .because(format!("the webhook closed the connection {when}, in the middle of its answer's {part}"))
            }
            (None, _) => {
                let why = std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string);
                Cause::MalformedHttp.because(format!("the webhook's answer is not valid HTTP: {why}"))
            }
        }
    }
}

pub fn speaks_tls() -> Failure {
    Cause::HttpsInsteadOfHttp
        .because("the webhook's port speaks TLS, but was sent plain HTTP because its URL starts with http://")
}
