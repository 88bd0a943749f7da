//! JSON as Go's decoder sees it. Duplicate keys stay in order, bad Unicode is replaced, and a
//! value is parsed only when it is looked at, so that no depth of nesting needs recursion.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// Go's decoder refuses anything deeper.
const MAX_DEPTH: isize = 10_000;

/// The text of one valid JSON value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    pub const NULL: Self = Self("null");

    /// The error gives a position, and never quotes the text.
    pub fn parse(text: &'a str) -> Result<Self, String> {
        if text.len() > MAX_DEPTH as usize && depths(text.as_bytes()).any(|depth| depth > MAX_DEPTH)
        {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        serde_json::from_str::<IgnoredAny>(text).map_err(|error| error.to_string())?;
        Ok(Self(text.trim_ascii()))
    }

    pub fn text(self) -> &'a str {
        self.0
    }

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

    pub fn string(self) -> Option<Cow<'a, str>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        Some(if inner.contains('\\') {
            unescape(inner.as_bytes())
        } else {
            Cow::Borrowed(inner)
        })
    }

    /// A boolean or a number. As in Go, `1.0` is not an integer.
    pub fn literal<T: std::str::FromStr>(self) -> Option<T> {
        self.0.parse().ok()
    }

    /// Visits an object's members in order. Anything else has none.
    pub fn each_member(self, mut visit: impl FnMut(&str, Json<'a>)) {
        if self.is_object() {
            self.walk(&mut |key, value| visit(&key.string().unwrap_or_default(), value));
        }
    }

    /// Visits an array's items in order. Anything else has none.
    pub fn each_item(self, mut visit: impl FnMut(Json<'a>)) {
        if self.is_array() {
            self.walk(&mut |_, value| visit(value));
        }
    }

    /// The last member of that name, or null.
    pub fn get(self, name: &str) -> Json<'a> {
        let mut found = Json::NULL;
        self.each_member(|key, value| {
            if key == name {
                found = value;
            }
        });
        found
    }

    fn walk(self, visit: &mut dyn FnMut(Json<'a>, Json<'a>)) {
        // The text was validated when it was parsed.
        let _ = serde_json::Deserializer::from_str(self.0).deserialize_any(Children(visit));
    }
}

struct Children<'v, 'a>(&'v mut dyn FnMut(Json<'a>, Json<'a>));

impl<'a> Visitor<'a> for Children<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some((key, value)) = members.next_entry::<&RawValue, &RawValue>()? {
            self.0(Json(key.get()), Json(value.get()));
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<&RawValue>()? {
            self.0(Json::NULL, Json(item.get()));
        }
        Ok(())
    }
}

/// The inside of a JSON string as text. Whatever is not valid Unicode becomes U+FFFD.
pub fn unescape(inner: &[u8]) -> Cow<'_, str> {
    let text = crate::util::text::lossy(inner);
    if !inner.contains(&b'\\') {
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
