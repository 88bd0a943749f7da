//! Finding secret values in text, in time that is linear in the values and the text.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// The shortest value that is looked for inside other words. Shorter ones, such as `true` or
/// `8080`, occur anywhere by chance.
pub const SHORTEST_VALUE: usize = 6;
/// The shortest credential that is looked for, and so the shortest pattern.
const SHORTEST_PATTERN: usize = 4;
/// A longer value is looked for in parts of this size, which bounds the work at each byte.
const LONGEST_PATTERN: usize = 32;
/// The size of the fragments of a credential that are looked for. It finds one line of a file, a
/// field of a JSON value, or a value with some characters escaped.
const FRAGMENT: usize = 8;
/// How many bytes of a credential are looked for as decimal numbers.
const LONGEST_AS_NUMBERS: usize = 4 << 10;

/// A set of secret values, and the search for them in text.
#[derive(Default)]
pub struct ValueMatcher {
    /// A keyed hash of each pattern, which takes a fraction of the memory of the pattern.
    patterns: HashSet<u64>,
    hasher: RandomState,
    /// For the first bytes of each pattern, a bit for each length of a pattern that starts so.
    lengths: HashMap<[u8; SHORTEST_PATTERN], u64>,
    /// The values that are too short for a pattern.
    short_values: HashSet<Box<str>>,
}

impl ValueMatcher {
    /// Adds a value to look for: as it is, encoded in base64, and decoded if it is base64.
    pub fn add(&mut self, value: &str) {
        if value.len() < SHORTEST_VALUE {
            // A switch is no secret, and many variables share one by chance.
            if value.len() > 1 && value.parse::<bool>().is_err() {
                self.short_values.insert(value.into());
            }
            return;
        }
        self.add_in_parts(value.as_bytes());
        self.add_in_parts(BASE64_STANDARD.encode(value).as_bytes());
        if let Ok(decoded) = BASE64_STANDARD.decode(value) {
            self.add_in_parts(decoded.trim_ascii());
        }
    }

    fn add_in_parts(&mut self, value: &[u8]) {
        let length = value.len().clamp(SHORTEST_VALUE, LONGEST_PATTERN);
        let last = value.rchunks_exact(length).take(1);
        for part in value.chunks_exact(length).chain(last) {
            self.add_pattern(part);
        }
    }

    fn add_pattern(&mut self, pattern: &[u8]) {
        if let Some(start) = pattern.first_chunk() {
            *self.lengths.entry(*start).or_default() |= 1 << pattern.len();
            self.patterns.insert(self.hasher.hash_one(pattern));
        }
    }

    /// Whether the whole text is one of the values that are too short for `replace` to find.
    pub fn is_short_value(&self, text: &str) -> bool {
        self.short_values.contains(text)
    }

    /// The text with one marker for each stretch of values in it, or `None` if it has none.
    pub fn replace(&self, text: &str, marker: &str) -> Option<String> {
        if self.patterns.is_empty() {
            return None;
        }
        let mut replaced: Option<String> = None;
        let mut secret_until = 0;
        for (start, character) in text.char_indices() {
            // The part of a long value may start in the middle of a character.
            for at in start..start + character.len_utf8() {
                if let Some(length) = self.longest_match(&text.as_bytes()[at..]) {
                    secret_until = secret_until.max(at + length);
                }
            }
            if start < secret_until {
                let replaced = replaced.get_or_insert_with(|| text[..start].into());
                if !replaced.ends_with(marker) {
                    replaced.push_str(marker);
                }
            } else if let Some(replaced) = &mut replaced {
                replaced.push(character);
            }
        }
        replaced
    }

    /// The length of the longest pattern that the text starts with.
    fn longest_match(&self, text: &[u8]) -> Option<usize> {
        let lengths = self.lengths.get(text.first_chunk()?)?;
        let is_pattern = |start: &[u8]| self.patterns.contains(&self.hasher.hash_one(start));
        (SHORTEST_PATTERN..=LONGEST_PATTERN.min(text.len()))
            .rfind(|length| lengths & (1 << length) != 0 && is_pattern(&text[..*length]))
    }
}

/// Builds a `ValueMatcher` for any few bytes of a credential, in texts that are known beforehand.
///
/// A Secret may have a million fragments, so only those that occur in the texts are kept.
pub struct FragmentSearch<'t> {
    in_texts: HashSet<&'t [u8]>,
    matcher: ValueMatcher,
}

impl<'t> FragmentSearch<'t> {
    pub fn in_texts(texts: impl IntoIterator<Item = &'t str>) -> Self {
        let fragments = |text: &'t str| {
            (SHORTEST_PATTERN..=FRAGMENT).flat_map(move |length| text.as_bytes().windows(length))
        };
        Self {
            in_texts: texts.into_iter().flat_map(fragments).collect(),
            matcher: ValueMatcher::default(),
        }
    }

    /// Adds a credential to look for: as it is, in base64, and as Go prints a byte slice.
    pub fn add(&mut self, value: &[u8]) {
        let bytes = value.iter().take(LONGEST_AS_NUMBERS);
        let numbers: String = bytes.map(|byte| format!("{byte} ")).collect();
        for spelling in [
            value.trim_ascii(),
            BASE64_STANDARD.encode(value).as_bytes(),
            numbers.trim_end().as_bytes(),
        ] {
            for fragment in spelling.windows(spelling.len().clamp(SHORTEST_PATTERN, FRAGMENT)) {
                if self.in_texts.contains(fragment) {
                    self.matcher.add_pattern(fragment);
                }
            }
        }
    }

    pub fn into_matcher(self) -> ValueMatcher {
        self.matcher
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_whole_however_many_or_long_they_are() {
        let long = "é0123456789".repeat(7);
        let mut matcher = ValueMatcher::default();
        for number in 0..5000 {
            matcher.add(&format!("value-{number}"));
        }
        matcher.add(&long);
        matcher.add("8080");
        let text = format!("value-4999, {long}, 8080");
        assert_eq!(matcher.replace(&text, "X").unwrap(), "X, X, 8080");
        assert_eq!(matcher.replace("value-x", "X"), None);
        assert!(matcher.is_short_value("8080"));
    }

    #[test]
    fn a_value_is_found_with_or_without_base64() {
        let text = "hunter2 aHVudGVyMg==";
        for value in text.split(' ') {
            let mut matcher = ValueMatcher::default();
            matcher.add(value);
            assert_eq!(matcher.replace(text, "X").unwrap(), "X X");
        }
    }
}
