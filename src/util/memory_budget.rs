//! A budget of bytes that calls share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// What is left of the budget.
pub struct MemoryBudget(AtomicU64);

/// Given back when it is dropped.
pub struct Share {
    bytes: u64,
    memory: Arc<MemoryBudget>,
}

impl MemoryBudget {
    pub fn of(bytes: u64) -> Arc<Self> {
        Arc::new(Self(AtomicU64::new(bytes)))
    }

    pub fn share(self: &Arc<Self>) -> Share {
        Share {
            bytes: 0,
            memory: self.clone(),
        }
    }
}

impl Share {
    /// Returns whether there was room.
    pub fn grow_to(&mut self, total: u64) -> bool {
        let more = total.saturating_sub(self.bytes);
        let granted = more == 0
            || self
                .memory
                .0
                .fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more))
                .is_ok();
        self.bytes += if granted { more } else { 0 };
        granted
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.memory.0.fetch_add(self.bytes, Relaxed);
    }
}
