//! Accounting for memory. Whatever grows with the load reserves it from the process's one pool.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::sync::lock;

/// The memory that the program takes with no load.
const AT_REST: u64 = 24 << 20;
/// The size of the pool however low the limit is.
const SMALLEST_POOL: u64 = 4 << 20;
/// The growth in use after which the limit is read again, since it can change while we run. It is
/// also read when memory is refused, so light work never pays for that.
const REREAD_STEP: u64 = 4 << 20;
/// The least time between two readings of the limit.
const REREAD_PAUSE: Duration = Duration::from_millis(250);

/// The process's one pool.
pub static POOL: MemoryPool = MemoryPool::unlimited();

/// How much some memory is needed, as the percentage of the pool that may be in use for it to be
/// granted. That leaves the rest to what is needed more.
#[derive(Clone, Copy)]
pub enum MemoryPriority {
    /// Work that can be left out.
    Optional = 60,
    /// A call with a large request, or one of unknown length.
    Large = 80,
    /// Any other call.
    Small = 100,
}

/// A function that reads the memory limit which the system sets.
type ReadLimit = fn() -> Option<u64>;

/// The count of reserved bytes, and the process's memory limit that bounds it.
pub struct MemoryPool {
    used: AtomicU64,
    limit: AtomicU64,
    /// When the system's limit may next be read, and how. `None` if it is not followed.
    next_reading: Mutex<Option<(Instant, ReadLimit)>>,
}

/// The part of a limit that can be reserved. The rest is for the program, its bounded queues and
/// the allocator's waste.
fn pool_size(limit: u64) -> u64 {
    let beside_program = limit.saturating_sub(AT_REST);
    (limit / 8 * 5).min(beside_program).max(SMALLEST_POOL)
}

impl MemoryPool {
    const fn unlimited() -> Self {
        Self {
            used: AtomicU64::new(0),
            limit: AtomicU64::new(u64::MAX),
            next_reading: Mutex::new(None),
        }
    }

    /// Keeps the process within `limit`, or else within the limit that the system sets.
    pub fn keep_within(&self, limit: Option<u64>, read_limit: ReadLimit) {
        *lock(&self.next_reading) = match limit {
            Some(_) => None,
            None => Some((Instant::now(), read_limit)),
        };
        let limit = limit.or_else(read_limit);
        self.limit.store(limit.unwrap_or(u64::MAX), Relaxed);
    }

    /// The limit of the whole process.
    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// Whether there is no room for optional work.
    pub fn is_under_pressure(&self) -> bool {
        self.used.load(Relaxed) > self.ceiling(MemoryPriority::Optional)
    }

    /// Whether more is in use than the pool holds, which only `MemoryReservation::overdraw` can
    /// cause.
    pub fn is_overdrawn(&self) -> bool {
        self.used.load(Relaxed) > self.ceiling(MemoryPriority::Small)
    }

    /// An empty reservation, which can then grow.
    pub fn reservation(&'static self, priority: MemoryPriority) -> MemoryReservation {
        MemoryReservation {
            bytes: 0,
            pool: self,
            priority,
            budget: None,
        }
    }

    fn ceiling(&self, priority: MemoryPriority) -> u64 {
        pool_size(self.limit()) / 100 * priority as u64
    }

    fn take(&self, bytes: u64, priority: MemoryPriority) -> bool {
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
        let now = Instant::now();
        let mut next_reading = lock(&self.next_reading);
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

/// The bytes that are left for one kind of optional work, within the pool.
pub struct MemoryBudget(AtomicU64);

impl MemoryBudget {
    pub fn of(bytes: u64) -> Arc<Self> {
        Arc::new(Self(AtomicU64::new(bytes)))
    }

    pub fn reservation(self: &Arc<Self>) -> MemoryReservation {
        let mut reservation = POOL.reservation(MemoryPriority::Optional);
        reservation.budget = Some(self.clone());
        reservation
    }

    fn take(&self, bytes: u64) -> bool {
        let subtract = |left: u64| left.checked_sub(bytes);
        self.0.fetch_update(Relaxed, Relaxed, subtract).is_ok()
    }
}

/// Bytes that are reserved from the pool, and given back when this is dropped.
pub struct MemoryReservation {
    bytes: u64,
    pool: &'static MemoryPool,
    priority: MemoryPriority,
    budget: Option<Arc<MemoryBudget>>,
}

impl MemoryReservation {
    /// Counts memory that is in use whether or not there is room for it.
    pub fn overdraw(bytes: u64) -> Self {
        POOL.used.fetch_add(bytes, Relaxed);
        let mut reservation = POOL.reservation(MemoryPriority::Small);
        reservation.bytes = bytes;
        reservation
    }

    /// Reserves `total` bytes in all. Returns whether there was room.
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

    /// Bytes that keep this reservation for as long as anything holds them.
    pub fn attach(self, bytes: Vec<u8>) -> Bytes {
        Bytes::from_owner(ReservedBytes {
            bytes,
            _reservation: self,
        })
    }

    fn return_to_budget(&self, bytes: u64) {
        if let Some(budget) = &self.budget {
            budget.0.fetch_add(bytes, Relaxed);
        }
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.pool.used.fetch_sub(self.bytes, Relaxed);
            self.return_to_budget(self.bytes);
        }
    }
}

/// A buffer together with the reservation that pays for it.
struct ReservedBytes {
    bytes: Vec<u8>,
    _reservation: MemoryReservation,
}

impl AsRef<[u8]> for ReservedBytes {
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
        static POOL: MemoryPool = MemoryPool::unlimited();
        POOL.keep_within(Some(160 * MIB), || None);
        let fill = |priority| {
            let mut reservation = POOL.reservation(priority);
            while reservation.grow_to(reservation.bytes + MIB / 2) {}
            reservation
        };
        let reservations = [
            MemoryPriority::Optional,
            MemoryPriority::Large,
            MemoryPriority::Small,
        ]
        .map(fill);
        assert_eq!(
            reservations.map(|reservation| reservation.bytes / MIB),
            [60, 20, 20]
        );
        assert_eq!(fill(MemoryPriority::Small).bytes, 100 * MIB);
    }
}
