//! The path of a call, and how far along it the evidence goes.

use std::collections::BTreeSet;

use serde::Serialize;

use super::handshakes::{Handshakes, Seen, outside_address};
use super::reach::Reach;
use super::report::{Finding, Severity};
use super::survey::Survey;
use crate::record::Cause;
use crate::record::finding_code::{Code, Fault};
use crate::util::string_enum;
use crate::webhooks::Registration;

string_enum! {
    Hop {
        Matching = "matching",
        Service = "service",
        Endpoints = "endpoints",
        /// From the control plane to the pod: a tunnel, an HTTP proxy, a firewall.
        Route = "route",
        Port = "port",
        Tls = "tls",
        Path = "path",
        Handler = "handler",
        Answer = "answer",
    }
}

string_enum! {
    Status {
        Ok = "ok",
        Broken = "broken",
        /// One of several that the evidence cannot tell apart.
        Suspect = "suspect",
        NotChecked = "not_checked",
    }
}

#[derive(Serialize)]
pub struct Checked {
    pub hop: Hop,
    pub status: Status,
}

use Hop::{Answer, Endpoints, Handler, Matching, Path, Port, Route, Service, Tls};
pub const ALL: [Hop; 9] = [
    Matching, Service, Endpoints, Route, Port, Tls, Path, Handler, Answer,
];

/// Where a fault of this kind lies. A hazard, or a mere effect, has no place.
pub fn of(code: Code) -> Option<Hop> {
    Some(match code {
        Code::Fault(fault) => match fault {
            Fault::NeverMatches | Fault::MatchConditionFailed => Matching,
            Fault::OrphanedConfiguration | Fault::ServiceNotFound | Fault::ServicePortMissing => {
                Service
            }
            Fault::NoEndpoints | Fault::MixedEndpoints => Endpoints,
            Fault::UnreachableFromApiserver
            | Fault::ApiserverProxy
            | Fault::TunnelFailed
            | Fault::NetworkPolicy => Route,
            Fault::TargetPortMismatch | Fault::WrongServer => Port,
            Fault::CaBundleInvalid
            | Fault::ReplicasDisagree
            | Fault::StaleCertificate
            | Fault::ClockSkew
            | Fault::SidecarNoCertificate => Tls,
            Fault::PathNotServed => Path,
            Fault::SlowWebhook | Fault::CpuThrottled | Fault::InternalErrorAsDenial => Handler,
            Fault::AccidentalDenial => Answer,
            _ => return None,
        },
        Code::Cause(cause) => match cause {
            Cause::DnsFailed | Cause::ConnectTimeout | Cause::ConnectFailed => Route,
            Cause::ConnectRefused | Cause::NotTls | Cause::HttpInsteadOfHttps => Port,
            _ if ["tls_", "cert_"]
                .iter()
                .any(|start| cause.as_str().starts_with(start)) =>
            {
                Tls
            }
            Cause::Timeout
            | Cause::EofBeforeResponse
            | Cause::EofInResponse
            | Cause::ConnectionReset
            | Cause::HttpStatus
            | Cause::Overloaded => Handler,
            _ => Answer,
        },
    })
}

/// Those that the cluster's objects, the handshakes and the apiserver's own connection have tried.
pub fn tried(survey: &Survey, webhook: &Registration, handshakes: &Handshakes) -> BTreeSet<Hop> {
    let replicas = survey.replicas(webhook).unwrap_or_default();
    let outside = outside_address(survey, webhook).zip(webhook.destination().ok());
    let outside = outside.and_then(|(target, named)| handshakes.of_address(&target, &named.host));
    let on_pods = replicas
        .iter()
        .filter_map(|replica| handshakes.of_replica(webhook, replica));
    let seen: Vec<_> = on_pods.chain(outside).collect();
    let is_served = seen.iter().any(|seen| matches!(seen, Seen::Served(_)));
    let is_open = |seen: &&Seen| matches!(seen, Seen::Failed(failure) | Seen::BeyondUs(failure, _) if of(failure.cause.into()) == Some(Tls));
    let evidence = [
        (
            Matching,
            survey.catalog.discovery.is_some() && survey.catalog.namespaces.is_some(),
        ),
        (Service, survey.service(webhook).is_some()),
        (Endpoints, !replicas.is_empty()),
        (Route, matches!(survey.reach(webhook), Some(Reach::Reached))),
        (Port, is_served || seen.iter().any(is_open)),
        (Tls, is_served),
    ];
    (evidence.into_iter())
        .filter_map(|(hop, is_tried)| is_tried.then_some(hop))
        .collect()
}

/// A finding that only follows from another marks no hop.
pub fn list(
    hops: impl Iterator<Item = Hop>,
    tried: &BTreeSet<Hop>,
    findings: &[Finding],
) -> Vec<Checked> {
    let counts = |finding: &&Finding| {
        finding.severity == Severity::Error || finding.code == Fault::NeverMatches.into()
    };
    let roots = findings
        .iter()
        .filter(counts)
        .filter(|finding| finding.caused_by.is_none_or(|root| of(root).is_none()));
    let roots: Vec<_> = roots.collect();
    let status = |hop| {
        let blaming = roots.iter().filter(|finding| finding.hops.contains(&hop));
        match blaming.map(|finding| finding.hops.len()).min() {
            Some(1) => Status::Broken,
            Some(_) => Status::Suspect,
            None if tried.contains(&hop) => Status::Ok,
            None => Status::NotChecked,
        }
    };
    hops.map(|hop| Checked {
        hop,
        status: status(hop),
    })
    .collect()
}
