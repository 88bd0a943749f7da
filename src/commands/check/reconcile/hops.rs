//! The status of each hop on a webhook's path: how far the evidence goes, and where it breaks.

use super::RankedFinding;
use crate::commands::check::evidence::{Evidence, ProbeResult, ServiceProxyResult};
use crate::commands::check::hop::{CheckedHop, Hop, HopStatus};
use crate::record::finding_code::Fault;
use crate::webhooks::Registration;
use crate::webhooks::handshake::HandshakeResult;

pub fn statuses(
    evidence: &Evidence,
    webhook: &Registration,
    findings: &[RankedFinding],
) -> Vec<CheckedHop> {
    let is_on_its_path = |hop: &Hop| match hop {
        Hop::Service => webhook.service().is_some(),
        Hop::Endpoints => evidence.external_address(webhook).is_none(),
        _ => true,
    };
    let status = |hop| {
        let blaming = findings.iter().filter(|ranked| blames(ranked, hop));
        match blaming.map(|ranked| ranked.finding.hops.len()).min() {
            Some(1) => HopStatus::Broken,
            Some(_) => HopStatus::Suspect,
            None if was_tried(evidence, webhook, hop) => HopStatus::Ok,
            None => HopStatus::NotChecked,
        }
    };
    Hop::ALL
        .into_iter()
        .filter(is_on_its_path)
        .map(|hop| CheckedHop {
            hop,
            status: status(hop),
        })
        .collect()
}

/// A finding that follows from a fault at another hop blames none.
fn blames(ranked: &RankedFinding, hop: Hop) -> bool {
    let finding = &ranked.finding;
    let stops_calls = finding.is_error() || finding.is(Fault::NeverMatches);
    stops_calls && finding.hops.contains(&hop) && ranked.caused_by.and_then(Hop::of).is_none()
}

fn was_tried(evidence: &Evidence, webhook: &Registration, hop: Hop) -> bool {
    if evidence
        .probe(webhook)
        .is_some_and(|probe| was_passed(probe, hop))
    {
        return true;
    }
    let handshakes = || {
        evidence
            .handshakes(webhook)
            .into_iter()
            .filter_map(|server| server.result)
    };
    match hop {
        Hop::Matching => {
            evidence.catalog.discovery.is_some() && evidence.catalog.namespaces.is_some()
        }
        Hop::Service => evidence.service(webhook).is_some(),
        Hop::Endpoints => evidence
            .endpoints(webhook)
            .is_some_and(|endpoints| !endpoints.is_empty()),
        Hop::Route => matches!(
            evidence.service_proxy(webhook),
            Some(ServiceProxyResult::Reached)
        ),
        Hop::Port => handshakes().any(shows_open_port),
        Hop::Tls => {
            handshakes().any(|handshake| matches!(handshake, HandshakeResult::Completed(_)))
        }
        Hop::Path | Hop::Handler | Hop::Answer => false,
    }
}

/// A direct call starts at the pod's port, and a call through the apiserver takes every hop.
fn was_passed(probe: &ProbeResult, hop: Hop) -> bool {
    let is_answered_directly = probe.direct.iter().any(|calls| calls.failure().is_none());
    !probe.via_apiserver.answered_ms.is_empty() || (is_answered_directly && hop >= Hop::Port)
}

fn shows_open_port(handshake: &HandshakeResult) -> bool {
    match handshake {
        HandshakeResult::Completed(_) => true,
        HandshakeResult::Failed(failure) | HandshakeResult::UnsupportedByUs(failure, _) => {
            Hop::of_cause(failure.cause) == Hop::Tls
        }
        HandshakeResult::NotTried { .. } => false,
    }
}
