//! An open loop: calls start on schedule whatever the earlier ones are doing, and each is timed
//! from when it was due, so that a stall shows in full.

use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// How many calls may be in flight. Each holds a connection.
const MAX_IN_FLIGHT: usize = 8000;
/// How large the bodies of the calls in flight may be together.
const MAX_BYTES_IN_FLIGHT: usize = 128 << 20;
/// How long after it was due a call counts as held up by us.
pub const LATE_AFTER: Duration = Duration::from_millis(10);
/// How long the calls in flight are waited for after Ctrl-C.
const INTERRUPT_GRACE: Duration = Duration::from_secs(1);

/// A number of calls, to be sent at a steady rate.
pub struct Schedule {
    /// Calls a second.
    pub rate: f64,
    pub calls: u64,
    /// How far behind we may fall before the rest is given up, so that every run ends.
    pub max_lag: Duration,
    pub largest_body: usize,
}

/// What ends the sending before the schedule does.
pub struct StopWhen {
    interrupted: CancellationToken,
    /// Whether sending stops once 1% of the calls have failed, to spare a live webhook.
    calls_fail: bool,
    /// For the caller to cancel when it has seen enough. The calls in flight are still waited for.
    pub enough: CancellationToken,
}

/// How the sending of a schedule went.
#[derive(Default)]
pub struct SendCounts {
    pub sent: u64,
    /// The calls that left more than `LATE_AFTER` after they were due.
    pub late: u64,
    /// Why not all were sent, in words for the user.
    pub stopped: Option<String>,
}

impl StopWhen {
    pub fn new(interrupted: &CancellationToken, calls_fail: bool) -> Self {
        Self {
            interrupted: interrupted.clone(),
            calls_fail,
            enough: CancellationToken::new(),
        }
    }
}

impl Schedule {
    /// Runs `call` with each index when it is due. `done` takes each result with its index and
    /// latency, and returns whether it counts as a failure.
    pub async fn send<T>(
        &self,
        stop: &StopWhen,
        call: impl AsyncFn(u64) -> T,
        mut done: impl FnMut(u64, Duration, T) -> bool,
    ) -> SendCounts {
        let mut due_times = self.due_times();
        let mut in_flight = FuturesUnordered::new();
        let max_in_flight =
            (MAX_BYTES_IN_FLIGHT / self.largest_body.max(1)).clamp(1, MAX_IN_FLIGHT);
        let mut counts = SendCounts::default();
        let (mut finished, mut failed) = (0, 0);
        let mut is_sending = true;
        let mut grace_is_over = std::pin::pin!(async {
            stop.interrupted.cancelled().await;
            tokio::time::sleep(INTERRUPT_GRACE).await;
        });
        let timed = async |index: u64, due: Instant| {
            let result = call(index).await;
            (index, due.elapsed(), result)
        };
        while is_sending || !in_flight.is_empty() {
            tokio::select! {
                biased;
                Some((index, latency, result)) = in_flight.next() => {
                    finished += 1;
                    failed += u64::from(done(index, latency, result));
                    if is_sending && stop.calls_fail && fail_too_often(failed, finished) {
                        counts.stopped = Some(format!(
                            "{failed} of {finished} calls failed, \
                             and load on a live webhook stops at 1%"
                        ));
                    }
                }
                () = stop.interrupted.cancelled(), if is_sending => {
                    counts.stopped = Some("interrupted".into());
                }
                () = &mut grace_is_over => break,
                due = due_times.recv(), if is_sending && in_flight.len() < max_in_flight => {
                    match due {
                        Some(due) if due.elapsed() > self.max_lag => {
                            counts.stopped = Some("we fell too far behind the schedule".into());
                        }
                        Some(due) => {
                            counts.late += u64::from(due.elapsed() > LATE_AFTER);
                            in_flight.push(timed(counts.sent, due));
                            counts.sent += 1;
                            // This lets connections come free. Otherwise each call of a backlog
                            // dials, and that makes a larger one.
                            tokio::task::yield_now().await;
                        }
                        None => is_sending = false,
                    }
                }
            }
            if counts.stopped.is_some() || stop.enough.is_cancelled() {
                is_sending = false;
            }
        }
        counts
    }

    /// Gives each call's time when it has come. A thread waits for them, since tokio's timers round
    /// up to a millisecond, which would count as latency.
    fn due_times(&self) -> mpsc::Receiver<Instant> {
        let (sender, receiver) = mpsc::channel(1024);
        let &Self { rate, calls, .. } = self;
        std::thread::spawn(move || {
            let start = Instant::now();
            for index in 0..calls {
                let due = start + Duration::from_secs_f64(index as f64 / rate);
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                if sender.blocking_send(due).is_err() {
                    return;
                }
            }
        });
        receiver
    }
}

/// Whether 1% of the calls have failed. Among the first hundred, one is enough.
fn fail_too_often(failed: u64, finished: u64) -> bool {
    failed * 100 >= finished.max(100)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_stops_at_one_failure_in_a_hundred() {
        assert!(fail_too_often(1, 1) && fail_too_often(1, 100) && fail_too_often(2, 200));
        assert!(!fail_too_often(0, 1) && !fail_too_often(1, 101));
    }
}
