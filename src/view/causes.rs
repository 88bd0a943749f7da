//! When and where each cause struck.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::{OTHERS, Period, calls_in, short, webhook_of};
use crate::record::{Cause, MAX_MESSAGE, Record};
use crate::util::text::capped;

const NAMES: usize = 256;
/// With fewer failures, one pod may have them all by chance.
const FEWEST_FAILURES: u64 = 5;
const NEARLY_ALL: f64 = 0.9;

#[derive(Clone, Default)]
pub struct Causes {
    by_cause: BTreeMap<Cause, Seen>,
    calls_by_pod: Places,
    failures_by_pod: Places,
}

#[derive(Clone, Default)]
struct Seen {
    calls: u64,
    period: Period,
    example: Option<String>,
    webhooks: Places,
    pods: Places,
}

/// Calls by name, for the first names seen.
#[derive(Clone, Default)]
struct Places(BTreeMap<String, u64>);

#[derive(Serialize)]
pub struct Place<'a> {
    pub name: &'a str,
    pub calls: u64,
}

#[derive(Serialize)]
pub struct Failures<'a> {
    pub cause: Cause,
    pub calls: u64,
    pub meaning: &'static str,
    pub example: Option<&'a str>,
    pub next: &'static str,
    #[serde(flatten)]
    pub period: Period,
    pub webhooks: Vec<Place<'a>>,
    pub pods: Vec<Place<'a>>,
}

/// One of several pods, which has nearly all the failures.
#[derive(Serialize)]
pub struct FailingPod<'a> {
    pub name: &'a str,
    pub failed: u64,
    pub calls: u64,
    pub message: String,
}

impl Places {
    fn add(&mut self, name: &str, calls: u64) {
        let has_room = self.0.len() < NAMES;
        let count = match self.0.get_mut(name) {
            Some(count) => count,
            None => {
                let name = if has_room { name } else { OTHERS };
                self.0.entry(name.to_owned()).or_default()
            }
        };
        *count = count.saturating_add(calls);
    }

    fn most_first(&self) -> Vec<Place<'_>> {
        let places = self.0.iter().map(|(name, &calls)| Place { name, calls });
        let mut places: Vec<_> = places.collect();
        places.sort_by_key(|place| Reverse(place.calls));
        places
    }
}

impl Causes {
    pub fn add(&mut self, record: &Record) {
        let (calls, pod) = (calls_in(record), record.pod.as_deref().map(short));
        if let Some(pod) = pod {
            self.calls_by_pod.add(pod, calls);
        }
        let Some(cause) = record.cause else {
            return;
        };
        let seen = self.by_cause.entry(cause).or_default();
        seen.calls = seen.calls.saturating_add(calls);
        seen.period.add(record);
        seen.webhooks.add(webhook_of(record), calls);
        if seen.example.is_none() {
            seen.example = (record.detail.as_ref()).map(|detail| capped(detail, MAX_MESSAGE));
        }
        if let Some(pod) = pod {
            seen.pods.add(pod, calls);
            self.failures_by_pod.add(pod, calls);
        }
    }

    /// The commonest cause comes first.
    pub fn failures(&self) -> Vec<Failures<'_>> {
        let failures = self.by_cause.iter().map(|(&cause, seen)| Failures {
            cause,
            calls: seen.calls,
            meaning: cause.meaning(),
            example: seen.example.as_deref(),
            next: cause.next_step(),
            period: seen.period,
            webhooks: seen.webhooks.most_first(),
            pods: seen.pods.most_first(),
        });
        let mut failures: Vec<_> = failures.collect();
        failures.sort_by_key(|failure| Reverse(failure.calls));
        failures
    }

    /// The message gives the pod's share of the calls too: it may just be the one that gets them all.
    pub fn failing_pod(&self, all_calls: u64) -> Option<FailingPod<'_>> {
        let all_failed =
            (self.by_cause.values()).fold(0, |sum, seen| seen.calls.saturating_add(sum));
        let Place {
            name,
            calls: failed,
        } = self.failures_by_pod.most_first().into_iter().next()?;
        let calls = *self.calls_by_pod.0.get(name)?;
        let pods = self.calls_by_pod.0.len();
        let stands_out =
            failed >= FEWEST_FAILURES && failed as f64 >= NEARLY_ALL * all_failed as f64;
        (stands_out && pods > 1 && name != OTHERS).then(|| FailingPod {
            name,
            failed,
            calls,
            message: format!(
                "One pod, {name}, has {failed} of the {all_failed} failures, and {calls} of the {all_calls} calls."
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pod has one good call, and this many failures.
    fn blamed(failures: &[u64]) -> Option<String> {
        let mut causes = Causes::default();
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
        assert_eq!(blamed(&[1, 19, 0]).as_deref(), Some("pod-1"));
        for failures in [&[20][..], &[10, 10], &[4, 0], &[0, 0]] {
            assert_eq!(blamed(failures), None, "{failures:?}");
        }
    }
}
