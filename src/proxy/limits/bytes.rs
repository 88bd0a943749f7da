//! What calls and connections take from the memory pool. The buffers are inside hyper and rustls,
//! so these are estimates, which `tests/it/limits/memory.rs` holds against a real limit.

use http::{Version, request};

use super::connection::H2_STREAM_WINDOW;
use crate::record::{Cause, Failure};
use crate::util::memory_budget::{POOL, Priority, Share};
use crate::util::units::show_size;

/// A caller's TLS session and HTTP buffers.
pub const CONNECTION: u64 = 32 << 10;
/// The buffers of an answer that is passed on as it comes.
pub const STREAMED_ANSWER: u64 = 96 << 10;
/// A call's own state, and its connection to the webhook.
const CALL: u64 = 24 << 10;
/// A request is streamed, so however long it is, it fills only the buffers on its way.
const REQUEST_BUFFERS: u64 = 160 << 10;
const SMALL_REQUEST: u64 = 32 << 10;

/// Reserves all that a call needs, so that none fails halfway for lack of memory.
pub fn reserve(head: &request::Parts, length: Option<u64>) -> Result<Share, Failure> {
    let headers = head.headers.values().map(|value| value.len());
    let target = head.uri.path_and_query().map_or(0, |t| t.as_str().len());
    let head_size = (target + headers.sum::<usize>()) as u64;
    let (bytes, priority) = cost(head_size, length, head.version);
    let mut share = POOL.share(priority);
    if share.grow_to(bytes) {
        return Ok(share);
    }
    Err(Cause::Overloaded.because(format!(
        "the calls in flight leave no room for this one in the proxy's {} of memory",
        show_size(POOL.limit())
    )))
}

fn cost(head_size: u64, length: Option<u64>, version: Version) -> (u64, Priority) {
    let buffers = match version {
        Version::HTTP_2 => REQUEST_BUFFERS + u64::from(H2_STREAM_WINDOW),
        _ => REQUEST_BUFFERS,
    };
    let body = length.unwrap_or(u64::MAX).min(buffers);
    let priority = if head_size + body <= SMALL_REQUEST {
        Priority::Small
    } else {
        Priority::Large
    };
    // A head is held as it was read, as it is sent, and encrypted.
    (CALL + 3 * head_size + body, priority)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_small_only_if_its_head_and_its_body_are_known_to_be() {
        let is_small =
            |head, length| matches!(cost(head, length, Version::HTTP_11).1, Priority::Small);
        assert!(is_small(200, Some(5000)));
        assert!(!is_small(200, Some(200_000)));
        assert!(!is_small(100_000, Some(0)));
        assert!(!is_small(200, None));
    }
}
