//! `--baseline`: whether a run is worse than an earlier one, by more than chance and a tolerance.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::result::LoadPath;
use super::sweep::Knee;
use super::{BenchOptions, BenchResult, Measurement};
use crate::input;
use crate::record::summary::listed;
use crate::redact::without_url_secrets;
use crate::util::text::decode;
use crate::util::units::show_millis;

/// The largest file that is read as a baseline.
const MAX_FILE_BYTES: usize = 8 << 20;
/// How many standard errors count as chance. It is wide, since neighbouring calls are not
/// independent.
const STANDARD_ERRORS: f64 = 3.0;
/// The smallest change that counts. Two runs on one machine differ by this much.
const MIN_CHANGE_MS: f64 = 1.0;
/// The share of failed calls above which the percentiles are partly those of failures.
const MAX_FAILED_SHARE: f64 = 0.01;
/// How `target` ends in a stored result that went through the apiserver and has no `route`.
const V1_APISERVER_SUFFIX: &str = ", through the apiserver";

/// Whether a run, or one of its figures, is worse than the baseline's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BaselineVerdict {
    Regressed,
    NoRegression,
    NotComparable,
}

impl BaselineVerdict {
    fn regressed_if(is_worse: bool) -> Self {
        if is_worse {
            Self::Regressed
        } else {
            Self::NoRegression
        }
    }
}

/// One figure in the baseline and in this run.
#[derive(Serialize, Deserialize)]
pub struct ComparedFigure {
    pub name: String,
    pub before: f64,
    pub now: f64,
    pub result: BaselineVerdict,
    /// Why it is not comparable.
    pub reason: Option<String>,
}

impl ComparedFigure {
    fn new(name: &str, before: f64, now: f64, is_worse: Result<bool, &str>) -> Self {
        Self {
            name: name.into(),
            before,
            now,
            result: is_worse.map_or(
                BaselineVerdict::NotComparable,
                BaselineVerdict::regressed_if,
            ),
            reason: is_worse.err().map(Into::into),
        }
    }

    /// Its name, its value before and now, and the result.
    pub fn cells(&self) -> [String; 4] {
        let shown = |value: f64| match self.name.as_str() {
            "highest_rate" => format!("{value}/s"),
            "failed" => format!("{value:.1}%"),
            _ => show_millis(value),
        };
        let result = match (&self.reason, self.result) {
            (Some(reason), _) => format!("not judged: {reason}"),
            (None, BaselineVerdict::Regressed) => "regressed".into(),
            (None, _) => "ok".into(),
        };
        [
            self.name.clone(),
            shown(self.before),
            shown(self.now),
            result,
        ]
    }
}

/// How a run compares with its baseline, in all and figure by figure.
#[derive(Serialize, Deserialize)]
pub struct BaselineComparison {
    pub result: BaselineVerdict,
    /// Why the runs are not comparable.
    pub reason: Option<String>,
    pub tolerance_percent: f64,
    pub figures: Vec<ComparedFigure>,
    pub notes: Vec<String>,
}

impl BaselineComparison {
    pub fn sentence(&self) -> String {
        let bound = format!("chance and a tolerance of {}%", self.tolerance_percent);
        match (&self.reason, self.result) {
            (Some(reason), _) => format!("This run and the baseline are not comparable: {reason}."),
            (None, BaselineVerdict::Regressed) => {
                format!("This run regressed from the baseline, beyond {bound}.")
            }
            (None, _) => format!("This run is no worse than the baseline, within {bound}."),
        }
    }
}

/// The stored result of an earlier run.
pub struct Baseline(BenchResult);

impl Baseline {
    /// Reads a baseline, and refuses one that this benchmark could not be compared with.
    pub fn read_for(path: &Path, options: &BenchOptions) -> Result<Self> {
        let baseline = Self::read(path)?;
        let rate = match options.sweep_to {
            Some(_) => None,
            None => Some(options.rate),
        };
        baseline.check(rate, options.path)?;
        Ok(baseline)
    }

    pub fn read(path: &Path) -> Result<Self> {
        const SAVE: &str = "save one with `bench -o json > FILE`";
        let bytes = input::open(path).and_then(|file| input::at_most(file, MAX_FILE_BYTES));
        let bytes = bytes.with_context(|| format!("cannot read it; check the path, or {SAVE}"))?;
        let bytes = bytes.with_context(|| format!("it is too large for a result; {SAVE}"))?;
        let text = decode(&bytes);
        ensure!(
            !text.trim().is_empty(),
            "it is empty, as it is when `>` names the same file; {SAVE}"
        );
        let mut result: BenchResult = serde_json::from_str(&text)
            .with_context(|| format!("it is not one result of bench; {SAVE}"))?;
        if result.route.is_none() && result.overall.target.ends_with(V1_APISERVER_SUFFIX) {
            result.route = Some(LoadPath::Apiserver);
        }
        // An earlier release stored the URL with its query.
        result.overall.target = without_url_secrets(&result.overall.target);
        Ok(Self(result))
    }

    /// Refuses, before any load is sent, a run that could not be compared. A sweep has no `rate`.
    pub fn check(&self, rate: Option<f64>, route: LoadPath) -> Result<()> {
        match self.mismatch(rate, route) {
            Some(why) => anyhow::bail!("the runs are not comparable: {why}"),
            None => Ok(()),
        }
    }

    fn mismatch(&self, rate: Option<f64>, route: LoadPath) -> Option<String> {
        let BenchResult {
            overall,
            sweep,
            highest_rate,
            ..
        } = &self.0;
        let same_route = match self.0.route {
            Some(before) => before == route,
            // A result without the field does not tell the other two paths apart.
            None => route != LoadPath::Apiserver,
        };
        let why = match (rate, sweep.first()) {
            _ if !same_route => {
                "they differ in --through-apiserver or --in-cluster; use the baseline's"
            }
            (Some(_), Some(_)) => "the baseline is a sweep; add --sweep",
            (None, None) => "the baseline is not a sweep; leave out --sweep",
            (None, _) if highest_rate.is_none() => "no rate held in the baseline; record it again",
            (None, Some(step)) if step.backlog_growth.is_none() => {
                "the baseline's sweep did not look for a backlog, \
                 so its rate may be too high; record it again"
            }
            (Some(rate), _) if (rate / overall.rate - 1.0).abs() > 1e-9 => {
                let before = overall.rate;
                return Some(format!(
                    "the baseline ran at {before} calls/s; give --rate {before}"
                ));
            }
            _ if overall.mostly_failed() => "most of the baseline's calls failed; record it again",
            _ if overall.stopped.is_some() => "the baseline was stopped early; record it again",
            _ => return None,
        };
        Some(why.into())
    }

    /// Compares a run that `check` has passed with the baseline.
    pub fn compare(&self, now: &BenchResult, tolerance_percent: f64) -> BaselineComparison {
        let before = &self.0;
        let tolerance = tolerance_percent / 100.0;
        let mut comparison = BaselineComparison {
            result: BaselineVerdict::NotComparable,
            reason: None,
            tolerance_percent,
            figures: Vec::new(),
            notes: notes(before, now),
        };
        if let (Some(old), Some(new)) = (&before.reviews, &now.reviews)
            && old.kinds != new.kinds
        {
            let (old, new) = (listed(&old.kinds), listed(&new.kinds));
            comparison.reason = Some(format!("the baseline sent {old}, and this run {new}"));
            return comparison;
        }
        comparison.figures = match before.highest_rate {
            Some(rate) => vec![capacity(rate, now, tolerance)],
            None => at_one_rate(&before.overall, &now.overall, tolerance),
        };
        let mut verdicts = comparison.figures.iter().map(|figure| figure.result);
        if verdicts.any(|verdict| verdict == BaselineVerdict::Regressed) {
            comparison.result = BaselineVerdict::Regressed;
        } else {
            // With the first figure unjudged, a pass would say nothing.
            comparison.result = comparison.figures[0].result;
            comparison.reason.clone_from(&comparison.figures[0].reason);
        }
        comparison
    }
}

/// The differences between the runs that do not stop a comparison, but may explain its result.
fn notes(before: &BenchResult, now: &BenchResult) -> Vec<String> {
    let (old, new) = (&before.overall, &now.overall);
    let mut notes = Vec::new();
    if old.target != new.target {
        notes.push(format!("The baseline's target was {}.", old.target));
    }
    if !old.outcomes.keys().eq(new.outcomes.keys()) {
        let outcomes = listed(&old.outcomes);
        notes.push(format!("The baseline's outcomes were others: {outcomes}."));
    }
    if before.reviews.is_none() {
        notes.push("The baseline does not say which reviews it sent.".into());
    }
    if !old.kept_up {
        notes.push("The baseline's calls left late, so its latency may be too high.".into());
    }
    notes
}

/// Compares the highest rates of two sweeps. The capacity lies below the first rate that did not
/// hold, so that is what must be too low.
fn capacity(before: f64, now: &BenchResult, tolerance: f64) -> ComparedFigure {
    let held = now.highest_rate.unwrap_or(0.0);
    let least = before * (1.0 - tolerance);
    let beyond = Knee::of(&now.sweep).beyond;
    let ceiling = beyond.filter(|step| step.limit.is_some_and(|limit| limit.is_due_to_webhook()));
    let is_worse = match ceiling {
        _ if held >= least => Ok(false),
        Some(step) if step.rate <= least || step.failed() > 0 => Ok(true),
        Some(_) => Ok(false),
        None => Err("this sweep ended below the baseline's rate, and not for the webhook's sake"),
    };
    ComparedFigure::new("highest_rate", before, held, is_worse)
}

/// Compares the percentiles and the failures of two runs at one rate.
fn at_one_rate(before: &Measurement, now: &Measurement, tolerance: f64) -> Vec<ComparedFigure> {
    let percentiles =
        |run: &Measurement| [run.latency_ms.p50, run.latency_ms.p90, run.latency_ms.p99];
    let values = percentiles(before).into_iter().zip(percentiles(now));
    let mut figures = Vec::new();
    for ((name, share), (old, new)) in [("p50", 0.5), ("p90", 0.9), ("p99", 0.99)]
        .into_iter()
        .zip(values)
    {
        let is_worse = is_slower(before, now, share, tolerance);
        figures.push(ComparedFigure::new(
            name,
            old.unwrap_or(0.0),
            new.unwrap_or(0.0),
            is_worse,
        ));
    }
    let (old, new) = (before.failed_share(), now.failed_share());
    let pooled =
        (before.failed() as f64 + now.failed() as f64) / (before.sent as f64 + now.sent as f64);
    let variance = pooled * (1.0 - pooled) * (1.0 / before.sent as f64 + 1.0 / now.sent as f64);
    let fails_more = new > old * (1.0 + tolerance) + STANDARD_ERRORS * variance.sqrt();
    figures.push(ComparedFigure::new(
        "failed",
        100.0 * old,
        100.0 * new,
        Ok(fails_more),
    ));
    figures
}

/// Whether the percentile at `share` is worse beyond chance and the tolerance, or why that cannot
/// be told.
fn is_slower(
    before: &Measurement,
    now: &Measurement,
    share: f64,
    tolerance: f64,
) -> Result<bool, &'static str> {
    if now.stopped.is_some() {
        return Err("this run was stopped early");
    }
    if before.failed_share().max(now.failed_share()) > MAX_FAILED_SHARE {
        return Err("over 1% of the calls failed");
    }
    if !now.kept_up && share > 0.5 {
        return Err("calls left late, so part of the tail is ours");
    }
    let margin =
        |run: &Measurement| STANDARD_ERRORS * (share * (1.0 - share) / run.sent as f64).sqrt();
    let most_before = latency_at(before, share + margin(before));
    let least_now = latency_at(now, share - margin(now));
    let (most_before, least_now) = most_before.zip(least_now).ok_or("too few calls")?;
    Ok(least_now > (most_before * (1.0 + tolerance)).max(most_before + MIN_CHANGE_MS))
}

/// The latency below which this share of the calls lie, between the points that a result gives.
fn latency_at(run: &Measurement, share: f64) -> Option<f64> {
    let latency = &run.latency_ms;
    let mut points = vec![
        (0.0, run.histogram.first()?.0 / 2.0),
        (0.5, latency.p50?),
        (0.9, latency.p90?),
        (0.99, latency.p99?),
        (1.0, latency.max?),
    ];
    let mut so_far = 0.0;
    for (bound, calls) in &run.histogram {
        so_far += *calls as f64;
        points.push((so_far / run.sent as f64, *bound));
    }
    points.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    let pair = points
        .windows(2)
        .find(|pair| pair[0].0 < share && share <= pair[1].0)?;
    let ((from, low), (to, high)) = (pair[0], pair[1]);
    Some(low + (high - low) * (share - from) / (to - from))
}

#[cfg(test)]
mod tests {
    use super::BaselineVerdict::{NoRegression, NotComparable, Regressed};
    use super::*;
    use crate::commands::bench::sweep::StepFailure;
    use crate::load::SendCounts;
    use crate::record::Outcome;
    use crate::record::summary::CallSummary;

    /// Latencies spread upward from `ms`, with a long tail.
    fn run(calls: u32, ms: f64, failed: u32, seed: u64) -> BenchResult {
        let (mut summary, mut random) = (CallSummary::default(), fastrand::Rng::with_seed(seed));
        for call in 0..calls {
            let outcome = if call < failed {
                Outcome::Failed
            } else {
                Outcome::Allowed
            };
            summary.add_call(outcome, None, ms * (1.0 - 0.5 * (1.0 - random.f64()).ln()));
        }
        let overall = Measurement::new("a", 20.0, &summary, &SendCounts::default());
        BenchResult {
            overall,
            ..BenchResult::default()
        }
    }

    fn judged(before: BenchResult, now: BenchResult) -> BaselineVerdict {
        Baseline(before).compare(&now, 20.0).result
    }

    #[test]
    fn the_same_webhook_passes_and_one_that_takes_twice_as_long_does_not() {
        for seed in 0..40 {
            for calls in [20, 200, 2000] {
                let verdict = judged(run(calls, 20.0, 0, seed), run(calls, 20.0, 0, seed + 99));
                assert_eq!(verdict, NoRegression);
            }
            assert_eq!(
                judged(run(200, 20.0, 0, seed), run(200, 40.0, 0, seed + 99)),
                Regressed
            );
        }
    }

    #[test]
    fn a_change_within_the_tolerance_or_under_a_millisecond_passes() {
        assert_eq!(
            judged(run(5000, 20.0, 0, 1), run(5000, 23.0, 0, 2)),
            NoRegression
        );
        assert_eq!(
            judged(run(5000, 0.1, 0, 1), run(5000, 0.2, 0, 2)),
            NoRegression
        );
        let strict = Baseline(run(5000, 20.0, 0, 1)).compare(&run(5000, 23.0, 0, 2), 5.0);
        assert_eq!(strict.result, Regressed);
    }

    #[test]
    fn quick_failures_are_no_improvement_and_a_few_calls_are_no_proof() {
        assert_eq!(
            judged(run(200, 20.0, 0, 1), run(200, 1.0, 150, 2)),
            Regressed
        );
        assert_eq!(
            judged(run(5, 20.0, 0, 1), run(5, 20.0, 0, 2)),
            NotComparable
        );
    }

    #[test]
    fn sweeps_are_compared_by_their_knees() {
        let sweep = |held: f64, limit| {
            let step = |rate, limit| Measurement {
                rate,
                limit,
                ..Measurement::default()
            };
            let sweep = vec![step(held, None), step(held * 1.05, limit)];
            BenchResult {
                sweep,
                highest_rate: Some(held),
                ..BenchResult::default()
            }
        };
        let against =
            |held, limit| judged(sweep(100.0, Some(StepFailure::Backlog)), sweep(held, limit));
        assert_eq!(against(90.0, Some(StepFailure::Backlog)), NoRegression);
        assert_eq!(against(60.0, Some(StepFailure::Backlog)), Regressed);
        assert_eq!(against(60.0, Some(StepFailure::Sender)), NotComparable);
        assert_eq!(against(60.0, None), NotComparable);
    }
}
