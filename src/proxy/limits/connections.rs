//! The limit on connections that carry no call. One that carries a call counts as that call.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::eviction::{EvictionQueue, EvictionSlot};
use crate::util::memory_budget::POOL;

/// How long a new connection is safe from eviction before its TLS hello.
const HELLO_GRACE: Duration = Duration::from_millis(100);
/// How long it is safe after its hello, to send its first request.
pub const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
/// The pause between connections, while those that are open take more memory than there is.
const OVERDRAWN_PAUSE: Duration = Duration::from_millis(2);

/// The connections with no call. New and idle ones are counted apart, so that a flood of new ones
/// cannot evict those that the apiserver keeps alive, which would race with its next call. So are
/// those that are passed through, which can then never take the place of a call's.
pub struct ConnectionLimit {
    new: Arc<EvictionQueue>,
    idle: Arc<EvictionQueue>,
    pub passed_through: Arc<EvictionQueue>,
}

impl ConnectionLimit {
    pub fn new(max_waiting: usize) -> Self {
        Self {
            new: EvictionQueue::new(max_waiting, "connections have yet to send a request"),
            idle: EvictionQueue::new(max_waiting, "connections are idle"),
            passed_through: EvictionQueue::new(max_waiting, "connections are passed through"),
        }
    }

    /// Waits until another connection may be accepted. Meanwhile it waits in the kernel's queue.
    pub async fn wait_for_room(&self) {
        self.new.wait_for_room().await;
        if POOL.is_overdrawn() {
            tokio::time::sleep(OVERDRAWN_PAUSE).await;
        }
    }

    /// Counts a connection that was just accepted. `evicted` is signalled if it has to close.
    pub fn add_new(&self, evicted: Arc<Notify>) -> EvictionSlot {
        self.new.add(HELLO_GRACE, evicted)
    }

    /// Counts a connection that idles between calls. `evicted` is signalled if it has to close.
    pub fn add_idle(&self, evicted: Arc<Notify>) -> EvictionSlot {
        self.idle.add(Duration::ZERO, evicted)
    }
}
