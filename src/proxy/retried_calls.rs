//! When each call that the apiserver may send again first arrived. A retry or a redirect keeps the
//! first attempt's deadline, but states a stale timeout or none.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::util::sync::lock;

const REMEMBERED: usize = 1024;

#[derive(Default)]
pub struct Attempts(Mutex<VecDeque<(String, Instant)>>);

impl Attempts {
    pub fn expect_another(&self, uid: &str, start: Instant) {
        let mut attempts = lock(&self.0);
        if attempts.len() == REMEMBERED {
            attempts.pop_front();
        }
        attempts.push_back((uid.to_owned(), start));
    }

    /// How much of the budget had gone before this attempt.
    pub fn spent_before(&self, uid: &str, start: Instant, budget: Duration) -> Duration {
        let attempts = lock(&self.0);
        let gaps = attempts
            .iter()
            .filter(|(earlier, _)| earlier == uid)
            .map(|(_, first)| start.saturating_duration_since(*first));
        gaps.filter(|gap| *gap < budget).max().unwrap_or_default()
    }
}
