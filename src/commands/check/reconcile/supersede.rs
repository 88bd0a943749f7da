//! Which of a webhook's findings give way to better evidence.

use crate::commands::check::evidence::{Evidence, ServiceProxyResult};
use crate::commands::check::finding::{EvidenceKind, Finding, Severity};
use crate::commands::check::fix::{Fix, FollowUpCommand, FollowUpQuestion};
use crate::record::Cause;
use crate::record::finding_code::{Code, Fault};
use crate::webhooks::Registration;

/// Those of one webhook's findings that stand, with fixes that can still be followed.
pub fn standing(evidence: &Evidence, webhook: &Registration, found: Vec<Finding>) -> Vec<Finding> {
    let (mut from_probe, mut findings): (Vec<_>, Vec<_>) = found
        .into_iter()
        .partition(|finding| finding.basis == EvidenceKind::Probe);

    // A closed port stops the apiserver's GET too, and then the route is not to blame.
    let is_closed_port = |finding: &Finding| {
        finding.basis == EvidenceKind::Inspection && finding.is(Cause::ConnectRefused)
    };
    if findings.iter().any(is_closed_port) {
        findings.retain(|finding| finding.basis != EvidenceKind::ServiceProxy);
    }

    // Where replicas differ, the apiserver may have met only one that works.
    let probe = evidence.probe(webhook);
    if !has(&findings, Fault::ReplicasDisagree) {
        let is_answered = probe.is_some_and(|probe| probe.via_apiserver.were_all_answered());
        let is_reached = matches!(
            evidence.service_proxy(webhook),
            Some(ServiceProxyResult::Reached)
        );
        if is_answered || is_reached {
            // It listens on the pod's own address, which a port-forward cannot see.
            findings.retain(|finding| {
                !finding.is(Cause::ConnectRefused) && !finding.is(Fault::TargetPortMismatch)
            });
        }
        if is_answered {
            findings = findings.into_iter().map(blame_only_our_tls).collect();
        }
    }

    if let Some(probe) = probe {
        if probe.via_apiserver.sent() > 0 {
            findings.retain(|finding| !is_settled_by_probe(finding));
        }
        for finding in &mut findings {
            if finding.fix.tool() == Some(FollowUpCommand::Probe) {
                finding.fix = Fix::investigate(
                    FollowUpQuestion::WhatItsCallsDo,
                    FollowUpCommand::Attach,
                    webhook,
                );
            }
        }
    }
    from_probe.retain(|new| {
        !findings
            .iter()
            .any(|known| known.code == new.code && known.severity <= new.severity)
    });
    findings.extend(from_probe);

    // Throttling that does no harm is reported only to someone who asks about this webhook.
    if !evidence.has_selector && !has(&findings, Fault::SlowWebhook) {
        findings.retain(|finding| !finding.is(Fault::CpuThrottled));
    }
    if has(&findings, Fault::ProxyIncompatible) || has(&findings, Cause::TlsIncompatible) {
        advise_top_for_attach(&mut findings);
    }
    findings
}

fn has(findings: &[Finding], code: impl Into<Code>) -> bool {
    let code = code.into();
    findings.iter().any(|finding| finding.code == code)
}

/// A real call settles what indirect evidence only suggested.
fn is_settled_by_probe(finding: &Finding) -> bool {
    let is_indirect = matches!(
        finding.basis,
        EvidenceKind::Metrics | EvidenceKind::ServiceProxy | EvidenceKind::LocalNetwork
    );
    // Calls that fail beside ours are still failing.
    let is_failing_now = finding.is_symptom && finding.is_error();
    is_indirect && !is_failing_now
}

/// The apiserver's calls are answered, so it is built or set up to accept more TLS than its version
/// says. What looked like the webhook's fault is then only a limit of our proxy.
fn blame_only_our_tls(finding: Finding) -> Finding {
    if !finding.is(Cause::TlsIncompatible) {
        return finding;
    }
    let message = format!(
        "the proxy cannot be put in front of this webhook, though this apiserver's calls are \
         answered: {}",
        finding.message
    );
    let code = Fault::ProxyIncompatible.into();
    Finding::about(
        finding.webhook,
        Severity::Warning,
        code,
        message,
        finding.fix,
    )
}

/// `attach` would refuse this webhook, and `top` needs no proxy.
fn advise_top_for_attach(findings: &mut [Finding]) {
    for finding in findings {
        if let Fix::Investigate {
            tool: tool @ FollowUpCommand::Attach,
            ..
        } = &mut finding.fix
        {
            *tool = FollowUpCommand::Top;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::suggest;
    use crate::commands::check::evidence::ProbeResult;
    use crate::commands::check::rules::tests::{evidence_of, healthy};

    /// What stands of these errors, after a probe with so many answered and failed calls.
    fn after_probe(calls: Option<(usize, usize)>, found: &[(Code, EvidenceKind)]) -> Vec<Finding> {
        let mut evidence = evidence_of(&healthy());
        let webhook = evidence.chosen[0].clone();
        if let Some((answered, failed)) = calls {
            let mut probe = ProbeResult::default();
            probe.via_apiserver.answered_ms = vec![None; answered];
            probe.via_apiserver.failed_ms = vec![1.0; failed];
            evidence.probes.insert(webhook.to_string(), probe);
        }
        let error = |(code, basis): &(Code, EvidenceKind)| {
            let fix = Fix::investigate(
                FollowUpQuestion::WhyItFails,
                FollowUpCommand::Probe,
                &webhook,
            );
            Finding {
                is_symptom: *code == Fault::FailingOpen.into(),
                ..Finding::error(*code, &webhook, String::new(), fix).based_on(*basis)
            }
        };
        standing(&evidence, &webhook, found.iter().map(error).collect())
    }

    #[test]
    fn a_finding_gives_way_only_to_evidence_that_settles_it() {
        let closed = (Cause::ConnectRefused.into(), EvidenceKind::Inspection);
        let closed_again = (Cause::ConnectRefused.into(), EvidenceKind::Probe);
        let disagree = (Fault::ReplicasDisagree.into(), EvidenceKind::Inspection);
        let route = (
            Fault::UnreachableFromApiserver.into(),
            EvidenceKind::ServiceProxy,
        );
        let our_dns = (Cause::DnsFailed.into(), EvidenceKind::LocalNetwork);
        let failing = (Fault::FailingOpen.into(), EvidenceKind::Metrics);
        let slow = (Fault::SlowWebhook.into(), EvidenceKind::Metrics);
        let throttled = (Fault::CpuThrottled.into(), EvidenceKind::Inspection);
        for (calls, found, expected) in [
            (None, vec![closed, route], vec![closed]),
            (None, vec![route, our_dns], vec![route, our_dns]),
            (Some((0, 0)), vec![route], vec![route]),
            (Some((1, 0)), vec![route, our_dns, failing], vec![failing]),
            (Some((1, 0)), vec![closed], vec![]),
            (Some((1, 0)), vec![disagree, closed], vec![disagree, closed]),
            (Some((1, 1)), vec![closed, closed_again], vec![closed]),
            (None, vec![slow, throttled], vec![slow, throttled]),
            (Some((1, 0)), vec![slow, throttled], vec![]),
        ] {
            let standing = after_probe(calls, &found);
            let standing: Vec<_> = standing.iter().map(|one| (one.code, one.basis)).collect();
            assert_eq!(standing, expected, "{calls:?} {found:?}");
        }
    }

    #[test]
    fn answered_calls_clear_the_webhook_and_no_finding_advises_attach() {
        let failing = (Fault::FailingOpen.into(), EvidenceKind::Metrics);
        let alone = after_probe(Some((1, 0)), &[failing]);
        assert_eq!(alone[0].fix.tool(), Some(FollowUpCommand::Attach));

        let old_tls = (Cause::TlsIncompatible.into(), EvidenceKind::Inspection);
        let findings = after_probe(Some((1, 0)), &[failing, old_tls]);
        assert!(findings[1].is(Fault::ProxyIncompatible) && !findings[1].is_error());
        let top = suggest("top validating/policy/policy.example.com");
        assert_eq!(findings[0].fix.to_string(), format!("see its calls: {top}"));
    }
}
