//! An answer's head by Go's rules. A stricter parser would fail calls that the apiserver accepts,
//! and a laxer one would pass calls that it fails.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header, response};
use hyper::ext::ReasonPhrase;

use super::chunks::Chunks;
use crate::record::Detail;

/// Go's limit on a head.
const MAX_BYTES: usize = 10 << 20;
/// Go has no limit on their number. Past this one, only those that bear on the call are kept.
const MAX_HEADERS: usize = 1900;
const BEARING: [HeaderName; 7] = [
    header::CONTENT_LENGTH,
    header::TRANSFER_ENCODING,
    header::CONTENT_TYPE,
    header::CONTENT_ENCODING,
    header::CONNECTION,
    header::LOCATION,
    header::RETRY_AFTER,
];

#[derive(Debug, PartialEq)]
pub enum Unreadable {
    Tls,
    Malformed(Detail),
}

pub enum Framing {
    /// The bytes that are still to come.
    Length(u64),
    Chunked(Box<Chunks>),
    UntilClose,
}

pub struct Head {
    pub parts: response::Parts,
    pub framing: Framing,
    pub keeps_alive: bool,
}

/// Gathers a head, passing over informational ones.
#[derive(Default)]
pub struct HeadReader {
    partial: Vec<u8>,
    is_past_status: bool,
}

impl HeadReader {
    /// Takes bytes up to the end of the final head.
    pub fn feed(&mut self, bytes: &mut &[u8]) -> Result<Option<Head>, Unreadable> {
        self.partial.reserve(bytes.len().min(512));
        while !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1);
            self.partial
                .extend_from_slice(bytes.split_off(..end).unwrap_or_default());
            match self.partial[..] {
                [0x15 | 0x16, 0x03, ..] => return Err(Unreadable::Tls),
                _ if self.partial.len() > MAX_BYTES => {
                    return Err(Unreadable::Malformed(
                        "its headers are larger than 10 MiB".into(),
                    ));
                }
                [.., b'\n'] if !self.is_past_status => {
                    StatusLine::parse(without_line_end(&self.partial))
                        .map_err(Unreadable::Malformed)?;
                    self.is_past_status = true;
                }
                [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n'] => {
                    let head = parse(std::mem::take(self).partial.into())
                        .map_err(Unreadable::Malformed)?;
                    if !head.parts.status.is_informational()
                        || head.parts.status == StatusCode::SWITCHING_PROTOCOLS
                    {
                        return Ok(Some(head));
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// At the end of the input: why what came could not even be the start of a head.
    pub fn fault(&self) -> Option<Unreadable> {
        let may_be_http = b"HTTP/".starts_with(&self.partial[..self.partial.len().min(5)]);
        StatusLine::parse(&self.partial)
            .err()
            .filter(|_| !may_be_http)
            .map(Unreadable::Malformed)
    }
}

struct StatusLine<'a> {
    code: StatusCode,
    reason: &'a [u8],
    /// From HTTP/1.1 on. Before it, Go ignores Transfer-Encoding.
    modern: bool,
}

impl<'a> StatusLine<'a> {
    fn parse(line: &'a [u8]) -> Result<Self, Detail> {
        let malformed = || {
            Detail::from("it starts with ")
                .first_bytes(line)
                .then(", not a status line")
        };
        let [
            b'H',
            b'T',
            b'T',
            b'P',
            b'/',
            major @ b'0'..=b'9',
            b'.',
            minor @ b'0'..=b'9',
            b' ',
            rest @ ..,
        ] = line
        else {
            return Err(malformed());
        };
        let spaces = rest.iter().take_while(|byte| **byte == b' ').count();
        let mut words = rest[spaces..].splitn(2, |byte| *byte == b' ');
        let code =
            StatusCode::from_bytes(words.next().unwrap_or_default()).map_err(|_| malformed())?;
        Ok(Self {
            code,
            reason: words.next().unwrap_or_default(),
            modern: (*major, *minor) >= (b'1', b'1'),
        })
    }

    fn parts(&self) -> response::Parts {
        let (mut parts, ()) = Response::new(()).into_parts();
        parts.status = self.code;
        if self.code.canonical_reason().map(str::as_bytes) != Some(self.reason) {
            let printable: Vec<u8> = self
                .reason
                .iter()
                .copied()
                .filter(|byte| matches!(byte, b' '..=b'~'))
                .collect();
            ReasonPhrase::try_from(printable)
                .into_iter()
                .for_each(|reason| drop(parts.extensions.insert(reason)));
        }
        parts
    }
}

/// What the headers say of the body and the connection.
#[derive(Default)]
struct Transfer {
    chunked: bool,
    length: Option<HeaderValue>,
    bad_trailer: bool,
    close: bool,
    keep_alive: bool,
}

impl Transfer {
    /// Returns whether the header is passed on as it is.
    fn note(
        &mut self,
        name: &HeaderName,
        value: &HeaderValue,
        modern: bool,
    ) -> Result<bool, Detail> {
        let about = |start: &str| Detail::from(start).first_bytes(value.as_bytes());
        let lists = |word: &str| {
            value
                .as_bytes()
                .split(|byte| *byte == b',')
                .any(|item| trimmed(item).eq_ignore_ascii_case(word.as_bytes()))
        };
        if name == header::TRANSFER_ENCODING {
            let is_chunked = value.as_bytes().eq_ignore_ascii_case(b"chunked");
            if modern && (std::mem::replace(&mut self.chunked, true) || !is_chunked) {
                return Err(about("it has the Transfer-Encoding ")
                    .then(", and Go takes only a single \"chunked\""));
            }
            return Ok(false);
        } else if name == header::CONTENT_LENGTH {
            let is_first = self.length.is_none();
            if number(value).is_none() || self.length.get_or_insert_with(|| value.clone()) != value
            {
                return Err(about("its Content-Length ").then(" is not one plain number"));
            }
            return Ok(is_first);
        } else if name == header::TRAILER {
            self.bad_trailer |= ["content-length", "transfer-encoding", "trailer"]
                .into_iter()
                .any(lists);
        } else if name == header::CONNECTION {
            self.close |= lists("close");
            self.keep_alive |= lists("keep-alive");
        }
        Ok(true)
    }
}

/// Reads a whole head.
pub fn parse(text: Bytes) -> Result<Head, Detail> {
    let mut lines = text
        .split_inclusive(|byte| *byte == b'\n')
        .map(without_line_end)
        .peekable();
    let status = StatusLine::parse(lines.next().unwrap_or_default())?;
    let (mut parts, mut transfer) = (status.parts(), Transfer::default());
    parts.headers.reserve(6);
    while let Some(line) = lines.next().filter(|line| !line.is_empty()) {
        let colon = line.iter().position(|byte| *byte == b':');
        let written = &line[..colon.unwrap_or(line.len())];
        let name = HeaderName::from_bytes(written).ok();
        let is_spaced = || {
            written.first().is_some_and(is_token)
                && written.iter().all(|b| is_token(b) || *b == b' ')
        };
        if colon.is_none() || (name.is_none() && !is_spaced()) {
            return Err(Detail::from("a header line starts with ").first_bytes(written));
        }
        let mut value = Cow::Borrowed(trimmed(&line[written.len() + 1..]));
        while let Some(folded) = lines.next_if(|next| matches!(next.first(), Some(b' ' | b'\t'))) {
            value.to_mut().push(b' ');
            value.to_mut().extend_from_slice(trimmed(folded));
        }
        let value = match value {
            Cow::Borrowed(value) => HeaderValue::from_maybe_shared(text.slice_ref(value)),
            Cow::Owned(value) => HeaderValue::from_bytes(trimmed(&value)),
        };
        let value = value.map_err(|_| {
            Detail::from("the header ")
                .first_bytes(written)
                .then(" holds a control character")
        })?;
        let name = match name {
            Some(name) => transfer.note(&name, &value, status.modern)?.then_some(name),
            // To Go, `Content-Length : 5` is some other header. Passing it on without the space
            // would give it a meaning that it did not have.
            None => HeaderName::from_bytes(trimmed(written))
                .ok()
                .filter(|name| !BEARING.contains(name)),
        };
        let has_room = parts.headers.len() < MAX_HEADERS;
        if let Some(name) = name.filter(|name| {
            has_room || (BEARING.contains(name) && !parts.headers.contains_key(name))
        }) {
            parts.headers.append(name, value);
        }
    }
    let framing = match (transfer.chunked, transfer.length.as_ref().and_then(number)) {
        (true, _) if transfer.bad_trailer => {
            return Err("it announces a framing header as a trailer".into());
        }
        (true, _) => {
            parts.headers.remove(header::CONTENT_LENGTH);
            Framing::Chunked(Box::default())
        }
        (false, Some(length)) => Framing::Length(length),
        (false, None) => Framing::UntilClose,
    };
    Ok(Head {
        parts,
        framing,
        keeps_alive: !transfer.close && (status.modern || transfer.keep_alive),
    })
}

fn number(value: &HeaderValue) -> Option<u64> {
    let digits = value
        .to_str()
        .ok()
        .filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()))?;
    digits.parse::<i64>().ok().map(i64::unsigned_abs)
}

fn without_line_end(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

fn is_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte)
}

fn trimmed(mut bytes: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = bytes {
        bytes = rest;
    }
    bytes
}
