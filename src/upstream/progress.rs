//! How far one call to the webhook has come. It outlives the call's future, which a hang-up
//! drops at any point.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::failure_cause;
use crate::record::{Cause, Note, Phase, Timing};
use crate::util::units::{millis, show_duration};

/// The phases that one call to the webhook has gone through, and the bytes that it has moved.
#[derive(Clone, Default)]
pub struct CallProgress {
    /// When each phase began.
    phase_starts: [Option<Instant>; PHASES.len()],
    pub address: Option<SocketAddr>,
    /// For a reused connection, how long it had idled.
    pub idle_time_before_call: Option<Duration>,
    pub status: Option<u16>,
    pub body_received: u64,
    pub(super) has_whole_body: bool,
    /// What `--upstream-verify report` found wrong with the webhook's certificate.
    pub certificate_note: Option<(Note, String)>,
    /// The bytes of HTTP that were sent for this call.
    pub(super) sent: u64,
    /// The bytes of HTTP that were received for this call.
    pub(super) received: u64,
}

/// The phases of a call to the webhook, in order.
const PHASES: [Phase; 6] = [
    Phase::Dns,
    Phase::Connect,
    Phase::Tls,
    Phase::Send,
    Phase::Wait,
    Phase::Receive,
];

impl CallProgress {
    /// Notes that a phase begins now. It never goes back, since a webhook may answer before the
    /// request is fully sent.
    pub fn enter(&mut self, phase: Phase) {
        if self.phase() < phase
            && let Some(at) = PHASES.iter().position(|known| *known == phase)
        {
            self.phase_starts[at] = Some(Instant::now());
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase_starts
            .iter()
            .rposition(Option::is_some)
            .map_or(Phase::Accept, |at| PHASES[at])
    }

    pub fn began(&self, phase: Phase) -> Option<Instant> {
        self.phase_starts[PHASES.iter().position(|known| *known == phase)?]
    }

    /// Whether the call had a connection, and if so whether it was a reused one.
    pub fn reused(&self) -> Option<bool> {
        self.began(Phase::Send)
            .map(|_| self.idle_time_before_call.is_some())
    }

    /// How long each phase took. One lasts until the next that took place, or until `end`.
    pub fn timing(&self, start: Instant, end: Instant) -> Timing {
        let mut lengths = [None; PHASES.len()];
        let mut until = end;
        for (length, began) in lengths.iter_mut().zip(self.phase_starts).rev() {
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
        failure_cause::of_timeout(self.phase())
    }

    /// What the call is waiting for, as the end of the sentence "the proxy was still …".
    pub fn describe_activity(&self) -> &'static str {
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

    /// The call's connection in words, for the detail of a failure. It is `None` if it never had
    /// one.
    pub fn describe_connection(&self) -> Option<String> {
        self.began(Phase::Send)?;
        let connection = match self.idle_time_before_call {
            Some(idle) => format!(
                "a reused connection that had idled for {}",
                show_duration(idle)
            ),
            None => "a new connection".to_owned(),
        };
        Some(format!(
            "{connection}, {} bytes sent and {} received",
            self.sent, self.received
        ))
    }
}
