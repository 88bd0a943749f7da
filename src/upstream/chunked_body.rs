//! Chunked bodies by Go's rules. Extensions and trailers are checked and dropped, since the
//! apiserver reads neither.

use super::head;
use crate::record::Detail;

/// Go reads a size line, and the whole trailer, within its 4 KiB buffer.
const MAX_LINE: usize = 4096;
const MAX_OVERHEAD: u64 = 16 << 10;

#[derive(Default)]
pub struct Chunks {
    state: State,
    line: Vec<u8>,
    /// Framing beyond what the data justifies.
    overhead: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Size,
    Data(u64),
    AfterData,
    Trailer,
    Done,
}

impl Chunks {
    /// Takes bytes up to the body's end, appends the data in them, and returns whether it has ended.
    pub fn decode(&mut self, bytes: &mut &[u8], out: &mut Vec<u8>) -> Result<bool, Detail> {
        while !bytes.is_empty() && self.state != State::Done {
            if let State::Data(left) = self.state {
                let (data, rest) = bytes.split_at(left.min(bytes.len() as u64) as usize);
                out.extend_from_slice(data);
                self.state = Some(left - data.len() as u64)
                    .filter(|left| *left > 0)
                    .map_or(State::AfterData, State::Data);
                *bytes = rest;
                continue;
            }
            let (piece, rest) =
                bytes.split_at(memchr::memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1));
            self.line.extend_from_slice(piece);
            *bytes = rest;
            if self.line.len() > MAX_LINE
                || (self.state == State::AfterData && !b"\r\n".starts_with(&self.line))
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
        Ok(self.state == State::Done)
    }

    fn end_line(&mut self) -> Result<(), Detail> {
        self.state = match self.state {
            State::Size => {
                let size = self.size().ok_or("a chunk's size line is malformed")?;
                self.overhead = (self.overhead + self.line.len() as u64)
                    .saturating_sub(size.saturating_mul(2).saturating_add(16));
                if self.overhead > MAX_OVERHEAD {
                    return Err("its chunks are mostly framing".into());
                }
                if size == 0 {
                    State::Trailer
                } else {
                    State::Data(size)
                }
            }
            State::Trailer if self.line != b"\r\n" && !self.line.ends_with(b"\r\n\r\n") => {
                return Ok(());
            }
            State::Trailer => {
                // An HTTP/1.0 head has the same grammar, and no framing rules.
                head::parse([b"HTTP/1.0 200\r\n", &self.line[..]].concat().into())?;
                State::Done
            }
            _ => State::Size,
        };
        self.line.clear();
        Ok(())
    }

    fn size(&self) -> Option<u64> {
        let line = self
            .line
            .strip_suffix(b"\r\n")
            .filter(|line| !line.contains(&b'\r'))?;
        let digits = line.trim_ascii_end().split(|byte| *byte == b';').next()?;
        let is_hex = digits.len() <= 16 && digits.iter().all(u8::is_ascii_hexdigit);
        u64::from_str_radix(str::from_utf8(digits).ok().filter(|_| is_hex)?, 16).ok()
    }
}
