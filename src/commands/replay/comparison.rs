//! Comparing a captured answer with the one that a replay got.

use std::collections::BTreeSet;

use serde_json::Value;

use super::connection::is_undelivered;
use super::object_diff::{ObjectDiff, ValueComparer};
use super::redaction_effects::{explains_change, explains_text};
use super::result::{AnswerPart, AnswerSummary, ChangedCall, ObjectChange};
use crate::admission::{ReviewSummary, Verdict, patched_object};
use crate::capture::{
    CapturedAnswer, CapturedCall, Checksummer, EnvValues, REDACTED, Redactor, may_stand_for,
};
use crate::output::records::describe_request;
use crate::record::{Outcome, Record};
use crate::redact::{SHORTEST_WORD, TextFilter, WITHHELD, WithholdReason};
use crate::util::json::Fields;
use crate::util::json_diff::ValueChange;
use crate::util::json_pointer::{JsonPointer, PointerPattern};

/// The most changes that are listed for one call.
const MAX_CHANGES: usize = 100;

/// A captured call, with the answer that it got in the replay.
pub struct ReplayedCall<'a> {
    /// The call's position in the capture, from 1.
    pub number: usize,
    pub captured: &'a CapturedCall,
    pub review: &'a ReviewSummary,
    /// The new answer, from `as_captured`.
    pub answer: &'a CapturedAnswer,
    pub checksummer: Option<&'a Checksummer>,
    pub latency_ms: f64,
}

/// What comparing the two answers to one call showed.
pub struct AnswerComparison {
    pub changed: Option<ChangedCall>,
    /// Whether redaction kept something from being compared.
    pub has_uncompared: bool,
    /// Whether the missing key did.
    pub needs_key: bool,
}

/// The new answer with as much taken out as the captured one has, so that like is compared with
/// like.
pub fn as_captured(
    verdict: Verdict,
    call: &CapturedCall,
    body: &[u8],
    review: &ReviewSummary,
    checksummer: Option<Checksummer>,
) -> CapturedAnswer {
    let rule_changes = call.rule_changes();
    let mut redactor = Redactor::with_rule(rule_changes.rule_for(review), checksummer);
    // The request's placeholders then go from the answer just as the real values did.
    if call.free_text_redacted {
        redactor.read_values(body);
    }
    let answer: CapturedAnswer = CapturedAnswer::of(verdict, &mut redactor);
    if call.answer.is_withheld() {
        answer.filtered(TextFilter::Closed(WithholdReason::Credentials))
    } else {
        answer
    }
}

/// Whether the webhook set an `env` value of which the capture has no checksum.
pub fn sets_env_without_checksum(call: &CapturedCall) -> bool {
    if call.env_values != EnvValues::Redacted {
        return false;
    }
    let patch = call.answer.changes.to_string();
    patch.contains(REDACTED) && (patch.contains("/env") || patch.contains("\"env\""))
}

/// Compares the answers in full, and describes what changed as far as `filter` shows it.
pub fn compare(
    call: &ReplayedCall<'_>,
    filter: TextFilter<'_>,
    ignored: &[PointerPattern],
) -> AnswerComparison {
    let captured = call.captured;
    let (before, after) = (&captured.answer, call.answer);
    let both_admit = is_admitted(before) && is_admitted(after);
    let mut new_object = Value::Null;
    let mut diff = ObjectDiff::default();
    if both_admit {
        new_object = resulting_object(captured, after);
        let comparer = ValueComparer {
            ignored,
            checksummer: call.checksummer,
        };
        diff = comparer.diff(&resulting_object(captured, before), &new_object);
    }
    let is_same_text = has_same_text(before, after);
    let needs_key =
        diff.has_uncompared && matches!(call.checksummer, Some(Checksummer::KeyMissing));
    let has_uncompared = (diff.has_uncompared && !needs_key) || is_same_text.is_none();

    let mut what = Vec::new();
    if !both_admit && (before.outcome, before.cause) != (after.outcome, after.cause) {
        what.push(AnswerPart::Verdict);
    }
    if is_same_text == Some(false) {
        what.push(AnswerPart::Message);
    }
    if !diff.changes.is_empty() {
        what.push(AnswerPart::Object);
    }
    if what.is_empty() {
        return AnswerComparison {
            changed: None,
            has_uncompared,
            needs_key,
        };
    }

    let redaction_may_be_the_reason = may_come_from_redaction(call, &what, &diff.changes);
    let changes_unlisted = diff.changes.len().saturating_sub(MAX_CHANGES);
    let changes = diff.changes.into_iter().take(MAX_CHANGES);
    let paths = diff.paths.iter();
    let changed = ChangedCall {
        call: call.number,
        uid: captured.request.text("/request/uid").into(),
        object: describe_request(&Record {
            request: call.review.request.clone(),
            ..Record::default()
        }),
        what,
        before: summary(&before.clone().filtered(filter)),
        after: summary(&after.clone().filtered(filter)),
        paths: paths.map(|path| filter.pointer(path.as_str())).collect(),
        changes: changes
            .map(|change| filtered_change(change, &new_object, filter))
            .collect(),
        changes_unlisted,
        latency_change_ms: call.latency_ms - captured.latency_ms,
        redaction_may_be_the_reason,
    };
    AnswerComparison {
        changed: Some(changed),
        has_uncompared,
        needs_key,
    }
}

fn may_come_from_redaction(
    call: &ReplayedCall<'_>,
    what: &[AnswerPart],
    changes: &[ValueChange],
) -> bool {
    let captured = call.captured;
    if changes
        .iter()
        .any(|change| explains_change(change, captured.redacted))
    {
        return true;
    }
    if !captured.redacted || captured.answer.cause.is_some_and(is_undelivered) {
        return false;
    }
    // Any value may decide a verdict, and of credentials next to nothing is left.
    if what.contains(&AnswerPart::Verdict) || call.review.reason_to_withhold().is_some() {
        return true;
    }
    what.contains(&AnswerPart::Message)
        && explains_text(
            &unshared_texts(&captured.answer, call.answer),
            &captured.request,
        )
}

/// The object that an answer leaves. Two patches are the same if they leave the same object.
fn resulting_object(call: &CapturedCall, answer: &CapturedAnswer) -> Value {
    let object = call.request.at("/request/object");
    match answer.outcome {
        Outcome::Patched => {
            patched_object(object, &answer.changes).unwrap_or_else(|| answer.changes.clone())
        }
        Outcome::Converted => answer.changes.clone(),
        _ => object.clone(),
    }
}

fn is_admitted(answer: &CapturedAnswer) -> bool {
    matches!(
        answer.outcome,
        Outcome::Allowed | Outcome::Patched | Outcome::Converted
    )
}

fn summary(answer: &CapturedAnswer) -> AnswerSummary {
    // The user sees a message only when the request is refused.
    let message = if is_admitted(answer) {
        None
    } else {
        answer.message.clone()
    };
    AnswerSummary {
        outcome: answer.outcome,
        cause: answer.cause,
        message,
        warnings: answer.warnings.clone(),
    }
}

/// Whether the user would see the same message and warnings. `None` if they differ only in words
/// that the capture hid.
fn has_same_text(before: &CapturedAnswer, after: &CapturedAnswer) -> Option<bool> {
    let (old, new) = (summary(before), summary(after));
    if old.message.is_some() != new.message.is_some() || old.warnings.len() != new.warnings.len() {
        return Some(false);
    }
    // The size of withheld text changes with the values that it quotes, so only its presence
    // counts.
    if before.is_withheld() || (old.message == new.message && old.warnings == new.warnings) {
        return Some(true);
    }
    let old_texts = old.message.iter().chain(&old.warnings);
    let mut pairs = old_texts.zip(new.message.iter().chain(&new.warnings));
    // A value that is no secret, such as one that equals a name, is quoted by the captured answer
    // where the new one quotes its placeholder.
    let may_be_same = |(old, new): (&String, &String)| {
        may_stand_for(old, new, SHORTEST_WORD) || may_stand_for(new, old, 1)
    };
    if pairs.all(may_be_same) {
        None
    } else {
        Some(false)
    }
}

/// The messages and warnings that only one of the answers has, a line each.
fn unshared_texts(before: &CapturedAnswer, after: &CapturedAnswer) -> String {
    let [old, new] = [before, after].map(|answer| {
        let summary = summary(answer);
        let texts = summary.message.into_iter().chain(summary.warnings);
        texts.collect::<BTreeSet<_>>()
    });
    let unshared: Vec<_> = old.symmetric_difference(&new).cloned().collect();
    unshared.join("\n")
}

/// A change as far as the filter shows it. `object` is the one that the new answer leaves.
fn filtered_change(
    mut change: ValueChange,
    object: &Value,
    filter: TextFilter<'_>,
) -> ObjectChange {
    let mut variable = variable_name(&change.path, object);
    if matches!(filter, TextFilter::Closed(_)) {
        variable = None;
        for value in [&mut change.before, &mut change.after] {
            if !value.is_null() {
                *value = WITHHELD.into();
            }
        }
    }
    let path = filter.pointer(change.path.as_str());
    change.path = path
        .parse()
        .unwrap_or_else(|_| JsonPointer::from_keys([WITHHELD]));
    ObjectChange { change, variable }
}

/// The name of the environment variable whose value is at this path, if one is.
fn variable_name(path: &JsonPointer, object: &Value) -> Option<String> {
    if !matches!(&path.keys()[..], [.., env, _, field] if env == "env" && field == "value") {
        return None;
    }
    let (variable, _) = path.split_last()?;
    object.at(&variable)["name"].as_str().map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_counts_as_the_user_would_see_it() {
        for (outcome, captured, replayed, is_same) in [
            (Outcome::Allowed, "fine", "good", Some(true)),
            (Outcome::Denied, "no team", "no owner", Some(false)),
            (
                Outcome::Denied,
                "REDACTED is locked",
                "checkout is locked",
                None,
            ),
            (
                Outcome::Denied,
                "[withheld: 7 bytes]",
                "[withheld: 9 bytes]",
                Some(true),
            ),
        ] {
            let [before, after] = [captured, replayed].map(|message| CapturedAnswer {
                outcome,
                message: Some(message.into()),
                ..CapturedAnswer::default()
            });
            assert_eq!(has_same_text(&before, &after), is_same, "{captured}");
        }
    }
}
