//! Whether a benchmark passes, which decides the exit code.

use super::{BaselineVerdict, BenchResult, FailCondition, Measurement};
use crate::util::text::counted;

/// Whether a run passes, and why not.
#[derive(Debug, PartialEq)]
pub enum BenchVerdict {
    Passed,
    Failed(Vec<String>),
    /// It would pass, but its figures do not show that it should.
    Inconclusive(String),
}

pub fn judge(result: &BenchResult, conditions: &[FailCondition]) -> BenchVerdict {
    let mut reasons = Vec::new();
    if calls_failed(result, conditions) {
        let sum = |of: fn(&Measurement) -> u64| result.targets().map(of).sum::<u64>();
        let failed = sum(Measurement::failed).max(result.failed_open.unwrap_or(0));
        reasons.push(format!(
            "{failed} of {} failed",
            counted(sum(|one| one.sent), "call")
        ));
    }
    if no_rate_held(result) {
        reasons.push("no rate held".into());
    }
    for condition in conditions {
        reasons.extend(result.targets().filter_map(|one| condition.breach(one)));
    }
    let baseline_if = |verdict| {
        let comparison = result.baseline.as_ref();
        comparison
            .filter(|comparison| comparison.result == verdict)
            .map(|comparison| comparison.sentence())
    };
    let inconclusive = result.inconclusive.as_ref().filter(|_| reasons.is_empty());
    if let Some(why) = inconclusive {
        return BenchVerdict::Inconclusive(format!(
            "cannot tell whether the webhook answered: {why}"
        ));
    }
    reasons.extend(baseline_if(BaselineVerdict::Regressed));
    if !reasons.is_empty() {
        return BenchVerdict::Failed(reasons);
    }
    baseline_if(BaselineVerdict::NotComparable)
        .map_or(BenchVerdict::Passed, BenchVerdict::Inconclusive)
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
        judge(result, &conditions) == BenchVerdict::Passed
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
