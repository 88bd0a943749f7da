//! One run, a comparison, or a sweep.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::connections::Connections;
use super::counts::Counts;
use super::results::{Difference, Measured, Results};
use super::sweep::{Knee, Limit, next_rate};
use crate::admission::Verdict;
use crate::load::destination::Destination;
use crate::load::inputs::{Inputs, Template};
use crate::load::schedule::{Schedule, drive_until};
use crate::record::{Outcome, TextPolicy};
use crate::util::units::millis;
use crate::webhooks::Registration;

/// After a step with failures, single calls ask whether the webhook has recovered.
const RECOVERY_CALLS: usize = 12;
const RECOVERY_INTERVAL: Duration = Duration::from_millis(250);

pub struct Run {
    pub rate: f64,
    pub duration: Duration,
    /// Sweep up to this rate.
    pub sweep_to: Option<f64>,
    /// Each target gets the full rate, and they are compared. Otherwise they are replicas that share it.
    pub comparing: bool,
    pub careful: bool,
    pub timeout: Duration,
    pub text_policy: TextPolicy,
    pub progress: ProgressBar,
    pub interrupted: CancellationToken,
}

impl Run {
    pub async fn direct(
        &self,
        destinations: &[Destination],
        inputs: &Inputs,
        dry_run: bool,
    ) -> Result<Results> {
        let version = destinations[0]
            .webhook
            .as_ref()
            .map_or("v1", Registration::review_version);
        let templates: Vec<Template> = inputs
            .reviews(version)
            .map(|review| Template::new(review, dry_run))
            .collect::<Result<_>>()?;
        let callers: Vec<_> = destinations
            .iter()
            .map(|destination| {
                destination
                    .caller(&destination.path, None)
                    .keeping_connections()
            })
            .collect();
        callers[0].warm_up().await;
        let names: Vec<&str> = destinations
            .iter()
            .map(|destination| destination.name.as_str())
            .collect();
        let connections: Vec<_> = names
            .iter()
            .map(|_| Connections::new(self.timeout))
            .collect();
        Ok(self
            .measure(
                &names,
                inputs.largest(),
                Some(&connections),
                async |target, round| {
                    callers[target]
                        .call(templates[round % templates.len()].fresh().0)
                        .await
                },
            )
            .await)
    }

    /// `connections` has one for each target, where each call takes a connection.
    pub(super) async fn measure(
        &self,
        names: &[&str],
        largest_body: usize,
        connections: Option<&[Connections]>,
        call: impl AsyncFn(usize, usize) -> Verdict,
    ) -> Results {
        let at_rate = async |rate| {
            self.at_rate(rate, names, largest_body, connections, &call)
                .await
        };
        let Some(highest) = self.sweep_to else {
            return at_rate(self.rate).await;
        };
        let (mut runs, mut sweep, mut next) = (Vec::new(), Vec::new(), Some(self.rate));
        while let Some(rate) = next {
            let run = at_rate(rate).await;
            sweep.push(run.overall.clone());
            next = next_rate(&sweep, highest);
            // A step waits for its calls, so only those that failed can still be in the webhook's queue.
            if next.is_some() && run.overall.failed() > 0 {
                let recovery = self.recovers(&sweep, names.len(), &call);
                let stopped = match self.interrupted.run_until_cancelled(recovery).await {
                    Some(true) => None,
                    Some(false) => Some(format!("the webhook did not recover from {rate} calls/s")),
                    None => Some("interrupted".into()),
                };
                if let Some(last) = sweep.last_mut().filter(|_| stopped.is_some()) {
                    (last.stopped, next) = (stopped, None);
                }
            }
            runs.push(run);
        }
        let highest_rate = Knee::of(&sweep).held.map(|held| held.rate);
        let shown = runs
            .into_iter()
            .rfind(|run| highest_rate.is_none_or(|rate| run.overall.rate == rate));
        Results {
            sweep,
            highest_rate,
            ..shown.unwrap_or_default()
        }
    }

    /// Whether every target comes to answer as it did under light load, twice in a row.
    async fn recovers(
        &self,
        sweep: &[Measured],
        targets: usize,
        call: &impl AsyncFn(usize, usize) -> Verdict,
    ) -> bool {
        self.progress
            .set_message("waiting for the webhook to recover");
        let usual_ms = sweep
            .iter()
            .filter(|step| step.failed() == 0)
            .filter_map(|step| step.latency_ms.p99);
        let slowest_ms = 2.0 * usual_ms.fold(millis(self.timeout), f64::min) + 10.0;
        let mut in_a_row = 0;
        for round in 0..RECOVERY_CALLS {
            tokio::time::sleep(RECOVERY_INTERVAL).await;
            in_a_row += 1;
            for target in 0..targets {
                let start = Instant::now();
                let has_failed = call(target, round).await.outcome == Outcome::Failed;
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
        names: &[&str],
        largest_body: usize,
        connections: Option<&[Connections]>,
        call: &impl AsyncFn(usize, usize) -> Verdict,
    ) -> Results {
        let (targets, factor) = (names.len() as u64, if self.comparing { 2 } else { 1 });
        let calls = ((rate * self.duration.as_secs_f64()).round() as u64).max(1) * factor;
        let schedule = Schedule {
            rate: rate * factor as f64,
            calls,
            max_lag: self.timeout,
            largest_body,
        };
        let share = schedule.rate / targets as f64;
        self.progress.reset();
        self.progress.set_length(calls);
        self.progress.set_message(format!("{rate} calls/s"));

        let (mut all, mut each) = (Counts::default(), vec![Counts::default(); names.len()]);
        let (mut backlog, mut first_failure) = (Backlog::new(schedule.rate, self.duration), None);
        let is_swamped = Cell::new(false);
        let send = async |index: u64| {
            let target = (index % targets) as usize;
            let call = call(target, (index / targets) as usize);
            match connections {
                Some(connections) => connections[target].carry(share, call).await,
                None => (call.await, Duration::ZERO),
            }
        };
        let count = |index: u64, latency: Duration, (verdict, waited): (Verdict, Duration)| {
            let (target, due) = (
                (index % targets) as usize,
                (index - index % factor) as f64 / calls as f64,
            );
            all.add(due, latency, waited, &verdict);
            if targets > 1 {
                each[target].add(due, latency, waited, &verdict);
            }
            if !is_swamped.get() {
                backlog.add(index, latency);
                is_swamped.set(self.sweep_to.is_some() && backlog.is_swamped());
            }
            self.progress.inc(1);
            let has_failed = verdict.outcome == Outcome::Failed;
            if first_failure.is_none() {
                first_failure = verdict
                    .failure()
                    .map(|failure| format!("{}: {failure}", names[target]));
            }
            has_failed
        };
        let tally = drive_until(
            &is_swamped,
            &schedule,
            self.careful,
            &self.interrupted,
            send,
            count,
        )
        .await;

        let each = names.iter().zip(&each).filter(|_| targets > 1);
        let each = each.map(|(name, counts)| counts.measured(name, share, self.duration, &tally));
        let mut each: Vec<_> = each.collect();
        let mut results = Results::default();
        if self.comparing {
            let (second, first) = (each.remove(1), each.remove(0));
            let both_answered = !first.mostly_failed() && !second.mostly_failed();
            results.difference =
                Difference::of(&first.timeline, &second.timeline).filter(|_| both_answered);
            (results.overall, results.compared) = (first, Some(second));
        } else {
            results.overall = all.measured(&names.join(", "), rate, self.duration, &tally);
            results.overall.backlog_growth = backlog.growth().filter(|_| tally.stopped.is_none());
            results.replicas = each;
        }
        results.overall.first_failure = first_failure;
        if self.sweep_to.is_some() {
            let is_behind = tally.late * 2 > tally.sent;
            results.overall.limit =
                Limit::of(&results.overall, self.duration, self.timeout, is_behind);
        }
        results
    }
}
