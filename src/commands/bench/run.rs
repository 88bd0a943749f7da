//! One run, a comparison, or a sweep.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use tokio_util::sync::CancellationToken;

use super::destination::Destination;
use super::inputs::{Inputs, Template};
use super::load::{Schedule, drive};
use super::results::{Difference, Measured, Results};
use crate::admission::{Verdict, gate_for};
use crate::explain::{Diagnosis, diagnose};
use crate::k8s::dry_run::DryRun;
use crate::k8s::{ApiError, Catalog, Cluster, Registration};
use crate::record::finding_code::Code;
use crate::record::summary::Summary;
use crate::record::{Cause, Gate, Outcome, TextPolicy};
use crate::util::units::millis;

const STRETCHES: usize = 20;
const SWEEP_STEP: f64 = 1.5;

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
            .map(|destination| destination.caller(&destination.path, None))
            .collect();
        callers[0].warm_up().await;
        let names: Vec<&str> = destinations
            .iter()
            .map(|destination| destination.name.as_str())
            .collect();
        Ok(self
            .measure(&names, inputs.largest(), async |target, round| {
                callers[target]
                    .call(templates[round % templates.len()].fresh().0)
                    .await
            })
            .await)
    }

    async fn measure(
        &self,
        names: &[&str],
        largest_body: usize,
        call: impl AsyncFn(usize, usize) -> Verdict,
    ) -> Results {
        let Some(highest) = self.sweep_to else {
            return self.at_rate(self.rate, names, largest_body, &call).await;
        };
        let (mut best, mut sweep, mut rate) = (None, Vec::new(), self.rate);
        loop {
            let step = self.at_rate(rate, names, largest_body, &call).await;
            sweep.push(step.overall.clone());
            let fits = step.overall.fits()
                && step
                    .overall
                    .latency_ms
                    .max
                    .is_some_and(|ms| ms <= millis(self.timeout));
            if fits || best.is_none() {
                best = Some(Results {
                    highest_rate: fits.then_some(rate),
                    ..step
                });
            }
            if !fits || rate >= highest {
                return Results {
                    sweep,
                    ..best.unwrap_or_default()
                };
            }
            rate = (rate * SWEEP_STEP).ceil().min(highest);
        }
    }

    async fn at_rate(
        &self,
        rate: f64,
        names: &[&str],
        largest_body: usize,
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
        self.progress.reset();
        self.progress.set_length(calls);
        self.progress.set_message(format!("{rate} calls/s"));

        let (mut all, mut each, mut first_failure) = (
            Summary::default(),
            vec![Summary::default(); names.len()],
            None,
        );
        let mut stretches = vec![[Summary::default(), Summary::default()]; STRETCHES];
        let send =
            async |index: u64| call((index % targets) as usize, (index / targets) as usize).await;
        let tally = drive(
            &schedule,
            self.careful,
            &self.interrupted,
            send,
            |index, latency, verdict: Verdict| {
                let target = (index % targets) as usize;
                let shared = if self.comparing {
                    &mut stretches[(index * STRETCHES as u64 / calls) as usize][target]
                } else {
                    &mut all
                };
                for summary in [shared, &mut each[target]] {
                    summary.add_call(verdict.outcome, verdict.cause, millis(latency));
                }
                self.progress.inc(1);
                let failed = verdict.outcome == Outcome::Failed;
                first_failure = first_failure.take().or_else(|| {
                    verdict
                        .failure()
                        .map(|failure| format!("{}: {failure}", names[target]))
                });
                failed
            },
        )
        .await;

        let share = if self.comparing {
            rate
        } else {
            rate / targets as f64
        };
        let mut each: Vec<Measured> = names
            .iter()
            .zip(&each)
            .map(|(name, summary)| Measured::new(name, share, summary, &tally))
            .collect();
        let mut results = match self.comparing {
            true => Results {
                compared: each.pop(),
                overall: each.remove(0),
                difference: Difference::of(&stretches),
                ..Results::default()
            },
            false => Results {
                overall: Measured::new(&names.join(", "), rate, &all, &tally),
                replicas: if targets > 1 { each } else { Vec::new() },
                ..Results::default()
            },
        };
        results.overall.first_failure = first_failure;
        results
    }
}

/// Server-side dry runs, which pass every webhook that matches and store nothing.
pub async fn through_apiserver(
    run: &Run,
    cluster: &Cluster,
    webhook: &Registration,
    inputs: &Inputs,
) -> Result<Results> {
    let mut catalog = Catalog::read(cluster).await?;
    catalog
        .read_unserved_versions(cluster, std::slice::from_ref(webhook))
        .await;
    let mut requests = Vec::new();
    for object in inputs.objects() {
        let request = DryRun::given(cluster, &catalog, object)
            .await
            .map_err(anyhow::Error::msg)?;
        if let Some(why) = request.exclusion(&catalog, webhook) {
            bail!(
                "{webhook} is not called for a {}: {why}; give an object that it matches",
                request.title()
            );
        }
        requests.push(request);
    }
    if requests.is_empty() {
        requests.push(
            DryRun::for_webhook(cluster, &catalog, webhook)
                .await
                .map_err(anyhow::Error::msg)?,
        );
    }
    let reviews: Vec<String> = requests
        .iter()
        .map(|request| request.review("v1"))
        .collect();
    let gates: Vec<Gate<'_>> = reviews
        .iter()
        .map(|review| gate_for(review.as_bytes(), run.text_policy))
        .collect();
    for (request, gate) in requests.iter().zip(&gates) {
        if let Err(error) = request.send(cluster).await
            && !diagnose(&error.message)
                .iter()
                .any(Diagnosis::involves_a_call)
        {
            bail!(
                "a dry-run {} fails before the webhook has a say: {}; give another object with --review",
                request.title(),
                error.shown(*gate)
            );
        }
    }

    // Under Ignore a failure shows only in the apiserver's metrics.
    let count = async || {
        cluster
            .counters()
            .await
            .ok()
            .map(|counters| counters.of(webhook).failed_open)
    };
    let (before, hidden, reported) = (count().await, Cell::new(0), Cell::new(0));
    let watch = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            hidden.set(
                count()
                    .await
                    .zip(before)
                    .map_or(hidden.get(), |(now, before)| now.saturating_sub(before)),
            );
        }
    };
    let call = async |_, round: usize| match requests[round % requests.len()].send(cluster).await {
        Ok(()) if reported.get() < hidden.get() => {
            reported.set(reported.get() + 1);
            Verdict {
                outcome: Outcome::Failed,
                ..Verdict::default()
            }
        }
        result => verdict_of(result, gates[round % gates.len()]),
    };
    let name = format!("{webhook}, through the apiserver");
    let names = [name.as_str()];
    let mut results = tokio::select! {
        results = run.measure(&names, inputs.largest(), call) => results,
        never = watch => never,
    };
    results.failed_open = count()
        .await
        .zip(before)
        .map(|(now, before)| now.saturating_sub(before));
    if before.is_none() {
        tracing::warn!("calls that fail open cannot be seen without the right to get /metrics");
    }
    Ok(results)
}

/// The apiserver has only prose, so a cause is the likeliest one.
fn verdict_of(result: Result<(), ApiError>, gate: Gate<'_>) -> Verdict {
    let Err(error) = result else {
        return Verdict {
            outcome: Outcome::Allowed,
            ..Verdict::default()
        };
    };
    let diagnosis = diagnose(&error.message).into_iter().next();
    if diagnosis.as_ref().is_some_and(Diagnosis::is_denial) {
        return Verdict {
            outcome: Outcome::Denied,
            ..Verdict::default()
        };
    }
    let causes = diagnosis.map(|found| found.causes).unwrap_or_default();
    let cause = causes.into_iter().find_map(|code| {
        if let Code::Cause(cause) = code {
            Some(cause)
        } else {
            None
        }
    });
    Verdict {
        outcome: Outcome::Failed,
        cause: cause.or(error.code.map(|_| Cause::HttpStatus)),
        detail: Some(error.shown(gate)),
        ..Verdict::default()
    }
}
