//! Budgets of bytes. Whatever grows with the load holds a share of the process's one pool.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::sync::lock;

/// What the program takes with no load.
const AT_REST: u64 = 24 << 20;
const SMALLEST_POOL: u64 = 4 << 20;
/// A limit can change while we run. It is read again as use grows by this much or is refused,
/// so that light work never pays for that.
const REREAD_STEP: u64 = 4 << 20;
const REREAD_PAUSE: Duration = Duration::from_millis(250);

pub static POOL: Pool = Pool::unlimited();

/// Each may fill the pool up to its percentage, which leaves the rest to those above it.
#[derive(Clone, Copy)]
pub enum Priority {
    /// Work that can be left out.
    Optional = 60,
    Large = 80,
    Small = 100,
}

type ReadLimit = fn() -> Option<u64>;

pub struct Pool {
    used: AtomicU64,
    limit: AtomicU64,
    /// When the system's limit may next be read, and how. `None` if it is not followed.
    next_reading: Mutex<Option<(Instant, ReadLimit)>>,
}

/// The rest of the limit is for the program, its bounded queues and the allocator's waste.
fn pool_size(limit: u64) -> u64 {
    let beside_program = limit.saturating_sub(AT_REST);
    (limit / 8 * 5).min(beside_program).max(SMALLEST_POOL)
}

impl Pool {
    const fn unlimited() -> Self {
        Self {
            used: AtomicU64::new(0),
            limit: AtomicU64::new(u64::MAX),
            next_reading: Mutex::new(None),
        }
    }

    /// Keeps the process within `limit`, or else within the limit that the system sets.
    pub fn keep_within(&self, limit: Option<u64>, read_limit: ReadLimit) {
        *lock(&self.next_reading) = limit.is_none().then(|| (Instant::now(), read_limit));
        let limit = limit.or_else(read_limit);
        self.limit.store(limit.unwrap_or(u64::MAX), Relaxed);
    }

    /// The limit of the whole process.
    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// Whether there is no room for optional work.
    pub fn is_under_pressure(&self) -> bool {
        self.used.load(Relaxed) > self.ceiling(Priority::Optional)
    }

    pub fn is_overdrawn(&self) -> bool {
        self.used.load(Relaxed) > self.ceiling(Priority::Small)
    }

    pub fn share(&'static self, priority: Priority) -> Share {
        Share {
            bytes: 0,
            pool: self,
            priority,
            budget: None,
        }
    }

    fn ceiling(&self, priority: Priority) -> u64 {
        pool_size(self.limit()) / 100 * priority as u64
    }

    fn take(&self, bytes: u64, priority: Priority) -> bool {
        let ceiling = || self.ceiling(priority);
        let used = self.used.load(Relaxed);
        let wanted = used.saturating_add(bytes);
        if wanted / REREAD_STEP > used / REREAD_STEP || wanted > ceiling() {
            self.reread_limit();
        }
        let add = |used: u64| used.checked_add(bytes).filter(|sum| *sum <= ceiling());
        self.used.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    fn reread_limit(&self) {
        let (mut next_reading, now) = (lock(&self.next_reading), Instant::now());
        if let Some((due, read_limit)) = *next_reading
            && due <= now
        {
            *next_reading = Some((now + REREAD_PAUSE, read_limit));
            drop(next_reading);
            // Out of descriptors, the files cannot be read, which must not lift the limit.
            if let Some(limit) = read_limit() {
                self.limit.store(limit, Relaxed);
            }
        }
    }
}

/// A cap on one kind of optional work, within the pool. It holds what is left.
pub struct MemoryBudget(AtomicU64);

impl MemoryBudget {
    pub fn of(bytes: u64) -> Arc<Self> {
        Arc::new(Self(AtomicU64::new(bytes)))
    }

    pub fn share(self: &Arc<Self>) -> Share {
        let mut share = POOL.share(Priority::Optional);
        share.budget = Some(self.clone());
        share
    }

    fn take(&self, bytes: u64) -> bool {
        let subtract = |left: u64| left.checked_sub(bytes);
        self.0.fetch_update(Relaxed, Relaxed, subtract).is_ok()
    }
}

/// Given back when it is dropped.
pub struct Share {
    bytes: u64,
    pool: &'static Pool,
    priority: Priority,
    budget: Option<Arc<MemoryBudget>>,
}

impl Share {
    /// For memory that is in use whether or not there is room.
    pub fn regardless(bytes: u64) -> Self {
        POOL.used.fetch_add(bytes, Relaxed);
        let mut share = POOL.share(Priority::Small);
        share.bytes = bytes;
        share
    }

    /// Returns whether there was room.
    pub fn grow_to(&mut self, total: u64) -> bool {
        let more = total.saturating_sub(self.bytes);
        if more == 0 {
            return true;
        }
        if self.budget.as_ref().is_some_and(|left| !left.take(more)) {
            return false;
        }
        let granted = self.pool.take(more, self.priority);
        if granted {
            self.bytes = total;
        } else {
            self.return_to_budget(more);
        }
        granted
    }

    /// Bytes that keep this share for as long as anything holds them.
    pub fn attach(self, bytes: Vec<u8>) -> Bytes {
        Bytes::from_owner(Charged {
            bytes,
            _share: self,
        })
    }

    fn return_to_budget(&self, bytes: u64) {
        if let Some(budget) = &self.budget {
            budget.0.fetch_add(bytes, Relaxed);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.pool.used.fetch_sub(self.bytes, Relaxed);
            self.return_to_budget(self.bytes);
        }
    }
}

struct Charged {
    bytes: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_pool_leaves_room_for_the_program() {
        let sizes = [256, 40, 1].map(|limit| pool_size(limit * MIB) / MIB);
        assert_eq!(sizes, [160, 16, 4]);
    }

    #[test]
    fn each_priority_leaves_room_for_those_above_it() {
        static POOL: Pool = Pool::unlimited();
        POOL.keep_within(Some(160 * MIB), || None);
        let fill = |priority| {
            let mut share = POOL.share(priority);
            while share.grow_to(share.bytes + MIB / 2) {}
            share
        };
        let shares = [Priority::Optional, Priority::Large, Priority::Small].map(fill);
        assert_eq!(shares.map(|share| share.bytes / MIB), [60, 20, 20]);
        assert_eq!(fill(Priority::Small).bytes, 100 * MIB);
    }
}
