//! Counts and percentiles of all calls for each slice of time, in a bounded number of slices.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::OTHERS;
use super::call::{call_count, time_of, webhook_of};
use super::examples::ExampleCalls;
use crate::record::summary::micros;
use crate::record::{Cause, Outcome, Record};

/// How many slices a chart has at most.
const MAX_SLICES: i64 = 240;
/// How many webhooks get latencies of their own.
const MAX_WEBHOOKS: usize = 32;
/// The widths that slices can have. Each divides the next, so slices merge whole. Past a day, they
/// double.
const WIDTHS_MS: [i64; 17] = [
    1, 10, 100, 500, 1_000, 2_000, 10_000, 30_000, 60_000, 120_000, 600_000, 1_800_000, 3_600_000,
    7_200_000, 21_600_000, 43_200_000, 86_400_000,
];

/// Adds up calls by slice of time. They may come in any order, and the slices widen when the span
/// needs too many.
#[derive(Clone)]
pub struct Timeline {
    width_ms: i64,
    /// The width at which the oldest slices are dropped, and none is widened.
    widest_ms: i64,
    keeps_examples: bool,
    /// The webhooks' names. A slice knows each by its index here.
    webhooks: Vec<String>,
    slices: BTreeMap<i64, TimeSlice>,
}

/// The calls that began in one slice of time.
#[derive(Clone, Default)]
struct TimeSlice {
    outcomes: BTreeMap<Outcome, u64>,
    causes: BTreeMap<Cause, u64>,
    webhooks: BTreeMap<usize, LatencyCounter>,
    examples: ExampleCalls,
}

/// Adds up the latencies of one webhook in one slice.
#[derive(Clone, Default)]
struct LatencyCounter {
    /// Coarse, since there is one for each webhook in each slice.
    micros: Option<Histogram<u32>>,
    sum_ms: f64,
    max_ms: f64,
    budget_ms: Option<u64>,
}

/// One slice, as JSON gives it to the chart.
#[derive(Serialize)]
pub struct TimelinePoint {
    start_unix_ms: i64,
    width_ms: i64,
    calls: u64,
    failed: u64,
    outcomes: BTreeMap<Outcome, u64>,
    causes: BTreeMap<Cause, u64>,
    #[serde(flatten)]
    latency: SliceLatency,
    webhooks: Vec<WebhookLatency>,
}

/// The latency of one webhook in one slice.
#[derive(Serialize)]
struct WebhookLatency {
    name: String,
    #[serde(flatten)]
    latency: SliceLatency,
}

/// The latency of the calls in a slice. All is null if it has only failed handshakes.
#[derive(Default, Serialize)]
struct SliceLatency {
    mean_ms: Option<f64>,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
    max_ms: Option<f64>,
    /// The slowest call's own timeout.
    budget_ms: Option<u64>,
}

impl Default for Timeline {
    /// A timeline for a whole log, however long.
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
    /// A timeline of the last 40 minutes, so that a process that has run for weeks still shows the
    /// present.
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
        let unix_ms = time.as_millisecond();
        let slice = self.slice_at(unix_ms);
        add_to(&mut slice.outcomes, record.outcome, call_count(record));
        if let Some(cause) = record.cause {
            add_to(&mut slice.causes, cause, call_count(record));
        }
        if record.has_latency() {
            let webhook = self.index_of(webhook_of(record));
            let slice = self.slice_at(unix_ms);
            slice.webhooks.entry(webhook).or_default().add(record);
        }
        if self.keeps_examples {
            self.slice_at(unix_ms).examples.offer(record);
        }
        while self.span_ms() / self.width_ms >= MAX_SLICES {
            if self.width_ms < self.widest_ms {
                self.widen();
            } else {
                self.slices.pop_first();
            }
        }
    }

    /// The webhook's index in `webhooks`. Those that there is no room for share the one past its
    /// end.
    fn index_of(&mut self, webhook: &str) -> usize {
        if let Some(index) = self.webhooks.iter().position(|name| name == webhook) {
            return index;
        }
        let index = self.webhooks.len();
        if index < MAX_WEBHOOKS {
            self.webhooks.push(webhook.to_owned());
        }
        index
    }

    fn slice_at(&mut self, unix_ms: i64) -> &mut TimeSlice {
        let start = unix_ms - unix_ms.rem_euclid(self.width_ms);
        self.slices.entry(start).or_default()
    }

    fn span_ms(&self) -> i64 {
        let mut starts = self.slices.keys();
        match (starts.next(), starts.next_back()) {
            (Some(first), Some(last)) => last - first,
            _ => 0,
        }
    }

    fn widen(&mut self) {
        let next = WIDTHS_MS.into_iter().find(|width| *width > self.width_ms);
        self.width_ms = next.unwrap_or(self.width_ms * 2);
        for (start, slice) in std::mem::take(&mut self.slices) {
            self.slice_at(start).merge(slice);
        }
    }

    pub fn points(&self) -> Vec<TimelinePoint> {
        let webhook_latency = |(index, latencies): (&usize, &LatencyCounter)| {
            let name = self.webhooks.get(*index);
            let mut latency = latencies.latency();
            // Webhooks that share a row have no one timeout.
            latency.budget_ms = name.and(latency.budget_ms);
            let name = name.map_or(OTHERS, String::as_str).to_owned();
            WebhookLatency { name, latency }
        };
        let point = |(&start_unix_ms, slice): (&i64, &TimeSlice)| {
            let mut all = LatencyCounter::default();
            slice.webhooks.values().for_each(|more| all.merge(more));
            TimelinePoint {
                start_unix_ms,
                width_ms: self.width_ms,
                calls: slice
                    .outcomes
                    .values()
                    .copied()
                    .fold(0, u64::saturating_add),
                failed: slice.outcomes.get(&Outcome::Failed).copied().unwrap_or(0),
                outcomes: slice.outcomes.clone(),
                causes: slice.causes.clone(),
                latency: all.latency(),
                webhooks: slice.webhooks.iter().map(webhook_latency).collect(),
            }
        };
        self.slices.iter().map(point).collect()
    }

    pub fn examples(&self) -> impl Iterator<Item = &Record> {
        self.slices
            .values()
            .flat_map(|slice| slice.examples.records())
    }
}

fn add_to<K: Ord>(counts: &mut BTreeMap<K, u64>, key: K, calls: u64) {
    let count = counts.entry(key).or_default();
    *count = count.saturating_add(calls);
}

impl TimeSlice {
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
        for record in more.examples.records() {
            self.examples.offer(record);
        }
    }
}

impl LatencyCounter {
    fn add(&mut self, record: &Record) {
        let ms = record.timing.total_ms;
        self.sum_ms += ms;
        if let Some(histogram) = self.histogram_for(ms, record.timing.budget_ms) {
            // It grows to hold any value.
            let _ = histogram.record(micros(ms));
        }
    }

    fn merge(&mut self, more: &Self) {
        self.sum_ms += more.sum_ms;
        let histogram = self.histogram_for(more.max_ms, more.budget_ms);
        if let Some((histogram, more)) = histogram.zip(more.micros.as_ref()) {
            let _ = histogram.add(more);
        }
    }

    /// Notes a call that may be the slowest, and gives the histogram to count it in.
    fn histogram_for(&mut self, ms: f64, budget_ms: Option<u64>) -> Option<&mut Histogram<u32>> {
        if ms >= self.max_ms {
            self.max_ms = ms;
            self.budget_ms = budget_ms;
        }
        if self.micros.is_none() {
            self.micros = Histogram::new(1).ok();
        }
        self.micros.as_mut()
    }

    fn latency(&self) -> SliceLatency {
        let Some(micros) = &self.micros else {
            return SliceLatency::default();
        };
        let percentile = |quantile| {
            let middle = micros.median_equivalent(micros.value_at_quantile(quantile));
            Some((middle as f64 / 1e3).min(self.max_ms))
        };
        SliceLatency {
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

    fn a_call_a_second(mut timeline: Timeline, seconds: i64) -> Vec<TimelinePoint> {
        for second in 0..seconds {
            let mut record = Record {
                time: jiff::Timestamp::from_second(1_800_000_000 + second).unwrap(),
                ..Record::default()
            };
            record.timing.total_ms = (second % 100 + 1) as f64;
            timeline.add(&record);
        }
        timeline.points()
    }

    #[test]
    fn wider_slices_lose_no_call_and_keep_their_percentiles() {
        let points = a_call_a_second(Timeline::default(), 60_000);
        assert_eq!(points.len(), 100);
        for point in points {
            assert_eq!((point.calls, point.latency.max_ms), (600, Some(100.0)));
            assert!((point.latency.p50_ms.unwrap() / 50.0 - 1.0).abs() < 0.04);
        }
    }

    #[test]
    fn a_sliding_timeline_keeps_the_last_40_minutes() {
        let points = a_call_a_second(Timeline::sliding(), 10_000);
        assert_eq!(points.iter().map(|point| point.calls).sum::<u64>(), 2400);
        assert_eq!(points[239].start_unix_ms, 1_800_009_990_000);
    }
}
