//! The calls of one run to one target, as they end.

use std::time::Duration;

use super::results::{Measured, Stretch};
use crate::admission::Verdict;
use crate::load::schedule::{LATE, Tally};
use crate::record::Outcome;
use crate::record::summary::Summary;
use crate::util::units::millis;

const STRETCHES: usize = 20;

#[derive(Clone, Default)]
pub struct Counts {
    all: Summary,
    answered: Summary,
    /// A failure's time says nothing of how fast a webhook answers, so these leave it out.
    stretches: [Summary; STRETCHES],
    held_back: u64,
}

impl Counts {
    /// `due` is how far into the run the call was due, from 0 to under 1.
    pub fn add(&mut self, due: f64, latency: Duration, waited: Duration, verdict: &Verdict) {
        let add = |to: &mut Summary| to.add_call(verdict.outcome, verdict.cause, millis(latency));
        add(&mut self.all);
        if verdict.outcome != Outcome::Failed {
            add(&mut self.answered);
            add(&mut self.stretches[(due * STRETCHES as f64 + 1e-9) as usize % STRETCHES]);
        }
        self.held_back += u64::from(waited > LATE);
    }

    pub fn measured(&self, target: &str, rate: f64, duration: Duration, tally: &Tally) -> Measured {
        let stretch = |(index, summary): (usize, &Summary)| Stretch {
            until_s: duration.as_secs_f64() * (index + 1) as f64 / STRETCHES as f64,
            p50_ms: summary.percentile(0.5),
            p99_ms: summary.percentile(0.99),
        };
        let any_failed = self.answered.calls < self.all.calls;
        Measured {
            answered_latency_ms: any_failed.then(|| self.answered.latency()),
            held_back: self.held_back,
            timeline: self.stretches.iter().enumerate().map(stretch).collect(),
            ..Measured::new(target, rate, &self.all, tally)
        }
    }
}
