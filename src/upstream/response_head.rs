//! An answer's head by Go's rules. A stricter parser would fail calls that the apiserver accepts,
//! and a laxer one would pass calls that it fails.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header, response};
use hyper::ext::ReasonPhrase;

use super::chunked_body::ChunkDecoder;
use crate::record::Detail;

/// Go's limit on the size of a head.
const MAX_BYTES: usize = 10 << 20;
/// The most headers that are kept. Go has no limit on their number, so past this one those that the
/// apiserver reads are still kept.
const MAX_HEADERS: usize = 1900;
/// The headers that change what the apiserver does with an answer.
const READ_BY_APISERVER: [HeaderName; 7] = [
    header::CONTENT_LENGTH,
    header::TRANSFER_ENCODING,
    header::CONTENT_TYPE,
    header::CONTENT_ENCODING,
    header::CONNECTION,
    header::LOCATION,
    header::RETRY_AFTER,
];

/// Why the bytes from a webhook are not an HTTP answer.
#[derive(Debug, PartialEq)]
pub enum UnreadableResponse {
    /// It starts with a TLS record.
    Tls,
    /// It breaks one of Go's rules, which this names.
    Malformed(Detail),
}

/// How the end of a body is told.
pub enum BodyFraming {
    /// A Content-Length, of which this many bytes are still to come.
    Length(u64),
    Chunked(Box<ChunkDecoder>),
    /// The body ends when the connection does.
    UntilClose,
}

/// The status and headers of an answer, and what they say of its body and connection.
pub struct ResponseHead {
    pub parts: response::Parts,
    pub framing: BodyFraming,
    pub keeps_alive: bool,
}

/// A reader for a head that may arrive in pieces. It passes over informational ones.
#[derive(Default)]
pub struct HeadReader {
    partial: Vec<u8>,
    is_past_status: bool,
}

impl HeadReader {
    /// Takes bytes up to the end of the final head.
    pub fn feed(&mut self, bytes: &mut &[u8]) -> Result<Option<ResponseHead>, UnreadableResponse> {
        self.partial.reserve(bytes.len().min(512));
        while !bytes.is_empty() {
            let end = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1);
            self.partial
                .extend_from_slice(bytes.split_off(..end).unwrap_or_default());
            match self.partial[..] {
                _ if is_tls_answer(&self.partial) => return Err(UnreadableResponse::Tls),
                _ if self.partial.len() > MAX_BYTES => {
                    return Err(UnreadableResponse::Malformed(
                        "its headers are larger than 10 MiB".into(),
                    ));
                }
                [.., b'\n'] if !self.is_past_status => {
                    StatusLine::parse(without_line_end(&self.partial))
                        .map_err(UnreadableResponse::Malformed)?;
                    self.is_past_status = true;
                }
                [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n'] => {
                    let head = parse(std::mem::take(self).partial.into())
                        .map_err(UnreadableResponse::Malformed)?;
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

    /// Why what came before the connection closed could not even be the start of a head.
    pub fn fault_at_eof(&self) -> Option<UnreadableResponse> {
        let may_be_http = b"HTTP/".starts_with(&self.partial[..self.partial.len().min(5)]);
        if may_be_http {
            return None;
        }
        StatusLine::parse(&self.partial)
            .err()
            .map(UnreadableResponse::Malformed)
    }
}

/// The first line of an answer.
struct StatusLine<'a> {
    code: StatusCode,
    reason: &'a [u8],
    /// Whether the version is HTTP/1.1 or later. Before it, Go ignores Transfer-Encoding.
    is_http_1_1: bool,
}

impl<'a> StatusLine<'a> {
    fn parse(line: &'a [u8]) -> Result<Self, Detail> {
        let malformed = || {
            Detail::from("it starts with ")
                .first_bytes(line)
                .then(", not a status line")
        };
        let Some([major, b'.', minor, b' ', rest @ ..]) = line.strip_prefix(b"HTTP/") else {
            return Err(malformed());
        };
        if !major.is_ascii_digit() || !minor.is_ascii_digit() {
            return Err(malformed());
        }
        let spaces = rest.iter().take_while(|byte| **byte == b' ').count();
        let mut words = rest[spaces..].splitn(2, |byte| *byte == b' ');
        let code =
            StatusCode::from_bytes(words.next().unwrap_or_default()).map_err(|_| malformed())?;
        Ok(Self {
            code,
            reason: words.next().unwrap_or_default(),
            is_http_1_1: (*major, *minor) >= (b'1', b'1'),
        })
    }

    /// A head with this status. A reason phrase that is not the usual one is kept.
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
            if let Ok(reason) = ReasonPhrase::try_from(printable) {
                parts.extensions.insert(reason);
            }
        }
        parts
    }
}

/// What the headers so far say of the body and the connection.
#[derive(Default)]
struct TransferHeaders {
    chunked: bool,
    length: Option<HeaderValue>,
    /// Whether Trailer names a header that Go allows in no trailer.
    bad_trailer: bool,
    close: bool,
    keep_alive: bool,
}

impl TransferHeaders {
    /// Takes note of a header. Returns whether it is passed on as it is.
    fn add(
        &mut self,
        name: &HeaderName,
        value: &HeaderValue,
        is_http_1_1: bool,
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
            if !is_http_1_1 {
                return Ok(false);
            }
            if self.chunked || !is_chunked {
                return Err(about("it has the Transfer-Encoding ")
                    .then(", and Go takes only a single \"chunked\""));
            }
            self.chunked = true;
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
pub fn parse(text: Bytes) -> Result<ResponseHead, Detail> {
    let mut lines = text
        .split_inclusive(|byte| *byte == b'\n')
        .map(without_line_end)
        .peekable();
    let status = StatusLine::parse(lines.next().unwrap_or_default())?;
    let mut parts = status.parts();
    let mut transfer = TransferHeaders::default();
    parts.headers.reserve(6);
    while let Some(line) = lines.next().filter(|line| !line.is_empty()) {
        let colon = line.iter().position(|byte| *byte == b':');
        let written = &line[..colon.unwrap_or(line.len())];
        let name = HeaderName::from_bytes(written).ok();
        let is_token_with_spaces = || {
            written.first().is_some_and(is_token)
                && written.iter().all(|b| is_token(b) || *b == b' ')
        };
        if colon.is_none() || (name.is_none() && !is_token_with_spaces()) {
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
            Some(name) if transfer.add(&name, &value, status.is_http_1_1)? => name,
            Some(_) => continue,
            // To Go, `Content-Length : 5` is some other header. Passing it on without the space
            // would give it a meaning that it did not have.
            None => match HeaderName::from_bytes(trimmed(written)) {
                Ok(name) if !READ_BY_APISERVER.contains(&name) => name,
                _ => continue,
            },
        };
        let has_room = parts.headers.len() < MAX_HEADERS;
        if has_room || (READ_BY_APISERVER.contains(&name) && !parts.headers.contains_key(&name)) {
            parts.headers.append(name, value);
        }
    }
    let framing = match (transfer.chunked, transfer.length.as_ref().and_then(number)) {
        (true, _) if transfer.bad_trailer => {
            return Err("it announces a framing header as a trailer".into());
        }
        (true, _) => {
            parts.headers.remove(header::CONTENT_LENGTH);
            BodyFraming::Chunked(Box::default())
        }
        (false, Some(length)) => BodyFraming::Length(length),
        (false, None) => BodyFraming::UntilClose,
    };
    Ok(ResponseHead {
        parts,
        framing,
        keeps_alive: !transfer.close && (status.is_http_1_1 || transfer.keep_alive),
    })
}

/// Whether these first bytes are a TLS alert or handshake record, with which a TLS server answers.
pub(super) fn is_tls_answer(first: &[u8]) -> bool {
    matches!(first, [0x15 | 0x16, 0x03, ..])
}

/// A Content-Length as Go reads it: only digits, within 63 bits.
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

/// The bytes without the spaces and tabs around them.
fn trimmed(mut bytes: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = bytes {
        bytes = rest;
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds the text byte by byte.
    fn read(text: &str) -> Result<Option<ResponseHead>, UnreadableResponse> {
        let mut reader = HeadReader::default();
        for mut byte in text.as_bytes().chunks(1) {
            if let Some(head) = reader.feed(&mut byte)? {
                return Ok(Some(head));
            }
        }
        reader.fault_at_eof().map_or(Ok(None), Err)
    }

    fn head(text: &str) -> ResponseHead {
        read(text).unwrap().unwrap()
    }

    #[test]
    fn the_version_and_headers_decide_the_framing_and_keep_alive() {
        for (version, headers, framing, keeps_alive) in [
            ("1.1", "Content-Length: 5", "5", true),
            ("1.1", "Content-Length: 5\r\nContent-Length: 5", "5", true),
            (
                "1.1",
                "Content-Length: 5\r\nTransfer-Encoding: Chunked",
                "chunked",
                true,
            ),
            ("1.1", "Content-Length : 5", "until close", true),
            ("1.1", "Connection: a, Close", "until close", false),
            ("1.0", "Transfer-Encoding: chunked", "until close", false),
            (
                "1.0",
                "Connection: keep-alive\r\nContent-Length: 0",
                "0",
                true,
            ),
        ] {
            let head = head(&format!("HTTP/{version} 200 OK\r\n{headers}\r\n\r\n"));
            let found = match head.framing {
                BodyFraming::Length(length) => length.to_string(),
                BodyFraming::Chunked(_) => "chunked".into(),
                BodyFraming::UntilClose => "until close".into(),
            };
            assert_eq!(
                (&found[..], head.keeps_alive),
                (framing, keeps_alive),
                "{headers}"
            );
            let lengths = head.parts.headers.get_all(header::CONTENT_LENGTH);
            let has_length = matches!(head.framing, BodyFraming::Length(_));
            assert_eq!(lengths.iter().count(), usize::from(has_length), "{headers}");
        }
    }

    #[test]
    fn informational_heads_bare_line_feeds_and_folded_lines_are_accepted() {
        let head = head("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1  403\nX-Folded: a\n\t b \n\n");
        assert_eq!(head.parts.status, 403);
        assert_eq!(head.parts.headers["x-folded"], "a b");
    }

    #[test]
    fn a_head_takes_no_byte_of_its_body() {
        let mut bytes = &b"HTTP/1.1 200 OK\r\n\r\n{}"[..];
        assert!(HeadReader::default().feed(&mut bytes).unwrap().is_some());
        assert_eq!(bytes, b"{}");
    }

    #[test]
    fn heads_that_go_refuses_are_malformed() {
        let bad_headers = [
            "no colon",
            " Leading-Space: 1",
            "X: a\0b",
            "Content-Length: +5",
            "Content-Length: 9223372036854775808",
            "Content-Length: 5\r\nContent-Length: 6",
            "Transfer-Encoding: gzip, chunked",
            "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
            "Transfer-Encoding: chunked\r\nTrailer: Content-Length",
        ];
        let bad_headers = bad_headers.map(|lines| format!("HTTP/1.1 200 OK\r\n{lines}\r\n\r\n"));
        let bad_starts = [
            "HTTP/1.1 20\r\n",
            "HTTP/2 200\r\n",
            "HTTP/a.1 200\r\n",
            "{}",
        ];
        for text in bad_headers.into_iter().chain(bad_starts.map(String::from)) {
            assert!(
                matches!(read(&text), Err(UnreadableResponse::Malformed(_))),
                "{text:?}"
            );
        }
    }

    #[test]
    fn a_head_that_is_cut_short_is_no_fault_of_its_own_but_tls_is() {
        for text in ["", "HT", "HTTP/1.1 2", "HTTP/1.1 200 OK\r\nX: 1\r\n"] {
            assert!(matches!(read(text), Ok(None)), "{text:?}");
        }
        assert!(matches!(read("\x15\x03\x01"), Err(UnreadableResponse::Tls)));
    }

    #[test]
    fn past_the_limit_only_headers_that_the_apiserver_reads_are_kept() {
        let filler = "X: 1\r\n".repeat(MAX_HEADERS);
        let head = head(&format!(
            "HTTP/1.1 200 OK\r\n{filler}Y: 1\r\nRetry-After: 1\r\n\r\n"
        ));
        assert!(!head.parts.headers.contains_key("y"));
        assert_eq!(head.parts.headers["retry-after"], "1");
    }
}
