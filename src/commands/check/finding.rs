//! What a rule gives: the faults that it found, and what it could not check.

use super::fix::Fix;
use super::hop::Hop;
use crate::output::NotChecked;
use crate::record::finding_code::Code;
use crate::util::string_enum;
use crate::webhooks::{Registration, WebhookId};

string_enum! {
    /// How grave a finding is, the gravest first.
    Severity {
        /// Calls fail now.
        Error = "error",
        Warning = "warning",
        Info = "info",
    }
}

/// The kind of evidence that a finding rests on. It decides what supersedes the finding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EvidenceKind {
    /// The cluster's objects, and what its pods showed us.
    Inspection,
    /// The apiserver's metrics, which count failures and do not say why.
    Metrics,
    /// A GET through `services/proxy`, which takes nearly the route of a call.
    ServiceProxy,
    /// A connection from this machine, whose network is not the control plane's.
    LocalNetwork,
    /// The calls of `--probe`.
    Probe,
}

/// One fault or risk, as a rule found it.
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    /// `None` for a fault of the cluster as a whole.
    pub webhook: Option<WebhookId>,
    /// What was seen. It is only ever shown: nothing is decided by its words.
    pub message: String,
    pub fix: Fix,
    /// Where the fault lies, or all the hops where it may.
    pub hops: Vec<Hop>,
    pub basis: EvidenceKind,
    /// It says only that calls fail, so any other error may be its cause.
    pub is_symptom: bool,
    /// It becomes an error once calls are seen to fail in the way that it would make them.
    pub is_suspected_cause: bool,
    /// The request is refused even under `failurePolicy: Ignore`, or is on some versions.
    pub fails_despite_ignore: bool,
}

impl Finding {
    /// A finding about one webhook.
    pub fn new(
        severity: Severity,
        code: impl Into<Code>,
        webhook: &Registration,
        message: String,
        fix: Fix,
    ) -> Self {
        Self::about(Some(webhook.into()), severity, code.into(), message, fix)
    }

    /// A finding about the cluster, or about a webhook that may no longer be registered.
    pub fn about(
        webhook: Option<WebhookId>,
        severity: Severity,
        code: Code,
        message: String,
        fix: Fix,
    ) -> Self {
        Self {
            code,
            severity,
            webhook,
            message,
            fix,
            hops: Hop::of(code).into_iter().collect(),
            basis: EvidenceKind::Inspection,
            is_symptom: false,
            is_suspected_cause: false,
            fails_despite_ignore: false,
        }
    }

    pub fn error(code: impl Into<Code>, webhook: &Registration, message: String, fix: Fix) -> Self {
        Self::new(Severity::Error, code, webhook, message, fix)
    }

    pub fn warning(
        code: impl Into<Code>,
        webhook: &Registration,
        message: String,
        fix: Fix,
    ) -> Self {
        Self::new(Severity::Warning, code, webhook, message, fix)
    }

    pub fn based_on(self, basis: EvidenceKind) -> Self {
        Self { basis, ..self }
    }

    /// Marks it as a symptom of a fault at any of these hops.
    pub fn symptom_at(self, hops: &[Hop]) -> Self {
        Self {
            hops: hops.into(),
            is_symptom: true,
            ..self
        }
    }

    pub fn is(&self, code: impl Into<Code>) -> bool {
        self.code == code.into()
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

/// The result of a rule: its findings, and what it could not check.
#[derive(Default)]
pub struct Findings {
    pub found: Vec<Finding>,
    pub not_checked: Vec<NotChecked>,
}

impl Findings {
    pub fn push(&mut self, finding: Finding) {
        self.found.push(finding);
    }

    pub fn skip(&mut self, not_checked: NotChecked) {
        self.not_checked.push(not_checked);
    }

    pub fn append(&mut self, other: Self) {
        self.found.extend(other.found);
        self.not_checked.extend(other.not_checked);
    }
}

impl From<Vec<Finding>> for Findings {
    fn from(found: Vec<Finding>) -> Self {
        Self {
            found,
            not_checked: Vec::new(),
        }
    }
}

impl From<Option<Finding>> for Findings {
    fn from(found: Option<Finding>) -> Self {
        found.into_iter().collect::<Vec<_>>().into()
    }
}

impl From<Finding> for Findings {
    fn from(found: Finding) -> Self {
        vec![found].into()
    }
}

impl From<NotChecked> for Findings {
    fn from(not_checked: NotChecked) -> Self {
        Self {
            found: Vec::new(),
            not_checked: vec![not_checked],
        }
    }
}
