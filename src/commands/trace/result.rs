//! What a trace found. It is the JSON output, and the text, the page and the spans are made from it.

use serde::Serialize;
use serde_json::Value;

use crate::record::finding_code::Code;
use crate::record::{Effect, FailurePolicy, WebhookType};
use crate::util::json_diff::Change;
use crate::util::string_enum;
use crate::webhooks::Registration;

#[derive(Default, Serialize)]
pub struct Trace {
    pub objects: Vec<Traced>,
    pub not_checked: Vec<NotChecked>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct NotChecked {
    pub what: String,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Traced {
    pub kind: String,
    pub namespace: Option<String>,
    /// Or its `generateName`.
    pub name: String,
    pub operation: &'static str,
    /// Whom we impersonated, if anyone.
    pub user: Option<String>,
    /// The workload whose pod this is.
    pub owner: Option<String>,
    /// Of a plain dry run, as are `message`, `took_ms` and `changes`.
    pub result: Effect,
    pub message: Option<String>,
    pub took_ms: f64,
    pub changes: Vec<Change>,
    /// Whether the steps give what the plain dry run gave. `None` if they were not all seen.
    pub adds_up: Option<bool>,
    pub steps: Vec<Step>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<FieldHistory>,
}

string_enum! {
    StepType {
        BuiltIn = "built-in",
        Mutating = "mutating",
        Policy = "policy",
        Validating = "validating",
    }
}

string_enum! {
    Outcome {
        Skipped = "skipped",
        Allowed = "allowed",
        Patched = "patched",
        Denied = "denied",
        Failed = "failed",
    }
}

#[derive(Clone, Serialize)]
pub struct Step {
    /// For a policy its name, and in `configuration` its binding's.
    pub webhook: Option<String>,
    pub configuration: Option<String>,
    #[serde(rename = "type")]
    pub step_type: StepType,
    pub outcome: Outcome,
    pub effect: Option<Effect>,
    pub cause: Option<Code>,
    /// Why it was skipped.
    pub reason: Option<String>,
    /// When it would begin, if each step took what it took here.
    pub start_ms: f64,
    pub took_ms: Option<f64>,
    pub timeout_ms: Option<u64>,
    pub changes: Vec<Change>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
    /// The command to run about a failure.
    pub next: Option<String>,
    pub reinvoked: bool,
    /// False if an earlier step ends a real request. It then shows what would happen after that is mended.
    pub reached: bool,
    pub for_other_kinds: bool,
    /// The object as this step left it, if it changed it.
    #[serde(skip)]
    pub(super) left: Option<Value>,
}

/// Who set the field that `--field` names.
#[derive(Serialize)]
pub struct FieldHistory {
    pub path: String,
    pub submitted: Value,
    /// Empty if it ends as it was submitted.
    pub set_by: Vec<FieldChange>,
}

#[derive(Serialize)]
pub struct FieldChange {
    pub webhook: Option<String>,
    #[serde(rename = "type")]
    pub step_type: StepType,
    pub before: Value,
    pub after: Value,
}

impl Trace {
    pub fn has_failure(&self) -> bool {
        self.objects.iter().any(|object| {
            let mut steps = object.steps.iter();
            object.result == Effect::Rejected || steps.any(|step| step.outcome == Outcome::Failed)
        })
    }
}

impl NotChecked {
    pub fn new(what: impl Into<String>, reason: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            reason: reason.into(),
        }
    }
}

impl Traced {
    /// `Pod shop/web-`
    pub fn title(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{} {namespace}/{}", self.kind, self.name),
            None => format!("{} {}", self.kind, self.name),
        }
    }
}

impl Step {
    pub(super) fn new(step_type: StepType) -> Self {
        Self {
            webhook: None,
            configuration: None,
            step_type,
            outcome: Outcome::Allowed,
            effect: Some(Effect::Admitted),
            cause: None,
            reason: None,
            start_ms: 0.0,
            took_ms: None,
            timeout_ms: None,
            changes: Vec::new(),
            message: None,
            warnings: Vec::new(),
            next: None,
            reinvoked: false,
            reached: true,
            for_other_kinds: false,
            left: None,
        }
    }

    pub(super) fn of(webhook: &Registration) -> Self {
        Self {
            webhook: Some(webhook.name.clone()),
            configuration: Some(webhook.configuration.clone()),
            timeout_ms: Some(webhook.timeout_seconds * 1000),
            ..Self::new(match webhook.webhook_type {
                WebhookType::Mutating => StepType::Mutating,
                _ => StepType::Validating,
            })
        }
    }

    pub(super) fn skipped(self, reason: String) -> Self {
        Self {
            outcome: Outcome::Skipped,
            effect: None,
            reason: Some(reason),
            ..self
        }
    }

    pub(super) fn patched(self, changes: Vec<Change>, left: &Value) -> Self {
        if changes.is_empty() {
            return self;
        }
        Self {
            outcome: Outcome::Patched,
            changes,
            left: Some(left.clone()),
            ..self
        }
    }

    pub(super) fn denied(self, cause: impl Into<Code>, message: String) -> Self {
        Self {
            outcome: Outcome::Denied,
            effect: Some(Effect::Rejected),
            cause: Some(cause.into()),
            message: Some(message),
            ..self
        }
    }

    pub(super) fn failed(
        self,
        cause: Option<Code>,
        policy: FailurePolicy,
        message: String,
    ) -> Self {
        Self {
            outcome: Outcome::Failed,
            effect: Some(match policy {
                FailurePolicy::Fail => Effect::Rejected,
                FailurePolicy::Ignore => Effect::FailedOpen,
            }),
            cause,
            message: Some(message),
            ..self
        }
    }

    pub fn rejects(&self) -> bool {
        self.effect == Some(Effect::Rejected)
    }

    /// The webhook or policy, or what stands for the apiserver's own work.
    pub fn name(&self) -> &str {
        match (&self.webhook, self.step_type) {
            (Some(name), _) => name,
            (None, StepType::BuiltIn) if self.rejects() => "the apiserver",
            (None, StepType::BuiltIn) => "defaults and plugins",
            (None, _) => "defaults and webhooks together",
        }
    }
}

/// Sets when each step begins and whether a real request gets there. Policies are all evaluated,
/// and validating webhooks are called at once.
pub(super) fn lay_out(steps: &mut [Step]) {
    let is_one_phase =
        |a: &Step, b: &Step| a.step_type == b.step_type && a.step_type >= StepType::Policy;
    let (mut clock, mut is_reached) = (0.0_f64, true);
    for phase in steps.chunk_by_mut(is_one_phase) {
        let start = clock;
        for step in phase.iter_mut() {
            (step.start_ms, step.reached) = (start, is_reached);
            clock = clock.max(start + step.took_ms.unwrap_or_default());
        }
        is_reached &= !phase.iter().any(Step::rejects);
    }
}

/// When the last of these steps ends.
pub fn end_ms<'a>(steps: impl IntoIterator<Item = &'a Step>) -> f64 {
    let end = |step: &Step| step.start_ms + step.took_ms.unwrap_or_default();
    steps.into_iter().map(end).fold(0.0, f64::max)
}
