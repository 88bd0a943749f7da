//! The result of a check, as it is printed in JSON. Here each fix is put into words.

use serde::Serialize;

use super::evidence::{Evidence, restarts, target_name};
use super::finding::Severity;
use super::hop::{CheckedHop, Hop};
use super::reconcile::{RankedFinding, Reconciled};
use super::rules::matches::{self, ObjectMatch};
use super::rules::sidecar::{self, SidecarSummary};
use crate::output::NotChecked;
use crate::record::finding_code::Code;
use crate::record::{FailurePolicy, WebhookType};
use crate::webhooks::Registration;

/// What a check found, and what it could not look at.
#[derive(Serialize)]
pub struct CheckReport {
    pub(super) findings: Vec<ReportedFinding>,
    pub(super) not_checked: Vec<NotChecked>,
    pub(super) webhooks: Vec<WebhookSummary>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) matches: Vec<ObjectMatch>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) probes: Vec<ProbeSummary>,
    /// Whether the user named the webhooks, and so wants to see more of each.
    #[serde(skip)]
    pub(super) has_selector: bool,
}

/// A finding in words.
#[derive(Serialize)]
pub struct ReportedFinding {
    pub code: Code,
    pub severity: Severity,
    pub webhook: Option<String>,
    pub configuration: Option<String>,
    #[serde(rename = "type")]
    pub webhook_type: Option<WebhookType>,
    pub message: String,
    pub fix: String,
    /// The earlier finding that it follows from.
    pub caused_by: Option<Code>,
    /// Where the fault lies, or all the hops where it may.
    pub hops: Vec<Hop>,
}

/// One checked webhook.
#[derive(Serialize)]
pub struct WebhookSummary {
    pub webhook: String,
    pub configuration: String,
    #[serde(rename = "type")]
    pub webhook_type: WebhookType,
    pub failure_policy: FailurePolicy,
    pub timeout_seconds: u64,
    pub target: String,
    /// How many ready endpoints it has.
    pub ready: Option<usize>,
    pub restarts: Option<u64>,
    pub sidecar: Option<SidecarSummary>,
    pub hops: Vec<CheckedHop>,
}

/// The calls that one webhook's probe had the apiserver make.
#[derive(Serialize)]
pub struct ProbeSummary {
    pub webhook: String,
    pub request: String,
    pub sent: usize,
    pub failed: usize,
    /// The webhook's own time, or the whole request's if the apiserver's metrics cannot be read.
    pub slowest_ms: f64,
    /// Why the dry run was refused, though the webhook answered.
    pub refusal: Option<String>,
}

impl CheckReport {
    pub(super) fn new(evidence: &Evidence, reconciled: Reconciled) -> Self {
        let chosen = || evidence.chosen.iter();
        let summary = |(webhook, path)| WebhookSummary::new(evidence, webhook, path);
        Self {
            findings: reconciled.findings.into_iter().map(Into::into).collect(),
            not_checked: reconciled.not_checked,
            webhooks: chosen().zip(reconciled.paths).map(summary).collect(),
            matches: matches::matches(evidence),
            probes: chosen()
                .filter_map(|webhook| ProbeSummary::new(evidence, webhook))
                .collect(),
            has_selector: evidence.has_selector,
        }
    }

    pub fn has_error(&self) -> bool {
        self.count(Severity::Error) > 0
    }

    /// Whether something that the check needed was refused, or did not get through.
    pub fn is_incomplete(&self) -> bool {
        self.not_checked
            .iter()
            .any(|entry| entry.refused || entry.failed)
    }

    pub(super) fn count(&self, severity: Severity) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    }
}

impl From<RankedFinding> for ReportedFinding {
    fn from(ranked: RankedFinding) -> Self {
        let finding = ranked.finding;
        let mut message = finding.message;
        if ranked.is_hidden_by_ignore {
            message +=
                ". Under failurePolicy Ignore nobody sees an error, and objects go unchecked";
        }
        let webhook = finding.webhook.as_ref();
        Self {
            code: finding.code,
            severity: finding.severity,
            webhook: webhook.map(|id| id.name.clone()),
            configuration: webhook.map(|id| id.configuration.clone()),
            webhook_type: webhook.map(|id| id.webhook_type),
            message,
            fix: finding.fix.to_string(),
            caused_by: ranked.caused_by,
            hops: finding.hops,
        }
    }
}

impl WebhookSummary {
    fn new(evidence: &Evidence, webhook: &Registration, hops: Vec<CheckedHop>) -> Self {
        Self {
            webhook: webhook.name.clone(),
            configuration: webhook.configuration.clone(),
            webhook_type: webhook.webhook_type,
            failure_policy: webhook.policy,
            timeout_seconds: webhook.timeout_seconds,
            target: target_name(webhook),
            ready: evidence.endpoints(webhook).map(|endpoints| endpoints.len()),
            restarts: evidence.pods_if_read(webhook).map(restarts),
            sidecar: sidecar::summary(evidence, webhook),
            hops,
        }
    }
}

impl ProbeSummary {
    /// `None` if the apiserver was not seen to call the webhook.
    fn new(evidence: &Evidence, webhook: &Registration) -> Option<Self> {
        let probe = evidence.probe(webhook)?;
        let calls = &probe.via_apiserver;
        if calls.sent() == 0 {
            return None;
        }
        Some(Self {
            webhook: webhook.name.clone(),
            request: probe.title.clone(),
            sent: calls.sent(),
            failed: calls.failed_ms.len(),
            slowest_ms: probe.slowest_ms,
            refusal: probe.refusal.as_ref().map(|refusal| refusal.shown.clone()),
        })
    }
}
