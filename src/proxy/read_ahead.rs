//! The part of a request that is read while the webhook takes none. hyper sees a hang-up only
//! while it reads.

use std::sync::Arc;

use bytes::Bytes;
use hyper::body::Frame;

use crate::util::memory_budget::{MemoryBudget, MemoryReservation};

/// The most of one request that is read ahead.
pub const READ_AHEAD: u64 = 256 << 10;

/// The bytes that have been read ahead. Pieces are copied into one buffer, so a body costs the same
/// however finely it was cut.
#[derive(Default)]
pub struct ReadAhead {
    data: Vec<u8>,
    reservation: Option<MemoryReservation>,
    trailers: Option<Frame<Bytes>>,
}

impl ReadAhead {
    pub fn is_empty(&self) -> bool {
        self.data.is_empty() && self.trailers.is_none()
    }

    /// Whether another piece may be read, of `expected` more bytes in all. The first piece is
    /// within what the call has reserved.
    pub fn make_room(&mut self, expected: u64, memory: &Arc<MemoryBudget>) -> bool {
        if self.data.is_empty() || self.reservation.is_some() {
            return true;
        }
        let mut reservation = memory.reservation();
        if reservation.grow_to(self.data.len() as u64 + expected) {
            self.data.reserve_exact(expected as usize);
            self.reservation = Some(reservation);
        }
        self.reservation.is_some()
    }

    pub fn push(&mut self, frame: Frame<Bytes>) {
        match frame.into_data() {
            Ok(piece) => {
                self.data.reserve_exact(piece.len());
                self.data.extend_from_slice(&piece);
            }
            Err(trailers) => self.trailers = Some(trailers),
        }
    }

    /// Takes all the data, or once that is gone, the trailers.
    pub fn pop(&mut self) -> Option<Frame<Bytes>> {
        if self.data.is_empty() {
            return self.trailers.take();
        }
        let data = std::mem::take(&mut self.data);
        Some(Frame::data(match self.reservation.take() {
            Some(reservation) => reservation.attach(data),
            None => data.into(),
        }))
    }
}
