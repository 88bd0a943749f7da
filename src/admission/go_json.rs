//! JSON as Go's decoder sees it. Duplicate keys stay in order, bad Unicode is replaced, and a
//! value is parsed only when it is looked at, so that no depth of nesting needs recursion.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use super::json_skip::value_length;

/// The deepest nesting that Go's decoder takes.
pub const MAX_DEPTH: isize = 10_000;

/// The text of one valid JSON value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RawJson<'a>(&'a str);

impl<'a> RawJson<'a> {
    pub const NULL: Self = Self("null");

    /// Checks that the text is JSON. The error gives a position, and never quotes the text.
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let bytes = text.as_bytes();
        let has_brackets_enough = bytes.len() > MAX_DEPTH as usize
            && memchr::memchr2_iter(b'{', b'[', bytes).count() > MAX_DEPTH as usize;
        if has_brackets_enough && depths(bytes).any(|depth| depth > MAX_DEPTH) {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        serde_json::from_str::<IgnoredAny>(text).map_err(|error| error.to_string())?;
        Ok(Self(text.trim_ascii()))
    }

    pub fn cursor(self) -> JsonCursor<'a> {
        JsonCursor(self.0)
    }

    pub fn text(self) -> &'a str {
        self.0
    }

    /// The type in words, such as "an object".
    pub fn type_name(self) -> &'static str {
        match self.0.as_bytes().first() {
            Some(b'{') => "an object",
            Some(b'[') => "an array",
            Some(b'"') => "a string",
            Some(b't' | b'f') => "a boolean",
            Some(b'n') => "null",
            _ => "a number",
        }
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    /// The unescaped text, if this is a string.
    pub fn string(self) -> Option<Cow<'a, str>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        Some(if has_escape(inner.as_bytes()) {
            unescape(inner.as_bytes())
        } else {
            Cow::Borrowed(inner)
        })
    }

    /// A boolean or a number. As in Go, `1.0` is not an integer.
    pub fn literal<T: std::str::FromStr>(self) -> Option<T> {
        self.0.parse().ok()
    }

    /// An object's members in order. Anything else has none.
    pub fn members(self) -> impl Iterator<Item = (Cow<'a, str>, RawJson<'a>)> {
        let mut parts = self.parts('{');
        std::iter::from_fn(move || Some((parts.next()?.string()?, parts.next()?)))
    }

    /// An array's items in order. Anything else has none.
    pub fn items(self) -> JsonCursor<'a> {
        self.parts('[')
    }

    pub fn each_member(self, mut visit: impl FnMut(&str, RawJson<'a>)) {
        self.members().for_each(|(key, value)| visit(&key, value));
    }

    /// The last member of that name, or null.
    pub fn get(self, name: &str) -> RawJson<'a> {
        let named = self.members().filter(|(key, _)| key == name);
        named.last().map_or(RawJson::NULL, |(_, value)| value)
    }

    /// The keys and values of a container that starts with `bracket`.
    fn parts(self, bracket: char) -> JsonCursor<'a> {
        JsonCursor(self.0.strip_prefix(bracket).unwrap_or_default())
    }
}

/// A position in JSON text, which yields the keys and values from there to the end of their
/// container. It checks nothing, so in text that is not JSON it may miss some.
#[derive(Clone)]
pub struct JsonCursor<'a>(pub &'a str);

impl<'a> JsonCursor<'a> {
    /// Whether the container that is being read goes on. If not, its closing bracket is passed.
    pub fn has_more_before(&mut self, bracket: char) -> bool {
        !self.pass(bracket) && !self.0.is_empty()
    }

    /// The next value. Where there is none the text is not JSON, and the cursor goes to its end.
    pub fn next_or_null(&mut self) -> RawJson<'a> {
        self.next().unwrap_or_else(|| {
            self.0 = "";
            RawJson::NULL
        })
    }

    /// Steps over `bracket` if that comes next.
    pub fn pass(&mut self, bracket: char) -> bool {
        self.skip_separators();
        let Some(rest) = self.0.strip_prefix(bracket) else {
            return false;
        };
        self.0 = rest;
        true
    }

    pub fn is_at_container(&mut self) -> bool {
        self.skip_separators();
        self.0.starts_with(['{', '['])
    }

    fn skip_separators(&mut self) {
        let is_between = |byte: &u8| matches!(byte, b',' | b':' | ..=b' ');
        self.0 = &self.0[self.0.bytes().take_while(is_between).count()..];
    }
}

impl<'a> Iterator for JsonCursor<'a> {
    type Item = RawJson<'a>;

    fn next(&mut self) -> Option<RawJson<'a>> {
        self.skip_separators();
        let (part, rest) = self.0.split_at(value_length(self.0.as_bytes())?);
        self.0 = rest;
        Some(RawJson(part))
    }
}

/// The inside of a JSON string as text. Whatever is not valid Unicode becomes U+FFFD.
pub fn unescape(inner: &[u8]) -> Cow<'_, str> {
    let text = crate::util::text::lossy(inner);
    if !has_escape(inner) {
        return text;
    }
    let (mut plain, mut rest) = (String::with_capacity(text.len()), &*text);
    while let Some((before, escape)) = rest.split_once('\\') {
        plain.push_str(before);
        let mut chars = escape.chars();
        plain.push(match chars.next() {
            Some('u') => code_point(&mut chars).unwrap_or(char::REPLACEMENT_CHARACTER),
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('b') => '\u{8}',
            Some('f') => '\u{c}',
            other => other.unwrap_or(char::REPLACEMENT_CHARACTER),
        });
        rest = chars.as_str();
    }
    Cow::Owned(plain + rest)
}

fn has_escape(inner: &[u8]) -> bool {
    // A fold is vectorised, which `contains` is not.
    inner
        .iter()
        .fold(false, |found, byte| found | (*byte == b'\\'))
}

/// Takes four digits, and a second escape if the two make a pair.
fn code_point(chars: &mut std::str::Chars<'_>) -> Option<char> {
    let unit = |text: &str| u16::from_str_radix(text.get(..4)?, 16).ok();
    let first = unit(chars.as_str());
    chars.nth(3);
    let second = chars.as_str().strip_prefix("\\u").and_then(unit);
    let decoded = char::decode_utf16([first?].into_iter().chain(second))
        .next()?
        .ok()?;
    if decoded.len_utf16() == 2 {
        chars.nth(5);
    }
    Some(decoded)
}

/// The depth after each bracket outside a string, counted from the start of `bytes`.
pub fn depths(bytes: &[u8]) -> impl Iterator<Item = isize> {
    let (mut depth, mut in_string, mut escaped) = (0, false, false);
    bytes.iter().filter_map(move |byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'{' | b'[' | b'}' | b']' if !in_string => {
                depth += if matches!(byte, b'{' | b'[') { 1 } else { -1 };
                return Some(depth);
            }
            _ => {}
        }
        None
    })
}
