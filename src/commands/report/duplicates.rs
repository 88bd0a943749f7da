//! Knowing a record that was read before, as when a log is given twice or two logs overlap.

use std::collections::HashSet;
use std::hash::BuildHasher;

use crate::record::Record;
use crate::util::text::counted;

/// Their hashes take 18 MiB.
const REMEMBERED: usize = 1_800_000;

#[derive(Default)]
pub struct Duplicates {
    seen: HashSet<u64>,
    pub found: u64,
}

impl Duplicates {
    pub fn is_new(&mut self, record: &Record) -> bool {
        // Without an id, two calls may well look the same.
        if record.trace_id.is_empty() {
            return true;
        }
        // The calls of one API request share a trace, and a retry shares its uid too.
        let call = (&record.trace_id, &record.request.uid, record.time);
        let place = (&record.webhook, &record.path, record.connection.caller);
        let took = record.timing.total_ms.to_bits();
        let hash = self.seen.hasher().hash_one((call, place, took));
        let is_new = if self.seen.len() < REMEMBERED {
            self.seen.insert(hash)
        } else {
            !self.seen.contains(&hash)
        };
        self.found += u64::from(!is_new);
        is_new
    }

    pub fn caveat(&self) -> Option<String> {
        let records = counted(self.found, "record");
        let mut caveat = format!("Left out {records} that had been read already.");
        if self.seen.len() == REMEMBERED {
            caveat += &format!(
                " Only copies of the first {REMEMBERED} are noticed, so counts may be too high: give each log once."
            );
        }
        (self.found > 0).then_some(caveat)
    }
}
