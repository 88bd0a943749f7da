//! The places where Go and hyper disagree about a response's head. A head that Go would refuse
//! is refused here, and one that only Go would accept is respelled so that hyper does too.

use crate::text::first_bytes;

/// Go's limit on a head.
pub const MAX_BYTES: usize = 10 << 20;
/// Go has no limit on their number. Past this one, only those that bear on the call are kept.
pub const MAX_HEADERS: usize = 2000;
const RESERVED_HEADERS: usize = 100;
const BEARING: [&str; 7] = [
    "content-length",
    "transfer-encoding",
    "content-type",
    "content-encoding",
    "connection",
    "location",
    "retry-after",
];

pub struct StatusLine<'a> {
    code: u16,
    reason: &'a [u8],
    /// From HTTP/1.1 on. Before it, Go ignores Transfer-Encoding.
    modern: bool,
}

impl<'a> StatusLine<'a> {
    pub fn parse(line: &'a [u8]) -> Result<Self, String> {
        let malformed = || format!("it starts with {}, not a status line", first_bytes(line));
        let [b'H', b'T', b'T', b'P', b'/', major @ b'0'..=b'9', b'.', minor @ b'0'..=b'9', b' ', rest @ ..] = line
        else {
            return Err(malformed());
        };
        let spaces = rest.iter().take_while(|byte| **byte == b' ').count();
        let mut words = rest[spaces..].splitn(2, |byte| *byte == b' ');
        let Some(digits @ [b'1'..=b'9', b'0'..=b'9', b'0'..=b'9']) = words.next() else {
            return Err(malformed());
        };
        let code = digits.iter().fold(0, |code, digit| code * 10 + u16::from(digit - b'0'));
        Ok(Self { code, reason: words.next().unwrap_or_default(), modern: (*major, *minor) >= (b'1', b'1') })
    }
}

pub fn without_line_end(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

fn is_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

/// Appends the plain spelling of a whole head to `out`, and returns its status and whether chunks follow.
pub fn respell(head: &[u8], out: &mut Vec<u8>) -> Result<(u16, bool), String> {
    let mut lines = head.split_inclusive(|byte| *byte == b'\n').map(without_line_end).peekable();
    let status = StatusLine::parse(lines.next().unwrap_or_default())?;
    let digit = |place: u16| b'0' + (status.code / place % 10) as u8;
    out.extend_from_slice(if status.modern { b"HTTP/1.1 " } else { b"HTTP/1.0 " });
    out.extend_from_slice(&[digit(100), digit(10), digit(1), b' ']);
    out.extend(status.reason.iter().filter(|byte| matches!(byte, b' '..=b'~')));
    out.extend_from_slice(b"\r\n");

    let (mut count, mut chunked, mut length, mut bad_trailer) = (0, false, None, false);
    while let Some(line) = lines.next().filter(|line| !line.is_empty()) {
        let malformed = || {
            format!(
                "a header line starts with {}",
                first_bytes(line.split(|byte| *byte == b':').next().unwrap_or(line))
            )
        };
        let colon = memchr::memchr(b':', line).ok_or_else(malformed)?;
        let name = &line[..colon];
        if name.first().is_none_or(|byte| !is_token(*byte)) || !name.iter().all(|byte| is_token(*byte) || *byte == b' ')
        {
            return Err(malformed());
        }
        let mut value = std::borrow::Cow::Borrowed(trimmed(&line[colon + 1..]));
        while let Some(folded) = lines.next_if(|next| matches!(next.first(), Some(b' ' | b'\t'))) {
            value.to_mut().push(b' ');
            value.to_mut().extend_from_slice(trimmed(folded));
        }
        let value = trimmed(&value);
        if value.iter().any(|byte| byte.is_ascii_control() && *byte != b'\t') {
            return Err(format!("the header {} holds a control character", first_bytes(name)));
        }
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        if is("transfer-encoding") {
            if !status.modern {
                continue;
            }
            if std::mem::replace(&mut chunked, true) || !value.eq_ignore_ascii_case(b"chunked") {
                return Err(format!(
                    "it has the Transfer-Encoding {}, and Go takes only a single \"chunked\"",
                    first_bytes(value)
                ));
            }
        } else if is("trailer") {
            let is_framing = |name: &[u8]| {
                ["content-length", "transfer-encoding", "trailer"]
                    .iter()
                    .any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
            };
            bad_trailer |= value.split(|byte| *byte == b',').map(trimmed).any(is_framing);
        } else if is("content-length") {
            let is_number = !value.is_empty() && value.iter().all(u8::is_ascii_digit);
            if !is_number || length.get_or_insert_with(|| value.to_vec()) != value {
                return Err(format!("its Content-Length {} is not one plain number", first_bytes(value)));
            }
        }
        // To Go, `Content-Length : 5` is some other header. Passing it on without the space
        // would give it a meaning that it did not have.
        let bears = |name: &[u8]| BEARING.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()));
        let plain_name = trimmed(name);
        let inert = plain_name.contains(&b' ') || (plain_name.len() < name.len() && bears(plain_name));
        if inert || (count >= MAX_HEADERS - RESERVED_HEADERS && !bears(name)) {
            continue;
        }
        count += 1;
        for part in [plain_name, b": ", value, b"\r\n"] {
            out.extend_from_slice(part);
        }
    }
    if chunked && bad_trailer {
        return Err("it announces a framing header as a trailer".into());
    }
    out.extend_from_slice(b"\r\n");
    Ok((status.code, chunked))
}

fn trimmed(mut bytes: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = bytes {
        bytes = rest;
    }
    bytes
}
