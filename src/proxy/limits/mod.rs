//! What keeps the proxy within its means. `docs/reference/limits.md` gives the promises.
//!
//! There are three limits: on [`calls`], on [`bytes`] and on [`connections`]. Whatever waits also
//! has one of the [`timeouts`]. A timeout alone would let slow callers hold a whole limit until it
//! ran out, so they may hold only a part of it, and past that the oldest is evicted.

pub mod bytes;
pub mod calls;
pub mod connections;
pub mod eviction;
pub mod frames;
pub mod process_memory;
pub mod stalled_answers;
pub mod timeouts;

use rustix::process::{Resource, getrlimit};

use self::bytes::ByteLimit;
use self::calls::CallLimit;
use self::connections::ConnectionLimit;
use crate::util::memory_budget::POOL;

/// The most callers of one kind, such as idle ones, that the proxy waits for.
const MAX_WAITING: u64 = 1024;

/// The limits that the user can set.
#[derive(Clone, Copy)]
pub struct LimitOptions {
    pub max_body: u64,
    pub max_in_flight: usize,
    /// The memory for requests that are kept until their answers have been judged.
    pub check_memory: u64,
}

impl Default for LimitOptions {
    fn default() -> Self {
        Self {
            max_body: 64 << 20,
            max_in_flight: 4096,
            check_memory: 8 << 20,
        }
    }
}

/// The limits of one proxy, and how much of each is in use.
pub struct Limits {
    pub calls: CallLimit,
    pub bytes: ByteLimit,
    pub connections: ConnectionLimit,
}

impl Limits {
    pub fn new(options: LimitOptions, has_capture: bool) -> Self {
        let open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let max_waiting = max_waiting(open_files, POOL.limit());
        Self {
            calls: CallLimit::new(options.max_in_flight, max_waiting),
            bytes: ByteLimit::new(options, has_capture),
            connections: ConnectionLimit::new(max_waiting),
        }
    }
}

/// How many callers of one kind may keep the proxy waiting. They get an eighth of the open files
/// and of the memory, so that calls still pass.
fn max_waiting(open_files: u64, memory: u64) -> usize {
    let connections = open_files.min(memory / bytes::CONNECTION);
    MAX_WAITING.min(connections / 8) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_callers_get_an_eighth_of_the_open_files_and_of_the_memory() {
        assert_eq!(max_waiting(u64::MAX, u64::MAX), 1024);
        assert_eq!(max_waiting(512, u64::MAX), 64);
        assert_eq!(max_waiting(u64::MAX, 32 << 20), 128);
    }
}
