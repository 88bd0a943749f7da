//! When each call that the apiserver may send again first arrived. A retry or a redirect keeps the
//! first attempt's deadline, but states a stale timeout or none.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::util::sync::lock;

/// The most attempts that are remembered. The oldest is forgotten first.
const REMEMBERED: usize = 1024;

/// The UID and the start of each recent call that the webhook redirected or asked to be retried.
#[derive(Default)]
pub struct RetriedCalls(Mutex<VecDeque<(String, Instant)>>);

impl RetriedCalls {
    /// Remembers an attempt whose answer makes the apiserver send the call again.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retry_is_charged_from_its_first_attempt_within_the_budget() {
        let first = Instant::now();
        let at = |seconds| first + Duration::from_secs(seconds);
        let calls = RetriedCalls::default();
        calls.expect_another("a", at(0));
        calls.expect_another("a", at(2));
        let spent = |uid, seconds| calls.spent_before(uid, at(seconds), Duration::from_secs(10));
        assert_eq!(spent("a", 3).as_secs(), 3);
        assert_eq!(spent("a", 11).as_secs(), 9);
        assert_eq!(spent("b", 3).as_secs(), 0);
    }
}
