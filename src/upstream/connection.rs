//! One open connection to the webhook, and the failures of an exchange on it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Progress;
use super::head::Unreadable;
use super::response_reader::{Ending, ResponseReader};
use crate::record::{Cause, Detail, Failure, Phase};
use crate::tls::{self, Handshake};
use crate::util::units::show_duration;

/// A finding about a certificate is looked at again this often, on a new connection.
const FINDING_LIFE: Duration = Duration::from_secs(2);

pub struct Connection {
    pub id: u64,
    pub responses: ResponseReader,
    pub handshake: Option<Arc<Handshake>>,
    pub address: Option<SocketAddr>,
    pub opened: Instant,
    /// `None` until it has carried a call.
    pub idle_since: Option<Instant>,
}

impl Connection {
    pub fn begin_exchange(&mut self, progress: &mut Progress) {
        self.responses.received = 0;
        progress.address = self.address;
        progress.idled = self.idle_since.map(|since| since.elapsed());
        progress.finding = self
            .handshake
            .as_ref()
            .and_then(|handshake| handshake.finding.get().cloned());
        progress.enter(Phase::Send);
    }

    pub fn is_reusable(&self) -> bool {
        let has_finding = self
            .handshake
            .as_ref()
            .is_some_and(|handshake| handshake.finding.get().is_some());
        !has_finding || self.opened.elapsed() <= FINDING_LIFE
    }

    pub fn diagnose(&self, ending: Ending, progress: &Progress) -> Failure {
        let when = match progress.began(Phase::Wait) {
            Some(sent) => format!("{} after the request", show_duration(sent.elapsed())),
            None => "before it had taken the whole request".to_owned(),
        };
        match (ending, &self.handshake) {
            (Ending::Tls(error), Some(handshake)) => tls::diagnose_webhook(&error, handshake),
            (Ending::Unreadable(Unreadable::Tls), None) => speaks_tls(),
            (Ending::Unreadable(Unreadable::Tls), Some(_)) => {
                Cause::MalformedHttp.because("the webhook's answer is TLS inside TLS, not HTTP")
            }
            (Ending::Unreadable(Unreadable::Malformed(why)), _) => Cause::MalformedHttp.quoting(
                Detail::from("the webhook's answer is not HTTP that Go accepts: ").then(why),
            ),
            (Ending::Reset, _) => {
                Cause::ConnectionReset.because(format!("the webhook reset the connection {when}"))
            }
            (Ending::Other(why), _) => Cause::ConnectionReset
                .because(format!("the connection to the webhook broke {when}: {why}")),
            _ if progress.received == 0 => Cause::EofBeforeResponse.because(format!(
                "the webhook closed the connection {when}, without answering"
            )),
            _ => {
                let part = if progress.status.is_some() {
                    "body"
                } else {
                    "headers"
                };
                Cause::EofInResponse.because(format!(
                    "the webhook closed the connection {when}, in the middle of its answer's {part}"
                ))
            }
        }
    }
}

pub fn speaks_tls() -> Failure {
    Cause::HttpsInsteadOfHttp
        .because("the webhook's port speaks TLS, but was sent plain HTTP because its URL starts with http://")
}
