//! Text that comes from outside: reading it as people save it, and showing it safely.

use std::borrow::Cow;
use std::fmt::Write;

use encoding_rs::UTF_8;

/// Decodes a file's bytes: UTF-8 with or without a BOM, or UTF-16 as PowerShell writes it.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode(bytes).0
}

/// Bytes as text. It is several times faster than `String::from_utf8_lossy` on valid text.
pub fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    UTF_8.decode_without_bom_handling(bytes).0
}

/// Cuts `text` to `limit` bytes, and marks the cut.
pub fn capped(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(limit)])
}

/// Whether a terminal would act on this character, or reorder the line because of it.
pub fn steers_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line that is safe to print: whatever would steer a terminal is spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.chars().any(steers_terminal) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if steers_terminal(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    Cow::Owned(safe)
}

/// As `printable`, for text whose line breaks are to stay.
pub fn printable_lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n")
}

/// Escapes what JSON allows in a string but a terminal acts on: DEL, C1 and direction marks.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    let steers = |c: char| c >= '\u{7f}' && steers_terminal(c);
    if json.is_ascii() && memchr::memchr(0x7f, json.as_bytes()).is_none() {
        return Cow::Borrowed(json);
    }
    let mut safe = String::with_capacity(json.len() + 8);
    for c in json.chars() {
        if steers(c) {
            let _ = write!(safe, "\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    Cow::Owned(safe)
}

/// The first bytes of something that was not the protocol expected, in quotes.
pub fn first_bytes(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes[..bytes.len().min(32)].escape_ascii())
}

/// The text as one word for a POSIX shell, quoted if it needs to be.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    let quoter = shlex::Quoter::new().allow_nul(true);
    quoter.quote(text).expect("only a NUL byte can be refused")
}

/// The usual name of a kind's resource, which is right for every built-in kind.
pub fn plural_of(kind: &str) -> String {
    let kind = kind.to_ascii_lowercase();
    let is_consonant_y = |stem: &&str| !stem.ends_with(['a', 'e', 'i', 'o', 'u']);
    match kind.strip_suffix('y').filter(is_consonant_y) {
        Some(stem) => format!("{stem}ies"),
        None if ["ss", "us", "is", "as", "x", "z", "ch", "sh"]
            .iter()
            .any(|end| kind.ends_with(end)) =>
        {
            kind + "es"
        }
        None if kind.ends_with('s') => kind,
        None => kind + "s",
    }
}

/// A count with its noun: `1 call`, `2 calls`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// The first few of a list, and how many more there are.
pub fn some_of<T: AsRef<str>>(items: &[T], shown: usize) -> String {
    let first: Vec<&str> = items.iter().take(shown).map(AsRef::as_ref).collect();
    match items.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_escapes_are_spelled_out() {
        assert_eq!(
            printable("a\x1b[2J\n\u{9b}\u{202e}é"),
            r"a\u{1b}[2J\n\u{9b}\u{202e}é"
        );
        assert_eq!(printable_json("\"\u{9b}\u{7f}é\""), r#""\u009b\u007fé""#);
    }

    #[test]
    fn a_cut_never_splits_a_character() {
        assert_eq!(capped("aéé", 4), "aé…");
        assert_eq!(capped("aé", 3), "aé");
    }

    #[test]
    fn byte_order_marks_choose_the_encoding() {
        assert_eq!(decode(b"\xef\xbb\xbfhi"), "hi");
        assert_eq!(decode(b"\xff\xfeh\0i\0"), "hi");
        assert_eq!(decode(b"\xfe\xff\0h\0i"), "hi");
    }
}
