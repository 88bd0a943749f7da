//! Failed calls that wait for the kubelet to report what happened to the webhook's container.

use std::time::{Duration, Instant};

use super::pod_events::may_explain;
use crate::record::Record;

/// How long a failed call waits for the kubelet to report a container's exit.
pub const POD_STATUS_WAIT: Duration = Duration::from_secs(6);
/// How many records wait at most. Beyond that, no more of the logs is read.
const MAX_HELD: usize = 20_000;

/// Records that are not yet printed, each with the time at which it arrived.
#[derive(Default)]
pub struct HeldRecords(Vec<(Instant, Record)>);

impl HeldRecords {
    pub fn has_space(&self) -> bool {
        self.0.len() < MAX_HELD
    }

    pub fn add(&mut self, record: Record) {
        self.0.push((Instant::now(), record));
    }

    /// Takes out, in order, the records that are explained, need no explaining, or have waited
    /// `max_wait` for it.
    pub fn release(
        &mut self,
        max_wait: Duration,
        explain: impl Fn(&Record) -> Option<String>,
    ) -> Vec<Record> {
        let is_ready = |(arrived, record): &mut (Instant, Record)| {
            if !may_explain(record) {
                return true;
            }
            record.pod_event = explain(record);
            record.pod_event.is_some() || arrived.elapsed() >= max_wait
        };
        let mut ready: Vec<_> = self
            .0
            .extract_if(.., is_ready)
            .map(|(_, record)| record)
            .collect();
        ready.sort_by_key(|record| record.time);
        ready
    }
}
