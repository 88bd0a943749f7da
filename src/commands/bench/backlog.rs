//! Whether calls are piling up. Counting them, unlike timing them, holds in whatever order a
//! webhook serves its queue.

use std::time::Duration;

/// How often in a run the backlog is counted.
const SAMPLES: usize = 40;
/// How many samples it takes to see a trend.
const MIN_SAMPLES: usize = 10;
/// The growth that is noise: below this share of the rate, or below this many calls in the run.
const MIN_GROWTH_SHARE: f64 = 0.02;
const MIN_GROWTH_CALLS: f64 = 2.0;
/// The growth that is plain long before the run ends: this share of the rate, for this long.
const OVERLOAD_SHARE: f64 = 0.1;
const MIN_OVERLOAD_SECONDS: f64 = 1.0;

/// Counts the calls that are due and not yet answered, at even intervals through a run.
pub struct BacklogCounter {
    rate: f64,
    /// Seconds from one sample to the next.
    interval: f64,
    /// The calls that ended before each sample, and after the one before it.
    ended: [u64; SAMPLES],
    /// How many samples have passed, while calls were still being sent.
    passed: usize,
    is_overloaded: bool,
}

/// Whether this growth of the backlog, in calls a second, is more than noise.
pub fn is_growing(growth: f64, rate: f64, duration: Duration) -> bool {
    growth > MIN_GROWTH_SHARE * rate && growth * duration.as_secs_f64() > MIN_GROWTH_CALLS
}

impl BacklogCounter {
    pub fn new(rate: f64, duration: Duration) -> Self {
        Self {
            rate,
            interval: duration.as_secs_f64() / SAMPLES as f64,
            ended: [0; SAMPLES],
            passed: 0,
            is_overloaded: false,
        }
    }

    /// Counts a call. Calls are added in the order in which they end.
    pub fn add(&mut self, index: u64, latency: Duration) {
        let sample = ((index as f64 / self.rate + latency.as_secs_f64()) / self.interval) as usize;
        if let Some(ended) = self.ended.get_mut(sample) {
            *ended += 1;
        }
        if sample.min(SAMPLES) > self.passed {
            self.passed = sample.min(SAMPLES);
            let counts = self.counts(self.passed);
            let (early, late) = counts.split_at(counts.len() / 2);
            // It must grow in both halves, which one pause does not bring about.
            self.is_overloaded = counts.len() >= MIN_SAMPLES
                && counts.len() as f64 * self.interval >= MIN_OVERLOAD_SECONDS
                && [early, late].iter().all(|half| {
                    let rise = slope(half);
                    rise / self.interval > OVERLOAD_SHARE * self.rate
                        && rise * half.len() as f64 > MIN_GROWTH_CALLS
                });
        }
    }

    /// Whether more of this load would only hurt the webhook. If the load ends, add no more calls.
    pub fn is_overloaded(&self) -> bool {
        self.is_overloaded
    }

    /// How fast the backlog grew, in calls a second, or `None` if the first answer came too late in
    /// the run to tell.
    pub fn growth(&self) -> Option<f64> {
        let counts = self.counts(if self.is_overloaded {
            self.passed
        } else {
            SAMPLES
        });
        if counts.len() < MIN_SAMPLES {
            return None;
        }
        Some(slope(&counts) / self.interval)
    }

    /// The backlog at each sample since the first answer. Until then it grows for any webhook.
    fn counts(&self, samples: usize) -> Vec<f64> {
        let mut counts = Vec::new();
        let mut ended = 0;
        for (sample, more) in self.ended[..samples].iter().enumerate() {
            ended += more;
            let due = ((sample + 1) as f64 * self.interval * self.rate - 1e-6).ceil();
            if ended > 0 {
                counts.push(due - ended as f64);
            }
        }
        counts
    }
}

/// The Theil-Sen slope: the median over all pairs of values, which a pause hardly moves.
fn slope(values: &[f64]) -> f64 {
    let pairs = (0..values.len()).flat_map(|last| (0..last).map(move |first| (first, last)));
    let between =
        |(first, last): (usize, usize)| (values[last] - values[first]) / (last - first) as f64;
    let mut slopes: Vec<_> = pairs.map(between).collect();
    slopes.sort_by(f64::total_cmp);
    slopes.get(slopes.len() / 2).copied().unwrap_or(0.0)
}
