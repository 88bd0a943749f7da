//! A trace as text.

use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use super::TracePlan;
use super::result::{
    FieldHistory, ObjectTrace, StepOutcome, StepType, TraceResult, TraceStep, end_ms,
};
use crate::output::Style;
use crate::output::changes::{DiffLine, show_value};
use crate::output::table::pad_or_cut;
use crate::output::terminal::{BOLD, CYAN, Colour, DIM, GREEN, RED, YELLOW};
use crate::record::Effect;
use crate::util::json::Fields;
use crate::util::json_diff::{Op, ValueChange};
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;

/// The most columns that the bars span.
const WIDEST_BAR: usize = 14;
/// The columns that the bars keep, however long the names are.
const NARROWEST_BAR: usize = 5;
/// The columns of a step's line, but for its name and its bar.
const FIXED_COLUMNS: usize = 37;
/// The indentation of the lines below a step's own.
const INDENT: &str = "              ";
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
            "\n  {} ValidatingAdmissionPolicies {name}-*, with bindings that only warn",
            count + 1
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

/// A waterfall for each object, then what was not checked, then the ids of exported traces.
pub fn render(trace: &TraceResult, style: Style) -> String {
    let objects = trace.objects.iter();
    let mut paragraphs: Vec<_> = objects.map(|object| of_object(object, style)).collect();
    if !trace.not_checked.is_empty() {
        paragraphs.push(
            trace
                .not_checked
                .iter()
                .map(|note| note.line(style))
                .collect(),
        );
    }
    let mut out = paragraphs.join("\n");
    for object in &trace.objects {
        if let Some(id) = &object.trace_id {
            out += &format!("trace ID {id}: {}\n", printable(&object.title()));
        }
    }
    out
}

fn of_object(object: &ObjectTrace, style: Style) -> String {
    let aside = |text: &str| format!("  {}\n", style.paint(DIM, text));
    let (for_other_kinds, steps): (Vec<_>, Vec<_>) =
        object.steps.iter().partition(|step| step.for_other_kinds);
    let columns = WaterfallColumns::fitting(&steps, style);
    let end = steps.iter().position(|step| step.is_hypothetical());
    let mut out = heading(object, style);
    for (index, step) in steps.into_iter().enumerate() {
        if end == Some(index) {
            out += &aside("A real request ends here. If it went on:");
        }
        out += &of_step(step, columns, style);
    }
    if !for_other_kinds.is_empty() {
        out += &aside(&format!("{} more for other kinds", for_other_kinds.len()));
    }
    if let Some(field) = &object.field {
        out += &of_field(field, style);
    }
    out + &verdict(object, style)
}

fn heading(object: &ObjectTrace, style: Style) -> String {
    let title = format!("{} {}", object.operation, object.title());
    let mut out = style.paint(BOLD, &printable(&title));
    if let Some(owner) = &object.owner {
        out += &format!(", for {}", printable(owner));
    }
    if let Some(user) = &object.user {
        let account = user.rsplit(':').next().unwrap_or(user);
        out += &style.paint(DIM, &format!(", as {account}"));
    }
    out + "\n"
}

fn verdict(object: &ObjectTrace, style: Style) -> String {
    let Some(message) = &object.message else {
        let took = show_millis(object.took_ms);
        return format!("{} in {took}\n", style.paint(GREEN, "admitted"));
    };
    let rejected = style.paint(RED, "rejected");
    match object.steps.iter().filter(|step| step.rejects()).count() {
        0 | 1 => format!("{rejected}: {}\n", printable(message)),
        count => format!("{rejected} by {}\n", counted(count, "step")),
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

fn of_step(step: &TraceStep, columns: WaterfallColumns, style: Style) -> String {
    let colour = colour_of(step);
    let name = pad_or_cut(&label(step), columns.name_width);
    let outcome = step.outcome_label();
    let mut out = format!(
        "  {:<10}  {name}  {}",
        step.step_type,
        style.paint(colour, outcome)
    );
    if let Some(took_ms) = step.took_ms {
        let padding = " ".repeat("failed open".len() - outcome.len());
        let bar = style.paint(colour, &columns.bar(step.start_ms, took_ms));
        out += &format!("{padding}{:>8}  {bar}", show_millis(took_ms));
    }
    out.push('\n');

    let mut line = |colour: Colour, start: &str, text: &str| {
        out += &format!(
            "{INDENT}{}{}\n",
            style.paint(colour, start),
            printable(text)
        );
    };
    let is_usual = |change: &&ValueChange| {
        step.step_type == StepType::BuiltIn && change.op == Op::Add && is_usual_default(change)
    };
    let (usual, changes): (Vec<_>, Vec<_>) = step.changes.iter().partition(is_usual);
    for diff in changes.into_iter().map(DiffLine::of) {
        line(diff.colour, diff.sign, &diff.text);
    }
    if !usual.is_empty() {
        line(
            DIM,
            &format!("+ {}", counted(usual.len(), "usual default")),
            "",
        );
    }
    if let Some(reason) = &step.reason {
        line(DIM, "", reason);
    }
    if let Some(message) = &step.message {
        line(colour, &step.message_prefix(), message);
    }
    for warning in &step.warnings {
        line(YELLOW, "warning: ", warning);
    }
    if let Some(command) = &step.next {
        line(DIM, "next: ", command);
    }
    out
}

fn is_usual_default(change: &ValueChange) -> bool {
    let is_given_to_all = |toleration: &Value| toleration["tolerationSeconds"] == 300;
    match change.path.rsplit('/').next().unwrap_or_default() {
        "priority" => change.after == 0,
        "tolerations" => change.after.list("").iter().all(is_given_to_all),
        field => USUAL_DEFAULTS.contains(&field),
    }
}

fn of_field(field: &FieldHistory, style: Style) -> String {
    let path = style.paint(BOLD, &printable(&field.path));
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
