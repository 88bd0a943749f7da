//! Putting a webhook's root cause first, with what follows from it right behind.

use super::RankedFinding;
use crate::commands::check::finding::{Finding, Severity};
use crate::commands::check::hop::{Hop, is_certificate_failure};
use crate::record::Cause;
use crate::record::finding_code::{Code, Fault};

/// Faults that lie behind others at the same hop or at no hop, the deepest first.
const DEEPEST_FIRST: [Fault; 15] = [
    Fault::OrphanedConfiguration,
    Fault::SelfDeadlock,
    Fault::MutualDeadlock,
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

/// The ways in which a call fails when its server dies.
const SIGNS_OF_A_CRASH: [Cause; 5] = [
    Cause::EofBeforeResponse,
    Cause::EofInResponse,
    Cause::ConnectionReset,
    Cause::ConnectRefused,
    Cause::TlsHandshakeClosed,
];

/// Whether a fault of the first kind brings about one of the second.
fn explains(root: Code, effect: Code) -> bool {
    match (root, effect) {
        (Code::Fault(root), Code::Fault(effect)) => faults_caused_by(root).contains(&effect),
        (Code::Fault(root), Code::Cause(effect)) => makes_calls_fail_with(root, effect),
        (Code::Cause(_), _) => false,
    }
}

fn faults_caused_by(root: Fault) -> &'static [Fault] {
    match root {
        Fault::OrphanedConfiguration => &[
            Fault::ServiceNotFound,
            Fault::NoEndpoints,
            Fault::SelfDeadlock,
        ],
        Fault::SelfDeadlock | Fault::MutualDeadlock => &[
            Fault::NoEndpoints,
            Fault::TunnelFailed,
            Fault::UnreachableFromApiserver,
        ],
        Fault::SidecarNoCertificate => &[Fault::NoEndpoints],
        Fault::PodOomKilled => &[Fault::NoEndpoints, Fault::ReplicasDisagree],
        Fault::TargetPortMismatch | Fault::MixedEndpoints => {
            &[Fault::ReplicasDisagree, Fault::WrongServer]
        }
        Fault::WrongServer | Fault::StaleCertificate | Fault::ClockSkew => {
            &[Fault::ReplicasDisagree]
        }
        Fault::NetworkPolicy => &[Fault::UnreachableFromApiserver],
        Fault::CpuThrottled => &[Fault::SlowWebhook],
        _ => &[],
    }
}

fn makes_calls_fail_with(root: Fault, effect: Cause) -> bool {
    match root {
        Fault::SidecarNoCertificate
        | Fault::TargetPortMismatch
        | Fault::MixedEndpoints
        | Fault::WrongServer
        | Fault::ReplicasDisagree => matches!(Hop::of_cause(effect), Hop::Port | Hop::Tls),
        Fault::SelfDeadlock | Fault::MutualDeadlock => Hop::of_cause(effect) == Hop::Route,
        Fault::PodOomKilled => SIGNS_OF_A_CRASH.contains(&effect),
        Fault::CaBundleInvalid => effect == Cause::CertUnknownAuthority,
        Fault::StaleCertificate | Fault::ClockSkew => is_certificate_failure(effect),
        _ => false,
    }
}

/// Makes an error of each suspected cause whose effect is among the errors.
pub fn confirm_suspected_causes(findings: &mut [Finding]) {
    let errors = findings.iter().filter(|finding| finding.is_error());
    let errors: Vec<Code> = errors.map(|finding| finding.code).collect();
    for finding in findings {
        if finding.is_suspected_cause && errors.iter().any(|effect| explains(finding.code, *effect))
        {
            finding.severity = Severity::Error;
        }
    }
}

/// Graver findings first, then earlier hops, then the deeper cause. Symptoms come after causes.
fn sort_key(finding: &Finding) -> (Severity, bool, Option<Hop>, usize) {
    let depth = DEEPEST_FIRST.iter().position(|fault| finding.is(*fault));
    let hop = match (finding.hops.first(), depth) {
        (Some(hop), _) => Some(*hop),
        // A deep cause that lies at no hop comes before them all, and any other after them.
        (None, Some(_)) => None,
        (None, None) => Some(Hop::Answer),
    };
    (
        finding.severity,
        finding.is_symptom,
        hop,
        depth.unwrap_or(DEEPEST_FIRST.len()),
    )
}

/// The index of the finding that `effect` follows from. Any error may be the cause of a symptom.
fn cause_of(effect: &Finding, findings: &[Finding]) -> Option<usize> {
    let may_be_cause =
        |root: &Finding| root.severity <= effect.severity && root.code != effect.code;
    let known = findings
        .iter()
        .position(|root| may_be_cause(root) && explains(root.code, effect.code));
    if known.is_some() || !effect.is_symptom {
        return known;
    }
    findings
        .iter()
        .position(|root| may_be_cause(root) && root.is_error() && !root.is_symptom)
}

/// Orders the findings of one webhook, and links each to the one that it follows from.
pub fn root_cause_first(mut findings: Vec<Finding>) -> Vec<RankedFinding> {
    findings.sort_by_key(sort_key);
    let causes: Vec<_> = findings
        .iter()
        .map(|effect| cause_of(effect, &findings))
        .collect();
    // A chain of causes, from its root down. `explains` has no cycle, and the bound makes sure.
    let chain_to = |index: usize| {
        let chain = std::iter::successors(Some(index), |index| causes[*index]);
        let mut chain: Vec<_> = chain.take(causes.len()).collect();
        chain.reverse();
        chain
    };
    let codes: Vec<_> = findings.iter().map(|finding| finding.code).collect();
    // These lie elsewhere than their effects seem to, so an effect's own fix would mislead.
    let misleads = [
        Fault::SelfDeadlock,
        Fault::MutualDeadlock,
        Fault::MixedEndpoints,
    ];
    for index in 0..findings.len() {
        let root = &findings[chain_to(index)[0]];
        if misleads.iter().any(|fault| root.is(*fault)) {
            findings[index].fix = root.fix.clone();
        }
    }
    let mut numbered: Vec<_> = findings.into_iter().enumerate().collect();
    numbered.sort_by_key(|(index, _)| chain_to(*index));
    let linked = numbered.into_iter().map(|(index, finding)| RankedFinding {
        caused_by: causes[index].map(|root| codes[root]),
        ..finding.into()
    });
    linked.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::check::fix::Fix;

    /// A code is a warning if it ends in `?`, a symptom if it starts with `~`, and a suspected
    /// cause if it starts with `!`. In the result, one that follows from another starts with `>`.
    fn ordered(codes: &str) -> String {
        let finding = |word: &str| {
            let name = word.trim_matches(['?', '~', '!']);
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
                is_suspected_cause: word.starts_with('!'),
                ..Finding::about(None, severity, code, String::new(), Fix::ReadLog)
            }
        };
        let shown = |ranked: &RankedFinding| {
            let mark = if ranked.caused_by.is_some() { ">" } else { "" };
            format!("{mark}{}", ranked.finding.code.as_str())
        };
        let mut findings: Vec<_> = codes.split(' ').map(finding).collect();
        confirm_suspected_causes(&mut findings);
        root_cause_first(findings)
            .iter()
            .map(shown)
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn a_cause_comes_before_its_effects_and_a_warning_explains_nothing() {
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
            (
                "slow_webhook !cpu_throttled?",
                "cpu_throttled >slow_webhook",
            ),
            (
                "cert_expired !network_policy?",
                "cert_expired network_policy",
            ),
        ] {
            assert_eq!(ordered(found), expected);
        }
    }
}
