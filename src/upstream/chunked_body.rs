//! Chunked bodies by Go's rules. Extensions and trailers are checked and dropped, since the
//! apiserver reads neither.

use super::response_head;
use crate::record::Detail;

/// The longest size line, and the longest trailer. Go reads each within its 4 KiB buffer.
const MAX_LINE: usize = 4096;
/// The most framing that Go allows beyond what the data justifies.
const MAX_OVERHEAD: u64 = 16 << 10;

/// A decoder for one chunked body, which may arrive in pieces of any size.
#[derive(Default)]
pub struct ChunkDecoder {
    state: ChunkState,
    /// What has arrived of the present size line or trailer.
    line: Vec<u8>,
    /// The bytes of framing beyond 16 for each chunk and two for each byte of data.
    overhead: u64,
}

/// Which part of a chunked body comes next.
#[derive(Clone, Copy, Default, PartialEq)]
enum ChunkState {
    #[default]
    Size,
    /// In a chunk's data, of which this many bytes are left.
    Data(u64),
    /// In the CRLF after the data.
    AfterData,
    Trailer,
    Done,
}

impl ChunkDecoder {
    /// Takes bytes up to the body's end, appends the data in them, and returns whether it has ended.
    pub fn decode(&mut self, bytes: &mut &[u8], out: &mut Vec<u8>) -> Result<bool, Detail> {
        while !bytes.is_empty() && self.state != ChunkState::Done {
            if let ChunkState::Data(left) = self.state {
                let (data, rest) = bytes.split_at(left.min(bytes.len() as u64) as usize);
                out.extend_from_slice(data);
                self.state = match left - data.len() as u64 {
                    0 => ChunkState::AfterData,
                    left => ChunkState::Data(left),
                };
                *bytes = rest;
                continue;
            }
            let line_end = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1);
            let (piece, rest) = bytes.split_at(line_end);
            self.line.extend_from_slice(piece);
            *bytes = rest;
            if self.line.len() > MAX_LINE
                || (self.state == ChunkState::AfterData && !b"\r\n".starts_with(&self.line))
            {
                return Err(
                    "a chunk is longer than its size says, or its framing is longer than 4 KiB"
                        .into(),
                );
            }
            if self.line.ends_with(b"\n") {
                self.end_line()?;
            }
        }
        Ok(self.state == ChunkState::Done)
    }

    fn end_line(&mut self) -> Result<(), Detail> {
        self.state = match self.state {
            ChunkState::Size => {
                let size = self.size().ok_or("a chunk's size line is malformed")?;
                self.overhead = (self.overhead + self.line.len() as u64)
                    .saturating_sub(size.saturating_mul(2).saturating_add(16));
                if self.overhead > MAX_OVERHEAD {
                    return Err("its chunks are mostly framing".into());
                }
                if size == 0 {
                    ChunkState::Trailer
                } else {
                    ChunkState::Data(size)
                }
            }
            ChunkState::Trailer if self.line != b"\r\n" && !self.line.ends_with(b"\r\n\r\n") => {
                return Ok(());
            }
            ChunkState::Trailer => {
                // An HTTP/1.0 head has the same grammar, and no framing rules.
                response_head::parse([b"HTTP/1.0 200\r\n", &self.line[..]].concat().into())?;
                ChunkState::Done
            }
            _ => ChunkState::Size,
        };
        self.line.clear();
        Ok(())
    }

    /// The size in the line that was just read, if Go would accept it.
    fn size(&self) -> Option<u64> {
        let line = self
            .line
            .strip_suffix(b"\r\n")
            .filter(|line| !line.contains(&b'\r'))?;
        let digits = line.trim_ascii_end().split(|byte| *byte == b';').next()?;
        let is_hex = digits.len() <= 16 && digits.iter().all(u8::is_ascii_hexdigit);
        if !is_hex {
            return None;
        }
        u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the data and whether the body has ended, or `None` if it is refused.
    fn decode_in_pieces(body: &str, size: usize) -> Option<(String, bool)> {
        let mut decoder = ChunkDecoder::default();
        let mut data = Vec::new();
        let mut has_ended = false;
        for mut piece in body.as_bytes().chunks(size) {
            has_ended = decoder.decode(&mut piece, &mut data).ok()?;
        }
        Some((String::from_utf8(data).unwrap(), has_ended))
    }

    fn decode(body: &str) -> Option<(String, bool)> {
        let whole = decode_in_pieces(body, body.len());
        assert_eq!(whole, decode_in_pieces(body, 1), "{body:?}");
        whole
    }

    #[test]
    fn extensions_and_trailers_are_dropped() {
        for body in [
            "1\r\na\r\n2\r\nbc\r\n0\r\n\r\n",
            "3;name=value\r\nabc\r\n0;last\r\n\r\n",
            "003 \r\nabc\r\n0\r\nX-Sum: 1\r\nX-More: 2\r\n\r\n",
        ] {
            assert_eq!(decode(body), Some(("abc".into(), true)), "{body:?}");
        }
    }

    #[test]
    fn a_body_ends_only_with_its_trailer_and_takes_nothing_after_it() {
        assert_eq!(decode("3\r\nab"), Some(("ab".into(), false)));
        assert_eq!(decode("1\r\na\r\n0\r\n"), Some(("a".into(), false)));
        let mut bytes = &b"0\r\n\r\nHTTP"[..];
        assert_eq!(
            ChunkDecoder::default().decode(&mut bytes, &mut Vec::new()),
            Ok(true)
        );
        assert_eq!(bytes, b"HTTP");
    }

    #[test]
    fn framing_that_go_refuses_is_refused() {
        let extension = "x".repeat(4000);
        for body in [
            "1\na\r\n",
            "1\r\r\na\r\n",
            "+1\r\na\r\n",
            "0x1\r\na\r\n",
            "\r\n",
            "00000000000000001\r\n",
            "1\r\nab\r\n",
            "0\r\nno colon\r\n\r\n",
            &format!("1;{extension}{extension}\r\n"),
            &format!("1;{extension}\r\na\r\n").repeat(5),
        ] {
            assert_eq!(decode(body), None, "{body:?}");
        }
    }
}
