//! Sending captured calls to another build, and listing those that it decides differently.

mod capture_index;
mod comparison;
mod object_diff;
mod connection;
mod redaction_effects;

pub use capture_index::Captured;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use crate::admission::{Verdict, text_filter_for};
use crate::capture::CapturedCall;
use crate::load::destination::Destination;
use crate::load::inputs::Template;
use crate::load::schedule::{Schedule, drive};
use crate::record::summary::{Latency, Summary};
use crate::record::{Outcome, TextPolicy};
use crate::util::json::{Fields, weight};
use crate::util::json_pointer::PointerPattern;
use crate::util::text::counted;
use crate::util::units::millis;
pub use comparison::Changed;
use comparison::{as_captured, compare, sets_env_without_checksum};

/// For the values of all listed changes.
const MOST_WEIGHT: usize = 32 << 20;
const MOST_LISTED: usize = 10_000;
/// Each keeps connections open.
const MOST_CALLERS: usize = 256;

#[derive(Serialize)]
pub struct NotChecked {
    pub what: String,
    pub reason: &'static str,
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
    pub not_checked: Vec<NotChecked>,
    /// The target went away, as `stopped` says.
    #[serde(skip)]
    pub lost_target: bool,
    #[serde(skip)]
    weight: usize,
}

impl Replayed {
    fn add_changed(&mut self, mut changed: Changed) {
        if self.changed.len() < MOST_LISTED {
            let found = changed.changes.len();
            changed.changes.retain(|listed| {
                let total =
                    self.weight + weight(&listed.change.before) + weight(&listed.change.after);
                let fits = total <= MOST_WEIGHT;
                if fits {
                    self.weight = total;
                }
                fits
            });
            changed.changes_unlisted += found - changed.changes.len();
            self.changed.push(changed);
        } else {
            self.changed_unlisted += 1;
        }
    }
}

/// The calls in which something could not be compared.
#[derive(Default)]
struct Unseen {
    without_checksums: usize,
    mixed_with_input: usize,
    sent_to_another_path: usize,
}

impl Unseen {
    fn notes(&self) -> Vec<NotChecked> {
        let all = [
            (
                self.without_checksums,
                "`env` values that the webhook sets",
                "a change in them cannot be seen in a capture of version 1; capture again with this release",
            ),
            (
                self.mixed_with_input,
                "parts of the answer",
                "they overlap with values that were redacted; on a test cluster, capture with --keep-env",
            ),
            (
                self.sent_to_another_path,
                "the handler that gave the captured answer",
                "the capture has several paths, and every call went to the URL's; leave the path out of the URL",
            ),
        ];
        let notes = all.into_iter().filter(|(calls, ..)| *calls > 0);
        notes
            .map(|(calls, what, reason)| NotChecked {
                what: format!("{what}, in {}", counted(calls, "call")),
                reason,
            })
            .collect::<Vec<_>>()
    }
}

pub async fn replay(
    destination: &Destination,
    captured: &Captured,
    rate: f64,
    dry_run: bool,
    ignored: &[PointerPattern],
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
    let caller_for = |call: &CapturedCall| {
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
        let (verdict, latency) = connection::call(&caller, body, destination).await?;
        Ok((verdict, uid, latency))
    };

    let first_call = captured.call(calls[0])?;
    connection::check(&caller_for(&first_call), destination).await?;
    progress.set_length(calls.len() as u64);
    let mut replayed = Replayed::default();
    let (mut before, mut after) = (Summary::default(), Summary::default());
    let schedule = Schedule {
        rate,
        calls: calls.len() as u64,
        max_lag: destination.timeout * 10,
        largest_body: captured.largest,
    };
    let (stop, mut fatal) = (interrupted.child_token(), None);
    let mut unseen = Unseen::default();
    let (mut has_several_paths, mut on_other_paths) = (false, 0);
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
                    fatal.get_or_insert(error);
                    stop.cancel();
                    return false;
                }
            };
            before.add_call(call.answer.outcome, call.answer.cause, call.latency_ms);
            after.add_call(verdict.outcome, verdict.cause, millis(latency));
            progress.inc(1);
            has_several_paths |= call.path != first_call.path;
            on_other_paths += usize::from(call.path != destination.path);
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
            let filter = text_filter_for(review.as_bytes(), destination.text_policy);
            let compared = compare(place + 1, &call, &answer, millis(latency), filter, ignored);
            unseen.without_checksums += usize::from(sets_env_without_checksum(&call));
            unseen.mixed_with_input += usize::from(compared.has_uncompared);
            if let Some(changed) = compared.changed {
                replayed.add_changed(changed);
            }
            answer.outcome == Outcome::Failed && call.answer.outcome != Outcome::Failed
        },
    )
    .await;
    let lost = fatal
        .map(anyhow::Error::downcast::<connection::Unreachable>)
        .transpose()?;
    // With one path in the capture, another in the URL is a handler that has moved.
    if has_several_paths && destination.webhook.is_none() && !keeps_paths {
        unseen.sent_to_another_path = on_other_paths;
    }
    replayed.changed.sort_by_key(|changed| changed.call);
    Ok(Replayed {
        calls: after.calls,
        skipped: captured.count() - calls.len(),
        lost_target: lost.is_some(),
        stopped: lost.map(|lost| lost.to_string()).or(tally.stopped),
        not_checked: unseen.notes(),
        latency_before_ms: before.latency(),
        latency_ms: after.latency(),
        ..replayed
    })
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
                ..Changed::default()
            });
        }
        assert_eq!(
            (replayed.changed.len(), replayed.changed_unlisted),
            (10_000, 3)
        );
    }
}
