//! The search for the highest rate that a webhook holds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Measurement;
use super::backlog::is_growing;
use crate::util::units::millis;

/// How many rates a sweep tries at most.
pub const MAX_STEPS: u32 = 60;
/// By how much the rate rises from step to step, until one does not hold.
const STEP_FACTOR: f64 = 1.5;
/// The ratio of the rates on either side of the knee at which the search ends.
const PRECISION: f64 = 1.06;
/// The lowest rate that `--rate` takes.
const LOWEST_RATE: f64 = 0.01;

/// Why a step of a sweep does not count as a rate that held.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepFailure {
    Backlog,
    Failures,
    Timeout,
    Sender,
    TooShort,
    Stopped,
}

impl StepFailure {
    /// Why this step does not count, if it does not. `is_behind` is whether most calls left late. A
    /// few that do take nothing from the load.
    pub fn of(
        step: &Measurement,
        duration: Duration,
        timeout: Duration,
        is_behind: bool,
    ) -> Option<Self> {
        let is_slow = step.latency_ms.max.is_some_and(|ms| ms > millis(timeout));
        let grows = |growth| is_growing(growth, step.rate, duration);
        match step.backlog_growth.map(grows) {
            _ if step.failed() > 0 => Some(Self::Failures),
            Some(true) if is_behind => Some(Self::Sender),
            _ if step.stopped.is_some() => Some(Self::Stopped),
            Some(true) => Some(Self::Backlog),
            _ if is_slow => Some(Self::Timeout),
            None => Some(Self::TooShort),
            Some(false) => None,
        }
    }

    pub fn is_due_to_webhook(self) -> bool {
        matches!(self, Self::Backlog | Self::Failures | Self::Timeout)
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Backlog => "the backlog grew",
            Self::Failures => "calls failed",
            Self::Timeout => "calls passed the timeout",
            Self::Sender => "bench itself fell behind",
            Self::TooShort => "answers came too late to judge; raise --duration",
            Self::Stopped => "it was stopped early",
        }
    }
}

/// The steps from the lowest rate up. Of a rate that was tried twice, it gives the second try.
pub fn by_rate(steps: &[Measurement]) -> Vec<&Measurement> {
    let mut latest: Vec<_> = steps.iter().rev().collect();
    latest.sort_by(|a, b| a.rate.total_cmp(&b.rate));
    latest.dedup_by_key(|step| step.rate);
    latest
}

/// The steps on either side of the knee, which is the rate at which the webhook stops keeping up.
pub struct Knee<'a> {
    /// The step with the highest rate that held.
    pub held: Option<&'a Measurement>,
    /// The step with the lowest rate that did not.
    pub beyond: Option<&'a Measurement>,
}

impl<'a> Knee<'a> {
    pub fn of(steps: &'a [Measurement]) -> Self {
        let steps = by_rate(steps);
        let held = steps.iter().take_while(|step| step.limit.is_none()).count();
        Self {
            held: steps[..held].last().copied(),
            beyond: steps.get(held).copied(),
        }
    }
}

/// The rate to try after these steps, or `None` when the search is over.
pub fn next_rate(steps: &[Measurement], highest: f64) -> Option<f64> {
    let last = steps.last()?;
    let is_cut_off = last.stopped.is_some() || last.limit == Some(StepFailure::TooShort);
    if is_cut_off || steps.len() >= MAX_STEPS as usize {
        return None;
    }
    let Knee { held, beyond } = Knee::of(steps);
    let Some(beyond) = beyond else {
        let rate = held?.rate;
        if rate >= highest {
            return None;
        }
        return Some((rate * STEP_FACTOR).ceil().min(highest));
    };
    let only_queued = beyond.limit == Some(StepFailure::Backlog);
    let Some(held) = held else {
        let lower = rounded(beyond.served_rate()? / STEP_FACTOR);
        if !only_queued || lower < LOWEST_RATE {
            return None;
        }
        return Some(lower);
    };
    if beyond.rate > held.rate * PRECISION {
        return Some(rounded((held.rate * beyond.rate).sqrt()));
    }
    // One bad moment on a shared machine must not pass for the knee.
    let tries = steps.iter().filter(|step| step.rate == beyond.rate).count();
    if only_queued && tries == 1 {
        Some(beyond.rate)
    } else {
        None
    }
}

/// A rate to three significant digits.
pub fn rounded(rate: f64) -> f64 {
    format!("{rate:.2e}").parse().unwrap_or(rate)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::bench::backlog::BacklogCounter;
    use crate::record::Outcome;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Workers that share one queue. Times are in seconds.
    #[derive(Clone, Copy)]
    struct Queue {
        workers: usize,
        service: f64,
        /// Service times are exponential, and not all the same.
        varies: bool,
        /// When nothing is served, and for how long.
        pause: (f64, f64),
    }

    fn queue(workers: usize, service: f64) -> Queue {
        Queue {
            workers,
            service,
            varies: false,
            pause: (0.0, 0.0),
        }
    }

    impl Queue {
        fn step(self, rate: f64, seconds: u64, random: &mut fastrand::Rng) -> Measurement {
            let duration = Duration::from_secs(seconds);
            let (mut free_at, mut ends) = (vec![0.0_f64; self.workers], Vec::new());
            for index in 0..(rate * seconds as f64).round() as u64 {
                let due = index as f64 / rate;
                let worker = free_at.iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap();
                let (mut start, (from, length)) = (worker.max(due), self.pause);
                if (from..from + length).contains(&start) {
                    start = from + length;
                }
                let factor = if self.varies {
                    -(1.0 - random.f64()).ln()
                } else {
                    1.0
                };
                *worker = start + self.service * factor;
                ends.push((*worker, index, *worker - due));
            }
            ends.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (mut backlog, mut sent) = (BacklogCounter::new(rate, duration), 0);
            for (_, index, latency) in ends {
                if !backlog.is_overloaded() {
                    backlog.add(index, Duration::from_secs_f64(latency));
                    sent += 1;
                }
            }
            let mut step = Measurement {
                rate,
                sent,
                backlog_growth: backlog.growth(),
                ..Measurement::default()
            };
            step.limit = StepFailure::of(&step, duration, TIMEOUT, false);
            step
        }
    }

    fn sweep(
        first: f64,
        highest: f64,
        mut step: impl FnMut(f64) -> Measurement,
    ) -> (Option<f64>, usize) {
        let mut steps = vec![step(first)];
        while let Some(rate) = next_rate(&steps, highest) {
            steps.push(step(rate));
        }
        (Knee::of(&steps).held.map(|held| held.rate), steps.len())
    }

    fn assert_finds(queue: Queue, first: f64, seconds: u64, within: f64, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (found, steps) = sweep(first, 5000.0, |rate| queue.step(rate, seconds, &mut random));
        let capacity = queue.workers as f64 / queue.service;
        let error = found.unwrap() / capacity - 1.0;
        assert!(
            error.abs() <= within,
            "{found:?} of {capacity}, from {first} in {seconds} s steps"
        );
        assert!(steps <= 22, "{steps} steps");
    }

    #[test]
    fn it_finds_the_capacity_of_one_worker_and_of_eight_from_below_and_above() {
        for workers in [1, 8] {
            for first in [5.0, 20.0, 49.0, 1000.0] {
                for seconds in [1, 2, 10] {
                    assert_finds(queue(workers, 0.02), first, seconds, 0.08, 0);
                }
            }
        }
    }

    #[test]
    fn uneven_service_times_and_pauses_do_not_hide_it() {
        for workers in [1, 8] {
            let steady = queue(workers, 0.02);
            for seed in 0..10 {
                assert_finds(
                    Queue {
                        varies: true,
                        ..steady
                    },
                    20.0,
                    10,
                    0.15,
                    seed,
                );
                let pause = (seed as f64 + 0.7, 0.3);
                assert_finds(Queue { pause, ..steady }, 20.0, 10, 0.1, 0);
            }
        }
    }

    #[test]
    fn a_slow_webhook_is_not_taken_for_a_full_one() {
        assert_finds(queue(100, 2.0), 5.0, 10, 0.15, 0);
        let step = queue(100, 2.0).step(5.0, 2, &mut fastrand::Rng::new());
        assert_eq!(step.limit, Some(StepFailure::TooShort));
        assert_eq!(next_rate(&[step], 100.0), None);
    }

    #[test]
    fn a_plain_overload_is_cut_short_and_gives_the_rate_that_was_served() {
        let step = queue(1, 0.02).step(200.0, 10, &mut fastrand::Rng::new());
        assert_eq!(step.limit, Some(StepFailure::Backlog));
        assert!(step.sent < 150, "{}", step.sent);
        assert!((step.served_rate().unwrap() - 50.0).abs() < 2.0);
    }

    #[test]
    fn one_bad_step_is_tried_again() {
        let (mut random, mut count) = (fastrand::Rng::new(), 0);
        let (found, _) = sweep(20.0, 1000.0, |rate| {
            count += 1;
            queue(8, if count == 2 { 0.5 } else { 0.02 }).step(rate, 10, &mut random)
        });
        assert!((375.0..=410.0).contains(&found.unwrap()), "{found:?}");
    }

    #[test]
    fn it_goes_no_higher_than_asked_and_no_further_after_a_stop() {
        let mut random = fastrand::Rng::new();
        let found = sweep(20.0, 50.0, |rate| queue(8, 0.02).step(rate, 2, &mut random));
        assert_eq!(found, (Some(50.0), 4));

        let stopped_above_25 = |rate: f64| {
            let mut step = queue(8, 0.02).step(rate, 2, &mut random);
            if rate > 25.0 {
                step.outcomes = [(Outcome::Failed, 1)].into();
                step.stopped = Some("1%".into());
                step.limit = StepFailure::of(&step, TIMEOUT, TIMEOUT, false);
            }
            step
        };
        assert_eq!(sweep(20.0, 400.0, stopped_above_25), (Some(20.0), 2));
    }
}
