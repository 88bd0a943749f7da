//! A webhook that the apiserver can call and the proxy cannot. That is no fault of the webhook's.

use super::report::{Finding, Report, Severity};
use crate::cluster::suggest;
use crate::record::Cause;
use crate::record::finding_code::Fault;
use crate::webhooks::Registration;
use crate::webhooks::proxy_fit::{Unable, Unfit};

const UNFIT: &str = "the proxy cannot be put in front of this webhook";

pub fn note(webhook: &Registration, unfit: &Unfit, report: &mut Report) {
    let is_noted = |finding: &Finding| {
        finding.is_about(webhook) && finding.code == Fault::ProxyIncompatible.into()
    };
    if report.findings.iter().any(is_noted) {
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

fn stops_proxy(finding: &Finding) -> bool {
    finding.code == Fault::ProxyIncompatible.into() || finding.code == Cause::TlsIncompatible.into()
}

impl Report {
    /// Our own calls then fail in TLS, and show nothing new.
    pub(super) fn is_beyond_proxy(&self, webhook: &Registration) -> bool {
        (self.findings.iter()).any(|finding| finding.is_about(webhook) && stops_proxy(finding))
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
    if findings.iter().any(stops_proxy) {
        let [attach, top] = ["attach", "top"].map(|name| suggest(&format!("{name} {webhook}")));
        for finding in findings {
            finding.fix = finding.fix.replace(&attach, &top);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::kinds::MUTATING;

    #[test]
    fn answered_calls_clear_the_webhook_and_no_finding_advises_attach() {
        let configuration =
            json!({"metadata": {"name": "a"}, "webhooks": [{"name": "a.example.com"}]});
        let webhook = &Registration::in_manifests(&[MUTATING.labelled(configuration)])[0];
        let mut report = Report::default();
        let see_calls = suggest(&format!("attach {webhook}"));
        report.warn(Fault::FailingOpen, webhook, String::new(), &see_calls);
        advise_no_proxy(webhook, &mut report.findings);
        assert_eq!(report.findings[0].fix, see_calls);

        report.error(Cause::TlsIncompatible, webhook, String::new(), "");
        report.withdraw_incompatibility(webhook);
        assert!(!report.has_error() && report.is_beyond_proxy(webhook));
        advise_no_proxy(webhook, &mut report.findings);
        assert_eq!(report.findings[0].fix, suggest(&format!("top {webhook}")));
    }
}
