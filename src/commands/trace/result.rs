//! What a trace found. It is the JSON output, and the source of the text, the page and the spans.

use std::time::SystemTime;

use serde::Serialize;
use serde_json::Value;

use super::findings::TraceFinding;
use super::live_differences::LiveDifference;
use crate::cluster::ServedResource;
use crate::output::NotChecked;
use crate::record::finding_code::Code;
use crate::record::{Effect, FailurePolicy, WebhookType};
use crate::session::undo_record::SessionKind;
use crate::util::json_diff::ValueChange;
use crate::util::json_pointer::JsonPointer;
use crate::util::string_enum;
use crate::webhooks::Registration;

/// The result of `trace`.
#[derive(Serialize)]
pub struct TraceResult {
    /// The apiserver's URL.
    pub cluster: String,
    /// The files, or the live object, as the user named them.
    pub source: String,
    pub objects: Vec<ObjectTrace>,
    /// The webhooks that someone has attached to or bypassed at the moment.
    pub sessions: Vec<WebhookSession>,
    pub not_checked: Vec<NotChecked>,
    /// The Namespaces in the files whose objects could not be traced, since they do not exist yet.
    #[serde(skip)]
    pub missing_namespaces: Vec<String>,
    #[serde(skip)]
    pub started: SystemTime,
}

/// An `attach` or a `bypass` that is in force on a webhook.
#[derive(Clone, Serialize)]
pub struct WebhookSession {
    pub webhook: String,
    pub kind: SessionKind,
    pub by: String,
}

/// One object's way through admission.
#[derive(Serialize)]
pub struct ObjectTrace {
    pub kind: String,
    pub namespace: Option<String>,
    /// The object's name, or else its `generateName`.
    pub name: String,
    pub operation: &'static str,
    /// Whom we impersonated, if anyone.
    pub user: Option<String>,
    /// The workload whose pod, ReplicaSet or Job this is.
    pub owner: Option<String>,
    /// Whether it is a pod that we made of a template, though its owner's kind may make none.
    pub assumed: bool,
    /// The verdict of the baseline dry run, which `message`, `took_ms` and `changes` describe too.
    pub result: Effect,
    pub message: Option<String>,
    pub took_ms: f64,
    pub changes: Vec<ValueChange>,
    /// Whether the steps give what the baseline gave. `None` if they were not all seen.
    pub adds_up: Option<bool>,
    pub steps: Vec<TraceStep>,
    /// What follows from the steps.
    pub findings: Vec<TraceFinding>,
    /// For a manifest whose object exists, where that differs from it, and who made it so.
    pub live_differences: Vec<LiveDifference>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<FieldHistory>,
    /// The id of its OpenTelemetry trace, if one was exported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
}

string_enum! {
    /// The phase of admission that a step belongs to, in the order of the phases.
    StepType {
        BuiltIn = "built-in",
        MutatingPolicy = "mutating-policy",
        Mutating = "mutating",
        Policy = "policy",
        Validating = "validating",
    }
}

string_enum! {
    /// Those whose changes cannot be told from the apiserver's defaults.
    UnseparatedAuthors {
        Webhooks = "webhooks",
        Policies = "policies",
        /// Webhooks and policies that the apiserver loads from its disk.
        Static = "static",
    }
}

string_enum! {
    /// What a webhook, a policy or the apiserver did with the request.
    StepOutcome {
        Skipped = "skipped",
        Allowed = "allowed",
        Patched = "patched",
        Denied = "denied",
        Failed = "failed",
    }
}

/// What one webhook, one policy or the apiserver's own plugins did with the request.
#[derive(Clone, Serialize)]
pub struct TraceStep {
    /// The name of the webhook or the policy.
    pub webhook: Option<String>,
    /// The name of the webhook's configuration, or of the policy's binding.
    pub configuration: Option<String>,
    #[serde(rename = "type")]
    pub step_type: StepType,
    pub outcome: StepOutcome,
    pub effect: Option<Effect>,
    pub cause: Option<Code>,
    /// Why it was skipped.
    pub reason: Option<String>,
    /// When it would begin, if each step took what it took here.
    pub start_ms: f64,
    pub took_ms: Option<f64>,
    /// How far `took_ms` may be off.
    pub margin_ms: Option<f64>,
    pub timeout_ms: Option<u64>,
    pub changes: Vec<ValueChange>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
    /// The command to run about a failure.
    pub next: Option<String>,
    /// Whether it is of the second round of mutation.
    pub reinvoked: bool,
    /// False if an earlier step ends a real request. This step then shows what would happen once
    /// that one is mended.
    pub reached: bool,
    /// Whether none of its rules covers the resource.
    pub for_other_kinds: bool,
    /// For a step without a name, whose work it holds beside the apiserver's own.
    pub together_with: Option<UnseparatedAuthors>,
    /// What it changes when it is sent its own result.
    #[serde(skip)]
    pub(super) changes_again: Vec<ValueChange>,
    /// The object as this step left it, if it changed it.
    #[serde(skip)]
    pub(super) object_after: Option<Value>,
}

/// Who set the field that `--field` names.
#[derive(Serialize)]
pub struct FieldHistory {
    pub path: JsonPointer,
    pub submitted: Value,
    /// Empty if it ends as it was submitted.
    pub set_by: Vec<FieldChange>,
}

/// One step's change to the field that `--field` names.
#[derive(Serialize)]
pub struct FieldChange {
    pub webhook: Option<String>,
    #[serde(rename = "type")]
    pub step_type: StepType,
    pub before: Value,
    pub after: Value,
}

impl TraceResult {
    /// Whether an object was rejected, or a step failed, even under Ignore.
    pub fn has_failure(&self) -> bool {
        self.objects
            .iter()
            .filter(|object| !object.assumed)
            .any(|object| {
                let mut steps = object.steps.iter();
                object.result == Effect::Rejected
                    || steps.any(|step| step.outcome == StepOutcome::Failed)
            })
    }
}

impl FieldChange {
    /// Who made it, as far as that is known.
    pub fn author(&self) -> &str {
        author(self.webhook.as_deref(), self.step_type)
    }
}

/// Whom a step of this name and type stands for.
pub(super) fn author(webhook: Option<&str>, step_type: StepType) -> &str {
    match (webhook, step_type) {
        (Some(name), _) => name,
        (None, StepType::BuiltIn) => "the apiserver's defaults",
        (None, _) => "a webhook, a policy or the apiserver",
    }
}

impl ObjectTrace {
    /// The steps that a real request reaches, and for which `is_wanted` holds, each name once.
    pub(super) fn names_of(&self, is_wanted: impl Fn(&TraceStep) -> bool) -> Vec<&str> {
        let mut names = Vec::new();
        for step in self
            .steps
            .iter()
            .filter(|step| step.reached && is_wanted(step))
        {
            if !names.contains(&step.name()) {
                names.push(step.name());
            }
        }
        names
    }

    /// For example `Pod shop/web-`.
    pub fn title(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{} {namespace}/{}", self.kind, self.name),
            None => format!("{} {}", self.kind, self.name),
        }
    }
}

impl TraceStep {
    /// A step that allowed the request and changed nothing.
    pub(super) fn new(step_type: StepType) -> Self {
        Self {
            webhook: None,
            configuration: None,
            step_type,
            outcome: StepOutcome::Allowed,
            effect: Some(Effect::Admitted),
            cause: None,
            reason: None,
            start_ms: 0.0,
            took_ms: None,
            margin_ms: None,
            timeout_ms: None,
            changes: Vec::new(),
            message: None,
            warnings: Vec::new(),
            next: None,
            reinvoked: false,
            reached: true,
            for_other_kinds: false,
            together_with: None,
            changes_again: Vec::new(),
            object_after: None,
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
            outcome: StepOutcome::Skipped,
            effect: None,
            reason: Some(reason),
            ..self
        }
    }

    /// Skipped, since no rule of its covers the resource.
    pub(super) fn not_covering(self, resource: &ServedResource) -> Self {
        Self {
            for_other_kinds: true,
            ..self.skipped(format!("no rule covers {}", resource.plural))
        }
    }

    /// With these changes, if there are any.
    pub(super) fn patched(self, changes: Vec<ValueChange>, object_after: &Value) -> Self {
        if changes.is_empty() {
            return self;
        }
        Self {
            outcome: StepOutcome::Patched,
            changes,
            object_after: Some(object_after.clone()),
            ..self
        }
    }

    /// The same step, as if it had changed nothing.
    pub(super) fn unpatched(self) -> Self {
        Self {
            outcome: StepOutcome::Allowed,
            changes: Vec::new(),
            object_after: None,
            ..self
        }
    }

    pub(super) fn denied(self, cause: impl Into<Code>, message: String) -> Self {
        Self {
            outcome: StepOutcome::Denied,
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
            outcome: StepOutcome::Failed,
            effect: Some(match policy {
                FailurePolicy::Fail => Effect::Rejected,
                FailurePolicy::Ignore => Effect::FailedOpen,
            }),
            cause,
            message: Some(message),
            ..self
        }
    }

    /// The same step, as one that holds the work of these authors too.
    pub(super) fn together_with(self, authors: UnseparatedAuthors) -> Self {
        Self {
            step_type: StepType::Mutating,
            together_with: Some(authors),
            ..self
        }
    }

    /// Whether it changed the object, and is not the apiserver's own step.
    pub fn is_mutation(&self) -> bool {
        self.outcome == StepOutcome::Patched && self.step_type != StepType::BuiltIn
    }

    /// Whether it would end a real request.
    pub fn rejects(&self) -> bool {
        self.effect == Some(Effect::Rejected)
    }

    /// Its outcome as it is shown.
    pub fn outcome_label(&self) -> &'static str {
        match self.effect {
            Some(Effect::FailedOpen) => "failed open",
            _ => self.outcome.as_str(),
        }
    }

    /// What stands before its message: the cause of a failure, or nothing.
    pub fn message_prefix(&self) -> String {
        match self.cause {
            Some(cause) if self.outcome == StepOutcome::Failed => format!("{}: ", cause.as_str()),
            _ => String::new(),
        }
    }

    /// Whether it acted on our dry run, although a real request ends before it.
    pub fn is_hypothetical(&self) -> bool {
        !self.reached && self.outcome != StepOutcome::Skipped
    }

    /// The webhook or policy, or what stands for the apiserver's own work.
    pub fn name(&self) -> &str {
        match (&self.webhook, self.together_with) {
            (Some(name), _) => name,
            (None, None) if self.rejects() => "the apiserver",
            (None, None) => "defaults and plugins",
            (None, Some(UnseparatedAuthors::Webhooks)) => "defaults and webhooks together",
            (None, Some(UnseparatedAuthors::Policies)) => "defaults and policies together",
            (None, Some(UnseparatedAuthors::Static)) => "defaults and static webhooks together",
        }
    }
}

/// Sets when each step begins and whether a real request gets there. Policies are all evaluated,
/// and validating webhooks are called at once.
pub(super) fn lay_out(steps: &mut [TraceStep]) {
    let is_one_phase = |a: &TraceStep, b: &TraceStep| {
        a.step_type == b.step_type && a.step_type >= StepType::Policy
    };
    let mut clock = 0.0_f64;
    let mut is_reached = true;
    for phase in steps.chunk_by_mut(is_one_phase) {
        let start = clock;
        for step in phase.iter_mut() {
            step.start_ms = start;
            step.reached = is_reached;
            clock = clock.max(start + step.took_ms.unwrap_or_default());
        }
        is_reached &= !phase.iter().any(TraceStep::rejects);
    }
}

/// When the last of these steps ends.
pub fn end_ms<'a>(steps: impl IntoIterator<Item = &'a TraceStep>) -> f64 {
    let end = |step: &TraceStep| step.start_ms + step.took_ms.unwrap_or_default();
    steps.into_iter().map(end).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mutating_steps_follow_each_other_and_validating_ones_run_at_once() {
        let step = |step_type, took_ms| TraceStep {
            took_ms: Some(took_ms),
            ..TraceStep::new(step_type)
        };
        let mut steps = [
            step(StepType::Mutating, 1.0),
            step(StepType::Mutating, 2.0),
            step(StepType::Validating, 8.0).failed(None, FailurePolicy::Fail, String::new()),
            step(StepType::Validating, 4.0),
            step(StepType::BuiltIn, 0.0),
        ];
        lay_out(&mut steps);
        assert_eq!(
            steps.map(|step| (step.start_ms, step.reached)),
            [
                (0.0, true),
                (1.0, true),
                (3.0, true),
                (3.0, true),
                (11.0, false)
            ]
        );
    }
}
