//! An open loop: calls start on schedule whatever the earlier ones are doing, and each is timed
//! from when it was due, so that a stall shows in full.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

/// Each call in flight holds a connection.
const MAX_IN_FLIGHT: usize = 8000;
/// Each also holds its body.
const MAX_BYTES_IN_FLIGHT: usize = 128 << 20;
/// A call that starts later than this was held up by us.
pub const LATE: Duration = Duration::from_millis(10);
/// After Ctrl-C, calls in flight get this long.
const LAST_CALLS: Duration = Duration::from_secs(1);

pub struct Schedule {
    pub rate: f64,
    pub calls: u64,
    /// How far behind we may fall before the rest is given up, so that every run ends.
    pub max_lag: Duration,
    pub largest_body: usize,
}

#[derive(Default)]
pub struct Tally {
    pub sent: u64,
    pub late: u64,
    pub stopped: Option<String>,
}

/// `done` takes each result with its index and latency, and returns whether it counts as a failure.
/// With `careful`, sending stops when 1% have.
pub async fn drive<T>(
    schedule: &Schedule,
    careful: bool,
    interrupted: &CancellationToken,
    call: impl AsyncFn(u64) -> T,
    done: impl FnMut(u64, Duration, T) -> bool,
) -> Tally {
    drive_until(
        &Cell::new(false),
        schedule,
        careful,
        interrupted,
        call,
        done,
    )
    .await
}

/// As `drive`, but once `enough` is set it only waits for the calls in flight.
pub async fn drive_until<T>(
    enough: &Cell<bool>,
    schedule: &Schedule,
    careful: bool,
    interrupted: &CancellationToken,
    call: impl AsyncFn(u64) -> T,
    mut done: impl FnMut(u64, Duration, T) -> bool,
) -> Tally {
    let (mut due_times, mut in_flight, mut tally) =
        (pace(schedule), FuturesUnordered::new(), Tally::default());
    let (mut finished, mut failed, mut sending) = (0, 0, true);
    let most_in_flight =
        (MAX_BYTES_IN_FLIGHT / schedule.largest_body.max(1)).clamp(1, MAX_IN_FLIGHT);
    let mut given_up = std::pin::pin!(async {
        interrupted.cancelled().await;
        tokio::time::sleep(LAST_CALLS).await;
    });
    let timed = async |index: u64, due: Instant| {
        let result = call(index).await;
        (index, due.elapsed(), result)
    };
    while sending || !in_flight.is_empty() {
        tokio::select! {
            biased;
            Some((index, latency, result)) = in_flight.next() => {
                finished += 1;
                failed += u64::from(done(index, latency, result));
                if careful && sending && failed * 100 >= finished.max(100) {
                    (sending, tally.stopped) = (false, Some(format!("{failed} of {finished} calls failed, and load on a live webhook stops at 1%")));
                }
                sending &= !enough.get();
            }
            () = interrupted.cancelled(), if sending => (sending, tally.stopped) = (false, Some("interrupted".into())),
            () = &mut given_up => break,
            due = due_times.recv(), if sending && in_flight.len() < most_in_flight => match due {
                Some(due) if due.elapsed() > schedule.max_lag => (sending, tally.stopped) = (false, Some("we fell too far behind the schedule".into())),
                Some(due) => {
                    tally.late += u64::from(due.elapsed() > LATE);
                    in_flight.push(timed(tally.sent, due));
                    tally.sent += 1;
                    // Lets connections come free. Otherwise each call of a backlog dials, and that makes a larger one.
                    tokio::task::yield_now().await;
                }
                None => sending = false,
            },
        }
    }
    tally
}

/// On a thread, since tokio's timers round up to a millisecond, which would count as latency.
fn pace(schedule: &Schedule) -> mpsc::Receiver<Instant> {
    let (sender, receiver) = mpsc::channel(1024);
    let &Schedule { rate, calls, .. } = schedule;
    std::thread::spawn(move || {
        let start = Instant::now();
        for due in (0..calls).map(|index| start + Duration::from_secs_f64(index as f64 / rate)) {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            if sender.blocking_send(due).is_err() {
                return;
            }
        }
    });
    receiver
}
