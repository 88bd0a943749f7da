//! Failed calls that wait for the kubelet to report what happened to the webhook's container.

use std::time::{Duration, Instant};

use super::pod_events::may_explain;
use crate::record::Record;

pub const AWAIT_REASON: Duration = Duration::from_secs(6);
const MAX_HELD: usize = 20_000;

#[derive(Default)]
pub struct Held(Vec<(Instant, Record)>);

impl Held {
    pub fn has_space(&self) -> bool {
        self.0.len() < MAX_HELD
    }

    pub fn add(&mut self, record: Record) {
        self.0.push((Instant::now(), record));
    }

    /// In order, those that are explained, need no explaining, or have waited `max_wait` for it.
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
