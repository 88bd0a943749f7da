//! Counts and percentiles of all calls for each slice of time, in a bounded number of slices.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::examples::Examples;
use super::{OTHERS, calls_in, is_timed, time_of, webhook_of};
use crate::record::summary::micros;
use crate::record::{Cause, Outcome, Record};

const SLICES: i64 = 240;
const WEBHOOKS: usize = 32;
/// Each width divides the next, so slices merge whole. Past a day, they double.
const WIDTHS_MS: [i64; 17] = [
    1, 10, 100, 500, 1_000, 2_000, 10_000, 30_000, 60_000, 120_000, 600_000, 1_800_000, 3_600_000,
    7_200_000, 21_600_000, 43_200_000, 86_400_000,
];

/// Records may come in any order. Slices widen when the span needs too many.
#[derive(Clone)]
pub struct Timeline {
    width_ms: i64,
    /// At this width, the oldest slices go instead.
    widest_ms: i64,
    keeps_examples: bool,
    /// A slice knows a webhook by its place here.
    webhooks: Vec<String>,
    slices: BTreeMap<i64, Slice>,
}

#[derive(Clone, Default)]
struct Slice {
    outcomes: BTreeMap<Outcome, u64>,
    causes: BTreeMap<Cause, u64>,
    webhooks: BTreeMap<usize, Latencies>,
    examples: Examples,
}

#[derive(Clone, Default)]
struct Latencies {
    /// Coarse, since there is one for each webhook in each slice.
    micros: Option<Histogram<u32>>,
    sum_ms: f64,
    max_ms: f64,
    budget_ms: Option<u64>,
}

#[derive(Serialize)]
pub struct Step {
    start_unix_ms: i64,
    width_ms: i64,
    calls: u64,
    failed: u64,
    outcomes: BTreeMap<Outcome, u64>,
    causes: BTreeMap<Cause, u64>,
    #[serde(flatten)]
    latency: StepLatency,
    webhooks: Vec<WebhookStep>,
}

#[derive(Serialize)]
struct WebhookStep {
    name: String,
    #[serde(flatten)]
    latency: StepLatency,
}

/// All null in a slice that has only failed handshakes.
#[derive(Default, Serialize)]
struct StepLatency {
    mean_ms: Option<f64>,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
    max_ms: Option<f64>,
    /// The slowest call's own timeout.
    budget_ms: Option<u64>,
}

impl Default for Timeline {
    /// For a whole log, however long.
    fn default() -> Self {
        Self {
            width_ms: 1,
            widest_ms: i64::MAX,
            keeps_examples: true,
            webhooks: Vec::new(),
            slices: BTreeMap::new(),
        }
    }
}

impl Timeline {
    /// For the last 40 minutes, so that a process that has run for weeks still shows the present.
    pub fn sliding() -> Self {
        Self {
            width_ms: 1_000,
            widest_ms: 10_000,
            keeps_examples: false,
            ..Self::default()
        }
    }

    pub fn add(&mut self, record: &Record) {
        let Some(time) = time_of(record) else {
            return;
        };
        let webhook = is_timed(record).then(|| self.place_of(webhook_of(record)));
        let slice = self.slice_at(time.as_millisecond());
        add_to(&mut slice.outcomes, record.outcome, calls_in(record));
        if let Some(cause) = record.cause {
            add_to(&mut slice.causes, cause, calls_in(record));
        }
        if let Some(webhook) = webhook {
            slice.webhooks.entry(webhook).or_default().add(record);
        }
        if self.keeps_examples {
            self.slice_at(time.as_millisecond()).examples.offer(record);
        }
        while self.span_ms() / self.width_ms >= SLICES {
            if self.width_ms < self.widest_ms {
                self.widen();
            } else {
                self.slices.pop_first();
            }
        }
    }

    fn place_of(&mut self, webhook: &str) -> usize {
        let known = self.webhooks.iter().position(|name| name == webhook);
        known.unwrap_or_else(|| {
            let place = self.webhooks.len();
            self.webhooks
                .extend((place < WEBHOOKS).then(|| webhook.to_owned()));
            place
        })
    }

    fn slice_at(&mut self, unix_ms: i64) -> &mut Slice {
        let start = unix_ms - unix_ms.rem_euclid(self.width_ms);
        self.slices.entry(start).or_default()
    }

    fn span_ms(&self) -> i64 {
        let mut starts = self.slices.keys();
        (starts.next().zip(starts.next_back())).map_or(0, |(first, last)| last - first)
    }

    fn widen(&mut self) {
        let next = WIDTHS_MS.into_iter().find(|width| *width > self.width_ms);
        self.width_ms = next.unwrap_or(self.width_ms * 2);
        for (start, slice) in std::mem::take(&mut self.slices) {
            self.slice_at(start).merge(slice);
        }
    }

    pub fn steps(&self) -> Vec<Step> {
        let webhook_step = |(place, latencies): (&usize, &Latencies)| {
            let (name, mut latency) = (self.webhooks.get(*place), latencies.summed_up());
            // Webhooks that share a row have no one timeout.
            latency.budget_ms = name.and(latency.budget_ms);
            let name = name.map_or(OTHERS, String::as_str).to_owned();
            WebhookStep { name, latency }
        };
        let step = |(&start_unix_ms, slice): (&i64, &Slice)| {
            let mut all = Latencies::default();
            slice.webhooks.values().for_each(|more| all.merge(more));
            Step {
                start_unix_ms,
                width_ms: self.width_ms,
                calls: (slice.outcomes.values()).fold(0, |sum, calls| calls.saturating_add(sum)),
                failed: slice.outcomes.get(&Outcome::Failed).copied().unwrap_or(0),
                outcomes: slice.outcomes.clone(),
                causes: slice.causes.clone(),
                latency: all.summed_up(),
                webhooks: slice.webhooks.iter().map(webhook_step).collect(),
            }
        };
        self.slices.iter().map(step).collect()
    }

    pub fn examples(&self) -> impl Iterator<Item = &Record> {
        (self.slices.values()).flat_map(|slice| slice.examples.records())
    }
}

fn add_to<K: Ord>(counts: &mut BTreeMap<K, u64>, key: K, calls: u64) {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add(calls);
}

impl Slice {
    fn merge(&mut self, more: Self) {
        for (outcome, calls) in more.outcomes {
            add_to(&mut self.outcomes, outcome, calls);
        }
        for (cause, calls) in more.causes {
            add_to(&mut self.causes, cause, calls);
        }
        for (webhook, latencies) in &more.webhooks {
            self.webhooks.entry(*webhook).or_default().merge(latencies);
        }
        (more.examples.records()).for_each(|record| self.examples.offer(record));
    }
}

impl Latencies {
    fn add(&mut self, record: &Record) {
        let ms = record.timing.total_ms;
        self.sum_ms += ms;
        if let Some(histogram) = self.reaching(ms, record.timing.budget_ms) {
            // It grows to hold any value.
            let _ = histogram.record(micros(ms));
        }
    }

    fn merge(&mut self, more: &Self) {
        self.sum_ms += more.sum_ms;
        let histogram = self.reaching(more.max_ms, more.budget_ms);
        if let Some((histogram, more)) = histogram.zip(more.micros.as_ref()) {
            let _ = histogram.add(more);
        }
    }

    /// Notes a call that may be the slowest, and gives the histogram to count it in.
    fn reaching(&mut self, ms: f64, budget_ms: Option<u64>) -> Option<&mut Histogram<u32>> {
        if ms >= self.max_ms {
            (self.max_ms, self.budget_ms) = (ms, budget_ms);
        }
        if self.micros.is_none() {
            self.micros = Histogram::new(1).ok();
        }
        self.micros.as_mut()
    }

    fn summed_up(&self) -> StepLatency {
        let Some(micros) = &self.micros else {
            return StepLatency::default();
        };
        let percentile = |quantile| {
            let middle = micros.median_equivalent(micros.value_at_quantile(quantile));
            Some((middle as f64 / 1e3).min(self.max_ms))
        };
        StepLatency {
            mean_ms: Some(self.sum_ms / micros.len() as f64),
            p50_ms: percentile(0.5),
            p99_ms: percentile(0.99),
            max_ms: Some(self.max_ms),
            budget_ms: self.budget_ms,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn a_call_a_second(mut timeline: Timeline, seconds: i64) -> Vec<Step> {
        for second in 0..seconds {
            let mut record = Record {
                time: jiff::Timestamp::from_second(1_800_000_000 + second).unwrap(),
                ..Record::default()
            };
            record.timing.total_ms = (second % 100 + 1) as f64;
            timeline.add(&record);
        }
        timeline.steps()
    }

    #[test]
    fn wider_slices_lose_no_call_and_keep_their_percentiles() {
        let steps = a_call_a_second(Timeline::default(), 60_000);
        assert_eq!(steps.len(), 100);
        for step in steps {
            assert_eq!((step.calls, step.latency.max_ms), (600, Some(100.0)));
            assert!((step.latency.p50_ms.unwrap() / 50.0 - 1.0).abs() < 0.04);
        }
    }

    #[test]
    fn a_sliding_timeline_keeps_the_last_40_minutes() {
        let steps = a_call_a_second(Timeline::sliding(), 10_000);
        assert_eq!(steps.iter().map(|step| step.calls).sum::<u64>(), 2400);
        assert_eq!(steps[239].start_unix_ms, 1_800_009_990_000);
    }
}
