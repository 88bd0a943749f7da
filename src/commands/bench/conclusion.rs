//! Whether a benchmark passes, which decides the exit code.

use anyhow::{Result, bail};

use super::{BaselineVerdict, BenchResult, FailCondition, Measurement};

/// Whether the run passes, with each reason that it does not on stderr. A run that would pass but
/// is inconclusive, or cannot be compared with its baseline, is an error.
pub fn passes(result: &BenchResult, conditions: &[FailCondition]) -> Result<bool> {
    let mut passes = !calls_failed(result, conditions) && !no_rate_held(result);
    for condition in conditions {
        for breach in result.targets().filter_map(|one| condition.breach(one)) {
            tracing::error!("{breach}");
            passes = false;
        }
    }
    if passes && let Some(why) = &result.inconclusive {
        bail!("cannot tell whether the webhook answered: {why}");
    }
    let Some(comparison) = &result.baseline else {
        return Ok(passes);
    };
    match comparison.result {
        BaselineVerdict::Regressed => {
            tracing::error!("{}", comparison.sentence());
            Ok(false)
        }
        BaselineVerdict::NotComparable if passes => bail!("{}", comparison.sentence()),
        _ => Ok(passes),
    }
}

/// Any failed call counts, unless a condition says how many may fail. A sweep is meant to go on
/// until calls fail, so those that failed open do not count against the rate that held.
fn calls_failed(result: &BenchResult, conditions: &[FailCondition]) -> bool {
    if conditions.iter().any(FailCondition::is_about_failures) {
        return false;
    }
    let failed_open = result.failed_open.unwrap_or(0) > 0 && result.highest_rate.is_none();
    failed_open
        || result
            .targets()
            .map(Measurement::failed)
            .any(|failed| failed > 0)
}

fn no_rate_held(result: &BenchResult) -> bool {
    !result.sweep.is_empty() && result.highest_rate.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Outcome;

    fn passes_if(result: &BenchResult, conditions: &[&str]) -> bool {
        let conditions: Vec<_> = conditions
            .iter()
            .map(|text| text.parse().unwrap())
            .collect();
        passes(result, &conditions).unwrap()
    }

    #[test]
    fn one_failed_call_fails_the_run_unless_a_condition_allows_it() {
        let mut result = BenchResult::default();
        result.overall.sent = 200;
        assert!(passes_if(&result, &[]));
        result.overall.outcomes.insert(Outcome::Failed, 2);
        assert!(!passes_if(&result, &[]) && !passes_if(&result, &["p99>1s"]));
        assert!(passes_if(&result, &["failed>1%"]) && passes_if(&result, &["failed>2"]));
        assert!(!passes_if(&result, &["failed>=1%"]) && !passes_if(&result, &["failed>1"]));
    }

    #[test]
    fn calls_that_failed_open_fail_a_run_but_not_a_sweep_in_which_a_rate_held() {
        let mut result = BenchResult {
            failed_open: Some(1),
            ..BenchResult::default()
        };
        assert!(!passes_if(&result, &[]));
        result.sweep.push(Measurement::default());
        assert!(!passes_if(&result, &["failed>100%"]));
        result.highest_rate = Some(20.0);
        assert!(passes_if(&result, &[]));
    }
}
