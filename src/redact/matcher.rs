//! Finding secret values in text, in time that is linear in the values and the text.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::escapes::unescaped_forms;
use super::url::passwords_in_urls;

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
/// With this many patterns, no more lines or words of values are added, which bounds the memory.
const MAX_PATTERNS_WITH_PARTS: usize = 100_000;
/// How many bytes of a credential are looked for as decimal numbers.
const LONGEST_AS_NUMBERS: usize = 4 << 10;

/// What a pattern is of its value, as bits. One with none is a line or a word of a value.
type PatternRole = u8;
/// The role of a value's first pattern.
const STARTS: PatternRole = 1;
/// The role of a value's last pattern.
const ENDS: PatternRole = 2;
/// The role of a pattern that is cut from a long text, perhaps in the middle of a word.
const IS_CUT: PatternRole = 4;

/// A set of secret values, and the search for them in text.
#[derive(Default)]
pub struct ValueMatcher {
    /// A keyed hash of each pattern, which takes a fraction of the memory of the pattern.
    patterns: HashMap<u64, PatternRole>,
    hasher: RandomState,
    /// For the first bytes of each pattern, a bit for each length of a pattern that starts so.
    lengths: HashMap<[u8; SHORTEST_PATTERN], u64>,
    /// The values that are too short for a pattern.
    short_values: HashSet<Box<str>>,
}

/// A range of a text that patterns cover without a gap.
pub struct Stretch {
    pub range: Range<usize>,
    roles: PatternRole,
}

impl Stretch {
    /// Whether it has a value from start to end. Harmless text can share a part with a value, as a
    /// directory does with the path of a file in it.
    pub fn is_whole(&self) -> bool {
        self.roles & (STARTS | ENDS) == STARTS | ENDS
    }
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
        self.add_text(value);
        self.add_patterns(BASE64_STANDARD.encode(value).as_bytes(), STARTS | ENDS);
        if let Ok(decoded) = BASE64_STANDARD.decode(value)
            && let Ok(decoded) = str::from_utf8(&decoded)
        {
            self.add_text(decoded);
        }
    }

    /// Adds a value, and the parts of it that a message may quote alone.
    fn add_text(&mut self, value: &str) {
        let is_padded = value.trim().len() >= SHORTEST_VALUE;
        let value = if is_padded { value.trim() } else { value };
        self.add_patterns(value.as_bytes(), STARTS | ENDS);
        passwords_in_urls(value).for_each(|password| self.add(password));
        if value.contains('\n') {
            value.lines().for_each(|line| self.add_part(line.trim()));
        }
        let words = value.split(|c| is_separator(c) || "&?".contains(c));
        for word in words {
            // MySQL's client takes a password right after its flag.
            if let Some(password) = word.strip_prefix("-p") {
                self.add_part(password);
            } else if word
                .chars()
                .skip(1)
                .any(|c| c.is_numeric() || c.is_uppercase())
            {
                self.add_part(word);
            }
        }
    }

    /// Adds text that `replace` takes out of a message, but that is no whole value.
    pub fn add_part(&mut self, part: &str) {
        if self.patterns.len() < MAX_PATTERNS_WITH_PARTS {
            self.add_patterns(part.as_bytes(), 0);
        }
    }

    /// `ends` has the roles that the first and the last pattern get.
    fn add_patterns(&mut self, value: &[u8], ends: PatternRole) {
        if value.len() < SHORTEST_VALUE {
            return;
        }
        if value.len() <= LONGEST_PATTERN {
            return self.add_pattern(value, ends);
        }
        for part in value.chunks_exact(LONGEST_PATTERN) {
            self.add_pattern(part, IS_CUT);
        }
        self.add_pattern(&value[..LONGEST_PATTERN], ends & STARTS);
        self.add_pattern(
            &value[value.len() - LONGEST_PATTERN..],
            IS_CUT | (ends & ENDS),
        );
    }

    fn add_pattern(&mut self, pattern: &[u8], role: PatternRole) {
        if let Some(start) = pattern.first_chunk() {
            *self.lengths.entry(*start).or_default() |= 1 << pattern.len();
            let hash = self.hasher.hash_one(pattern);
            *self.patterns.entry(hash).or_default() |= role;
        }
    }

    /// Whether the whole text is one of the values that are too short for `replace` to find.
    pub fn is_short_value(&self, text: &str) -> bool {
        let forms = unescaped_forms(text);
        let forms = forms.iter().flat_map(|form| str::from_utf8(&form.bytes));
        forms
            .chain([text])
            .any(|form| self.short_values.contains(form))
    }

    /// The text with one marker for each stretch of values in it, or `None` if it has none.
    pub fn replace(&self, text: &str, marker: &str) -> Option<String> {
        replace_stretches(text, &self.find(text), marker)
    }

    /// Where the text has values or parts of them, escaped or not. No stretch cuts a word.
    pub fn find(&self, text: &str) -> Vec<Stretch> {
        if self.patterns.is_empty() {
            return Vec::new();
        }
        let mut found = self.find_bytes(text.as_bytes());
        for form in unescaped_forms(text) {
            for Stretch { range, roles } in self.find_bytes(&form.bytes) {
                let range = form.offsets[range.start] as usize..form.offsets[range.end] as usize;
                found.push(Stretch { range, roles });
            }
        }
        found.sort_by_key(|stretch| stretch.range.start);
        let mut words: Vec<Stretch> = Vec::new();
        for mut stretch in found {
            // Widening reads only what the last stretch has not, which keeps the work linear.
            let last = words.last().map_or(0..0, |last| last.range.clone());
            if stretch.range.end > last.end {
                stretch.range = widened(text, &stretch, last.end);
            }
            join(&mut words, stretch);
        }
        words
    }

    fn find_bytes(&self, text: &[u8]) -> Vec<Stretch> {
        let mut found = Vec::new();
        for start in 0..text.len() {
            let rest = &text[start..];
            let Some(lengths) = rest.first_chunk().and_then(|first| self.lengths.get(first)) else {
                continue;
            };
            for length in SHORTEST_PATTERN..=LONGEST_PATTERN.min(rest.len()) {
                if lengths & (1 << length) != 0
                    && let Some(&roles) = self.patterns.get(&self.hasher.hash_one(&rest[..length]))
                {
                    let range = start..start + length;
                    join(&mut found, Stretch { range, roles });
                }
            }
        }
        found
    }
}

/// Adds a stretch to those that start before it, or makes the last one longer.
fn join(stretches: &mut Vec<Stretch>, next: Stretch) {
    match stretches.last_mut() {
        Some(last) if next.range.start <= last.range.end => {
            last.range.end = last.range.end.max(next.range.end);
            last.roles |= next.roles;
        }
        _ => stretches.push(next),
    }
}

/// The range of the words that a stretch touches, which starts at `floor` at the earliest.
fn widened(text: &str, stretch: &Stretch, floor: usize) -> Range<usize> {
    let is_cut_off = stretch.roles & IS_CUT != 0 && !stretch.is_whole();
    let is_in_word = |c: char| c.is_alphanumeric() || (is_cut_off && !is_separator(c));
    let start = text.floor_char_boundary(stretch.range.start).max(floor);
    let end = text.ceil_char_boundary(stretch.range.end);
    let before = floor + text[floor..start].trim_end_matches(is_in_word).len();
    let after = text.len() - text[end..].trim_start_matches(is_in_word).len();
    // The letters of an escape such as `\n` are no part of the word after it.
    let follows_escape = text[..before].ends_with(['\\', '%']);
    let has_word_start = text[start..].starts_with(is_in_word) && !follows_escape;
    let has_word_end = text[..end].ends_with(is_in_word);
    (if has_word_start { before } else { start })..(if has_word_end { after } else { end })
}

/// The text with the marker in the place of each stretch, or `None` if there are none.
pub fn replace_stretches(text: &str, stretches: &[Stretch], marker: &str) -> Option<String> {
    let (mut replaced, mut end) = (String::new(), 0);
    for stretch in stretches {
        replaced += &text[end..stretch.range.start];
        replaced += marker;
        end = stretch.range.end;
    }
    (!stretches.is_empty()).then(|| replaced + &text[end..])
}

/// Whether the character stands between the words of a message.
pub fn is_separator(character: char) -> bool {
    character.is_whitespace() || "\"'`=:,;()[]{}".contains(character)
}

/// The message with the marker in the place of each word that is secret.
pub fn replace_words(text: &str, marker: &str, is_secret: impl Fn(&str) -> bool) -> String {
    let mut replaced = String::new();
    for piece in text.split_inclusive(is_separator) {
        let word = piece
            .trim_end_matches(is_separator)
            .trim_end_matches(['.', '\\']);
        if is_secret(word) {
            replaced += &piece.replacen(word, marker, 1);
        } else {
            replaced += piece;
        }
    }
    replaced
}

/// Builds a `ValueMatcher` for any few bytes of a credential, in texts that are known beforehand.
///
/// A Secret may have a million fragments, so only those that occur in the texts are kept.
pub struct FragmentSearch<'t> {
    in_texts: HashSet<&'t [u8]>,
    matcher: ValueMatcher,
}

impl<'t> FragmentSearch<'t> {
    pub fn in_texts(texts: impl IntoIterator<Item = &'t [u8]>) -> Self {
        let fragments = |text: &'t [u8]| {
            (SHORTEST_PATTERN..=FRAGMENT).flat_map(move |length| text.windows(length))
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
                    self.matcher.add_pattern(fragment, 0);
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
    fn a_value_is_found_however_a_message_escapes_it() {
        let mut matcher = ValueMatcher::default();
        for value in ["a&b\"c\n<d>", "pä%41ss\u{1f511}\"", "x&y"] {
            matcher.add(value);
        }
        for spelling in [
            r#"a\u0026b\"c\n\u003cd\u003e"#,
            r#"a\\u0026b\\\"c\\n<d>"#,
            "a%26b%22c%0A%3Cd%3E",
            "a&amp;b&#34;c\n&lt;d&gt;",
            r#"p\u00e4%41ss\ud83d\udd11\""#,
            r#"p\xc3\xa4%41ss\U0001f511\""#,
        ] {
            let replaced = matcher.replace(&format!(r"got\n {spelling}."), "X");
            assert_eq!(replaced.as_deref(), Some(r"got\n X."), "{spelling}");
        }
        assert!(matcher.is_short_value(r"x\u0026y"));
    }

    #[test]
    fn a_part_of_a_value_is_no_whole_value_and_no_word_is_cut() {
        let folder = "/var/run/secrets/eks.amazonaws.com/serviceaccount";
        let mut matcher = ValueMatcher::default();
        matcher.add(&format!("{folder}/token"));
        matcher.add("first line\nsecond line");
        matcher.add("hunter");
        assert!(!matcher.find(folder).iter().any(Stretch::is_whole));
        let text = format!("in {folder}: + second line, a/headhunters");
        assert_eq!(matcher.replace(&text, "X").unwrap(), "in X: + X, a/X");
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
