//! A trace as one page, with no script. Whatever comes from a cluster or a file goes through `escape`.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::result::{FieldHistory, ObjectTrace, StepType, TraceResult, TraceStep, end_ms};
use super::text::is_uneventful;
use crate::output::changes::{is_large, summary};
use crate::output::page::{PageParts, element, escape, opening, starts_like};
use crate::output::{FileKind, Tone};
use crate::record::Effect;
use crate::util::json_diff::ValueChange;
use crate::util::text::counted;

/// The kind of file that `--html` may replace.
const FILE: FileKind = FileKind {
    name: "a trace's page",
    starts_like: |start| starts_like(start, "trace"),
};
/// The least width of a bar, in percent, so that a quick step can still be seen.
const THINNEST_BAR: f64 = 0.6;

/// How many bytes two values must share for the part in which they differ to be marked.
const SHORTEST_MARKED: usize = 16;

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
    let about = format!("{} on {}, by dry runs, {made}", trace.source, trace.cluster);
    let notes: String = trace
        .not_checked
        .iter()
        .map(|note| {
            let (what, reason) = (escape(&note.what), escape(&note.reason));
            format!("<li><b>Not checked:</b> {what}: {reason}</li>")
        })
        .collect();
    let numbered = trace.objects.iter().enumerate();
    let objects: String = numbered
        .map(|(index, object)| of_object(index, object, trace.objects.len() > 1))
        .collect();
    let mut tone = trace.answer().tone;
    if trace
        .objects
        .iter()
        .any(|object| !object.findings.is_empty())
    {
        tone = tone.max(Tone::Warning);
    }
    let opening = opening("trace", &about, tone, &verdict(trace));
    format!("{opening}<ul id=\"caveats\" class=\"card\">{notes}</ul>\n{objects}")
}

/// The answer, a link to each object that was not simply admitted, and the findings.
fn verdict(trace: &TraceResult) -> String {
    let answer = trace.answer();
    let mut out = format!(
        "<p><b>{}</b>{}</p>",
        escape(&answer.verdict),
        escape(&answer.detail)
    );
    let mut links = String::new();
    for (index, object) in trace.objects.iter().enumerate() {
        let answer = object.answer();
        if answer.tone != Tone::Good && trace.objects.len() > 1 {
            let (title, what) = (
                escape(&object.title()),
                escape(&(answer.verdict + &answer.detail)),
            );
            links += &format!("<li><a href=\"#object-{index}\">{title}</a> is {what}</li>");
        }
    }
    if !links.is_empty() {
        out += &format!("<ul>{links}</ul>");
    }
    for finding in trace.objects.iter().flat_map(|object| &object.findings) {
        out += &element(
            "pre",
            "warning",
            &escape(&format!("{}\nnext: {}", finding.message, finding.next)),
        );
    }
    for session in &trace.sessions {
        out += &element("pre", "warning", &escape(&session.sentence()));
    }
    out
}

fn of_object(index: usize, object: &ObjectTrace, is_one_of_several: bool) -> String {
    let answer = object.answer();
    let title = escape(&format!("{} {}", object.operation, object.title()));
    let verdict = element(
        "span",
        &format!("badge {}", answer.tone.class()),
        &answer.verdict,
    );
    let mut out = element(
        "div",
        "title",
        &format!("<h2 id=\"object-{index}\">{title}</h2>{verdict}"),
    );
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
    let steps = element("div", "steps", &of_steps(&object.steps));
    if is_one_of_several && is_uneventful(object) {
        out += &folded("Its steps, of which none did anything of note", &steps);
    } else {
        out += &steps;
    }
    if !object.live_differences.is_empty() {
        let differences = object.live_differences.iter().map(|difference| {
            let ValueChange {
                path,
                before,
                after,
                ..
            } = &difference.change;
            diff(
                &format!("{path}, by {}", difference.author()),
                before,
                after,
            )
        });
        let count = counted(object.live_differences.len(), "field");
        out += &folded(
            &format!("The live object differs from the file in {count}"),
            &differences.collect::<String>(),
        );
    }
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
    if is_large(&step.changes) && step.webhook.is_some() {
        asides.push(summary(&step.changes));
    } else if !step.changes.is_empty() {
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
    if let (Some(took_ms), Some(time)) = (step.took_ms, step.shown_time()) {
        let (left, width) = bar(step.start_ms, took_ms, total_ms);
        // The page's policy allows no style attribute.
        let rect = format!("<rect x=\"{left:.2}%\" width=\"{width:.2}%\" height=\"100%\"/>");
        row += &element("span", "number", &escape(&time));
        row += &element("svg", "bar", &rect);
    }
    let unchecked = if step.effect == Some(Effect::FailedOpen) {
        " unchecked"
    } else {
        ""
    };
    let class = format!("step {}{unchecked}", step.outcome);
    let evidence = evidence(step);
    if evidence.is_empty() {
        return element("div", &class, &element("div", "row", &row));
    }
    // The apiserver's defaults and a sidecar's patch are long, and would bury the steps after them.
    let is_long = step.step_type == StepType::BuiltIn || is_large(&step.changes);
    let is_routine = is_long && step.message.is_none() && step.warnings.is_empty();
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
    let [old, new] = [before, after].map(|value| format!("{value:#}"));
    let (start, end) = common_ends(&old, &new);
    let is_long_edit = !before.is_null() && !after.is_null() && start + end >= SHORTEST_MARKED;
    let side = |tag: &str, value: &Value, text: &str| {
        let markup = match value {
            Value::Null => return String::new(),
            _ if is_long_edit => {
                let parts = [
                    &text[..start],
                    &text[start..text.len() - end],
                    &text[text.len() - end..],
                ];
                let [same, changed, rest] = parts.map(escape);
                format!("{same}<mark>{changed}</mark>{rest}")
            }
            _ => escape(text),
        };
        format!("<{tag}>{markup}</{tag}>")
    };
    let parts = [
        escape(heading),
        side("del", before, &old),
        side("ins", after, &new),
    ];
    element("div", "change mono", &parts.concat())
}

/// How many bytes two texts share at their start, and of the rest, at their end.
fn common_ends(one: &str, other: &str) -> (usize, usize) {
    fn shared(pairs: impl Iterator<Item = (char, char)>) -> usize {
        pairs
            .take_while(|(a, b)| a == b)
            .map(|(a, _)| a.len_utf8())
            .sum()
    }
    let start = shared(one.chars().zip(other.chars()));
    (
        start,
        shared(one[start..].chars().rev().zip(other[start..].chars().rev())),
    )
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
    fn what_changed_within_a_long_value_is_marked() {
        let image = |tag| Value::from(format!("registry.example/shop/web:{tag}@é"));
        let markup = diff("", &image("1<"), &image("2"));
        assert!(
            markup.contains("web:<mark>1&lt;</mark>@é") && markup.contains("web:<mark>2</mark>@é")
        );
        assert!(!diff("", &"a".into(), &"b".into()).contains("<mark>"));
    }

    #[test]
    fn a_bar_is_visible_and_stays_on_its_track() {
        assert_eq!(bar(10.0, 20.0, 40.0), (25.0, 50.0));
        assert_eq!(bar(40.0, 0.0, 40.0), (100.0 - THINNEST_BAR, THINNEST_BAR));
        assert_eq!(bar(0.0, 0.0, 0.0), (0.0, THINNEST_BAR));
    }
}
