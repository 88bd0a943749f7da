//! The marker that stands for a withheld string in a reported object, such as `[withheld:17]`.
//!
//! It holds one byte of checksum, which shows a change without giving the value away.

/// How a marker starts.
pub const MARKER_START: &str = "[withheld:";
/// The number of different checksums.
pub const CHECKSUM_MODULUS: usize = 251;
/// How many characters at each end of a long string count towards its checksum.
pub const COUNTED_AT_EACH_END: usize = 64;

pub fn is_checksum_marker(text: &str) -> bool {
    text.starts_with(MARKER_START)
}

/// The marker that our CEL expression gives for this string.
pub fn marker_for(text: &str) -> String {
    let mut counted: Vec<char> = go_quoted(text).chars().collect();
    let size = counted.len();
    if size > 2 * COUNTED_AT_EACH_END {
        counted.drain(COUNTED_AT_EACH_END..size - COUNTED_AT_EACH_END);
    }
    let weight = |c: &char| {
        let in_alphabet = (' '..='~').position(|letter| letter == *c);
        let first = counted.iter().take_while(|other| *other != c).count();
        in_alphabet.map_or(1, |at| at + 2) * (first + 1)
    };
    let sum: usize = counted.iter().map(weight).sum();
    format!("{MARKER_START}{}]", (sum + size) % CHECKSUM_MODULUS)
}

/// The string as Go's `%q` writes it, which is what the expression sees.
fn go_quoted(text: &str) -> String {
    let is_printable = |c: char| format!("a{c}").escape_debug().count() == 2;
    let escaped = |c: char| match c {
        '\x07' => r"\a".into(),
        '\x08' => r"\b".into(),
        '\x0b' => r"\v".into(),
        '\x0c' => r"\f".into(),
        '\n' | '\r' | '\t' | '"' | '\\' => c.escape_default().to_string(),
        ' '..='~' => c.into(),
        ..='\x7f' => format!("\\x{:02x}", c as u32),
        _ if is_printable(c) => c.into(),
        ..='\u{ffff}' => format!("\\u{:04x}", c as u32),
        _ => format!("\\U{:08x}", c as u32),
    };
    format!("\"{}\"", text.chars().map(escaped).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_is_quoted_as_go_does() {
        assert_eq!(
            go_quoted("é\x07\x1b\u{2028}😀\u{e0001}\"\\x41\n"),
            r#""é\a\x1b\u2028😀\U000e0001\"\\x41\n""#
        );
    }

    #[test]
    fn a_marker_shows_a_change_at_either_end_of_a_long_value() {
        let long = "x".repeat(500);
        let marker = marker_for(&format!("a{long}a"));
        assert!(is_checksum_marker(&marker) && crate::redact::is_marker(&marker));
        assert_ne!(marker, marker_for(&format!("b{long}a")));
        assert_ne!(marker, marker_for(&format!("a{long}b")));
    }
}
