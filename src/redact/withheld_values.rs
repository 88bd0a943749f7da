//! The values that were taken out of a review, so that they are also taken out where they recur.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use super::listed::{is_commonplace, is_named_secret, shown_start};
use super::matcher::{is_separator, replace_stretches, replace_words};
use super::{SHORTEST_VALUE, ValueMatcher, Visibility};

/// The shortest value that is looked for as a word of its own.
pub const SHORTEST_WORD: usize = 3;

/// The withheld values of some objects, less those that the same objects show in another field.
#[derive(Default)]
pub struct WithheldValues {
    matcher: ValueMatcher,
    hasher: RandomState,
    /// A keyed hash of each withheld value.
    withheld: HashSet<u64>,
    /// The same of each string that is shown. A variable that repeats a name gives nothing away.
    shown: HashSet<u64>,
}

impl WithheldValues {
    /// Adds the value of a field that has this visibility.
    pub fn add(&mut self, keys: &[String], value: &str, visibility: Visibility) {
        let hash = self.hasher.hash_one(value);
        if visibility == Visibility::Shown {
            self.shown.insert(hash);
            return;
        }
        if !self.withheld.insert(hash) || is_commonplace(value) {
            return;
        }
        let start = shown_start(value);
        let rest = &value[start.len()..];
        if !start.is_empty() {
            self.matcher.add(value);
        }
        // An argument such as `server` is also a part of names, which it must not hide.
        let is_ordinary_word = visibility == Visibility::Unlisted
            && rest.chars().all(|c| c.is_lowercase() || c == '-')
            && !is_named_secret(keys)
            && !is_named_secret(&[start.into()]);
        if !is_ordinary_word {
            self.matcher.add(rest);
        } else if rest.len() >= SHORTEST_VALUE {
            self.matcher.add_part(rest);
        }
    }

    /// Whether the whole text is one of the values, however short or common.
    pub fn is_value(&self, text: &str) -> bool {
        self.withheld.contains(&self.hasher.hash_one(text))
    }

    pub fn is_shown(&self, text: &str) -> bool {
        self.shown.contains(&self.hasher.hash_one(text))
    }

    /// Whether a string of an object holds a whole value.
    pub fn are_in(&self, text: &str) -> bool {
        !self.is_shown(text) && (self.is_short_value(text) || self.mask(text, "").is_some())
    }

    /// The text with the marker for each whole value, or `None` if it has none.
    pub fn mask(&self, text: &str, marker: &str) -> Option<String> {
        let mut stretches = self.matcher.find(text);
        stretches.retain(|found| found.is_whole() && !self.is_shown(&text[found.range.clone()]));
        replace_stretches(text, &stretches, marker)
    }

    /// A message with the marker for each value and each part of one.
    pub fn redact_message(&self, text: &str, marker: &str) -> String {
        let mut stretches = self.matcher.find(text);
        stretches.retain(|found| {
            let (start, end) = (found.range.start, found.range.end);
            let before = text[..start].trim_end_matches(|c| !is_separator(c)).len();
            let after = text[end..].find(is_separator).unwrap_or(text.len() - end);
            !self.is_shown(&text[start..end]) && !self.is_shown(&text[before..end + after])
        });
        let replaced = replace_stretches(text, &stretches, marker);
        let is_secret = |word: &str| self.is_short_value(word) && !self.is_shown(word);
        replace_words(replaced.as_deref().unwrap_or(text), marker, is_secret)
    }

    fn is_short_value(&self, text: &str) -> bool {
        text.len() >= SHORTEST_WORD && self.matcher.is_short_value(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_loses_values_and_their_parts_and_keeps_names_and_switches() {
        let mut values = WithheldValues::default();
        for (value, visibility) in [
            ("checkout-db", Visibility::Shown),
            ("checkout", Visibility::EnvValue),
            ("enabled", Visibility::EnvValue),
            ("4938", Visibility::EnvValue),
            ("--password=hunter2", Visibility::Unlisted),
            ("pg://app:swordfish@db/shop", Visibility::Unlisted),
            ("sidecar", Visibility::Unlisted),
        ] {
            values.add(&[], value, visibility);
        }
        let message = "checkout-db is enabled: checkout, 4938, 'hunter2', swordfish, sidecar.";
        assert_eq!(
            values.redact_message(message, "X"),
            "checkout-db is enabled: X, X, 'X', X, X."
        );
        assert!(values.are_in("4938") && values.are_in("a-hunter2"));
        assert!(!values.are_in("mesh/sidecar:1") && !values.are_in("checkout-db"));
    }
}
