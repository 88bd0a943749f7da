//! Writing protobuf straight into a buffer. Building prost's messages first takes dozens of allocations for a span.

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED32: u64 = 5;

pub trait Fields {
    fn varint(&mut self, field: u8, value: u64);
    fn fixed32(&mut self, field: u8, value: u32);
    fn fixed64(&mut self, field: u8, value: u64);
    /// Also for a string, and for a message that is already encoded.
    fn bytes(&mut self, field: u8, value: impl AsRef<[u8]>);
    fn message(&mut self, field: u8, write: impl FnOnce(&mut Self));
}

#[inline]
fn put(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
fn key(out: &mut Vec<u8>, field: u8, wire_type: u64) {
    put(out, u64::from(field) << 3 | wire_type);
}

// Inlined, a constant key is copied with a few moves and no call.
impl Fields for Vec<u8> {
    #[inline(always)]
    fn varint(&mut self, field: u8, value: u64) {
        key(self, field, VARINT);
        put(self, value);
    }

    #[inline(always)]
    fn fixed32(&mut self, field: u8, value: u32) {
        key(self, field, FIXED32);
        self.extend_from_slice(&value.to_le_bytes());
    }

    #[inline(always)]
    fn fixed64(&mut self, field: u8, value: u64) {
        key(self, field, FIXED64);
        self.extend_from_slice(&value.to_le_bytes());
    }

    #[inline(always)]
    fn bytes(&mut self, field: u8, value: impl AsRef<[u8]>) {
        key(self, field, DELIMITED);
        put(self, value.as_ref().len() as u64);
        self.extend_from_slice(value.as_ref());
    }

    #[inline(always)]
    fn message(&mut self, field: u8, write: impl FnOnce(&mut Self)) {
        key(self, field, DELIMITED);
        self.push(0);
        let start = self.len();
        write(self);
        match self.len() - start {
            length @ ..0x80 => self[start - 1] = length as u8,
            length => lengthen(self, start, length),
        }
    }
}

/// One byte was left for the length, and it needs more.
fn lengthen(out: &mut Vec<u8>, start: usize, length: usize) {
    out[start - 1] = length as u8 | 0x80;
    put(out, length as u64 >> 7);
    let added = out.len() - start - length;
    out[start..].rotate_right(added);
}

#[cfg(test)]
mod tests {
    use opentelemetry_proto::tonic::trace::v1::{Span, Status};
    use prost::Message;

    use super::*;

    #[test]
    fn the_bytes_are_prosts_at_every_width_of_length() {
        for length in (120..132).chain(16_376..16_388).chain([1, 1 << 21]) {
            let (message, mut out) = ("m".repeat(length), Vec::new());
            out.fixed64(7, u64::MAX - 1);
            out.message(15, |status| {
                status.bytes(2, &message);
                status.varint(3, -2i64 as u64);
            });
            out.fixed32(16, 0x301);
            let status = Some(Status { message, code: -2 });
            let span = Span {
                start_time_unix_nano: u64::MAX - 1,
                status,
                flags: 0x301,
                ..Span::default()
            };
            assert!(out == span.encode_to_vec(), "{length}");
        }
    }
}
