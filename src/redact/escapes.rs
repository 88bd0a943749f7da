//! Undoing the escapes that a message puts into a value which it quotes.

/// How often a value may have been escaped with backslashes, as in JSON that quotes JSON.
const MAX_BACKSLASH_LEVELS: usize = 3;
/// The entities that Go's and Python's escaping for HTML writes.
const ENTITIES: [(&str, u8); 7] = [
    ("&amp;", b'&'),
    ("&lt;", b'<'),
    ("&gt;", b'>'),
    ("&quot;", b'"'),
    ("&#34;", b'"'),
    ("&#39;", b'\''),
    ("&#x27;", b'\''),
];

/// A text with one kind of escape undone, and the way back to the text.
pub struct Unescaped {
    pub bytes: Vec<u8>,
    /// For each byte, and then for the end, the offset in the text that it came from.
    pub offsets: Vec<u32>,
}

/// A function that reads the escape at the start of the bytes: its length, and what it stands for.
type ReadEscape = fn(&[u8]) -> Option<(usize, Vec<u8>)>;

/// The text as it reads without each kind of escape that it has. The kinds are undone apart, since
/// a value may itself hold what looks like another.
pub fn unescaped_forms(text: &str) -> Vec<Unescaped> {
    let text = text.as_bytes();
    let mut forms: Vec<_> = undo(text, b'\\', backslash_escape).into_iter().collect();
    while forms.len() < MAX_BACKSLASH_LEVELS
        && let Some(outer) = forms.last()
        && let Some(mut inner) = undo(&outer.bytes, b'\\', backslash_escape)
    {
        for offset in &mut inner.offsets {
            *offset = outer.offsets[*offset as usize];
        }
        forms.push(inner);
    }
    forms.extend(undo(text, b'%', percent_escape));
    forms.extend(undo(text, b'&', entity));
    forms
}

/// `None` if the text has no such escape. Each starts with `mark`.
fn undo(text: &[u8], mark: u8, read: ReadEscape) -> Option<Unescaped> {
    memchr::memchr_iter(mark, text).find(|at| read(&text[*at..]).is_some())?;
    let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
    let mut at = 0;
    while at < text.len() {
        let start = at;
        if text[at] == mark
            && let Some((length, plain)) = read(&text[at..])
        {
            bytes.extend(plain);
            at += length;
        } else {
            bytes.push(text[at]);
            at += 1;
        }
        offsets.resize(bytes.len(), start as u32);
    }
    offsets.push(at as u32);
    Some(Unescaped { bytes, offsets })
}

fn hex(text: &[u8], start: usize, digits: usize) -> Option<u32> {
    let mut digits = text.get(start..start + digits)?.iter();
    digits.try_fold(0, |number, digit| {
        Some(number << 4 | char::from(*digit).to_digit(16)?)
    })
}

/// An escape of JSON, or of a string in Go or Python.
fn backslash_escape(text: &[u8]) -> Option<(usize, Vec<u8>)> {
    let (length, character) = match *text.get(1)? {
        b'x' => return Some((4, vec![hex(text, 2, 2)? as u8])),
        b'U' => (10, char::from_u32(hex(text, 2, 8)?)?),
        b'u' => {
            let first = hex(text, 2, 4)? as u16;
            let second = hex(text, 8, 4).unwrap_or(0) as u16;
            let character = char::decode_utf16([first, second]).next()?.ok()?;
            (6 * character.len_utf16(), character)
        }
        b'n' => (2, '\n'),
        b'r' => (2, '\r'),
        b't' => (2, '\t'),
        b'a' => (2, '\x07'),
        b'b' => (2, '\x08'),
        b'v' => (2, '\x0b'),
        b'f' => (2, '\x0c'),
        same @ (b'"' | b'\'' | b'\\' | b'/') => (2, same.into()),
        _ => return None,
    };
    Some((length, character.to_string().into()))
}

fn percent_escape(text: &[u8]) -> Option<(usize, Vec<u8>)> {
    Some((3, vec![hex(text, 1, 2)? as u8]))
}

fn entity(text: &[u8]) -> Option<(usize, Vec<u8>)> {
    let is_next = |(name, _): &(&str, u8)| text.starts_with(name.as_bytes());
    let (name, byte) = ENTITIES.into_iter().find(is_next)?;
    Some((name.len(), vec![byte]))
}
