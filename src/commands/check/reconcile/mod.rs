//! Weighing each webhook's findings against each other, once all the evidence is in.

use std::collections::BTreeMap;

use super::hops::{self, Hop};
use super::order::root_cause_first;
use super::pods::was_killed_lately;
use super::report::{Finding, Probed, Report, Severity};
use super::survey::Survey;
use crate::cluster::suggest;
use crate::record::finding_code::{Code, Fault};
use crate::record::{Cause, FailurePolicy};
use crate::webhooks::Registration;

const UNSEEN: &str = ". Under failurePolicy Ignore nobody sees an error, and objects go unchecked";

impl Report {
    /// A real call settles what the objects and the counters only suggested.
    pub(super) fn add_probe(
        &mut self,
        webhook: &Registration,
        probed: Option<Probed>,
        mut found: Vec<Finding>,
        passed: &[Hop],
    ) {
        if let Some(probed) = &probed {
            if probed.failed == 0 && passed.contains(&Hop::Route) {
                self.withdraw_refusal(webhook);
                self.withdraw_incompatibility(webhook);
            }
            let is_settled = |finding: &Finding| {
                // Calls that fail beside ours are still failing.
                let is_failing_now = finding.is_symptom && finding.severity == Severity::Error;
                let waits_for_it = finding.is_provisional || finding.fix.contains("--probe");
                finding.is_about(webhook) && waits_for_it && !is_failing_now
            };
            self.findings.retain(|finding| !is_settled(finding));
        }
        for finding in self
            .findings
            .iter_mut()
            .filter(|finding| finding.is_about(webhook))
        {
            if finding.fix.contains("--probe") {
                finding.fix = format!("see its calls: {}", suggest(&format!("attach {webhook}")));
            }
        }
        let is_known = |new: &Finding| {
            let mut known = self
                .findings
                .iter()
                .filter(|finding| finding.is_about(webhook));
            known.any(|finding| finding.code == new.code && finding.severity <= new.severity)
        };
        found.retain(|finding| !is_known(finding));
        self.findings.extend(found);
        self.probes.extend(probed);
        let mut rows = self.webhooks.iter_mut();
        rows.find(|row| row.is_of(webhook))
            .into_iter()
            .for_each(|row| row.tried.extend(passed));
    }

    /// The apiserver gets in where our port-forward to every replica was refused.
    pub(super) fn withdraw_refusal(&mut self, webhook: &Registration) {
        let is = |finding: &Finding, code: Code| finding.is_about(webhook) && finding.code == code;
        if !(self.findings.iter()).any(|finding| is(finding, Fault::ReplicasDisagree.into())) {
            let codes = [
                Cause::ConnectRefused.into(),
                Fault::TargetPortMismatch.into(),
            ];
            self.findings
                .retain(|finding| !codes.iter().any(|code| is(finding, *code)));
        }
    }

    /// Webhooks with an error first, each with its root cause first.
    pub(super) fn conclude(&mut self, survey: &Survey) {
        let mut groups = BTreeMap::<_, Vec<Finding>>::new();
        for finding in std::mem::take(&mut self.findings) {
            let key = (
                finding.webhook_type,
                finding.configuration.clone(),
                finding.webhook.clone(),
            );
            groups.entry(key).or_default().push(finding);
        }
        for (webhook, row) in survey.chosen.iter().zip(&mut self.webhooks) {
            let key = (
                Some(webhook.webhook_type),
                Some(webhook.configuration.clone()),
                Some(webhook.name.clone()),
            );
            let findings = groups.entry(key).or_default();
            super::proxy_fit::advise_no_proxy(webhook, findings);
            confirm_hazards(findings, was_killed_lately(survey, webhook));
            *findings = root_cause_first(std::mem::take(findings));
            if let Some(root) = findings.first_mut().filter(|root| {
                root.severity == Severity::Error
                    && webhook.policy == FailurePolicy::Ignore
                    && !root.escapes_ignore
            }) {
                root.message += UNSEEN;
            }
            let is_on_its_path = |hop: &Hop| match hop {
                Hop::Service => webhook.service().is_some(),
                Hop::Endpoints => super::handshakes::outside_address(survey, webhook).is_none(),
                _ => true,
            };
            row.hops = hops::list(
                hops::ALL.into_iter().filter(is_on_its_path),
                &row.tried,
                findings,
            );
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|findings| findings.iter().map(|finding| finding.severity).min());
        self.findings = groups.into_iter().flatten().collect();
    }
}

/// A hazard becomes the cause once calls are seen to fail in just the way that it would make them.
fn confirm_hazards(findings: &mut [Finding], was_killed_lately: bool) {
    let errors = findings
        .iter()
        .filter(|finding| finding.severity == Severity::Error);
    let errors: Vec<_> = errors.map(|finding| finding.code).collect();
    for hazard in findings.iter_mut() {
        let is_candidate = hazard.code == Fault::NetworkPolicy.into()
            || (hazard.code == Fault::PodOomKilled.into() && was_killed_lately);
        if is_candidate
            && errors
                .iter()
                .any(|effect| super::order::explains(hazard.code, *effect))
        {
            hazard.severity = Severity::Error;
        }
    }
}
