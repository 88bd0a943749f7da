//! Failed calls by their cause: when they failed, and at which webhooks and pods.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::OTHERS;
use super::call::{call_count, capped_name, webhook_of};
use super::totals::TimeRange;
use crate::record::{Cause, MAX_MESSAGE, Record};
use crate::util::text::capped;

/// How many webhooks or pods get a count of their own.
const MAX_NAMES: usize = 256;
/// The failures that a pod needs to be named. With fewer, it may have them all by chance.
const MIN_FAILURES: u64 = 5;
/// The share of all failures that a pod needs to be named.
const NEARLY_ALL: f64 = 0.9;

/// Adds up failed calls by their cause, and all calls by their pod.
#[derive(Clone, Default)]
pub struct CauseCounter {
    by_cause: BTreeMap<Cause, CauseCounts>,
    calls_by_pod: CallsByName,
    failures_by_pod: CallsByName,
}

/// The calls that failed for one cause.
#[derive(Clone, Default)]
struct CauseCounts {
    calls: u64,
    period: TimeRange,
    example: Option<String>,
    webhooks: CallsByName,
    pods: CallsByName,
}

/// Calls by the name of a webhook or a pod, for the first names seen.
#[derive(Clone, Default)]
struct CallsByName(BTreeMap<String, u64>);

/// A webhook or a pod, and its calls.
#[derive(Serialize)]
pub struct NamedCount<'a> {
    pub name: &'a str,
    pub calls: u64,
}

/// The calls that failed for one cause, with its meaning and the next step, as JSON gives them.
#[derive(Serialize)]
pub struct CauseSummary<'a> {
    pub cause: Cause,
    pub calls: u64,
    pub meaning: &'static str,
    pub example: Option<&'a str>,
    pub next: &'static str,
    #[serde(flatten)]
    pub period: TimeRange,
    pub webhooks: Vec<NamedCount<'a>>,
    pub pods: Vec<NamedCount<'a>>,
}

/// One of several pods, which has nearly all the failures.
#[derive(Serialize)]
pub struct FailingPod<'a> {
    pub name: &'a str,
    pub failed: u64,
    pub calls: u64,
    pub message: String,
}

impl CallsByName {
    fn add(&mut self, name: &str, calls: u64) {
        let has_room = self.0.len() < MAX_NAMES;
        let count = match self.0.get_mut(name) {
            Some(count) => count,
            None => {
                let name = if has_room { name } else { OTHERS };
                self.0.entry(name.to_owned()).or_default()
            }
        };
        *count = count.saturating_add(calls);
    }

    fn most_first(&self) -> Vec<NamedCount<'_>> {
        let names = self
            .0
            .iter()
            .map(|(name, &calls)| NamedCount { name, calls });
        let mut names: Vec<_> = names.collect();
        names.sort_by_key(|place| Reverse(place.calls));
        names
    }
}

impl CauseCounter {
    pub fn add(&mut self, record: &Record) {
        let calls = call_count(record);
        let pod = record.pod.as_deref().map(capped_name);
        if let Some(pod) = pod {
            self.calls_by_pod.add(pod, calls);
        }
        let Some(cause) = record.cause else {
            return;
        };
        let counts = self.by_cause.entry(cause).or_default();
        counts.calls = counts.calls.saturating_add(calls);
        counts.period.add(record);
        counts.webhooks.add(webhook_of(record), calls);
        if counts.example.is_none() {
            counts.example = record.detail.as_ref().map(|text| capped(text, MAX_MESSAGE));
        }
        if let Some(pod) = pod {
            counts.pods.add(pod, calls);
            self.failures_by_pod.add(pod, calls);
        }
    }

    /// Each cause that occurred, the commonest first.
    pub fn failures(&self) -> Vec<CauseSummary<'_>> {
        let failures = self.by_cause.iter().map(|(&cause, counts)| CauseSummary {
            cause,
            calls: counts.calls,
            meaning: cause.meaning(),
            example: counts.example.as_deref(),
            next: cause.next_step(),
            period: counts.period,
            webhooks: counts.webhooks.most_first(),
            pods: counts.pods.most_first(),
        });
        let mut failures: Vec<_> = failures.collect();
        failures.sort_by_key(|failure| Reverse(failure.calls));
        failures
    }

    /// The pod that has nearly all the failures, if one has. The message gives its share of the
    /// calls too, since it may just be the one that gets them all.
    pub fn failing_pod(&self, all_calls: u64) -> Option<FailingPod<'_>> {
        let all_failed = self
            .by_cause
            .values()
            .map(|counts| counts.calls)
            .fold(0, u64::saturating_add);
        let NamedCount {
            name,
            calls: failed,
        } = self.failures_by_pod.most_first().into_iter().next()?;
        let calls = *self.calls_by_pod.0.get(name)?;
        let pods = self.calls_by_pod.0.len();
        let stands_out = failed >= MIN_FAILURES && failed as f64 >= NEARLY_ALL * all_failed as f64;
        if !stands_out || pods < 2 || name == OTHERS {
            return None;
        }
        Some(FailingPod {
            name,
            failed,
            calls,
            message: format!(
                "One pod, {name}, has {failed} of the {all_failed} failures, \
                 and {calls} of the {all_calls} calls."
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pod has one good call, and this many failures.
    fn failing_pod_among(failures: &[u64]) -> Option<String> {
        let mut causes = CauseCounter::default();
        for (pod, failures) in failures.iter().enumerate() {
            for call in 0..=*failures {
                causes.add(&Record {
                    pod: Some(format!("pod-{pod}")),
                    cause: (call > 0).then_some(Cause::Timeout),
                    ..Record::default()
                });
            }
        }
        causes.failing_pod(0).map(|pod| pod.name.to_owned())
    }

    #[test]
    fn a_pod_is_named_only_if_it_stands_out_among_several() {
        assert_eq!(failing_pod_among(&[1, 19, 0]).as_deref(), Some("pod-1"));
        for failures in [&[20][..], &[10, 10], &[4, 0], &[0, 0]] {
            assert_eq!(failing_pod_among(failures), None, "{failures:?}");
        }
    }
}
