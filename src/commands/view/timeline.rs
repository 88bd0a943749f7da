//! Latency over any span of time, in a bounded number of steps.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::record::{Outcome, Record};

const STEPS: usize = 240;

/// Records may come in any order. Steps start at a millisecond, and double when there are too many.
#[derive(Default)]
pub struct Timeline {
    doublings: u32,
    steps: BTreeMap<i64, Step>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Step {
    start_unix_ms: i64,
    calls: u64,
    failed: u64,
    mean_ms: f64,
    max_ms: f64,
    /// The shortest timeout in this step.
    budget_ms: Option<u64>,
}

impl Timeline {
    pub fn add(&mut self, record: &Record) {
        let (ms, budget_ms) = (record.timing.total_ms, record.timing.budget_ms);
        let (start_unix_ms, failed) = (
            record.time.as_millisecond(),
            u64::from(record.outcome == Outcome::Failed),
        );
        self.merge(Step {
            start_unix_ms,
            calls: 1,
            failed,
            mean_ms: ms,
            max_ms: ms,
            budget_ms,
        });
        while self.steps.len() > STEPS {
            self.doublings += 1;
            std::mem::take(&mut self.steps)
                .into_values()
                .for_each(|step| self.merge(step));
        }
    }

    fn merge(&mut self, more: Step) {
        let start_unix_ms = more.start_unix_ms >> self.doublings << self.doublings;
        let step = self.steps.entry(start_unix_ms).or_insert(Step {
            start_unix_ms,
            ..Step::default()
        });
        step.calls += more.calls;
        step.failed += more.failed;
        step.mean_ms += (more.mean_ms - step.mean_ms) * (more.calls as f64 / step.calls as f64);
        step.max_ms = step.max_ms.max(more.max_ms);
        step.budget_ms = step.budget_ms.into_iter().chain(more.budget_ms).min();
    }

    pub fn steps(&self) -> Vec<Step> {
        self.steps.values().copied().collect()
    }
}
