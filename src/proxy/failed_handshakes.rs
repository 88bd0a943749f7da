//! Records of connections that failed before they carried a call. A caller that is refused tries
//! again at once, so past a few of each cause they are summed up.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Proxy;
use crate::record::{Cause, Effect, Failure, Phase, Record, Trace};
use crate::telemetry::Recorder;
use crate::util::sync::lock;
use crate::util::units::millis;

const WINDOW: Duration = Duration::from_secs(10);
const SHOWN_IN_WINDOW: u64 = 10;

pub struct Refusal {
    pub failure: Failure,
    /// Whether it failed as an apiserver's call would, and not as curl's or a scanner's.
    pub like_apiserver: bool,
}

/// For each cause: how many there were in this window, and the latest that was held back.
#[derive(Default)]
pub struct Refusals(Mutex<BTreeMap<Cause, (u64, Option<Record>)>>);

impl Refusals {
    pub fn add(
        &self,
        proxy: &Proxy,
        peer: SocketAddr,
        start: Instant,
        Refusal {
            failure,
            like_apiserver,
        }: Refusal,
    ) {
        let (route, cause, elapsed) = (&proxy.settings.routes.any, failure.cause, start.elapsed());
        let mut record = proxy.new_record(Timestamp::now() - elapsed, Trace::under(None), route);
        record.fail(failure);
        record.phase = Some(Phase::Accept);
        record.timing.total_ms = millis(elapsed);
        record.connection.caller = Some(peer);
        if like_apiserver {
            record.effect = Effect::of(record.outcome, record.cause, route.policy);
        }
        let mut causes = lock(&self.0);
        let (count, held_back) = causes.entry(cause).or_default();
        *count += 1;
        if *count <= SHOWN_IN_WINDOW {
            proxy.recorder.submit(0, || record);
        } else {
            *held_back = Some(record);
        }
    }

    pub fn summarise(&self, recorder: &Recorder) {
        for (count, held_back) in std::mem::take(&mut *lock(&self.0)).into_values() {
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
        proxy.refusals.summarise(&proxy.recorder);
    }
}
