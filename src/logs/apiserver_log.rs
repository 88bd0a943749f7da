//! The apiserver's own log, which has the cause of each call that failed open. Its lines name no
//! request, so they are matched by the webhook's name and the time.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use regex::Regex;

use super::call_failure::{CallFailure, FailureReader};
use crate::explain::failed_open_in_log;
use crate::util::json::Fields;

/// How many lines are kept. The earliest go first.
const MAX_LINES: usize = 100_000;
/// How many lines of a request's time are looked at, from its end.
const MAX_CANDIDATES: usize = 500;
/// klog writes no year, so all times are moved to this one, which has a 29 February.
const ANY_YEAR: i16 = 2000;

static KLOG_HEADER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)(?:^|\s)[IWEF](\d\d)(\d\d) (\d\d:\d\d:\d\d\.\d{6}) +\d+ ")
        .expect("the pattern is valid")
});

/// The calls that the log says failed open, by time and then by their number.
#[derive(Default)]
pub struct FailedOpenLines {
    lines: BTreeMap<(DateTime, u64), (String, CallFailure)>,
    pub count: u64,
}

fn without_year(time: Timestamp) -> Option<DateTime> {
    Offset::UTC
        .to_datetime(time)
        .with()
        .year(ANY_YEAR)
        .build()
        .ok()
}

/// The time and the message of a line in klog's text or JSON format.
fn time_and_message(line: &str) -> Option<(DateTime, String)> {
    if let Some(start) = line.find(r#"{"ts":"#) {
        let entry: serde_json::Value = serde_json::from_str(&line[start..]).ok()?;
        let time = Timestamp::from_microsecond((entry["ts"].as_f64()? * 1e3) as i64).ok()?;
        return Some((without_year(time)?, entry.text("/msg").into()));
    }
    let (before_any_json, _) = line.split_once('{').unwrap_or((line, ""));
    let header = KLOG_HEADER.captures(before_any_json)?;
    let time = format!("{ANY_YEAR}-{}-{}T{}", &header[1], &header[2], &header[3]);
    Some((time.parse().ok()?, line[header.get(0)?.end()..].into()))
}

impl FailedOpenLines {
    /// Takes a line, and says whether it is one that klog wrote.
    pub fn read(&mut self, line: &str, failures: &mut FailureReader) -> bool {
        let Some((time, message)) = time_and_message(line) else {
            return false;
        };
        if let Some((webhook, error)) = failed_open_in_log(&message) {
            self.count += 1;
            self.lines
                .insert((time, self.count), (webhook.into(), failures.read(error)));
            if self.lines.len() > MAX_LINES {
                self.lines.pop_first();
            }
        }
        true
    }

    /// Why the webhook failed between these times, if all lines of that time agree.
    pub fn failure(
        &self,
        webhook: &str,
        start: Timestamp,
        took: SignedDuration,
    ) -> Option<&CallFailure> {
        let start = without_year(start)?;
        let during = self
            .lines
            .range((start, 0)..=(start.saturating_add(took.abs()), u64::MAX));
        let latest = during.rev().take(MAX_CANDIDATES).map(|(_, line)| line);
        let mut failures = latest
            .filter(|(name, _)| name == webhook)
            .map(|(_, failure)| failure);
        let last = failures.next()?;
        failures
            .all(|other| other.cause == last.cause)
            .then_some(last)
    }
}
