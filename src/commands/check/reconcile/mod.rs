//! The third step, and the only one that compares findings: which are superseded, which is the root
//! cause, and what follows from it. It goes by their types and the evidence, never by their words.

mod hops;
mod order;
mod supersede;

use std::collections::{BTreeMap, HashSet};

use super::evidence::{Evidence, WATCH_TIME};
use super::finding::{Finding, Findings};
use super::hop::CheckedHop;
use crate::cluster::suggest;
use crate::output::NotChecked;
use crate::record::finding_code::Code;
use crate::record::{FailurePolicy, WebhookType};
use crate::util::text::counted;
use crate::util::units::show_duration;
use crate::webhooks::{Registration, WebhookId};

/// The findings that stand, in the order in which they are shown.
pub struct Reconciled {
    /// Webhooks with an error come first, each with its root cause first.
    pub findings: Vec<RankedFinding>,
    pub not_checked: Vec<NotChecked>,
    /// For each chosen webhook, in their order, the status of each hop on its path.
    pub paths: Vec<Vec<CheckedHop>>,
}

/// A finding with its place among the other findings of its webhook.
pub struct RankedFinding {
    pub finding: Finding,
    /// The earlier finding that it follows from.
    pub caused_by: Option<Code>,
    /// It is the root cause of failures that `failurePolicy: Ignore` hides from clients.
    pub is_hidden_by_ignore: bool,
}

impl From<Finding> for RankedFinding {
    fn from(finding: Finding) -> Self {
        Self {
            finding,
            caused_by: None,
            is_hidden_by_ignore: false,
        }
    }
}

/// What findings are grouped and sorted by. Those about the cluster have none, and come first.
type GroupKey = Option<(WebhookType, String, String)>;

fn group_key(webhook: Option<WebhookId>) -> GroupKey {
    webhook.map(|id| (id.webhook_type, id.configuration, id.name))
}

/// Findings with the `ignored` codes are left out last, so that a broken hop still shows as one.
pub fn reconcile(evidence: &Evidence, findings: Findings, ignored: &[Code]) -> Reconciled {
    let mut by_webhook = BTreeMap::<GroupKey, Vec<Finding>>::new();
    for finding in findings.found {
        let key = group_key(finding.webhook.clone());
        by_webhook.entry(key).or_default().push(finding);
    }
    let mut not_checked = evidence.not_checked.clone();
    not_checked.extend(findings.not_checked);

    let mut ranked = BTreeMap::new();
    let mut paths = Vec::new();
    for webhook in &evidence.chosen {
        let key = group_key(Some(webhook.into()));
        let found = by_webhook.remove(&key).unwrap_or_default();
        let standing = supersede::standing(evidence, webhook, found);
        not_checked.extend(unexplained_failures(evidence, webhook, &standing));
        let findings = rank(webhook, standing);
        paths.push(hops::statuses(evidence, webhook, &findings));
        ranked.insert(key, findings);
    }
    for (key, findings) in by_webhook {
        ranked.insert(key, findings.into_iter().map(RankedFinding::from).collect());
    }
    let mut groups: Vec<_> = ranked.into_values().collect();
    for group in &mut groups {
        group.retain(|ranked| !ignored.contains(&ranked.finding.code));
        for ranked in group {
            ranked.caused_by.take_if(|root| ignored.contains(root));
        }
    }
    groups.sort_by_key(|group| group.iter().map(|ranked| ranked.finding.severity).min());
    Reconciled {
        findings: groups.into_iter().flatten().collect(),
        not_checked: each_once(not_checked, evidence.lost_request.as_deref()),
        paths,
    }
}

fn rank(webhook: &Registration, mut findings: Vec<Finding>) -> Vec<RankedFinding> {
    order::confirm_suspected_causes(&mut findings);
    let mut ranked = order::root_cause_first(findings);
    if let Some(root) = ranked.first_mut() {
        root.is_hidden_by_ignore = webhook.policy == FailurePolicy::Ignore
            && root.finding.is_error()
            && !root.finding.fails_despite_ignore;
    }
    ranked
}

/// Calls that are refused now, with no cause found, must not pass for health.
fn unexplained_failures(
    evidence: &Evidence,
    webhook: &Registration,
    findings: &[Finding],
) -> Option<NotChecked> {
    let recent = evidence.recent_calls(webhook)?;
    let failed_closed = recent.failed - recent.failed_open;
    if failed_closed == 0 || findings.iter().any(Finding::is_error) {
        return None;
    }
    let what = format!(
        "why {} to {webhook} failed in {}",
        counted(failed_closed, "call"),
        show_duration(WATCH_TIME)
    );
    let attach = suggest(&format!("attach {webhook}"));
    Some(NotChecked::failed(
        what,
        format!("see the calls themselves: {attach}"),
    ))
}

/// Drops repeats. Some reads only add detail and are not reported when they fail, so a request that
/// was lost gets an entry of its own, unless another entry already says that one failed.
fn each_once(mut entries: Vec<NotChecked>, lost_request: Option<&str>) -> Vec<NotChecked> {
    let mut seen = HashSet::new();
    entries.retain(|entry| seen.insert(entry.clone()));
    if let Some(reason) = lost_request
        && !entries.iter().any(|entry| entry.failed)
    {
        let what = "all that depends on a request that did not get through";
        entries.push(NotChecked::failed(what, reason));
    }
    entries
}
