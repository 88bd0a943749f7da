//! The limit on bytes: the size of one body, and what calls and connections take from the memory
//! pool. Their buffers are inside hyper and rustls, so the sizes here are estimates, which
//! `tests/it/limits/memory.rs` holds against a real limit.

use std::sync::Arc;

use http::{Version, request};

use super::LimitOptions;
use crate::record::{Cause, Failure};
use crate::util::memory_budget::{MemoryBudget, MemoryPriority, MemoryReservation, POOL};
use crate::util::units::show_size;

/// The memory of a caller's TLS session and HTTP buffers.
pub const CONNECTION: u64 = 32 << 10;
/// The buffers of an answer that is passed on as it comes.
pub const STREAMED_ANSWER: u64 = 96 << 10;
/// How much of a request an HTTP/2 caller may send before the proxy reads it.
pub const H2_STREAM_WINDOW: u32 = 256 << 10;
/// What the unread frames of an HTTP/2 request may always hold beyond their payload.
pub const H2_FRAME_OVERHEAD: u64 = 32 << 10;
/// The memory for all that HTTP/2 frames hold beyond that.
const H2_FRAMES: u64 = 16 << 20;
/// What h2's tables keep, until their connection closes, for each stream that was open at one time.
pub const H2_STREAM_ENTRY: u64 = 1 << 10;
/// The memory of one decoded header, beside its name and value.
pub const HEADER_FIELD: u64 = 160;
/// The memory of a call's own state, and of its connection to the webhook.
const CALL: u64 = 24 << 10;
/// The buffers on a request's way. It is streamed, so however long it is, it fills only these.
const REQUEST_BUFFERS: u64 = 160 << 10;
/// The largest request that is still taken when memory is short.
const SMALL_REQUEST: u64 = 32 << 10;
/// The memory for copies of requests with a capture, which needs all. One may be 19 MB.
const CAPTURED_REQUESTS: u64 = 64 << 20;
/// The memory for all the answers that are being read or wait to be judged.
const BUFFERED_ANSWERS: u64 = 64 << 20;
/// The memory for all the requests that are read while the webhook takes none.
const READ_AHEAD: u64 = 16 << 20;

/// The largest body, and the parts of the memory pool that optional work may take. Each kind has
/// its own, so that large answers do not stop patches from being checked, nor the reverse.
pub struct ByteLimit {
    pub max_body: u64,
    pub request_copies: Arc<MemoryBudget>,
    pub answers: Arc<MemoryBudget>,
    pub read_ahead: Arc<MemoryBudget>,
    pub h2_frames: Arc<MemoryBudget>,
}

impl ByteLimit {
    pub fn new(options: LimitOptions, has_capture: bool) -> Self {
        let for_capture = if has_capture { CAPTURED_REQUESTS } else { 0 };
        Self {
            max_body: options.max_body,
            request_copies: MemoryBudget::of(options.check_memory.max(for_capture)),
            answers: MemoryBudget::of(options.max_body.max(BUFFERED_ANSWERS)),
            read_ahead: MemoryBudget::of(READ_AHEAD),
            h2_frames: MemoryBudget::of(H2_FRAMES),
        }
    }

    /// The failure of a call whose request is over [`Self::max_body`].
    pub fn request_too_large(&self) -> Failure {
        Cause::TooLarge.because(format!(
            "the request is larger than the proxy's limit of {}",
            show_size(self.max_body)
        ))
    }
}

/// Reserves all that a call needs, so that none fails halfway for lack of memory.
pub fn reserve_call(
    head: &request::Parts,
    length: Option<u64>,
) -> Result<MemoryReservation, Failure> {
    let headers = head
        .headers
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len());
    let target = head.uri.path_and_query().map_or(0, |t| t.as_str().len());
    let head_size = (target + headers.sum::<usize>()) as u64;
    let fields = head.headers.len() as u64;
    let (bytes, priority) = cost(head_size, fields, length, head.version);
    let mut reservation = POOL.reservation(priority);
    if reservation.grow_to(bytes) {
        return Ok(reservation);
    }
    Err(Cause::Overloaded.because(format!(
        "the calls in flight leave no room for this one in the proxy's {} of memory",
        show_size(POOL.limit())
    )))
}

/// The memory that a call takes, and how much of the pool may be in use for it to be taken.
fn cost(
    head_size: u64,
    fields: u64,
    length: Option<u64>,
    version: Version,
) -> (u64, MemoryPriority) {
    let (buffers, frames) = match version {
        Version::HTTP_2 => (
            REQUEST_BUFFERS + u64::from(H2_STREAM_WINDOW),
            H2_FRAME_OVERHEAD,
        ),
        _ => (REQUEST_BUFFERS, 0),
    };
    let decoded = fields * HEADER_FIELD;
    let body = length.unwrap_or(u64::MAX).min(buffers);
    let priority = if head_size + decoded + body <= SMALL_REQUEST {
        MemoryPriority::Small
    } else {
        MemoryPriority::Large
    };
    // A head is held as it was read, as it is sent, and encrypted.
    (CALL + 3 * head_size + decoded + body + frames, priority)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_small_only_if_its_head_and_its_body_are_known_to_be() {
        let is_small = |head, length| {
            matches!(
                cost(head, 5, length, Version::HTTP_11).1,
                MemoryPriority::Small
            )
        };
        assert!(is_small(200, Some(5000)));
        assert!(!is_small(200, Some(200_000)));
        assert!(!is_small(100_000, Some(0)));
        assert!(!is_small(200, None));
    }
}
