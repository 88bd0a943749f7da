//! How many calls may be with one target at once. HTTP/1.1 needs a connection for each, and a dial
//! for every call of a short pause costs both sides more than the pause did.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

/// How many connections beyond what the rate needs may be opened at once, and then each second.
const BURST: f64 = 16.0;
const DIALS_A_SECOND: f64 = 100.0;
/// How many times as many connections are allowed as the rate needs at the target's best speed.
const HEADROOM: f64 = 2.0;
/// How long a first answer may take before the target counts as slow, since it includes a
/// handshake.
const HANDSHAKE_TIME: Duration = Duration::from_millis(10);
/// How long a call waits for a connection. A longer stall gets one for each call, as it does from
/// the apiserver.
const MAX_WAIT: Duration = Duration::from_millis(500);
/// How often a waiting call asks again whether it may dial.
const RECHECK_INTERVAL: Duration = Duration::from_millis(2);

/// Decides when another connection may be opened. Its times count from the first call.
#[derive(Default)]
struct DialAllowance {
    granted: usize,
    fastest: Option<Duration>,
    /// The part of `BURST` that was in use at `spent_at`.
    spent: f64,
    spent_at: Duration,
}

impl DialAllowance {
    /// Whether a call that finds every connection busy may open another.
    fn grant(&mut self, rate: f64, now: Duration, is_overdue: bool) -> bool {
        let latency = self.fastest.unwrap_or(now.saturating_sub(HANDSHAKE_TIME));
        let is_needed = (self.granted as f64) < HEADROOM * rate * latency.as_secs_f64();
        if !is_needed && !is_overdue {
            let regained = (now - self.spent_at).as_secs_f64() * DIALS_A_SECOND;
            let spent = (self.spent - regained).max(0.0) + 1.0;
            if spent > BURST {
                return false;
            }
            self.spent = spent;
            self.spent_at = now;
        }
        self.granted += 1;
        true
    }

    fn answered_in(&mut self, took: Duration) {
        self.fastest = Some(self.fastest.map_or(took, |fastest| fastest.min(took)));
    }
}

/// Limits the calls that are with one target at once, and so the connections to it.
pub struct ConnectionBudget {
    free: Semaphore,
    /// Keeps waiting calls in order, so that only the first of them needs a timer.
    queue: Mutex<()>,
    allowance: RefCell<DialAllowance>,
    start: Instant,
    max_wait: Duration,
}

impl ConnectionBudget {
    pub fn new(timeout: Duration) -> Self {
        Self {
            free: Semaphore::new(0),
            queue: Mutex::new(()),
            allowance: RefCell::default(),
            start: Instant::now(),
            max_wait: MAX_WAIT.min(timeout / 4),
        }
    }

    /// Makes the call once there is a connection for it, and also returns how long that took.
    pub async fn call<T>(&self, rate: f64, call: impl Future<Output = T>) -> (T, Duration) {
        let arrived = Instant::now();
        let _connection = self.take(rate, arrived).await;
        let sent = Instant::now();
        let result = call.await;
        self.allowance.borrow_mut().answered_in(sent.elapsed());
        (result, sent - arrived)
    }

    async fn take(&self, rate: f64, arrived: Instant) -> SemaphorePermit<'_> {
        let _first_in_line = self.queue.lock().await;
        loop {
            if let Ok(connection) = self.free.try_acquire() {
                return connection;
            }
            let now = self.start.elapsed();
            let is_overdue = arrived.elapsed() > self.max_wait;
            if self.allowance.borrow_mut().grant(rate, now, is_overdue) {
                self.free.add_permits(1);
            }
            if let Ok(Ok(connection)) =
                tokio::time::timeout(RECHECK_INTERVAL, self.free.acquire()).await
            {
                return connection;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many connections the calls of this time open, if none of them is answered.
    fn dials(allowance: &mut DialAllowance, rate: f64, ms: std::ops::Range<u32>) -> usize {
        let due = |ms| (f64::from(ms) * rate / 1e3) as u32;
        let times = (due(ms.start)..due(ms.end)).map(|call| f64::from(call) / rate);
        times
            .filter(|at| allowance.grant(rate, Duration::from_secs_f64(*at), false))
            .count()
    }

    fn quick() -> DialAllowance {
        let mut allowance = DialAllowance::default();
        allowance.answered_in(Duration::from_micros(200));
        allowance
    }

    #[test]
    fn a_pause_opens_few_connections_and_its_late_answers_open_no_more() {
        let mut allowance = quick();
        assert!((16..=30).contains(&dials(&mut allowance, 10_000.0, 1000..1100)));
        allowance.answered_in(Duration::from_millis(100));
        assert!(dials(&mut allowance, 10_000.0, 1100..1200) <= 11);
        assert!(allowance.grant(10_000.0, Duration::from_millis(1200), true));
    }

    #[test]
    fn at_a_low_rate_no_call_waits() {
        assert_eq!(dials(&mut quick(), 100.0, 0..10_000), 1000);
    }

    #[test]
    fn a_slow_webhook_gets_the_connections_that_its_rate_needs() {
        // A call or two wait a moment, when the burst is spent and the webhook has only
        // begun to look slow.
        assert!(dials(&mut DialAllowance::default(), 1000.0, 0..300) >= 298);
    }
}
