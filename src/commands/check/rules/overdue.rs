//! A change of ours, by `attach` or `bypass`, that should have undone itself by now.

use crate::commands::check::evidence::Evidence;
use crate::commands::check::finding::{Finding, Findings, Severity};
use crate::commands::check::fix::Fix;
use crate::record::finding_code::Fault;

pub fn check(evidence: &Evidence) -> Findings {
    let mut findings = Findings::default();
    for record in &evidence.overdue_sessions {
        let message = format!(
            "a webhook-tap {} by {} should have ended at {:.0}, and is still in place",
            record.undo.kind, record.undo.by, record.expires
        );
        for webhook in &record.undo.webhooks {
            let is_chosen = evidence
                .chosen
                .iter()
                .any(|chosen| chosen.name == webhook.name);
            if evidence.has_selector && !is_chosen {
                continue;
            }
            findings.push(Finding::about(
                Some(webhook.clone()),
                Severity::Warning,
                Fault::OverdueChange.into(),
                message.clone(),
                Fix::Detach {
                    webhook: webhook.name.clone(),
                },
            ));
        }
    }
    findings
}
