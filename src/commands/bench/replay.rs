//! Sending captured calls to another build, and listing those that it decides differently.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::captured::Captured;
use super::destination::Destination;
use super::inputs::Template;
use super::load::{Schedule, drive};
use crate::admission::{Scanner, Verdict, gate_for, patched_object};
use crate::capture::{Answer, Call, Redactor};
use crate::record::gate::Reason;
use crate::record::summary::{Latency, Summary};
use crate::record::{Gate, Outcome, Record, TextPolicy, table};
use crate::util::json::Fields;
use crate::util::units::millis;

const MOST_PATHS: usize = 20;
const MOST_LISTED: usize = 10_000;
/// Each keeps connections open.
const MOST_CALLERS: usize = 256;

#[derive(Serialize)]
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
    pub latency_change_ms: f64,
    pub redaction_may_be_the_reason: bool,
}

#[derive(Default, Serialize)]
pub struct Replayed {
    pub calls: u64,
    pub changed: Vec<Changed>,
    /// Changed calls that the list has no room for.
    pub changed_unlisted: usize,
    /// Captured calls that were for another webhook.
    pub skipped: usize,
    pub stopped: Option<String>,
    pub latency_before_ms: Latency,
    pub latency_ms: Latency,
}

impl Replayed {
    fn add_changed(&mut self, changed: Changed) {
        if self.changed.len() < MOST_LISTED {
            self.changed.push(changed);
        } else {
            self.changed_unlisted += 1;
        }
    }
}

pub async fn replay(
    destination: &Destination,
    captured: &Captured,
    rate: f64,
    dry_run: bool,
    progress: &ProgressBar,
    interrupted: &CancellationToken,
) -> Result<Replayed> {
    let calls = captured.places_for(destination);
    if calls.is_empty() {
        bail!(
            "the capture holds no call for {}; check the file, or give a URL",
            destination.name
        );
    }
    // A URL with no path of its own takes each call's.
    let keeps_paths = destination.webhook.is_none() && destination.path == "/";
    let callers = RefCell::new(BTreeMap::new());
    let caller_for = |call: &Call| {
        let path = if keeps_paths {
            &call.path
        } else {
            &destination.path
        };
        let mut callers = callers.borrow_mut();
        if callers.len() > MOST_CALLERS {
            callers.clear();
        }
        let caller = callers.entry((path.clone(), call.webhook_type));
        let new = || {
            // Answers are compared with their text, and pass the user's gate when they are listed.
            let caller = destination.caller(path, call.webhook_type);
            Rc::new(caller.with_text_policy(TextPolicy::Keep))
        };
        Rc::clone(caller.or_insert_with(new))
    };
    let send = async |index: u64| -> Result<_> {
        let call = captured.call(calls[index as usize])?;
        let caller = caller_for(&call);
        let (body, uid) = Template::new(call.request, dry_run)?.fresh();
        // Reading the capture is no part of the webhook's latency.
        let start = Instant::now();
        let verdict = caller.call(body).await;
        Ok((verdict, uid, start.elapsed()))
    };

    let first_caller = caller_for(&captured.call(calls[0])?);
    first_caller.warm_up().await;
    progress.set_length(calls.len() as u64);
    let mut replayed = Replayed::default();
    let (mut before, mut after) = (Summary::default(), Summary::default());
    let schedule = Schedule {
        rate,
        calls: calls.len() as u64,
        max_lag: destination.timeout * 10,
        largest_body: captured.largest,
    };
    let (stop, mut unreadable) = (interrupted.child_token(), None);
    let tally = drive(
        &schedule,
        destination.webhook.is_some(),
        &stop,
        send,
        |index, _, sent: Result<(Verdict, String, std::time::Duration)>| {
            let place = calls[index as usize];
            let with_call = sent.and_then(|sent| Ok((sent, captured.call(place)?)));
            let ((mut verdict, uid, latency), call) = match with_call {
                Ok(both) => both,
                Err(error) => {
                    unreadable = Some(error);
                    stop.cancel();
                    return false;
                }
            };
            before.add_call(call.answer.outcome, call.answer.cause, call.latency_ms);
            after.add_call(verdict.outcome, verdict.cause, millis(latency));
            progress.inc(1);
            for text in verdict
                .response
                .message
                .iter_mut()
                .chain(&mut verdict.response.warnings)
                .chain(&mut verdict.changes)
            {
                *text = text.replace(&uid, call.request.text("/request/uid"));
            }
            let review = call.request.to_string();
            let answer = as_captured(verdict, &call, review.as_bytes());
            let gate = gate_for(review.as_bytes(), destination.text_policy);
            if let Some(changed) = compare(place + 1, &call, &answer, millis(latency), gate) {
                replayed.add_changed(changed);
            }
            answer.outcome == Outcome::Failed && call.answer.outcome != Outcome::Failed
        },
    )
    .await;
    if let Some(error) = unreadable {
        return Err(error);
    }
    replayed.changed.sort_by_key(|changed| changed.call);
    Ok(Replayed {
        calls: after.calls,
        skipped: captured.count() - calls.len(),
        stopped: tally.stopped,
        latency_before_ms: before.latency(),
        latency_ms: after.latency(),
        ..replayed
    })
}

/// The new answer with as much taken out as the captured one has, so that like is compared with like.
fn as_captured(verdict: Verdict, call: &Call, review: &[u8]) -> Answer {
    let mut redactor = Redactor::new(&[], &Scanner::read(review));
    // Earlier releases kept more of a patch to credentials.
    redactor.changes(&call.answer.changes.to_string(), call.answer.outcome);
    let kept_more = redactor.changed;
    let mut redactor = Redactor::new(&[], &Scanner::read(review));
    if kept_more {
        redactor = redactor.for_comparing();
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

fn compare(
    place: usize,
    call: &Call,
    after: &Answer,
    latency_ms: f64,
    gate: Gate<'_>,
) -> Option<Changed> {
    let before = &call.answer;
    let is_admitted = |answer: &Answer| {
        matches!(
            answer.outcome,
            Outcome::Allowed | Outcome::Patched | Outcome::Converted
        )
    };
    let mut paths = Vec::new();
    if is_admitted(before) && is_admitted(after) {
        differences(
            &result_of(call, before),
            &result_of(call, after),
            "",
            &mut paths,
        );
    }
    // The user sees a message only when the request is refused.
    let shown = |answer: &Answer| {
        (
            answer
                .message
                .as_ref()
                .filter(|_| !is_admitted(answer))
                .map(|text| text.replace("[redacted]", "REDACTED")),
            answer.warnings.clone(),
        )
    };
    // The size of withheld text changes with the values that it quotes, so only its presence counts.
    let same_text = match (shown(before), shown(after)) {
        (old, new) if before.is_withheld() => {
            (old.0.is_some(), old.1.len()) == (new.0.is_some(), new.1.len())
        }
        (old, new) => old == new,
    };
    let same_verdict = (is_admitted(before) && is_admitted(after))
        || (before.outcome, before.cause) == (after.outcome, after.cause);
    let aspects = [
        ("verdict", !same_verdict),
        ("message", !same_text),
        ("object", !paths.is_empty()),
    ];
    let what: Vec<_> = aspects
        .into_iter()
        .filter_map(|(aspect, differs)| differs.then_some(aspect))
        .collect();
    let brief = |answer: &Answer| {
        let (message, warnings) = shown(&answer.clone().behind(gate));
        json!({"outcome": answer.outcome, "cause": answer.cause, "message": message, "warnings": warnings})
    };
    (!what.is_empty()).then(|| Changed {
        call: place,
        uid: call.request.text("/request/uid").into(),
        object: table::subject(&Record {
            request: Scanner::read(call.request.to_string().as_bytes()).request,
            ..Record::default()
        }),
        what,
        before: brief(before),
        after: brief(after),
        paths: paths.iter().map(|path| gate.pointer(path)).collect(),
        latency_change_ms: latency_ms - call.latency_ms,
        redaction_may_be_the_reason: call.redacted
            || before.changes.to_string().contains("REDACTED"),
    })
}

fn differences(a: &Value, b: &Value, at: &str, paths: &mut Vec<String>) {
    match (a, b) {
        _ if a == b || paths.len() >= MOST_PATHS => {}
        (Value::Object(first), Value::Object(second)) => {
            for key in first
                .keys()
                .chain(second.keys().filter(|key| !first.contains_key(*key)))
            {
                differences(
                    &a[key],
                    &b[key],
                    &format!("{at}/{}", key.replace('~', "~0").replace('/', "~1")),
                    paths,
                );
            }
        }
        (Value::Array(first), Value::Array(second)) => (0..first.len().max(second.len()))
            .for_each(|index| differences(&a[index], &b[index], &format!("{at}/{index}"), paths)),
        _ => paths.push(at.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_calls_past_ten_thousand_are_counted_and_not_listed() {
        let mut replayed = Replayed::default();
        for call in 1..=10_003 {
            replayed.add_changed(Changed {
                call,
                uid: String::new(),
                object: String::new(),
                what: vec!["verdict"],
                before: Value::Null,
                after: Value::Null,
                paths: Vec::new(),
                latency_change_ms: 0.0,
                redaction_may_be_the_reason: false,
            });
        }
        assert_eq!(
            (replayed.changed.len(), replayed.changed_unlisted),
            (10_000, 3)
        );
    }
}
