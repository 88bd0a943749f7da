//! Whether calls are piling up. Counting them, unlike timing them, holds in whatever order a
//! webhook serves its queue.

use std::time::Duration;

/// How often in a run the backlog is counted.
const MARKS: usize = 40;
const FEWEST_MARKS: usize = 10;
/// Growth below this share of the rate, or below this many calls in the run, is noise.
const GROWING: f64 = 0.02;
const FEWEST_CALLS: f64 = 2.0;
/// Growth at this share of the rate is plain long before the run ends.
const SWAMPED: f64 = 0.1;
const SWAMPED_AFTER_SECONDS: f64 = 1.0;

pub struct Backlog {
    rate: f64,
    /// Seconds from one mark to the next.
    interval: f64,
    /// The calls that ended before each mark, and after the one before it.
    ended: [u64; MARKS],
    /// How many marks have passed, while calls were still being sent.
    passed: usize,
    is_swamped: bool,
}

pub fn is_growing(growth: f64, rate: f64, duration: Duration) -> bool {
    growth > GROWING * rate && growth * duration.as_secs_f64() > FEWEST_CALLS
}

impl Backlog {
    pub fn new(rate: f64, duration: Duration) -> Self {
        Self {
            rate,
            interval: duration.as_secs_f64() / MARKS as f64,
            ended: [0; MARKS],
            passed: 0,
            is_swamped: false,
        }
    }

    /// Calls are added as they end.
    pub fn add(&mut self, index: u64, latency: Duration) {
        let mark = ((index as f64 / self.rate + latency.as_secs_f64()) / self.interval) as usize;
        if let Some(ended) = self.ended.get_mut(mark) {
            *ended += 1;
        }
        if mark.min(MARKS) > self.passed {
            self.passed = mark.min(MARKS);
            let counts = self.counts(self.passed);
            let (early, late) = counts.split_at(counts.len() / 2);
            // In both halves, which one pause does not bring about.
            self.is_swamped = counts.len() >= FEWEST_MARKS
                && counts.len() as f64 * self.interval >= SWAMPED_AFTER_SECONDS
                && [early, late].iter().all(|half| {
                    let rise = slope(half);
                    rise / self.interval > SWAMPED * self.rate
                        && rise * half.len() as f64 > FEWEST_CALLS
                });
        }
    }

    /// Whether more of this load would only hurt the webhook. If the load ends, add no more calls.
    pub fn is_swamped(&self) -> bool {
        self.is_swamped
    }

    /// In calls a second. `None` if the first answer came too late in the run to tell.
    pub fn growth(&self) -> Option<f64> {
        let counts = self.counts(if self.is_swamped { self.passed } else { MARKS });
        (counts.len() >= FEWEST_MARKS).then(|| slope(&counts) / self.interval)
    }

    /// The calls that were due and had not ended. Until the first answer that grows for any webhook.
    fn counts(&self, marks: usize) -> Vec<f64> {
        let (mut counts, mut ended) = (Vec::new(), 0);
        for (mark, more) in self.ended[..marks].iter().enumerate() {
            ended += more;
            let due = ((mark + 1) as f64 * self.interval * self.rate - 1e-6).ceil();
            counts.extend((ended > 0).then_some(due - ended as f64));
        }
        counts
    }
}

/// Theil and Sen's: the median over all pairs, which a pause hardly moves.
fn slope(values: &[f64]) -> f64 {
    let pairs = (0..values.len()).flat_map(|last| (0..last).map(move |first| (first, last)));
    let between =
        |(first, last): (usize, usize)| (values[last] - values[first]) / (last - first) as f64;
    let mut slopes: Vec<_> = pairs.map(between).collect();
    slopes.sort_by(f64::total_cmp);
    slopes.get(slopes.len() / 2).copied().unwrap_or(0.0)
}
