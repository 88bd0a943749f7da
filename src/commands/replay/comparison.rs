//! Comparing a captured answer with the one that a replay got.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};

use super::differences::Differences;
use super::reach::is_undelivered;
use super::suspicion::{explains_change, explains_text};
use crate::admission::{Scanner, Verdict, patched_object};
use crate::capture::{
    Answer, Call, EnvValues, FieldPath, PLACEHOLDER, Redactor, is_env_value, may_stand_for,
};
use crate::record::gate::{Reason, WITHHELD};
use crate::record::{Gate, Outcome, Record, table};
use crate::util::json::Fields;
use crate::util::json_diff::{Change, steps};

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
    pub has_unseen: bool,
}

/// The new answer with as much taken out as the captured one has, so that like is compared with like.
pub fn as_captured(verdict: Verdict, call: &Call, review: &[u8]) -> Answer {
    let named: Vec<_> = call
        .redact
        .iter()
        .filter_map(|path| path.parse::<FieldPath>().ok())
        .collect();
    let review = Scanner::read(review);
    let mut redactor = Redactor::new(&named, &review).with_env(call.env_values);
    if call.env_values == EnvValues::Redacted {
        // Earlier releases kept more of a patch to credentials.
        let mut strict = Redactor::new(&[], &review);
        strict.changes(&call.answer.changes.to_string(), call.answer.outcome);
        if strict.changed {
            redactor = redactor.for_comparing();
        }
    }
    let answer: Answer = Answer::of(verdict, &mut redactor);
    if call.answer.is_withheld() {
        answer.behind(Gate::Closed(Reason::Credentials))
    } else {
        answer
    }
}

/// Two patches are the same if they leave the same object.
fn result_of(call: &Call, answer: &Answer) -> Value {
    let object = call.request.at("/request/object");
    match answer.outcome {
        Outcome::Patched => {
            patched_object(object, &answer.changes).unwrap_or(answer.changes.clone())
        }
        Outcome::Converted => answer.changes.clone(),
        _ => object.clone(),
    }
}

fn is_admitted(answer: &Answer) -> bool {
    matches!(
        answer.outcome,
        Outcome::Allowed | Outcome::Patched | Outcome::Converted
    )
}

/// The user sees a message only when the request is refused.
fn shown(answer: &Answer) -> (Option<String>, Vec<String>) {
    let message = answer.message.as_ref().filter(|_| !is_admitted(answer));
    (
        message.map(|text| text.replace("[redacted]", PLACEHOLDER)),
        answer.warnings.clone(),
    )
}

/// `None` if they differ only in words that the capture hid.
fn has_same_text(before: &Answer, after: &Answer) -> Option<bool> {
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
fn unshared_texts(before: &Answer, after: &Answer) -> String {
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
pub fn sets_env_without_checksum(call: &Call) -> bool {
    call.env_values == EnvValues::Redacted && {
        let patch = call.answer.changes.to_string();
        patch.contains(PLACEHOLDER) && (patch.contains("/env") || patch.contains("\"env\""))
    }
}

fn listed(mut change: Change, result: &Value, gate: Gate<'_>) -> Listed {
    let entry = change
        .path
        .strip_suffix("/value")
        .filter(|_| is_env_value(&steps(&change.path)));
    let mut variable = entry.and_then(|entry| result.at(entry)["name"].as_str().map(String::from));
    if matches!(gate, Gate::Closed(_)) {
        variable = None;
        for value in [&mut change.before, &mut change.after] {
            if !value.is_null() {
                *value = WITHHELD.into();
            }
        }
    }
    change.path = gate.pointer(&change.path);
    Listed { change, variable }
}

pub fn compare(
    place: usize,
    call: &Call,
    after: &Answer,
    latency_ms: f64,
    gate: Gate<'_>,
    ignored: &[FieldPath],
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
    let Differences {
        paths,
        changes,
        has_unseen,
    } = Differences::between(&old, &new, ignored);

    let same_verdict = both_admit || (before.outcome, before.cause) == (after.outcome, after.cause);
    let same_text = has_same_text(before, after);
    let has_unseen = has_unseen || same_text.is_none();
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
            has_unseen,
        };
    }

    let review = Scanner::read(call.request.to_string().as_bytes());
    // Any value may decide a verdict, and of credentials next to nothing is left.
    let may_hang_on_any_value = !same_verdict || review.reason_to_withhold().is_some();
    let is_request_suspect = call.redacted
        && !before.cause.is_some_and(is_undelivered)
        && (may_hang_on_any_value
            || (!same_text && explains_text(&unshared_texts(before, after), &call.request)));
    let is_object_suspect = changes
        .iter()
        .any(|change| explains_change(change, call.redacted));
    let brief = |answer: &Answer| {
        let (message, warnings) = shown(&answer.clone().behind(gate));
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
        paths: paths.iter().map(|path| gate.pointer(path)).collect(),
        changes: changes.map(|change| listed(change, &new, gate)).collect(),
        changes_unlisted,
        latency_change_ms: latency_ms - call.latency_ms,
        redaction_may_be_the_reason: is_request_suspect || is_object_suspect,
    };
    Compared {
        changed: Some(changed),
        has_unseen,
    }
}
