//! Knowing an entry that was read before, as when a log is given twice or two logs overlap.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash};

use crate::util::text::counted;

/// How many records are remembered. Their hashes take 18 MiB.
const MAX_REMEMBERED: usize = 1_800_000;

/// The hashes of the records that have been read, and how many came again.
#[derive(Default)]
pub struct DuplicateFilter {
    seen: HashSet<u64>,
    pub found: u64,
}

impl DuplicateFilter {
    /// `identity` is what tells an entry from every other.
    pub fn is_new(&mut self, identity: impl Hash) -> bool {
        let hash = self.seen.hasher().hash_one(identity);
        let is_new = if self.seen.len() < MAX_REMEMBERED {
            self.seen.insert(hash)
        } else {
            !self.seen.contains(&hash)
        };
        self.found += u64::from(!is_new);
        is_new
    }

    /// What the report says about the records that were left out, if any were.
    pub fn caveat(&self) -> Option<String> {
        if self.found == 0 {
            return None;
        }
        let records = counted(self.found, "record");
        let mut caveat = format!("Left out {records} that had been read already.");
        if self.seen.len() == MAX_REMEMBERED {
            caveat += &format!(
                " Only copies of the first {MAX_REMEMBERED} are noticed, \
                 so counts may be too high: give each log once."
            );
        }
        Some(caveat)
    }
}
