//! A replay's result as text.

use super::result::{AnswerSummary, ChangedCall, ReplayResult};
use crate::output::Style;
use crate::output::changes::DiffLine;
use crate::util::text::{counted, printable};

/// A paragraph for each changed call, and a line that sums them up.
pub fn render(result: &ReplayResult, style: Style) -> String {
    let mut text = String::new();
    for changed in &result.changed {
        text += &changed_call(changed, style);
    }
    let changed = result.changed.len() + result.changed_unlisted;
    // The capture's latency was at another rate and over another path, so it is not compared.
    text + &format!("{changed} of {} changed.\n", counted(result.calls, "call"))
}

/// What the result leaves out, for stderr.
pub fn warnings(result: &ReplayResult) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(why) = &result.stopped
        && !result.lost_target
    {
        warnings.push(format!("stopped early: {why}"));
    }
    if result.skipped > 0 {
        let calls = counted(result.skipped, "call");
        warnings.push(format!("skipped {calls} to other webhooks"));
    }
    if result.changed_unlisted > 0 {
        let listed = result.changed.len();
        warnings.push(format!("only the first {listed} changed calls are listed"));
    }
    warnings.extend(result.not_checked.iter().map(ToString::to_string));
    warnings
}

fn changed_call(changed: &ChangedCall, style: Style) -> String {
    let mut text = format!(
        "call {}: {} ({:+.1} ms)\n  before: {}\n  after:  {}\n",
        changed.call,
        printable(&changed.object),
        changed.latency_change_ms,
        printable(&answer(&changed.before)),
        printable(&answer(&changed.after))
    );
    for listed in &changed.changes {
        let mut line = DiffLine::of(&listed.change);
        if let Some(name) = &listed.variable {
            line.text += &format!(" ({name})");
        }
        let sign = style.paint(line.colour, line.sign);
        text += &format!("  {sign}{}\n", printable(&line.text));
    }
    if changed.changes_unlisted > 0 {
        let changes = counted(changed.changes_unlisted, "change");
        text += &format!("  and {changes} not listed\n");
    }
    if changed.redaction_may_be_the_reason {
        text += "  this call was redacted, which may be the reason\n";
    }
    text + "\n"
}

/// The cause or the outcome, and then each text in quotes.
fn answer(answer: &AnswerSummary) -> String {
    let mut line = match answer.cause {
        Some(cause) => cause.as_str().to_owned(),
        None => answer.outcome.as_str().to_owned(),
    };
    for text in answer.message.iter().chain(&answer.warnings) {
        line += &format!(" {}", serde_json::json!(text));
    }
    line
}
