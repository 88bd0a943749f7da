//! Waiting for a condition by checking it again and again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// How often to check a condition, and for how long.
///
/// The first check is made at once, and the last one starts at or after the deadline. A check is
/// never cancelled, so one that may hang needs a timeout of its own. Requests to the apiserver
/// have one.
#[derive(Clone, Copy, Debug)]
pub struct Polling {
    /// The pause between the end of one check and the start of the next.
    pub interval: Duration,
    /// The time from the first check to the deadline. `Duration::MAX` waits without end.
    pub timeout: Duration,
}

impl Polling {
    pub const fn new(interval: Duration, timeout: Duration) -> Self {
        Self { interval, timeout }
    }

    /// Returns the first `Ok`, or the last `Err` once the deadline has passed.
    pub async fn until_ok<T, E>(
        self,
        mut check: impl AsyncFnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        let start = Instant::now();
        loop {
            let is_last = start.elapsed() >= self.timeout;
            let result = check().await;
            if result.is_ok() || is_last {
                return result;
            }
            let left = self.timeout.saturating_sub(start.elapsed());
            sleep(self.interval.min(left)).await;
        }
    }

    /// Returns the first `Some` or the first `Err`, or `None` once the deadline has passed.
    pub async fn until_some<T, E>(
        self,
        mut check: impl AsyncFnMut() -> Result<Option<T>, E>,
    ) -> Result<Option<T>, E> {
        let settled = self.until_ok(async move || check().await.transpose().ok_or(()));
        settled.await.ok().transpose()
    }

    /// Returns whether the condition came to hold by the deadline.
    pub async fn until(self, mut holds: impl AsyncFnMut() -> bool) -> bool {
        let settled = self.until_ok(async move || if holds().await { Ok(()) } else { Err(()) });
        settled.await.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WITHOUT_END: Polling = Polling::new(Duration::from_millis(1), Duration::MAX);

    #[tokio::test]
    async fn polling_ends_when_the_condition_holds() {
        let mut checks = 0;
        let is_third = async || {
            checks += 1;
            checks == 3
        };
        assert!(WITHOUT_END.until(is_third).await);
        assert_eq!(checks, 3);
    }

    #[tokio::test]
    async fn an_error_ends_the_wait_for_a_value() {
        let refused = async || Err::<Option<()>, _>("refused");
        assert_eq!(WITHOUT_END.until_some(refused).await, Err("refused"));
    }

    #[tokio::test]
    async fn the_last_check_is_made_at_the_deadline_however_long_the_interval() {
        let polling = Polling::new(Duration::from_secs(3600), Duration::from_millis(20));
        let start = Instant::now();
        let never = async || Err::<(), _>(start.elapsed());
        assert!(polling.until_ok(never).await.unwrap_err() >= polling.timeout);
    }

    #[tokio::test]
    async fn a_timeout_of_zero_still_checks_once() {
        let once = Polling::new(Duration::ZERO, Duration::ZERO);
        assert_eq!(
            once.until_some(async || Ok::<_, ()>(Some(1))).await,
            Ok(Some(1))
        );
        assert_eq!(
            once.until_some(async || Ok::<Option<u8>, ()>(None)).await,
            Ok(None)
        );
    }
}
