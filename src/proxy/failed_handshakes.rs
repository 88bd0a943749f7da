//! Records of connections that failed before they carried a call. A caller that is refused tries
//! again at once, so past a few of each cause they are summed up.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Proxy;
use crate::record::{Cause, Effect, Failure, Phase, Record, TraceContext};
use crate::telemetry::Recorder;
use crate::util::sync::lock;
use crate::util::units::millis;

/// How often the failures that were held back are summed up.
const WINDOW: Duration = Duration::from_secs(10);
/// How many failures of one cause get a record of their own in each window.
const SHOWN_IN_WINDOW: u64 = 10;

/// A caller's TLS handshake that failed.
pub struct FailedHandshake {
    pub failure: Failure,
    /// Whether it failed as an apiserver's call would, and not as curl's or a scanner's.
    pub like_apiserver: bool,
}

/// The failed handshakes of the current window, by cause.
#[derive(Default)]
pub struct FailedHandshakes(Mutex<BTreeMap<Cause, RepeatedFailure>>);

/// The failed handshakes of one cause in the current window.
#[derive(Default)]
struct RepeatedFailure {
    count: u64,
    /// The latest of those that got no record of their own.
    held_back: Option<Record>,
}

impl FailedHandshakes {
    pub fn add(&self, proxy: &Proxy, peer: SocketAddr, start: Instant, failed: FailedHandshake) {
        let route = &proxy.settings.routes.any;
        let cause = failed.failure.cause;
        let elapsed = start.elapsed();
        let mut record =
            proxy.new_record(Timestamp::now() - elapsed, TraceContext::under(None), route);
        record.fail(failed.failure);
        record.phase = Some(Phase::Accept);
        record.timing.total_ms = millis(elapsed);
        record.connection.caller = Some(peer);
        if failed.like_apiserver {
            record.effect = Effect::of(record.outcome, record.cause, route.policy);
        }
        let mut causes = lock(&self.0);
        let RepeatedFailure { count, held_back } = causes.entry(cause).or_default();
        *count += 1;
        if *count <= SHOWN_IN_WINDOW {
            proxy.recorder.submit(0, || record);
        } else {
            *held_back = Some(record);
        }
    }

    /// Ends the window, with one record for each cause of which some were held back.
    pub fn summarise(&self, recorder: &Recorder) {
        let causes = std::mem::take(&mut *lock(&self.0));
        for RepeatedFailure { count, held_back } in causes.into_values() {
            let Some(mut record) = held_back else {
                continue;
            };
            let repeats = count - SHOWN_IN_WINDOW;
            record.repeats = Some(repeats);
            record.remark(&format!(
                "this is the last of {repeats} more like it in {} s",
                WINDOW.as_secs()
            ));
            recorder.submit(0, || record);
        }
    }
}

pub async fn summarise_periodically(proxy: &Proxy) {
    loop {
        tokio::time::sleep(WINDOW).await;
        proxy.failed_handshakes.summarise(&proxy.recorder);
    }
}
