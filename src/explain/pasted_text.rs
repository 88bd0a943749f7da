//! Undoing what terminals, loggers and editors do to an error.

use std::ops::Range;

use regex::Captures;

use super::{markup, pattern};
use crate::util::text::capped;

/// A pasted text, in a form for showing and in a form for searching.
pub struct PastedText {
    /// The text without escapes, colour and margins.
    pub clean: String,
    /// `clean` in lower-case ASCII without spaces and quotes, so that neither wrapping nor quoting
    /// affects a match. Positions are offsets into this, unless said otherwise.
    pub normalized: String,
    /// Where each byte of `normalized` is in `clean`.
    origins: Vec<usize>,
}

impl PastedText {
    pub fn new(text: &str) -> Self {
        let text = unescaped(text).replace("\r\n", "\n").replace('\r', "\n");
        let text = pattern!(concat!(
            r"(?:\x1b\[|\x{9b}|\^\[\[|[␛�]\[)[0-9;?]*[A-Za-z]|\[[0-9;]+m",
            r"|\x1b\][^\x07\x1b\n]*[\x07\x1b]",
        ))
        .replace_all(&text, "");
        // A CI log puts its time before Terraform's margin.
        let text = pattern!(r"(?m)^(?:[0-9T:.Z-]{8,} )?[ \t]*(?:[│┃|>] ?)+| *[│┃]$")
            .replace_all(&text, "");
        let clean: String = markup::removed(&text)
            .chars()
            .filter_map(to_ascii_punctuation)
            .collect();
        let (mut normalized, mut origins) = (String::new(), Vec::new());
        for (origin, c) in clean
            .char_indices()
            .filter(|(_, c)| !c.is_whitespace() && !is_quote(*c))
        {
            normalized.push(if c.is_ascii() {
                c.to_ascii_lowercase()
            } else {
                '~'
            });
            origins.push(origin);
        }
        Self {
            clean,
            normalized,
            origins,
        }
    }

    /// Up to `length` normalized bytes from a position. The bound keeps the whole scan linear.
    pub fn ahead(&self, at: usize, length: usize) -> &str {
        &self.normalized[at..self.normalized.len().min(at + length)]
    }

    /// Up to `length` normalized bytes before a position.
    pub fn behind(&self, at: usize, length: usize) -> &str {
        &self.normalized[at.saturating_sub(length)..at]
    }

    /// The first position at or after an offset into `clean`.
    pub fn position(&self, origin: usize) -> usize {
        self.origins.partition_point(|other| *other < origin)
    }

    fn origin(&self, at: usize) -> usize {
        self.origins.get(at).copied().unwrap_or(self.clean.len())
    }

    /// The part of `clean` between two positions.
    pub fn original(&self, span: Range<usize>) -> &str {
        &self.clean[self.origin(span.start)..self.origin(span.end)]
    }

    /// The spaces and quotes that were dropped just before a position. An ASCII character must
    /// precede the position.
    pub fn gap(&self, at: usize) -> &str {
        self.original(at - 1..at).get(1..).unwrap_or_default()
    }

    /// The text between the quotes that open just before `at`, and the position after them.
    pub fn quoted(&self, at: usize) -> Option<(&str, usize)> {
        let rest = self.original(at..self.normalized.len().min(at + 300));
        let length = rest.find(is_quote)?;
        if !self.gap(at).contains(is_quote) {
            return None;
        }
        Some((&rest[..length], self.position(self.origin(at) + length)))
    }

    /// The text between two positions, on one line and shortened for showing.
    pub fn excerpt(&self, span: Range<usize>) -> String {
        let text = self.original(span.start..span.end.min(span.start + 500));
        capped(&text.split_whitespace().collect::<Vec<_>>().join(" "), 400)
    }
}

pub fn is_quote(c: char) -> bool {
    matches!(c, '"' | '\'' | '`')
}

/// The text without backslash escapes and HTML entities. Any number of backslashes counts as one,
/// since each logger on the way doubles them.
fn unescaped(text: &str) -> String {
    let escape = pattern!(concat!(
        r"\\+(?:u([0-9a-fA-F]{4})|x([0-7][0-9a-fA-F])|(033|[nrt]))?|&(?:amp;)*(?:(quot",
        r"|apos|[lr][sd]quo|nbsp|amp|gt|lt)|#[xX]([0-9a-fA-F]{1,5})|#([0-9]{1,6}));",
    ));
    let replace = |found: &Captures<'_>| {
        let hex = found.get(1).or(found.get(2)).or(found.get(5));
        let decimal = found.get(6).and_then(|digits| digits.as_str().parse().ok());
        let number = hex.and_then(|hex| u32::from_str_radix(hex.as_str(), 16).ok());
        let name = found.get(3).or(found.get(4));
        let named = name.map(|name| escaped_as(name.as_str()));
        let character = number.or(decimal).and_then(char::from_u32).or(named);
        character.map(String::from).unwrap_or_default()
    };
    escape
        .replace_all(&text.replace('…', "..."), replace)
        .into_owned()
}

/// The character that a named escape or entity stands for.
fn escaped_as(name: &str) -> char {
    match name {
        "033" => '\x1b',
        "n" => '\n',
        "r" => '\r',
        "t" => '\t',
        "nbsp" => ' ',
        "amp" => '&',
        "gt" => '>',
        "lt" => '<',
        _ => '"',
    }
}

/// Replaces typographic quotes, dashes and box drawing, and drops invisible characters.
fn to_ascii_punctuation(c: char) -> Option<char> {
    match c {
        '“' | '”' | '„' | '«' | '»' => Some('"'),
        '‘' | '’' => Some('\''),
        '\u{2010}'..='\u{2014}' => Some('-'),
        '\u{a0}' | '\u{2500}'..='\u{257f}' => Some(' '),
        // NUL is what remains of UTF-16 without a byte order mark.
        '\0' | '\u{ad}' | '\u{200b}' | '\u{feff}' => None,
        _ => Some(c),
    }
}
