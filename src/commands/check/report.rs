//! The result of a check, as it is printed in JSON. Here each fix is put into words.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::evidence::{Evidence, ProbeResult, UncheckedPods, restarts, target_name};
use super::finding::Severity;
use super::hop::{CheckedHop, Hop};
use super::reconcile::{RankedFinding, Reconciled};
use super::rules::matches::{self, ObjectMatch};
use super::rules::sidecar::{self, SidecarSummary};
use crate::output::NotChecked;
use crate::record::finding_code::Code;
use crate::record::{FailurePolicy, WebhookType};
use crate::recovery::BackendAddress;
use crate::util::text::{counted, some_of};
use crate::webhooks::{Registration, WebhookId};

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
    /// With `--probe`, the servers that some apiserver was not seen to get an answer from.
    #[serde(skip)]
    pub(super) unanswered: Option<Vec<String>>,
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
    /// For a root cause, the workloads that failed calls have lately kept from creating something.
    pub blocked_workloads: Vec<String>,
    /// For a root cause that Ignore hides, the pods that were created without the webhook meanwhile.
    pub unchecked_pods: Vec<String>,
    /// The webhook's Service or host, and the message without what is particular to the webhook.
    /// Findings that agree in both are one fault.
    #[serde(skip)]
    pub subject: (Option<String>, String),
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
    /// The target without a URL's path.
    #[serde(skip)]
    pub server: String,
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
    pub(super) fn new(evidence: &Evidence, reconciled: Reconciled, is_probed: bool) -> Self {
        let chosen = || evidence.chosen.iter();
        let by_id: HashMap<_, _> = chosen()
            .map(|webhook| (WebhookId::from(webhook), webhook))
            .collect();
        let summary = |(webhook, path)| WebhookSummary::new(evidence, webhook, path);
        Self {
            findings: reconciled
                .findings
                .into_iter()
                .map(|ranked| ReportedFinding::new(evidence, &by_id, ranked))
                .collect(),
            not_checked: reconciled.not_checked,
            webhooks: chosen().zip(reconciled.paths).map(summary).collect(),
            matches: matches::matches(evidence),
            probes: chosen()
                .filter_map(|webhook| ProbeSummary::new(evidence, webhook))
                .collect(),
            has_selector: evidence.has_selector,
            unanswered: is_probed.then(|| unanswered(evidence)),
        }
    }

    /// Whether there is a finding that is at least this grave.
    pub fn has_finding(&self, least: Severity) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.severity <= least)
    }

    /// With `--probe`, whether every apiserver was answered by each webhook's server.
    pub fn is_answered(&self) -> Option<bool> {
        self.unanswered.as_ref().map(Vec::is_empty)
    }

    /// Whether something that the check needed was refused, or did not get through.
    pub fn is_incomplete(&self) -> bool {
        self.not_checked
            .iter()
            .any(|entry| entry.refused || entry.failed)
    }
}

/// The servers for which no webhook's probe was answered on every apiserver. A server has several
/// webhooks, and for some no request can be made up that gets that far.
fn unanswered(evidence: &Evidence) -> Vec<String> {
    let mut servers = BTreeMap::<_, bool>::new();
    for webhook in &evidence.chosen {
        let probe = evidence.probe(webhook);
        let is_admission = webhook.webhook_type != WebhookType::Conversion;
        // Its controller has yet to write its rules, or the user waits for this one.
        if evidence.has_selector || (is_admission && (probe.is_some() || webhook.rules.is_empty()))
        {
            let is_converted = |probe: &ProbeResult| !is_admission && !probe.direct.is_empty();
            let is_answered =
                probe.is_some_and(|probe| probe.is_answered_everywhere || is_converted(probe));
            *servers.entry(server_name(webhook)).or_default() |= is_answered;
        }
    }
    servers.retain(|_, is_answered| !*is_answered);
    servers.into_keys().collect()
}

fn server_name(webhook: &Registration) -> String {
    match webhook.service() {
        Some(_) => target_name(webhook),
        None => BackendAddress::of(webhook).to_string(),
    }
}

impl ReportedFinding {
    fn new(
        evidence: &Evidence,
        chosen: &HashMap<WebhookId, &Registration>,
        ranked: RankedFinding,
    ) -> Self {
        let finding = ranked.finding;
        let id = finding.webhook.as_ref();
        let webhook = id.and_then(|id| chosen.get(id).copied());
        let mut reported = Self {
            code: finding.code,
            severity: finding.severity,
            webhook: id.map(|id| id.name.clone()),
            configuration: id.map(|id| id.configuration.clone()),
            webhook_type: id.map(|id| id.webhook_type),
            subject: (webhook.map(server_name), finding.message.clone()),
            message: finding.message,
            fix: finding.fix.to_string(),
            caused_by: ranked.caused_by,
            hops: finding.hops,
            blocked_workloads: Vec::new(),
            unchecked_pods: Vec::new(),
        };
        if ranked.is_hidden_by_ignore {
            reported.message +=
                ". Under failurePolicy Ignore nobody sees an error, and objects go unchecked";
        }
        if let (Some(webhook), None, Severity::Error) =
            (webhook, ranked.caused_by, reported.severity)
        {
            reported.add_harm(evidence, webhook);
        }
        reported
    }

    fn add_harm(&mut self, evidence: &Evidence, webhook: &Registration) {
        self.blocked_workloads = evidence.blocked_workloads(webhook);
        if !self.blocked_workloads.is_empty() {
            self.message += &format!(". It is blocking {}", some_of(&self.blocked_workloads, 5));
        }
        let unchecked = evidence.unchecked_pods.get(&webhook.to_string());
        if let Some(UncheckedPods { since, names }) =
            unchecked.filter(|pods| !pods.names.is_empty())
        {
            let count = counted(names.len(), "pod");
            self.message += &format!(
                ". Since {since} it has missed {count}: {}",
                some_of(names, 5)
            );
            self.unchecked_pods.clone_from(names);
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
            server: server_name(webhook),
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
