//! A trace as text.

use std::collections::BTreeMap;

use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use super::answer::Answer;
use super::live_differences::LiveDifference;
use super::result::{
    FieldHistory, ObjectTrace, StepOutcome, StepType, TraceResult, TraceStep, end_ms,
};
use super::{TraceOptions, TracePlan};
use crate::output::changes::{DiffLine, is_large, show_value, summary};
use crate::output::table::pad_or_cut;
use crate::output::terminal::{BOLD, CYAN, Colour, DIM, GREEN, RED, YELLOW};
use crate::output::{Style, Tone};
use crate::record::Effect;
use crate::util::json::Fields;
use crate::util::json_diff::{Op, ValueChange, item_by_item};
use crate::util::text::{counted, printable};

/// The most columns that the bars span.
const WIDEST_BAR: usize = 14;
/// The columns that the bars keep, however long the names are.
const NARROWEST_BAR: usize = 5;
/// The columns of a step's line, but for its name and its bar.
const FIXED_COLUMNS: usize = 37;
/// The indentation of the lines below a step's own.
const INDENT: &str = "              ";
/// The most fields of one author in which the live object differs that are listed one by one.
const MOST_LIVE_DIFFERENCES: usize = 12;
/// Fields that the apiserver fills in for nearly every object. They share a line.
const USUAL_DEFAULTS: [&str; 20] = [
    "terminationMessagePath",
    "terminationMessagePolicy",
    "terminationGracePeriodSeconds",
    "imagePullPolicy",
    "restartPolicy",
    "dnsPolicy",
    "schedulerName",
    "enableServiceLinks",
    "preemptionPolicy",
    "protocol",
    "defaultMode",
    "progressDeadlineSeconds",
    "revisionHistoryLimit",
    "maxSurge",
    "maxUnavailable",
    "successThreshold",
    "failureThreshold",
    "periodSeconds",
    "timeoutSeconds",
    "sessionAffinity",
];

/// The widths of one object's waterfall.
#[derive(Clone, Copy)]
struct WaterfallColumns {
    name_width: usize,
    bar_width: usize,
    /// The time that `bar_width` stands for.
    total_ms: f64,
}

/// What the plan will create, if anything, for the user to agree to.
pub fn describe_plan(plan: &TracePlan) -> Option<String> {
    let temporary = plan.temporary.as_ref().ok()?;
    let name = temporary.name();
    let copied = plan
        .chain
        .webhooks
        .iter()
        .filter(|webhook| temporary.concerns(webhook));
    let copied = counted(copied.count(), "webhook");
    let policies = match temporary.copied_policies(&plan.chain).len() {
        0 => String::new(),
        count => format!(
            "\n  {} ValidatingAdmissionPolicies {name}-*, with bindings that deny nothing",
            2 * count + 1
        ),
    };
    Some(format!(
        "This creates, and removes when it ends:\n  \
         MutatingWebhookConfiguration {name}, with copies of {copied}\n  \
         ValidatingWebhookConfiguration {name}, and one that is the undo record{policies}\n\
         Only our own dry runs match them, by a random label. If that label changes what the \
         webhooks do, a second set goes by the dry runs' random field manager alone. Nothing else \
         is edited or stored.\n\
         The apiserver logs each dry run, with the object encrypted.\n"
    ))
}

/// The answer, then a waterfall for each object or only the story of `--field`, then what was not
/// checked, then the ids of exported traces.
pub fn render(trace: &TraceResult, options: &TraceOptions, style: Style) -> String {
    let text = TraceText { options, style };
    let mut paragraphs = if options.field.is_some() && !options.is_full {
        vec![text.field_stories(trace)]
    } else {
        vec![text.opening(trace), text.waterfalls(trace)]
    };
    paragraphs.push(
        trace
            .not_checked
            .iter()
            .map(|note| note.line(style))
            .collect(),
    );
    paragraphs.retain(|paragraph| !paragraph.is_empty());
    let mut out = paragraphs.join("\n");
    for object in &trace.objects {
        if let Some(id) = &object.trace_id {
            out += &format!("trace ID {id}: {}\n", printable(&object.title()));
        }
    }
    out
}

/// How a trace is put into text.
#[derive(Clone, Copy)]
struct TraceText<'a> {
    options: &'a TraceOptions,
    style: Style,
}

impl TraceText<'_> {
    fn answer(self, answer: &Answer) -> String {
        let verdict = self.style.paint(answer.tone.colour(), &answer.verdict);
        format!("{verdict}{}\n", printable(&answer.detail))
    }

    fn opening(self, trace: &TraceResult) -> String {
        let mut out = self.answer(&trace.answer());
        for finding in trace.objects.iter().flat_map(|object| &object.findings) {
            let code = self.style.paint(YELLOW, finding.code.as_str());
            out += &format!("{code}: {}\n", printable(&finding.message));
            out += &format!(
                "  {}{}\n",
                self.style.paint(DIM, "next: "),
                printable(&finding.next)
            );
        }
        out + &self.sessions(trace)
    }

    fn sessions(self, trace: &TraceResult) -> String {
        let sentences = trace.sessions.iter().map(|session| session.sentence());
        sentences
            .map(|sentence| self.style.paint(YELLOW, &printable(&sentence)) + "\n")
            .collect()
    }

    fn waterfalls(self, trace: &TraceResult) -> String {
        let mut out = String::new();
        for object in &trace.objects {
            out += &self.heading(object);
            if trace.objects.len() == 1 {
                out += "\n";
            } else {
                out += &format!(": {}", self.answer(&object.answer()));
                if is_uneventful(object) && !self.options.is_full {
                    continue;
                }
            }
            out += &self.steps(object);
            out += &self.live_differences(object.live_differences.iter());
            out.extend(object.field.iter().map(|field| self.field(field)));
        }
        out
    }

    fn heading(self, object: &ObjectTrace) -> String {
        let title = format!("{} {}", object.operation, object.title());
        let mut out = self.style.paint(BOLD, &printable(&title));
        if let Some(owner) = &object.owner {
            let doubt = if object.assumed {
                " if that makes one"
            } else {
                ""
            };
            out += &format!(", for {}{doubt}", printable(owner));
        }
        if let Some(user) = &object.user {
            let account = user.rsplit(':').next().unwrap_or(user);
            out += &self.style.paint(DIM, &format!(", as {account}"));
        }
        out
    }

    fn steps(self, object: &ObjectTrace) -> String {
        let aside = |text: &str| format!("  {}\n", self.style.paint(DIM, text));
        let (for_other_kinds, mut steps): (Vec<_>, Vec<_>) =
            object.steps.iter().partition(|step| step.for_other_kinds);
        let count = steps.len();
        steps.retain(|step| self.options.is_full || !says_nothing_new(step, object));
        let columns = WaterfallColumns::fitting(&steps, self.style);
        let end = steps.iter().position(|step| step.is_hypothetical());
        let mut out = String::new();
        for (index, step) in steps.iter().enumerate() {
            if end == Some(index) {
                out += &aside("A real request ends here. If it went on:");
            }
            out += &self.step(step, columns);
        }
        let left_out = [
            (for_other_kinds.len(), "for other kinds"),
            (count - steps.len(), "that did nothing"),
        ];
        let left_out = left_out.iter().filter(|(count, _)| *count > 0);
        let left_out: Vec<_> = left_out
            .map(|(count, why)| format!("{count} more {why}"))
            .collect();
        if !left_out.is_empty() {
            out += &aside(&left_out.join(", and "));
        }
        out
    }

    /// A line below a step's own.
    fn detail(self, colour: Colour, start: &str, text: &str) -> String {
        format!(
            "{INDENT}{}{}\n",
            self.style.paint(colour, start),
            printable(text)
        )
    }

    fn step(self, step: &TraceStep, columns: WaterfallColumns) -> String {
        let colour = colour_of(step);
        let name = pad_or_cut(&label(step), columns.name_width);
        let outcome = step.outcome_label();
        let phase = match step.step_type {
            StepType::MutatingPolicy => StepType::Policy,
            other => other,
        };
        let mut out = format!(
            "  {phase:<10}  {name}  {}",
            self.style.paint(colour, outcome)
        );
        if let (Some(took_ms), Some(time)) = (step.took_ms, step.shown_time()) {
            let padding = " ".repeat("failed open".len() - outcome.len());
            let bar = self
                .style
                .paint(colour, &columns.bar(step.start_ms, took_ms));
            out += &format!("{padding}{time:>8}  {bar}");
        }
        out.push('\n');
        out += &self.changes(&step.changes, step.webhook.is_none(), is_large);
        if let Some(reason) = &step.reason {
            out += &self.detail(DIM, "", reason);
        }
        if let Some(message) = &step.message {
            out += &self.detail(colour, &step.message_prefix(), message);
        }
        for warning in &step.warnings {
            out += &self.detail(YELLOW, "warning: ", warning);
        }
        if let Some(command) = &step.next {
            out += &self.detail(DIM, "next: ", command);
        }
        out
    }

    /// A line for each change, or one for all if they are too many.
    fn changes(
        self,
        changes: &[ValueChange],
        has_defaults: bool,
        are_too_many: fn(&[ValueChange]) -> bool,
    ) -> String {
        let may_fold = !self.options.is_full;
        let is_usual = |change: &ValueChange| may_fold && has_defaults && is_usual_default(change);
        let (usual, mut shown): (Vec<_>, Vec<_>) = changes.iter().cloned().partition(is_usual);
        let mut folded = Vec::new();
        if may_fold && are_too_many(&shown) {
            folded.push(summary(&shown));
            shown = item_by_item(&shown);
            shown.retain(|change| self.options.keep_env && change.path.contains("/env/"));
        }
        if !usual.is_empty() {
            folded.push(format!("+ {}", counted(usual.len(), "usual default")));
        }
        let lines = shown.iter().map(DiffLine::of);
        let mut out: String = lines
            .map(|diff| self.detail(diff.colour, diff.sign, &diff.text))
            .collect();
        if !folded.is_empty() {
            out += &self.detail(DIM, "", &folded.join("; "));
        }
        out
    }

    fn live_differences<'d>(self, differences: impl Iterator<Item = &'d LiveDifference>) -> String {
        let mut by_author = BTreeMap::<_, Vec<_>>::new();
        for difference in differences {
            let is_default = difference.step_type == Some(StepType::BuiltIn);
            let changes = by_author
                .entry((is_default, difference.author()))
                .or_default();
            changes.push(difference.change.clone());
        }
        let mut out = String::new();
        for ((is_default, author), changes) in by_author {
            out += &format!(
                "  The live object differs from the file by {}:\n",
                printable(&author)
            );
            out += &self.changes(&changes, is_default, |changes| {
                changes.len() > MOST_LIVE_DIFFERENCES
            });
        }
        out
    }

    /// For each object that has the field, who set it. If none has, the last says so.
    fn field_stories(self, trace: &TraceResult) -> String {
        let mut out = String::new();
        for (index, object) in trace.objects.iter().enumerate() {
            let Some(field) = &object.field else {
                continue;
            };
            let has_field = !field.submitted.is_null() || !field.set_by.is_empty();
            let is_last_chance = index + 1 == trace.objects.len() && out.is_empty();
            if has_field || is_last_chance {
                let overlaps = |one: &&LiveDifference| {
                    one.change.path.is_within(&field.path) || field.path.is_within(&one.change.path)
                };
                out += &format!("{}\n{}", self.heading(object), self.field(field));
                out += &self.live_differences(object.live_differences.iter().filter(overlaps));
            }
        }
        // It would otherwise seem that the field is stored like that.
        let answer = trace.answer();
        if answer.tone != Tone::Good {
            out += &self.answer(&answer);
        }
        out + &self.sessions(trace)
    }

    fn field(self, field: &FieldHistory) -> String {
        let path = self.style.paint(BOLD, &printable(&field.path));
        if field.set_by.is_empty() {
            return format!(
                "  {path}: no step changed it from {}\n",
                printable(&show_value(&field.submitted))
            );
        }
        let mut out = format!("  {path} was set by\n");
        for change in &field.set_by {
            let (before, after) = (show_value(&change.before), show_value(&change.after));
            let line = format!("{}: {before} → {after}", change.author());
            out += &format!("    {}\n", printable(&line));
        }
        out
    }
}

/// Whether one line says all of an object that is traced among others. A pod's steps are always
/// shown, since why one was skipped may be the question.
pub(super) fn is_uneventful(object: &ObjectTrace) -> bool {
    let is_quiet = |step: &TraceStep| {
        !step.is_mutation() && step.message.is_none() && step.warnings.is_empty()
    };
    let mut differences = object.live_differences.iter();
    object.kind != "Pod"
        && object.message.is_none()
        && object.field.is_none()
        && object.steps.iter().all(is_quiet)
        && differences
            .all(|one| one.step_type == Some(StepType::BuiltIn) && is_usual_default(&one.change))
}

/// Whether a step is a second call that changed nothing, or is skipped in favour of another webhook
/// of its configuration, as all but one of Istio's are.
fn says_nothing_new(step: &TraceStep, object: &ObjectTrace) -> bool {
    let has_patched_instead = |other: &TraceStep| {
        other.is_mutation()
            && (other.step_type, &other.configuration) == (step.step_type, &step.configuration)
    };
    let skipped_siblings = object.steps.iter().filter(|other| {
        other.outcome == StepOutcome::Skipped
            && !other.for_other_kinds
            && other.configuration == step.configuration
    });
    match step.outcome {
        StepOutcome::Allowed => step.reinvoked && step.warnings.is_empty(),
        StepOutcome::Skipped => {
            step.reinvoked
                || (skipped_siblings.count() > 2 && object.steps.iter().any(has_patched_instead))
        }
        _ => false,
    }
}

impl WaterfallColumns {
    /// The widths with which these steps fit the terminal. Names are cut before bars vanish.
    fn fitting(steps: &[&TraceStep], style: Style) -> Self {
        let room = style
            .width
            .unwrap_or(usize::MAX)
            .saturating_sub(FIXED_COLUMNS);
        let longest = steps.iter().map(|step| label(step).width()).max();
        let name_width = longest.unwrap_or(0).min(room.saturating_sub(NARROWEST_BAR));
        Self {
            name_width,
            bar_width: (room - name_width).clamp(1, WIDEST_BAR),
            total_ms: end_ms(steps.iter().copied()),
        }
    }

    fn bar(self, start_ms: f64, took_ms: f64) -> String {
        let total_ms = self.total_ms.max(f64::MIN_POSITIVE);
        let cells = |ms: f64| (ms / total_ms * self.bar_width as f64).round() as usize;
        let offset = cells(start_ms).min(self.bar_width - 1);
        " ".repeat(offset) + &"█".repeat(cells(took_ms).clamp(1, self.bar_width - offset))
    }
}

fn label(step: &TraceStep) -> String {
    let again = if step.reinvoked { " (again)" } else { "" };
    format!("{}{again}", printable(step.name()))
}

fn colour_of(step: &TraceStep) -> Colour {
    match step.outcome {
        _ if step.effect == Some(Effect::FailedOpen) => YELLOW,
        StepOutcome::Failed | StepOutcome::Denied => RED,
        StepOutcome::Patched => CYAN,
        StepOutcome::Allowed => GREEN,
        StepOutcome::Skipped => DIM,
    }
}

fn is_usual_default(change: &ValueChange) -> bool {
    let is_given_to_all = |toleration: &Value| toleration["tolerationSeconds"] == 300;
    match change.path.rsplit('/').next().unwrap_or_default() {
        _ if change.op != Op::Add => false,
        "type" => change.after == "RollingUpdate",
        "priority" => change.after == 0,
        "tolerations" => change.after.list("").iter().all(is_given_to_all),
        field => USUAL_DEFAULTS.contains(&field),
    }
}
