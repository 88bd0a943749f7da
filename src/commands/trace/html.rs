//! A trace as one page, with no script. Whatever comes from a cluster or a file goes through `escape`.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::result::{FieldHistory, ObjectTrace, StepType, TraceResult, TraceStep, end_ms};
use crate::output::FileKind;
use crate::output::page::{PageParts, element, escape, starts_like};
use crate::util::json_diff::ValueChange;
use crate::util::text::counted;
use crate::util::units::show_millis;

/// The kind of file that `--html` may replace.
const FILE: FileKind = FileKind {
    name: "a trace's page",
    starts_like: |start| starts_like(start, "trace"),
};
/// The least width of a bar, in percent, so that a quick step can still be seen.
const THINNEST_BAR: f64 = 0.6;

/// Fails if the page could not be written there, so that no trace is run in vain.
pub fn check_path(path: &Path) -> Result<()> {
    FILE.check_with_folder(path)
        .with_context(|| flag_name(path))
}

/// Writes the page.
pub fn write(path: &Path, trace: &TraceResult) -> Result<()> {
    let parts = PageParts {
        name: "trace",
        body: &body(trace),
        style: include_str!("page.css"),
        script: None,
        connect: "'none'",
    };
    let written = FILE.replace(path, &parts.assemble().html);
    written.with_context(|| flag_name(path))?;
    tracing::info!("wrote {}", path.display());
    Ok(())
}

fn flag_name(path: &Path) -> String {
    format!("--html {}", path.display())
}

fn body(trace: &TraceResult) -> String {
    let made = jiff::Timestamp::now().strftime("%F %T UTC");
    let about = format!(
        "{}, by dry runs, {made}",
        counted(trace.objects.len(), "object")
    );
    let notes: String = trace
        .not_checked
        .iter()
        .map(|note| {
            let (what, reason) = (escape(&note.what), escape(&note.reason));
            format!("<li><b>Not checked:</b> {what}: {reason}</li>")
        })
        .collect();
    let objects: String = trace.objects.iter().map(of_object).collect();
    format!(
        "<header><h1>webhook-tap trace</h1><span class=\"dim\">{about}</span></header>\n\
         <ul id=\"caveats\" class=\"card\">{notes}</ul>\n{objects}"
    )
}

fn of_object(object: &ObjectTrace) -> String {
    let (result, took) = (object.result.as_str(), show_millis(object.took_ms));
    let title = escape(&format!("{} {}", object.operation, object.title()));
    let verdict = element(
        "span",
        &format!("badge {result}"),
        &format!("{result} in {took}"),
    );
    let mut out = element("div", "title", &format!("<h2>{title}</h2>{verdict}"));
    let facts = [
        object.owner.as_ref().map(|owner| format!("for {owner}")),
        object.user.as_ref().map(|user| format!("as {user}")),
        object.trace_id.as_ref().map(|id| format!("trace ID {id}")),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    if !facts.is_empty() {
        out += &element("p", "dim", &escape(&facts.join(", ")));
    }
    if let Some(message) = &object.message {
        out += &element("pre", "refusal", &escape(message));
    }
    if object.adds_up == Some(false) {
        out += &element(
            "pre",
            "warning",
            "These steps do not add up to what a plain dry run gives.",
        );
    }
    out.extend(object.field.iter().map(of_field));
    out += &element("div", "steps", &of_steps(&object.steps));
    if !object.changes.is_empty() {
        let count = counted(object.changes.len(), "change");
        out += &folded(
            &format!("{count} in all, by a plain dry run"),
            &of_changes(&object.changes),
        );
    }
    element("section", "card", &out)
}

/// Markup that is hidden until its summary is clicked.
fn folded(summary: &str, markup: &str) -> String {
    let parts = element("summary", "dim", summary) + &element("div", "evidence", markup);
    element("details", "more", &parts)
}

fn of_steps(steps: &[TraceStep]) -> String {
    let (others, steps): (Vec<_>, Vec<_>) = steps.iter().partition(|step| step.for_other_kinds);
    let total_ms = end_ms(steps.iter().copied());
    let end = steps.iter().position(|step| step.is_hypothetical());
    let mut out = String::new();
    for (index, step) in steps.into_iter().enumerate() {
        if end == Some(index) {
            out += &element("p", "end", "A real request ends here. If it went on:");
        }
        out += &of_step(step, total_ms);
    }
    if !others.is_empty() {
        let names = others
            .iter()
            .map(|step| element("p", "dim", &escape(step.name())));
        out += &folded(
            &format!("{} more for other kinds", others.len()),
            &names.collect::<String>(),
        );
    }
    out
}

fn of_step(step: &TraceStep, total_ms: f64) -> String {
    let mut asides = Vec::new();
    if step.reinvoked {
        asides.push("again".into());
    }
    if let Some(name) = &step.configuration {
        asides.push(format!("in {name}"));
    }
    if !step.changes.is_empty() {
        asides.push(counted(step.changes.len(), "change"));
    }
    let asides = escape(&asides.join(", "));
    let name = format!(
        "<b>{}</b> {}",
        escape(step.name()),
        element("span", "dim", &asides)
    );
    let mut row = element("span", "dim", step.step_type.as_str());
    row += &element("span", "name", &name);
    row += &element("span", "badge", step.outcome_label());
    if let Some(took_ms) = step.took_ms {
        let (left, width) = bar(step.start_ms, took_ms, total_ms);
        // The page's policy allows no style attribute.
        let rect = format!("<rect x=\"{left:.2}%\" width=\"{width:.2}%\" height=\"100%\"/>");
        row += &element("span", "number", &show_millis(took_ms));
        row += &element("svg", "bar", &rect);
    }
    let class = format!("step {}", step.outcome);
    let evidence = evidence(step);
    if evidence.is_empty() {
        return element("div", &class, &element("div", "row", &row));
    }
    // The apiserver's defaults are many, and seldom what is looked for.
    let is_routine =
        step.step_type == StepType::BuiltIn && !step.rejects() && step.warnings.is_empty();
    let open = if is_routine { "" } else { " open" };
    let parts = element("summary", "row", &row) + &element("div", "evidence", &evidence);
    format!("<details class=\"{class}\"{open}>{parts}</details>\n")
}

/// A bar's left edge and its width, in percent.
fn bar(start_ms: f64, took_ms: f64, total_ms: f64) -> (f64, f64) {
    let percent = |ms: f64| ms / total_ms.max(f64::MIN_POSITIVE) * 100.0;
    let width = percent(took_ms).max(THINNEST_BAR);
    (percent(start_ms).min(100.0 - width), width)
}

/// What a step's row opens to: its changes, its message and its warnings.
fn evidence(step: &TraceStep) -> String {
    let mut out = of_changes(&step.changes);
    let mut add = |class: &str, label: &str, words: &str| {
        out += &element("pre", class, &escape(&format!("{label}{words}")));
    };
    if let Some(reason) = &step.reason {
        add("dim", "", reason);
    }
    if let Some(message) = &step.message {
        add("message", &step.message_prefix(), message);
    }
    for warning in &step.warnings {
        add("warning", "warning: ", warning);
    }
    if let Some(command) = &step.next {
        add("next", "next: ", command);
    }
    out
}

fn of_changes(changes: &[ValueChange]) -> String {
    changes
        .iter()
        .map(|one| diff(&one.path, &one.before, &one.after))
        .collect::<String>()
}

fn diff(heading: &str, before: &Value, after: &Value) -> String {
    let side = |tag: &str, value: &Value| match value {
        Value::Null => String::new(),
        value => format!("<{tag}>{}</{tag}>", escape(&format!("{value:#}"))),
    };
    let parts = [escape(heading), side("del", before), side("ins", after)];
    element("div", "change mono", &parts.concat())
}

fn of_field(field: &FieldHistory) -> String {
    let path = format!("<code>{}</code>", escape(&field.path));
    if field.set_by.is_empty() {
        let value = match &field.submitted {
            Value::Null => "unset".into(),
            value => escape(&format!("{value:#}")),
        };
        return format!(
            "<p>No step changed {path} from</p>{}",
            element("pre", "field", &value)
        );
    }
    let changes = field
        .set_by
        .iter()
        .map(|change| diff(change.author(), &change.before, &change.after));
    format!("<p>{path} was set by</p>{}", changes.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_visible_and_stays_on_its_track() {
        assert_eq!(bar(10.0, 20.0, 40.0), (25.0, 50.0));
        assert_eq!(bar(40.0, 0.0, 40.0), (100.0 - THINNEST_BAR, THINNEST_BAR));
        assert_eq!(bar(0.0, 0.0, 0.0), (0.0, THINNEST_BAR));
    }
}
