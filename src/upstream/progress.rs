//! How far one call to the webhook has come. It outlives the call's future, which a hang-up
//! drops at any point.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::record::{Cause, Note, Phase, Timing};
use crate::util::units::{millis, show_duration};

#[derive(Clone, Default)]
pub struct Progress {
    /// When each phase began.
    marks: [Option<Instant>; PHASES.len()],
    pub address: Option<SocketAddr>,
    /// For a reused connection, how long it had idled.
    pub idled: Option<Duration>,
    pub status: Option<u16>,
    pub body_received: u64,
    pub(super) has_whole_body: bool,
    pub finding: Option<(Note, String)>,
    /// Bytes of HTTP on the connection.
    pub(super) sent: u64,
    pub(super) received: u64,
}

const PHASES: [Phase; 6] = [
    Phase::Dns,
    Phase::Connect,
    Phase::Tls,
    Phase::Send,
    Phase::Wait,
    Phase::Receive,
];

impl Progress {
    /// Never goes back: a webhook may answer before the request is fully sent.
    pub fn enter(&mut self, phase: Phase) {
        if self.phase() < phase
            && let Some(at) = PHASES.iter().position(|known| *known == phase)
        {
            self.marks[at] = Some(Instant::now());
        }
    }

    pub fn phase(&self) -> Phase {
        self.marks
            .iter()
            .rposition(Option::is_some)
            .map_or(Phase::Accept, |at| PHASES[at])
    }

    pub fn began(&self, phase: Phase) -> Option<Instant> {
        self.marks[PHASES.iter().position(|known| *known == phase)?]
    }

    /// Whether the call had a connection, and if so whether it was a reused one.
    pub fn reused(&self) -> Option<bool> {
        self.began(Phase::Send).map(|_| self.idled.is_some())
    }

    pub fn timing(&self, start: Instant, end: Instant) -> Timing {
        let mut lengths = [None; PHASES.len()];
        let mut until = end;
        for (length, began) in lengths.iter_mut().zip(self.marks).rev() {
            if let Some(began) = began {
                *length = Some(millis(until.saturating_duration_since(began)));
                until = until.min(began);
            }
        }
        let [dns_ms, connect_ms, tls_ms, send_ms, wait_ms, receive_ms] = lengths;
        Timing {
            total_ms: millis(end - start),
            budget_ms: None,
            dns_ms,
            connect_ms,
            tls_ms,
            send_ms,
            wait_ms,
            receive_ms,
        }
    }

    /// The cause of running out of time now.
    pub fn timeout_cause(&self) -> Cause {
        match self.phase() {
            Phase::Dns => Cause::DnsFailed,
            Phase::Connect => Cause::ConnectTimeout,
            Phase::Tls => Cause::TlsHandshakeTimeout,
            _ => Cause::Timeout,
        }
    }

    /// Completes "the proxy was still …".
    pub fn activity(&self) -> &'static str {
        match self.phase() {
            Phase::Accept => "reading the request",
            Phase::Dns => "resolving the webhook's name",
            Phase::Connect => "connecting to the webhook",
            Phase::Tls => "in the TLS handshake with the webhook",
            Phase::Send => "sending the request to the webhook",
            Phase::Wait => "waiting for the webhook's answer",
            Phase::Receive if self.has_whole_body => "passing the answer on to the caller",
            Phase::Receive => "reading the body of the webhook's answer",
        }
    }

    /// The connection's part in a failure, for its detail.
    pub fn evidence(&self) -> Option<String> {
        self.began(Phase::Send)?;
        let connection = match self.idled {
            Some(idled) => format!(
                "a reused connection that had idled for {}",
                show_duration(idled)
            ),
            None => "a new connection".to_owned(),
        };
        Some(format!(
            "{connection}, {} bytes sent and {} received",
            self.sent, self.received
        ))
    }
}
