//! `--baseline`: whether a run is worse than an earlier one, by more than chance and a tolerance.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::results::Route;
use super::sweep::Knee;
use super::{Measured, Results};
use crate::input;
use crate::record::summary::listed;
use crate::util::text::decode;
use crate::util::units::show_millis;

const MAX_FILE: usize = 8 << 20;
/// In standard errors. It is wide, since neighbouring calls are not independent.
const CHANCE: f64 = 3.0;
/// Two runs on one machine differ by this much.
const LEAST_CHANGE_MS: f64 = 1.0;
/// Above this share, the percentiles are partly those of failures.
const FEW_FAILURES: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Judgement {
    Regressed,
    NoRegression,
    NotComparable,
}

impl Judgement {
    fn regressed_if(is_worse: bool) -> Self {
        if is_worse {
            Self::Regressed
        } else {
            Self::NoRegression
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub before: f64,
    pub now: f64,
    pub result: Judgement,
    /// Why it is not comparable.
    pub reason: Option<String>,
}

impl Figure {
    fn new(name: &str, before: f64, now: f64, is_worse: Result<bool, &str>) -> Self {
        Self {
            name: name.into(),
            before,
            now,
            result: is_worse.map_or(Judgement::NotComparable, Judgement::regressed_if),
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
            (None, Judgement::Regressed) => "regressed".into(),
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

#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub result: Judgement,
    /// Why the runs are not comparable.
    pub reason: Option<String>,
    pub tolerance_percent: f64,
    pub figures: Vec<Figure>,
    pub notes: Vec<String>,
}

impl Comparison {
    pub fn sentence(&self) -> String {
        let bound = format!("chance and a tolerance of {}%", self.tolerance_percent);
        match (&self.reason, self.result) {
            (Some(reason), _) => format!("This run and the baseline are not comparable: {reason}."),
            (None, Judgement::Regressed) => {
                format!("This run regressed from the baseline, beyond {bound}.")
            }
            (None, _) => format!("This run is no worse than the baseline, within {bound}."),
        }
    }
}

pub struct Baseline(Results);

impl Baseline {
    pub fn read(path: &Path) -> Result<Self> {
        const SAVE: &str = "save one with `bench -o json > FILE`";
        let bytes = input::open(path).and_then(|file| input::at_most(file, MAX_FILE));
        let bytes = bytes.with_context(|| format!("cannot read it; check the path, or {SAVE}"))?;
        let bytes = bytes.with_context(|| format!("it is too large for a result; {SAVE}"))?;
        let text = decode(&bytes);
        ensure!(
            !text.trim().is_empty(),
            "it is empty, as it is when `>` names the same file; {SAVE}"
        );
        let results = serde_json::from_str(&text);
        Ok(Self(results.with_context(|| {
            format!("it is not one result of bench; {SAVE}")
        })?))
    }

    /// Refuses, before any load is sent, a run that could not be compared. A sweep has no `rate`.
    pub fn check(&self, rate: Option<f64>, route: Route) -> Result<()> {
        match self.mismatch(rate, route) {
            Some(why) => anyhow::bail!("the runs are not comparable: {why}"),
            None => Ok(()),
        }
    }

    fn mismatch(&self, rate: Option<f64>, route: Route) -> Option<String> {
        let Results {
            overall,
            sweep,
            highest_rate,
            ..
        } = &self.0;
        let was_through_apiserver = overall
            .target
            .ends_with(super::through_apiserver::NAME_ENDING);
        let same_route = match self.0.route {
            Some(before) => before == route,
            None => was_through_apiserver == (route == Route::Apiserver),
        };
        let why = match (rate, sweep.first()) {
            _ if !same_route => {
                "they differ in --through-apiserver or --in-cluster; use the baseline's"
            }
            (Some(_), Some(_)) => "the baseline is a sweep; add --sweep",
            (None, None) => "the baseline is not a sweep; leave out --sweep",
            (None, _) if highest_rate.is_none() => "no rate held in the baseline; record it again",
            (None, Some(step)) if step.backlog_growth.is_none() => {
                "the baseline's sweep did not look for a backlog, so its rate may be too high; record it again"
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

    /// For a run that `check` has passed.
    pub fn compare(&self, now: &Results, tolerance_percent: f64) -> Comparison {
        let (before, tolerance) = (&self.0, tolerance_percent / 100.0);
        let figures = match (&before.reviews, &now.reviews, before.highest_rate) {
            (Some(old), Some(new), _) if old.kinds != new.kinds => Err(format!(
                "the baseline sent {}, and this run {}",
                listed(&old.kinds),
                listed(&new.kinds)
            )),
            (.., Some(rate)) => Ok(vec![capacity(rate, now, tolerance)]),
            _ => Ok(at_one_rate(&before.overall, &now.overall, tolerance)),
        };
        let (figures, reason) = match figures {
            Err(reason) => (Vec::new(), Some(reason)),
            Ok(figures) => {
                let has_regressed = figures.iter().any(|one| one.result == Judgement::Regressed);
                // With the first figure unjudged, a pass would say nothing.
                let reason = figures.first().and_then(|first| first.reason.clone());
                (figures, reason.filter(|_| !has_regressed))
            }
        };
        let has_regressed = figures.iter().any(|one| one.result == Judgement::Regressed);
        Comparison {
            result: match reason {
                Some(_) => Judgement::NotComparable,
                None => Judgement::regressed_if(has_regressed),
            },
            reason,
            tolerance_percent,
            figures,
            notes: notes(before, now),
        }
    }
}

fn notes(before: &Results, now: &Results) -> Vec<String> {
    let (old, new) = (&before.overall, &now.overall);
    let notes = [
        (old.target != new.target).then(|| format!("The baseline's target was {}.", old.target)),
        (!old.outcomes.keys().eq(new.outcomes.keys())).then(|| {
            format!(
                "The baseline's outcomes were others: {}.",
                listed(&old.outcomes)
            )
        }),
        (before.reviews.is_none())
            .then(|| "The baseline does not say which reviews it sent.".into()),
        (!old.kept_up)
            .then(|| "The baseline's calls left late, so its latency may be too high.".into()),
    ];
    notes.into_iter().flatten().collect()
}

/// The capacity lies below the first rate that did not hold, so that is what must be too low.
fn capacity(before: f64, now: &Results, tolerance: f64) -> Figure {
    let (held, least) = (now.highest_rate.unwrap_or(0.0), before * (1.0 - tolerance));
    let beyond = Knee::of(&now.sweep).beyond;
    let ceiling = beyond.filter(|step| step.limit.is_some_and(|limit| limit.is_the_webhooks()));
    let is_worse = match ceiling {
        _ if held >= least => Ok(false),
        Some(step) if step.rate <= least || step.failed() > 0 => Ok(true),
        Some(_) => Ok(false),
        None => Err("this sweep ended below the baseline's rate, and not for the webhook's sake"),
    };
    Figure::new("highest_rate", before, held, is_worse)
}

fn at_one_rate(before: &Measured, now: &Measured, tolerance: f64) -> Vec<Figure> {
    let percentiles = |run: &Measured| [run.latency_ms.p50, run.latency_ms.p90, run.latency_ms.p99];
    let values = percentiles(before).into_iter().zip(percentiles(now));
    let mut figures = Vec::new();
    for ((name, share), (old, new)) in [("p50", 0.5), ("p90", 0.9), ("p99", 0.99)]
        .into_iter()
        .zip(values)
    {
        let is_worse = is_slower(before, now, share, tolerance);
        figures.push(Figure::new(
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
    let fails_more = new > old * (1.0 + tolerance) + CHANCE * variance.sqrt();
    figures.push(Figure::new(
        "failed",
        100.0 * old,
        100.0 * new,
        Ok(fails_more),
    ));
    figures
}

fn is_slower(
    before: &Measured,
    now: &Measured,
    share: f64,
    tolerance: f64,
) -> Result<bool, &'static str> {
    if now.stopped.is_some() {
        return Err("this run was stopped early");
    }
    if before.failed_share().max(now.failed_share()) > FEW_FAILURES {
        return Err("over 1% of the calls failed");
    }
    if !now.kept_up && share > 0.5 {
        return Err("calls left late, so part of the tail is ours");
    }
    let margin = |run: &Measured| CHANCE * (share * (1.0 - share) / run.sent as f64).sqrt();
    let most_before = latency_at(before, share + margin(before));
    let least_now = latency_at(now, share - margin(now));
    let (most_before, least_now) = most_before.zip(least_now).ok_or("too few calls")?;
    Ok(least_now > (most_before * (1.0 + tolerance)).max(most_before + LEAST_CHANGE_MS))
}

/// The latency below which this share of the calls lie, between the points that a result gives.
fn latency_at(run: &Measured, share: f64) -> Option<f64> {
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
    use super::Judgement::{NoRegression, NotComparable, Regressed};
    use super::*;
    use crate::commands::bench::sweep::Limit;
    use crate::load::schedule::Tally;
    use crate::record::Outcome;
    use crate::record::summary::Summary;

    /// Latencies spread upward from `ms`, with a long tail.
    fn run(calls: u32, ms: f64, failed: u32, seed: u64) -> Results {
        let (mut summary, mut random) = (Summary::default(), fastrand::Rng::with_seed(seed));
        for call in 0..calls {
            let outcome = if call < failed {
                Outcome::Failed
            } else {
                Outcome::Allowed
            };
            summary.add_call(outcome, None, ms * (1.0 - 0.5 * (1.0 - random.f64()).ln()));
        }
        let overall = Measured::new("a", 20.0, &summary, &Tally::default());
        Results {
            overall,
            ..Results::default()
        }
    }

    fn judged(before: Results, now: Results) -> Judgement {
        Baseline(before).compare(&now, 20.0).result
    }

    #[test]
    fn the_same_webhook_passes_and_one_that_takes_twice_as_long_does_not() {
        for seed in 0..40 {
            for calls in [20, 200, 2000] {
                let judgement = judged(run(calls, 20.0, 0, seed), run(calls, 20.0, 0, seed + 99));
                assert_eq!(judgement, NoRegression);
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
            let step = |rate, limit| Measured {
                rate,
                limit,
                ..Measured::default()
            };
            let sweep = vec![step(held, None), step(held * 1.05, limit)];
            Results {
                sweep,
                highest_rate: Some(held),
                ..Results::default()
            }
        };
        let against = |held, limit| judged(sweep(100.0, Some(Limit::Backlog)), sweep(held, limit));
        assert_eq!(against(90.0, Some(Limit::Backlog)), NoRegression);
        assert_eq!(against(60.0, Some(Limit::Backlog)), Regressed);
        assert_eq!(against(60.0, Some(Limit::Sender)), NotComparable);
        assert_eq!(against(60.0, None), NotComparable);
    }
}
