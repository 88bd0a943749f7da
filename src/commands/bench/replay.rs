//! Sending captured calls to another build, and listing those that it decides differently.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::destination::Destination;
use super::inputs::Template;
use super::load::{Schedule, drive};
use crate::admission::{Scanner, patched_object};
use crate::capture::{Answer, Call, Redactor};
use crate::record::summary::{Latency, Summary};
use crate::record::{Outcome, Record, table};
use crate::util::json::Fields;
use crate::util::units::millis;

const MOST_PATHS: usize = 20;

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
    /// Captured calls that were for another webhook.
    pub skipped: usize,
    pub stopped: Option<String>,
    pub latency_before_ms: Latency,
    pub latency_ms: Latency,
}

impl Destination {
    /// A live webhook gets only its own calls, as far as the capture tells them apart.
    pub fn own_calls<'a>(&self, captured: &'a [Call]) -> Vec<(usize, &'a Call)> {
        let is_own = |call: &Call| {
            let by_name = |name: &str| {
                call.webhook
                    .iter()
                    .flat_map(|names| names.split(','))
                    .any(|known| known == name)
            };
            self.webhook.as_ref().is_none_or(|webhook| {
                by_name(&webhook.name)
                    || call.path == self.path
                    || captured.iter().all(|other| other.path == call.path)
            })
        };
        captured
            .iter()
            .enumerate()
            .filter(|(_, call)| is_own(call))
            .collect()
    }
}

pub async fn replay(
    destination: &Destination,
    captured: &[Call],
    rate: f64,
    dry_run: bool,
    progress: &ProgressBar,
    interrupted: &CancellationToken,
) -> Result<Replayed> {
    let calls = destination.own_calls(captured);
    if calls.is_empty() {
        bail!(
            "the capture holds no call for {}; check the file, or give a URL",
            destination.name
        );
    }
    // A URL with no path of its own takes each call's.
    let keeps_paths = destination.webhook.is_none() && destination.path == "/";
    let mut callers = BTreeMap::new();
    for (_, call) in &calls {
        let path = if keeps_paths {
            &call.path
        } else {
            &destination.path
        };
        let caller = callers.entry((&call.path, call.webhook_type));
        caller.or_insert_with(|| destination.caller(path, call.webhook_type));
    }
    let templates: Vec<Template> = calls
        .iter()
        .map(|(_, call)| Template::new(call.request.clone(), dry_run))
        .collect::<Result<_>>()?;
    let send = async |index: u64| {
        let (call, (body, uid)) = (calls[index as usize].1, templates[index as usize].fresh());
        (
            callers[&(&call.path, call.webhook_type)].call(body).await,
            uid,
        )
    };

    if let Some(caller) = callers.values().next() {
        caller.warm_up().await;
    }
    progress.set_length(calls.len() as u64);
    let (mut changed, mut before, mut after) = (Vec::new(), Summary::default(), Summary::default());
    let schedule = Schedule {
        rate,
        calls: calls.len() as u64,
        max_lag: destination.timeout * 10,
    };
    let tally = drive(
        &schedule,
        destination.webhook.is_some(),
        interrupted,
        send,
        |index, latency, (mut verdict, uid): (crate::admission::Verdict, String)| {
            let (place, call) = calls[index as usize];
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
            let answer = Answer::of(verdict, &mut Redactor::new(&[], &call.request, b""));
            changed.extend(compare(place + 1, call, &answer, millis(latency)));
            answer.outcome == Outcome::Failed && call.answer.outcome != Outcome::Failed
        },
    )
    .await;
    changed.sort_by_key(|changed: &Changed| changed.call);
    Ok(Replayed {
        calls: after.calls,
        changed,
        skipped: captured.len() - calls.len(),
        stopped: tally.stopped,
        latency_before_ms: before.latency(),
        latency_ms: after.latency(),
    })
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

fn compare(place: usize, call: &Call, after: &Answer, latency_ms: f64) -> Option<Changed> {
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
    let same_verdict = (is_admitted(before) && is_admitted(after))
        || (before.outcome, before.cause) == (after.outcome, after.cause);
    let aspects = [
        ("verdict", !same_verdict),
        ("message", shown(before) != shown(after)),
        ("object", !paths.is_empty()),
    ];
    let what: Vec<_> = aspects
        .into_iter()
        .filter_map(|(aspect, differs)| differs.then_some(aspect))
        .collect();
    let brief = |answer: &Answer| json!({"outcome": answer.outcome, "cause": answer.cause, "message": shown(answer).0, "warnings": answer.warnings});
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
        paths,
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
