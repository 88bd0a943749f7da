//! The hops on the path of a call, and the hop at which each kind of fault lies.

use serde::Serialize;

use crate::record::Cause;
use crate::record::finding_code::{Code, Fault};
use crate::util::string_enum;

string_enum! {
    /// One step on the path of a call, in the order in which a call takes them.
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
    /// What the evidence says of one hop.
    HopStatus {
        Ok = "ok",
        Broken = "broken",
        /// One of several that the evidence cannot tell apart.
        Suspect = "suspect",
        NotChecked = "not_checked",
    }
}

/// One hop on a webhook's path, with its status.
#[derive(Serialize)]
pub struct CheckedHop {
    pub hop: Hop,
    pub status: HopStatus,
}

impl Hop {
    /// The whole path, in order.
    pub const ALL: [Self; 9] = [
        Self::Matching,
        Self::Service,
        Self::Endpoints,
        Self::Route,
        Self::Port,
        Self::Tls,
        Self::Path,
        Self::Handler,
        Self::Answer,
    ];

    /// Where a fault of this kind lies. A risk, or a mere effect, lies at no hop.
    pub fn of(code: Code) -> Option<Self> {
        match code {
            Code::Fault(fault) => Self::of_fault(fault),
            Code::Cause(cause) => Some(Self::of_cause(cause)),
        }
    }

    fn of_fault(fault: Fault) -> Option<Self> {
        Some(match fault {
            Fault::NeverMatches | Fault::MatchConditionFailed => Self::Matching,
            Fault::OrphanedConfiguration | Fault::ServiceNotFound | Fault::ServicePortMissing => {
                Self::Service
            }
            Fault::NoEndpoints | Fault::MixedEndpoints => Self::Endpoints,
            Fault::UnreachableFromApiserver
            | Fault::ApiserverProxy
            | Fault::TunnelFailed
            | Fault::NetworkPolicy => Self::Route,
            Fault::TargetPortMismatch | Fault::WrongServer => Self::Port,
            Fault::CaBundleInvalid
            | Fault::ReplicasDisagree
            | Fault::StaleCertificate
            | Fault::ClockSkew
            | Fault::SidecarNoCertificate => Self::Tls,
            Fault::PathNotServed => Self::Path,
            Fault::SlowWebhook | Fault::CpuThrottled | Fault::InternalErrorAsDenial => {
                Self::Handler
            }
            Fault::AccidentalDenial => Self::Answer,
            _ => return None,
        })
    }

    /// Where a call fails with this cause.
    pub fn of_cause(cause: Cause) -> Self {
        match cause {
            Cause::DnsFailed | Cause::ConnectTimeout | Cause::ConnectFailed => Self::Route,
            Cause::ConnectRefused | Cause::NotTls | Cause::HttpInsteadOfHttps => Self::Port,
            Cause::TlsHandshakeTimeout
            | Cause::TlsHandshakeClosed
            | Cause::TlsAlert
            | Cause::TlsIncompatible
            | Cause::TlsClientCertRequired => Self::Tls,
            _ if is_certificate_failure(cause) => Self::Tls,
            Cause::Timeout
            | Cause::EofBeforeResponse
            | Cause::EofInResponse
            | Cause::ConnectionReset
            | Cause::HttpStatus
            | Cause::Overloaded => Self::Handler,
            _ => Self::Answer,
        }
    }
}

/// Whether the cause is that the webhook's certificate does not verify.
pub fn is_certificate_failure(cause: Cause) -> bool {
    matches!(
        cause,
        Cause::CertUnknownAuthority
            | Cause::CertExpired
            | Cause::CertNotYetValid
            | Cause::CertNameMismatch
            | Cause::CertInvalid
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This catches a cause that is added to `Cause` and not here.
    #[test]
    fn every_cause_of_tls_or_a_certificate_lies_at_the_tls_hop() {
        for cause in Cause::ALL {
            let family = cause.as_str().split('_').next().unwrap();
            assert_eq!(is_certificate_failure(*cause), family == "cert", "{cause}");
            let is_tls = Hop::of_cause(*cause) == Hop::Tls;
            assert_eq!(is_tls, matches!(family, "cert" | "tls"), "{cause}");
        }
    }
}
