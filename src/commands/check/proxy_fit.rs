//! A webhook that the apiserver can call and the proxy cannot. That is no fault of the webhook's.

use super::report::{Finding, Report, Severity};
use crate::k8s::proxy_fit::{Unable, Unfit};
use crate::k8s::{Registration, suggest};
use crate::record::Cause;
use crate::record::finding_code::Fault;

const UNFIT: &str = "the proxy cannot be put in front of this webhook";

pub fn note(webhook: &Registration, unfit: &Unfit, report: &mut Report) {
    if report.is_beyond_proxy(webhook) {
        return;
    }
    let (severity, upgrade) = match unfit.failure.refused_from {
        Some(_) => (Severity::Warning, ", so an upgrade will break it"),
        None => (Severity::Info, ""),
    };
    let lead = match unfit.unable {
        Unable::Verify => "`attach` cannot put the proxy in front of this webhook",
        Unable::Speak | Unable::Serve => UNFIT,
    };
    report.add(
        severity,
        Fault::ProxyIncompatible,
        Some(webhook),
        format!("{lead}, since {}{upgrade}", unfit.reason()),
        unfit.next_step(),
    );
}

impl Report {
    pub(super) fn is_beyond_proxy(&self, webhook: &Registration) -> bool {
        self.findings.iter().any(|finding| {
            finding.is_about(webhook) && finding.code == Fault::ProxyIncompatible.into()
        })
    }

    /// Every call was answered, so this apiserver is built or set up to accept more than its version says.
    pub(super) fn withdraw_incompatibility(&mut self, webhook: &Registration) {
        let about = || (self.findings.iter()).filter(|finding| finding.is_about(webhook));
        // The calls may all have gone to a replica that passes.
        if about().any(|finding| finding.code == Fault::ReplicasDisagree.into()) {
            return;
        }
        for finding in &mut self.findings {
            if finding.is_about(webhook) && finding.code == Cause::TlsIncompatible.into() {
                let message = format!(
                    "{UNFIT}, though this apiserver's calls are answered: {}",
                    finding.message
                );
                let (code, fix) = (Fault::ProxyIncompatible, finding.fix.clone());
                *finding = Finding::new(Severity::Warning, code, Some(webhook), message, fix);
            }
        }
    }
}

/// `attach` would refuse, so the findings of one webhook must not advise it.
pub fn advise_no_proxy(webhook: &Registration, findings: &mut [Finding]) {
    let codes = [
        Fault::ProxyIncompatible.into(),
        Cause::TlsIncompatible.into(),
    ];
    if findings.iter().any(|finding| codes.contains(&finding.code)) {
        let [attach, top] = ["attach", "top"].map(|name| suggest(&format!("{name} {webhook}")));
        for finding in findings {
            finding.fix = finding.fix.replace(&attach, &top);
        }
    }
}
