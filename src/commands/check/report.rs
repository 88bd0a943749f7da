//! What a check found, and what it could not look at.

use std::collections::{BTreeSet, HashSet};

use serde::Serialize;

use super::hops::{self, Hop};
use crate::cluster::ApiError;
use crate::record::finding_code::Code;
use crate::record::{FailurePolicy, WebhookType};
use crate::util::string_enum;
use crate::webhooks::Registration;

string_enum! {
    Severity {
        /// Calls fail now.
        Error = "error",
        Warning = "warning",
        Info = "info",
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub webhook: Option<String>,
    pub configuration: Option<String>,
    #[serde(rename = "type")]
    pub webhook_type: Option<WebhookType>,
    pub message: String,
    pub fix: String,
    /// The finding before it that it follows from.
    pub caused_by: Option<Code>,
    /// Where it lies, or all the places where it may.
    pub hops: Vec<Hop>,
    /// It says only that calls fail, so any other error may be its cause.
    #[serde(skip)]
    pub is_symptom: bool,
    /// A probe takes its place.
    #[serde(skip)]
    pub is_provisional: bool,
    /// The request is refused even under `failurePolicy: Ignore`, or is on some versions.
    #[serde(skip)]
    pub escapes_ignore: bool,
}

impl Finding {
    pub fn new(
        severity: Severity,
        code: impl Into<Code>,
        webhook: Option<&Registration>,
        message: String,
        fix: impl Into<String>,
    ) -> Self {
        let code = code.into();
        Self {
            code,
            severity,
            webhook: webhook.map(|webhook| webhook.name.clone()),
            configuration: webhook.map(|webhook| webhook.configuration.clone()),
            webhook_type: webhook.map(|webhook| webhook.webhook_type),
            message,
            fix: fix.into(),
            caused_by: None,
            hops: hops::of(code).into_iter().collect(),
            is_symptom: false,
            is_provisional: false,
            escapes_ignore: false,
        }
    }

    pub fn is_about(&self, webhook: &Registration) -> bool {
        self.webhook.as_ref() == Some(&webhook.name)
            && self.configuration.as_ref() == Some(&webhook.configuration)
            && self.webhook_type == Some(webhook.webhook_type)
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
pub struct NotChecked {
    pub what: String,
    pub reason: String,
    /// For want of a permission.
    pub refused: bool,
    /// The read never got through.
    pub failed: bool,
}

#[derive(Serialize)]
pub struct Row {
    pub webhook: String,
    pub configuration: String,
    #[serde(rename = "type")]
    pub webhook_type: WebhookType,
    pub failure_policy: FailurePolicy,
    pub timeout_seconds: u64,
    pub target: String,
    pub ready: Option<usize>,
    pub restarts: Option<u64>,
    pub sidecar: Option<super::Sidecars>,
    pub hops: Vec<hops::Checked>,
    #[serde(skip)]
    pub tried: BTreeSet<Hop>,
}

impl Row {
    pub fn is_of(&self, webhook: &Registration) -> bool {
        (&self.webhook, &self.configuration, self.webhook_type)
            == (&webhook.name, &webhook.configuration, webhook.webhook_type)
    }
}

#[derive(Serialize)]
pub struct Match {
    pub object: String,
    pub webhook: String,
    pub configuration: String,
    #[serde(rename = "type")]
    pub webhook_type: WebhookType,
    /// `None` where that cannot be decided.
    pub matches: Option<bool>,
    pub reason: Option<String>,
}

#[derive(Serialize)]
pub struct Probed {
    pub webhook: String,
    pub request: String,
    pub sent: usize,
    pub failed: usize,
    /// The webhook's own time, or the whole request's if the apiserver's metrics cannot be read.
    pub slowest_ms: f64,
    /// Why the dry run was refused, though the webhook answered.
    pub refusal: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub not_checked: Vec<NotChecked>,
    #[serde(skip)]
    known_gaps: HashSet<NotChecked>,
    pub webhooks: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub matches: Vec<Match>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub probes: Vec<Probed>,
}

impl Report {
    pub fn add(
        &mut self,
        severity: Severity,
        code: impl Into<Code>,
        webhook: Option<&Registration>,
        message: String,
        fix: impl Into<String>,
    ) {
        self.findings
            .push(Finding::new(severity, code, webhook, message, fix));
    }

    pub fn error(
        &mut self,
        code: impl Into<Code>,
        webhook: &Registration,
        message: String,
        fix: impl Into<String>,
    ) {
        self.add(Severity::Error, code, Some(webhook), message, fix);
    }

    pub fn warn(
        &mut self,
        code: impl Into<Code>,
        webhook: &Registration,
        message: String,
        fix: impl Into<String>,
    ) {
        self.add(Severity::Warning, code, Some(webhook), message, fix);
    }

    pub fn skip(&mut self, what: String, reason: impl Into<String>, refused: bool) {
        self.add_gap(NotChecked {
            what,
            reason: reason.into(),
            refused,
            failed: false,
        });
    }

    pub fn skip_as_failed(&mut self, what: String, reason: String) {
        self.add_gap(NotChecked {
            what,
            reason,
            refused: false,
            failed: true,
        });
    }

    fn add_gap(&mut self, entry: NotChecked) {
        if self.known_gaps.insert(entry.clone()) {
            self.not_checked.push(entry);
        }
    }

    /// Refused is not empty: `None` stands for what could not be read, and the report says so.
    pub fn read<T>(&mut self, what: &str, result: Result<T, ApiError>) -> Option<T> {
        let gap = |error: ApiError| NotChecked {
            what: what.into(),
            refused: error.code == Some(403),
            failed: error.is_inconclusive(),
            reason: error.message,
        };
        result.map_err(|error| self.add_gap(gap(error))).ok()
    }

    /// Covers the checks that go on without a read: the client knows of every request that it lost.
    pub fn note_lost_request(&mut self, lost: Option<String>) {
        let is_told = self.not_checked.iter().any(|entry| entry.failed);
        self.not_checked
            .extend(lost.filter(|_| !is_told).map(|reason| NotChecked {
                what: "all that depends on a request that did not get through".into(),
                reason,
                refused: false,
                failed: true,
            }));
    }

    pub fn is_incomplete(&self) -> bool {
        self.not_checked
            .iter()
            .any(|entry| entry.refused || entry.failed)
    }

    pub fn merge(&mut self, other: Self) {
        self.findings.extend(other.findings);
        other
            .not_checked
            .into_iter()
            .for_each(|entry| self.add_gap(entry));
    }

    pub fn has_error(&self) -> bool {
        self.findings
            .iter()
            .any(|finding| finding.severity == Severity::Error)
    }
}
