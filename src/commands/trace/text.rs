//! A trace as text.

use std::fmt::Write;

use serde_json::Value;
use unicode_width::UnicodeWidthStr;

use super::{FieldHistory, Outcome, Step, StepType, Trace, Traced};
use crate::output::changes::{change_line, shown};
use crate::record::Effect;
use crate::record::table::{BOLD, CYAN, DIM, GREEN, RED, Style, YELLOW, fitted};
use crate::util::json::Fields;
use crate::util::json_diff::{Change, Op};
use crate::util::text::{counted, printable};
use crate::util::units::show_millis;

const BAR: usize = 14;
/// A step's line, but for its name and its bar.
const FIXED_COLUMNS: usize = 37;
const SHORTEST_BAR: usize = 5;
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

pub fn waterfall(trace: &Trace, style: Style) -> String {
    let mut parts: Vec<_> = trace
        .objects
        .iter()
        .map(|object| of_object(object, style))
        .collect();
    let label = style.paint(YELLOW, "not checked:");
    let notes = trace.not_checked.iter();
    parts.push(
        notes
            .map(|note| {
                format!(
                    "{label} {}: {}\n",
                    printable(&note.what),
                    printable(&note.reason)
                )
            })
            .collect::<String>(),
    );
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn of_object(object: &Traced, style: Style) -> String {
    let mut out = style.paint(
        BOLD,
        &printable(&format!("{} {}", object.operation, object.title())),
    );
    out.extend(
        object
            .owner
            .iter()
            .map(|owner| format!(", for {}", printable(owner))),
    );
    out.extend(object.user.iter().map(|user| {
        style.paint(
            DIM,
            &format!(", as {}", user.rsplit(':').next().unwrap_or(user)),
        )
    }));
    out.push('\n');
    let (folded, steps): (Vec<_>, Vec<_>) =
        object.steps.iter().partition(|step| step.for_other_kinds);
    let width = steps
        .iter()
        .map(|step| label(step).width())
        .max()
        .unwrap_or(0);
    let room = style
        .width
        .unwrap_or(usize::MAX)
        .saturating_sub(FIXED_COLUMNS);
    let width = width.min(room.saturating_sub(SHORTEST_BAR));
    let bar_width = (room - width).clamp(1, BAR);
    let ends = steps
        .iter()
        .map(|step| step.start_ms + step.took_ms.unwrap_or(0.0));
    let (total_ms, mut is_reached) = (ends.fold(0.0, f64::max), true);
    for step in steps {
        if is_reached && !step.reached && step.outcome != Outcome::Skipped {
            is_reached = false;
            let _ = writeln!(
                out,
                "  {}",
                style.paint(DIM, "A real request ends here. If it went on:")
            );
        }
        out += &of_step(step, width, (bar_width, total_ms), style);
    }
    if !folded.is_empty() {
        let _ = writeln!(
            out,
            "  {}",
            style.paint(DIM, &format!("{} more for other kinds", folded.len()))
        );
    }
    out.extend(object.field.iter().map(|field| of_field(field, style)));
    let denials = object.steps.iter().filter(|step| step.rejects()).count();
    let _ = match &object.message {
        None => writeln!(
            out,
            "{} in {}",
            style.paint(GREEN, "admitted"),
            show_millis(object.took_ms)
        ),
        Some(_) if denials > 1 => writeln!(
            out,
            "{} by {}",
            style.paint(RED, "rejected"),
            counted(denials, "step")
        ),
        Some(message) => writeln!(
            out,
            "{}: {}",
            style.paint(RED, "rejected"),
            printable(message)
        ),
    };
    out
}

fn label(step: &Step) -> String {
    let again = if step.reinvoked { " (again)" } else { "" };
    format!("{}{again}", printable(step.name()))
}

/// `total_ms` spans `width` columns.
fn bar(start_ms: f64, took_ms: f64, (width, total_ms): (usize, f64)) -> String {
    let cells = |ms: f64| (ms / total_ms.max(f64::MIN_POSITIVE) * width as f64).round() as usize;
    let offset = cells(start_ms).min(width - 1);
    " ".repeat(offset) + &"█".repeat(cells(took_ms).clamp(1, width - offset))
}

fn of_step(step: &Step, width: usize, scale: (usize, f64), style: Style) -> String {
    let (word, colour) = match (step.outcome, step.effect) {
        (Outcome::Failed, Some(Effect::FailedOpen)) => ("failed open", YELLOW),
        (outcome @ (Outcome::Failed | Outcome::Denied), _) => (outcome.as_str(), RED),
        (outcome @ Outcome::Patched, _) => (outcome.as_str(), CYAN),
        (outcome @ Outcome::Allowed, _) => (outcome.as_str(), GREEN),
        (outcome @ Outcome::Skipped, _) => (outcome.as_str(), DIM),
    };
    let time = step.took_ms.map(|took_ms| {
        let bar = style.paint(colour, &bar(step.start_ms, took_ms, scale));
        format!(
            "{}{:>8}  {bar}",
            " ".repeat(11 - word.len()),
            show_millis(took_ms)
        )
    });
    let (name, word) = (fitted(&label(step), width), style.paint(colour, word));
    let mut out = format!(
        "  {:<10}  {name}  {word}{}\n",
        step.step_type,
        time.unwrap_or_default()
    );
    let mut line = |colour: &str, start: &str, text: &str| {
        let _ = writeln!(
            out,
            "{INDENT}{}{}",
            style.paint(colour, start),
            printable(text)
        );
    };
    let is_usual = |change: &&Change| {
        step.step_type == StepType::BuiltIn && change.op == Op::Add && is_usual_default(change)
    };
    let (usual, changes): (Vec<_>, Vec<_>) = step.changes.iter().partition(is_usual);
    for (colour, sign, text) in changes.into_iter().map(change_line) {
        line(colour, sign, &text);
    }
    if !usual.is_empty() {
        line(
            DIM,
            &format!("+ {}", counted(usual.len(), "usual default")),
            "",
        );
    }
    step.reason.iter().for_each(|reason| line(DIM, "", reason));
    if let Some(message) = &step.message {
        let cause = step.cause.filter(|_| step.outcome == Outcome::Failed);
        line(
            colour,
            &String::from_iter(cause.map(|cause| format!("{}: ", cause.as_str()))),
            message,
        );
    }
    step.warnings
        .iter()
        .for_each(|warning| line(YELLOW, "warning: ", warning));
    step.next
        .iter()
        .for_each(|command| line(DIM, "next: ", command));
    out
}

fn is_usual_default(change: &Change) -> bool {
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
            printable(&shown(&field.submitted))
        );
    }
    let lines = field.set_by.iter().map(|change| {
        let unnamed = if change.step_type == StepType::BuiltIn {
            "the apiserver"
        } else {
            "a webhook or the apiserver"
        };
        let who = change.webhook.as_deref().unwrap_or(unnamed);
        let line = format!(
            "{who}: {} → {}",
            shown(&change.before),
            shown(&change.after)
        );
        format!("    {}\n", printable(&line))
    });
    format!("  {path} was set by\n{}", lines.collect::<String>())
}
