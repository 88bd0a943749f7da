//! Comparing a captured answer with the one that a replay got.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};

use super::object_diff::ObjectDiff;
use super::connection::is_undelivered;
use super::redaction_effects::{explains_change, explains_text};
use crate::admission::{ReviewScanner, Verdict, patched_object};
use crate::capture::{CapturedAnswer, CapturedCall, EnvValues, REDACTED, Redactor, may_stand_for};
use crate::record::{Outcome, Record, table};
use crate::redact::{TextFilter, WITHHELD, WithholdReason};
use crate::util::json::Fields;
use crate::util::json_diff::Change;
use crate::util::json_pointer::{JsonPointer, PointerPattern};

const MOST_CHANGES: usize = 100;

#[derive(Default, Serialize)]
pub struct Changed {
    /// The call's place in the capture, from 1.
    pub call: usize,
    pub uid: String,
    pub object: String,
    /// Any of `verdict`, `message` and `object`.
    pub what: Vec<&'static str>,
    pub before: Value,
    pub after: Value,
    /// Where the patched or converted objects differ.
    pub paths: Vec<String>,
    /// From the object that the first answer leaves to the one that the second does.
    pub changes: Vec<Listed>,
    pub changes_unlisted: usize,
    pub latency_change_ms: f64,
    pub redaction_may_be_the_reason: bool,
}

#[derive(Serialize)]
pub struct Listed {
    #[serde(flatten)]
    pub change: Change,
    /// The name that goes with an `env` value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variable: Option<String>,
}

pub struct Compared {
    pub changed: Option<Changed>,
    /// Redaction kept something from being compared.
    pub has_uncompared: bool,
}

/// The new answer with as much taken out as the captured one has, so that like is compared with like.
pub fn as_captured(verdict: Verdict, call: &CapturedCall, review: &[u8]) -> CapturedAnswer {
    let named: Vec<_> = call
        .redact
        .iter()
        .filter_map(|path| path.parse::<PointerPattern>().ok())
        .collect();
    let review = ReviewScanner::read(review);
    let mut redactor = Redactor::with_options(&review, &named, call.env_values);
    let answer: CapturedAnswer = CapturedAnswer::of(verdict, &mut redactor);
    if call.answer.is_withheld() {
        answer.filtered(TextFilter::Closed(WithholdReason::Credentials))
    } else {
        answer
    }
}

/// Two patches are the same if they leave the same object.
fn result_of(call: &CapturedCall, answer: &CapturedAnswer) -> Value {
    let object = call.request.at("/request/object");
    match answer.outcome {
        Outcome::Patched => {
            patched_object(object, &answer.changes).unwrap_or(answer.changes.clone())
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

/// The user sees a message only when the request is refused.
fn shown(answer: &CapturedAnswer) -> (Option<String>, Vec<String>) {
    let message = answer.message.as_ref().filter(|_| !is_admitted(answer));
    (message.cloned(), answer.warnings.clone())
}

/// `None` if they differ only in words that the capture hid.
fn has_same_text(before: &CapturedAnswer, after: &CapturedAnswer) -> Option<bool> {
    let (old, new) = (shown(before), shown(after));
    let has_as_many = (old.0.is_some(), old.1.len()) == (new.0.is_some(), new.1.len());
    // The size of withheld text changes with the values that it quotes, so only its presence counts.
    if !has_as_many || before.is_withheld() || old == new {
        return Some(has_as_many);
    }
    let mut pairs = (old.0.iter().chain(&old.1)).zip(new.0.iter().chain(&new.1));
    let may_be_same = pairs.all(|(old, new)| may_stand_for(old, new));
    (!may_be_same).then_some(false)
}

/// The messages and warnings that only one of them has.
fn unshared_texts(before: &CapturedAnswer, after: &CapturedAnswer) -> String {
    let [old, new] = [before, after].map(|answer| {
        let (message, warnings) = shown(answer);
        message.into_iter().chain(warnings).collect::<BTreeSet<_>>()
    });
    old.symmetric_difference(&new)
        .cloned()
        .collect::<Vec<_>>()
        .join("\n")
}

/// Version 1 has the same placeholder for every `env` value.
pub fn sets_env_without_checksum(call: &CapturedCall) -> bool {
    call.env_values == EnvValues::Redacted && {
        let patch = call.answer.changes.to_string();
        patch.contains(REDACTED) && (patch.contains("/env") || patch.contains("\"env\""))
    }
}

/// The path as far as the filter shows it.
fn shown_path(path: &JsonPointer, filter: TextFilter<'_>) -> JsonPointer {
    let shown = filter.pointer(path.as_str());
    shown
        .parse()
        .unwrap_or_else(|_| JsonPointer::from_keys([WITHHELD]))
}

fn listed(mut change: Change, result: &Value, filter: TextFilter<'_>) -> Listed {
    let mut variable = None;
    if let [.., env, _, field] = &change.path.keys()[..]
        && env == "env"
        && field == "value"
        && let Some((entry, _)) = change.path.split_last()
    {
        variable = result.at(&entry)["name"].as_str().map(String::from);
    }
    if matches!(filter, TextFilter::Closed(_)) {
        variable = None;
        for value in [&mut change.before, &mut change.after] {
            if !value.is_null() {
                *value = WITHHELD.into();
            }
        }
    }
    change.path = shown_path(&change.path, filter);
    Listed { change, variable }
}

pub fn compare(
    place: usize,
    call: &CapturedCall,
    after: &CapturedAnswer,
    latency_ms: f64,
    filter: TextFilter<'_>,
    ignored: &[PointerPattern],
) -> Compared {
    let before = &call.answer;
    let both_admit = is_admitted(before) && is_admitted(after);
    let [old, new] = [before, after].map(|answer| {
        if both_admit {
            result_of(call, answer)
        } else {
            Value::Null
        }
    });
    let ObjectDiff {
        paths,
        changes,
        has_uncompared,
    } = ObjectDiff::between(&old, &new, ignored);

    let same_verdict = both_admit || (before.outcome, before.cause) == (after.outcome, after.cause);
    let same_text = has_same_text(before, after);
    let has_uncompared = has_uncompared || same_text.is_none();
    let same_text = same_text != Some(false);
    let aspects = [
        ("verdict", !same_verdict),
        ("message", !same_text),
        ("object", !changes.is_empty()),
    ];
    let what: Vec<_> = aspects
        .into_iter()
        .filter_map(|(aspect, differs)| differs.then_some(aspect))
        .collect();
    if what.is_empty() {
        return Compared {
            changed: None,
            has_uncompared,
        };
    }

    let review = ReviewScanner::read(call.request.to_string().as_bytes());
    // Any value may decide a verdict, and of credentials next to nothing is left.
    let may_hang_on_any_value = !same_verdict || review.reason_to_withhold().is_some();
    let is_request_suspect = call.redacted
        && !before.cause.is_some_and(is_undelivered)
        && (may_hang_on_any_value
            || (!same_text && explains_text(&unshared_texts(before, after), &call.request)));
    let is_object_suspect = changes
        .iter()
        .any(|change| explains_change(change, call.redacted));
    let brief = |answer: &CapturedAnswer| {
        let (message, warnings) = shown(&answer.clone().filtered(filter));
        json!({"outcome": answer.outcome, "cause": answer.cause, "message": message, "warnings": warnings})
    };
    let changes_unlisted = changes.len().saturating_sub(MOST_CHANGES);
    let changes = changes.into_iter().take(MOST_CHANGES);
    let changed = Changed {
        call: place,
        uid: call.request.text("/request/uid").into(),
        object: table::subject(&Record {
            request: review.request,
            ..Record::default()
        }),
        what,
        before: brief(before),
        after: brief(after),
        paths: paths
            .iter()
            .map(|path| filter.pointer(path.as_str()))
            .collect(),
        changes: changes.map(|change| listed(change, &new, filter)).collect(),
        changes_unlisted,
        latency_change_ms: latency_ms - call.latency_ms,
        redaction_may_be_the_reason: is_request_suspect || is_object_suspect,
    };
    Compared {
        changed: Some(changed),
        has_uncompared,
    }
}
