//! Sending load at one rate, or at one after another in a sweep.

use std::rc::Rc;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use tokio_util::sync::CancellationToken;

use super::backlog::BacklogCounter;
use super::connections::ConnectionBudget;
use super::counted_calls::CountedCalls;
use super::measurement::MeasurementBuilder;
use super::result::{BenchResult, Measurement, MedianDifference};
use super::sweep::{Knee, StepFailure, next_rate};
use crate::admission::Verdict;
use crate::load::{Schedule, SendCounts, StopWhen};
use crate::record::{Outcome, TextPolicy};
use crate::util::units::millis;

/// How many single calls ask whether the webhook has recovered, after a step with failures.
const RECOVERY_CALLS: usize = 12;
const RECOVERY_INTERVAL: Duration = Duration::from_millis(250);

/// The load to send, and when to stop it.
pub struct Benchmark {
    /// Calls a second, or the first rate of a sweep.
    pub rate: f64,
    /// How long each rate is sent.
    pub duration: Duration,
    /// The highest rate of a sweep, if this is one.
    pub sweep_to: Option<f64>,
    /// Whether two targets each get the full rate. Otherwise they are replicas that share it.
    pub comparing: bool,
    /// Whether the load stops at 1% of failures.
    pub stops_on_failures: bool,
    /// Whether the reviews are marked as dry runs.
    pub dry_run: bool,
    pub timeout: Duration,
    pub text_policy: TextPolicy,
    pub progress: ProgressBar,
    pub interrupted: CancellationToken,
}

/// The targets that take the calls of a benchmark in turn, and how one is called.
pub struct MeasuredTargets<F> {
    pub names: Vec<String>,
    pub largest_body: usize,
    /// One for each target, if each call takes a connection of its own.
    pub connections: Option<Vec<ConnectionBudget>>,
    /// The apiservers' counts, if the calls are dry runs. Only they show a call that failed open.
    pub counted: Option<Rc<CountedCalls>>,
    /// Makes one call, given the target's index and how many calls it has had.
    pub call: F,
}

/// The calls at one rate, as they end.
struct StepCounts {
    all: MeasurementBuilder,
    /// One for each target, which is filled only if there are several.
    each: Vec<MeasurementBuilder>,
    backlog: BacklogCounter,
    first_failure: Option<String>,
}

impl Benchmark {
    pub async fn measure(
        &self,
        targets: &MeasuredTargets<impl AsyncFn(usize, usize) -> Verdict>,
    ) -> BenchResult {
        let result = match self.sweep_to {
            Some(highest) => self.sweep(highest, targets).await,
            None => self.at_rate(self.rate, targets).await,
        };
        self.progress.finish_and_clear();
        result
    }

    /// The result at the highest rate that held, with every step of the search.
    async fn sweep(
        &self,
        highest: f64,
        targets: &MeasuredTargets<impl AsyncFn(usize, usize) -> Verdict>,
    ) -> BenchResult {
        let mut runs = Vec::new();
        let mut steps = Vec::new();
        let mut next = Some(self.rate);
        while let Some(rate) = next {
            let run = self.at_rate(rate, targets).await;
            steps.push(run.overall.clone());
            next = next_rate(&steps, highest);
            // A step waits for its calls, so only failed ones can still be in the webhook's queue.
            if next.is_some() && run.overall.failed() > 0 {
                let recovery = self.recovers(&steps, targets);
                let stopped = match self.interrupted.run_until_cancelled(recovery).await {
                    Some(true) => None,
                    Some(false) => Some(format!("the webhook did not recover from {rate} calls/s")),
                    None => Some("interrupted".into()),
                };
                if stopped.is_some() {
                    steps[runs.len()].stopped = stopped;
                    next = None;
                }
            }
            runs.push(run);
        }
        let highest_rate = Knee::of(&steps).held.map(|held| held.rate);
        let shown = runs
            .into_iter()
            .rfind(|run| highest_rate.is_none_or(|rate| run.overall.rate == rate));
        BenchResult {
            sweep: steps,
            highest_rate,
            ..shown.unwrap_or_default()
        }
    }

    /// Whether every target comes to answer as it did under light load, twice in a row.
    async fn recovers(
        &self,
        steps: &[Measurement],
        targets: &MeasuredTargets<impl AsyncFn(usize, usize) -> Verdict>,
    ) -> bool {
        self.progress
            .set_message("waiting for the webhook to recover");
        let usual_ms = steps
            .iter()
            .filter(|step| step.failed() == 0)
            .filter_map(|step| step.latency_ms.p99);
        let slowest_ms = 2.0 * usual_ms.fold(millis(self.timeout), f64::min) + 10.0;
        let mut in_a_row = 0;
        for round in 0..RECOVERY_CALLS {
            tokio::time::sleep(RECOVERY_INTERVAL).await;
            in_a_row += 1;
            for target in 0..targets.names.len() {
                let start = Instant::now();
                let has_failed = (targets.call)(target, round).await.outcome == Outcome::Failed;
                if has_failed || millis(start.elapsed()) > slowest_ms {
                    in_a_row = 0;
                }
            }
            if in_a_row == 2 {
                return true;
            }
        }
        false
    }

    async fn at_rate(
        &self,
        rate: f64,
        targets: &MeasuredTargets<impl AsyncFn(usize, usize) -> Verdict>,
    ) -> BenchResult {
        let target_count = targets.names.len();
        // A comparison sends its calls in pairs, one to each target.
        let group = if self.comparing { 2 } else { 1 };
        let calls = ((rate * self.duration.as_secs_f64()).round() as u64).max(1) * group;
        let schedule = Schedule {
            rate: rate * group as f64,
            calls,
            max_lag: self.timeout,
            largest_body: targets.largest_body,
        };
        self.progress.reset();
        self.progress.set_length(calls);
        self.progress.set_message(format!("{rate} calls/s"));

        let send = async |index: u64| {
            let target = index as usize % target_count;
            let call = (targets.call)(target, index as usize / target_count);
            let target_rate = schedule.rate / target_count as f64;
            match &targets.connections {
                Some(budgets) => budgets[target].call(target_rate, call).await,
                None => (call.await, Duration::ZERO),
            }
        };
        let stop = StopWhen::new(&self.interrupted, self.stops_on_failures);
        let mut counts = StepCounts {
            all: MeasurementBuilder::default(),
            each: vec![MeasurementBuilder::default(); target_count],
            backlog: BacklogCounter::new(schedule.rate, self.duration),
            first_failure: None,
        };
        let count = |index: u64, latency: Duration, (verdict, waited): (Verdict, Duration)| {
            let target = index as usize % target_count;
            let due = (index - index % group) as f64 / calls as f64;
            counts.all.add(due, latency, waited, &verdict);
            if target_count > 1 {
                counts.each[target].add(due, latency, waited, &verdict);
            }
            if !stop.enough.is_cancelled() {
                counts.backlog.add(index, latency);
                if self.sweep_to.is_some() && counts.backlog.is_overloaded() {
                    stop.enough.cancel();
                }
            }
            let has_failed = verdict.outcome == Outcome::Failed;
            if counts.first_failure.is_none()
                && let Some(failure) = verdict.failure()
            {
                counts.first_failure = Some(format!("{}: {failure}", targets.names[target]));
            }
            self.progress.inc(1);
            has_failed
        };
        let sending = schedule.send(&stop, send, count).await;
        let failed_open = match &targets.counted {
            Some(counted) => counted.take_remaining_failures().await,
            None => 0,
        };
        self.result_of(rate, &targets.names, counts, &sending, failed_open)
    }

    fn result_of(
        &self,
        rate: f64,
        names: &[String],
        counts: StepCounts,
        sending: &SendCounts,
        failed_open: u64,
    ) -> BenchResult {
        let of_target = |index: usize, rate| {
            counts.each[index].build(&names[index], rate, self.duration, sending)
        };
        let mut result = BenchResult::default();
        if self.comparing {
            let (first, second) = (of_target(0, rate), of_target(1, rate));
            if !first.mostly_failed() && !second.mostly_failed() {
                result.difference = MedianDifference::of(&first.timeline, &second.timeline);
            }
            result.overall = first;
            result.compared = Some(second);
        } else {
            result.overall = counts
                .all
                .build(&names.join(", "), rate, self.duration, sending);
            if sending.stopped.is_none() {
                result.overall.backlog_growth = counts.backlog.growth();
            }
            if names.len() > 1 {
                let share = rate / names.len() as f64;
                result.replicas = (0..names.len())
                    .map(|index| of_target(index, share))
                    .collect();
            }
        }
        result.overall.first_failure = counts.first_failure;
        result.overall.count_as_failed(failed_open);
        if self.sweep_to.is_some() {
            let is_behind = sending.late * 2 > sending.sent;
            result.overall.limit =
                StepFailure::of(&result.overall, self.duration, self.timeout, is_behind);
        }
        result
    }
}
