//! Putting each webhook's root cause first, with what follows from it right behind.

use super::hops::{self, Hop};
use super::report::{Finding, Severity};
use crate::record::Cause;
use crate::record::finding_code::{Code, Fault};

/// Faults that lie behind others at the same hop or at no hop, the deepest first.
const DEEPER: [Fault; 14] = [
    Fault::OrphanedConfiguration,
    Fault::SelfDeadlock,
    Fault::PodOomKilled,
    Fault::SidecarNoCertificate,
    Fault::TargetPortMismatch,
    Fault::MixedEndpoints,
    Fault::NetworkPolicy,
    Fault::WrongServer,
    Fault::CaBundleInvalid,
    Fault::StaleCertificate,
    Fault::ClockSkew,
    Fault::ReplicasDisagree,
    Fault::CpuThrottled,
    Fault::SlowWebhook,
];

/// Whether a fault of the first kind brings about one of the second.
pub fn explains(root: Code, effect: Code) -> bool {
    use Cause::{
        ConnectRefused, ConnectionReset, EofBeforeResponse, EofInResponse, TlsHandshakeClosed,
    };
    let Code::Fault(root) = root else {
        return false;
    };
    let is = |faults: &[Fault]| faults.iter().any(|fault| effect == (*fault).into());
    let is_about_certificate = effect.as_str().starts_with("cert_") && !is(&[Fault::CertExpiring]);
    let is_at_the_port =
        matches!(effect, Code::Cause(_)) && matches!(hops::of(effect), Some(Hop::Port | Hop::Tls));
    match root {
        Fault::OrphanedConfiguration => is(&[
            Fault::ServiceNotFound,
            Fault::NoEndpoints,
            Fault::SelfDeadlock,
        ]),
        Fault::SelfDeadlock => is(&[Fault::NoEndpoints]),
        Fault::SidecarNoCertificate => is(&[Fault::NoEndpoints]) || is_at_the_port,
        Fault::PodOomKilled => {
            let deaths = [
                EofBeforeResponse,
                EofInResponse,
                ConnectionReset,
                ConnectRefused,
                TlsHandshakeClosed,
            ];
            is(&[Fault::NoEndpoints, Fault::ReplicasDisagree])
                || deaths.map(Code::Cause).contains(&effect)
        }
        Fault::TargetPortMismatch | Fault::MixedEndpoints | Fault::WrongServer => {
            is_at_the_port || is(&[Fault::ReplicasDisagree, Fault::WrongServer])
        }
        Fault::NetworkPolicy => is(&[Fault::UnreachableFromApiserver]),
        Fault::CaBundleInvalid => effect == Cause::CertUnknownAuthority.into(),
        Fault::StaleCertificate | Fault::ClockSkew => {
            is_about_certificate || is(&[Fault::ReplicasDisagree])
        }
        Fault::ReplicasDisagree => is_at_the_port,
        Fault::CpuThrottled => is(&[Fault::SlowWebhook]),
        _ => false,
    }
}

/// Earlier hops first, then the deeper cause. What was only seen to fail comes last.
fn place(finding: &Finding) -> (Severity, bool, Option<Hop>, usize) {
    let depth = DEEPER
        .iter()
        .position(|fault| finding.code == (*fault).into());
    let hop = finding
        .hops
        .first()
        .copied()
        .or(depth.is_none().then_some(Hop::Answer));
    (
        finding.severity,
        finding.is_symptom,
        hop,
        depth.unwrap_or(DEEPER.len()),
    )
}

/// Orders the findings of one webhook, and links each to the one that it follows from.
pub fn root_cause_first(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by_key(place);
    let cause_of = |effect: &Finding| {
        let is_as_grave =
            |root: &Finding| root.severity <= effect.severity && root.code != effect.code;
        let named = findings
            .iter()
            .position(|root| is_as_grave(root) && explains(root.code, effect.code));
        let any_error = |root: &Finding| {
            is_as_grave(root) && root.severity == Severity::Error && !root.is_symptom
        };
        named.or_else(|| {
            findings
                .iter()
                .position(any_error)
                .filter(|_| effect.is_symptom)
        })
    };
    let causes: Vec<_> = findings.iter().map(cause_of).collect();
    // A chain of causes, from its root down. `explains` has no cycle, and the bound makes sure.
    let lineage = |index: usize| {
        let chain = std::iter::successors(Some(index), |index| causes[*index]);
        let mut chain: Vec<_> = chain.take(causes.len()).collect();
        chain.reverse();
        chain
    };
    let codes: Vec<_> = findings.iter().map(|finding| finding.code).collect();
    let mut numbered: Vec<_> = findings.into_iter().enumerate().collect();
    numbered.sort_by_key(|(index, _)| lineage(*index));
    let linked = numbered.into_iter().map(|(index, finding)| Finding {
        caused_by: causes[index].map(|root| codes[root]),
        ..finding
    });
    linked.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A code is a warning if it ends in `?`, and a symptom if it starts with `~`.
    fn ordered(codes: &str) -> String {
        let finding = |word: &str| {
            let name = word.trim_matches(['?', '~']);
            let code = name
                .parse()
                .map(Code::Fault)
                .or(name.parse().map(Code::Cause))
                .unwrap();
            let severity = if word.ends_with('?') {
                Severity::Warning
            } else {
                Severity::Error
            };
            Finding {
                is_symptom: word.starts_with('~'),
                ..Finding::new(severity, code, None, String::new(), "")
            }
        };
        let shown = |finding: Finding| {
            format!(
                "{}{}",
                if finding.caused_by.is_some() { ">" } else { "" },
                finding.code.as_str()
            )
        };

        root_cause_first(codes.split(' ').map(finding).collect())
            .into_iter()
            .map(shown)
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn a_cause_comes_before_its_effects_and_a_hazard_explains_nothing() {
        for (found, expected) in [
            (
                "~failing_open cert_expired single_replica?",
                "cert_expired >failing_open single_replica",
            ),
            ("no_endpoints self_deadlock", "self_deadlock >no_endpoints"),
            ("self_deadlock? no_endpoints", "no_endpoints self_deadlock"),
            (
                "eof_before_response pod_oom_killed",
                "pod_oom_killed >eof_before_response",
            ),
            (
                "pod_oom_killed? eof_before_response",
                "eof_before_response pod_oom_killed",
            ),
            (
                "ca_bundle_invalid no_endpoints",
                "no_endpoints ca_bundle_invalid",
            ),
            (
                "~timeout slow_webhook cpu_throttled",
                "cpu_throttled >slow_webhook >timeout",
            ),
            (
                "connect_refused target_port_mismatch",
                "target_port_mismatch >connect_refused",
            ),
        ] {
            assert_eq!(ordered(found), expected);
        }
    }
}
