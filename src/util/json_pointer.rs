//! Paths into a JSON document: a JSON Pointer (RFC 6901), and a pointer with wildcards.

use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use jsonptr::{Pointer, PointerBuf, Token};
use serde::Serialize;
use serde_json::Value;

/// A valid JSON Pointer. The default is the empty one, which names the whole document.
///
/// It dereferences to its text, which is what `serde_json` and `Fields` take.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct JsonPointer(PointerBuf);

impl JsonPointer {
    /// The pointer that follows these keys, which are given unescaped.
    pub fn from_keys<'k>(keys: impl IntoIterator<Item = impl Into<Token<'k>>>) -> Self {
        Self(PointerBuf::from_tokens(keys))
    }

    /// The pointer to a member of the object here, or to an item of the list here.
    pub fn child<'k>(&self, key: impl Into<Token<'k>>) -> Self {
        Self(self.0.with_trailing_token(key))
    }

    /// The keys and indexes on the way, unescaped.
    pub fn keys(&self) -> Vec<String> {
        let tokens = self.0.tokens();
        tokens.map(|token| token.decoded().into_owned()).collect()
    }

    /// The pointer to the container, and the last key. The whole document has neither.
    pub fn split_last(&self) -> Option<(Self, String)> {
        let (parent, last) = self.0.split_back()?;
        Some((Self(parent.to_buf()), last.decoded().into_owned()))
    }

    /// Whether this is the pointer `outer`, or points to something inside it.
    pub fn is_within(&self, outer: &str) -> bool {
        Pointer::parse(outer).is_ok_and(|outer| self.0.starts_with(outer))
    }

    /// Puts a value at this place in a document, or with null takes it out.
    pub fn write(&self, document: &mut Value, value: &Value) {
        if value.is_null() {
            self.0.delete(document);
        } else {
            // A path through a string or past a list's end leaves the document as it is.
            self.0.assign(document, value.clone()).ok();
        }
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl FromStr for JsonPointer {
    type Err = jsonptr::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Pointer::parse(text).map(|pointer| Self(pointer.to_buf()))
    }
}

impl Deref for JsonPointer {
    type Target = str;

    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl AsRef<str> for JsonPointer {
    fn as_ref(&self) -> &str {
        self.as_str()
    }
}

impl fmt::Display for JsonPointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Calls `visit` with each string in `value` and its pointer. `at` is the pointer of `value`.
pub fn each_string_mut(
    value: &mut Value,
    at: &JsonPointer,
    visit: &mut impl FnMut(&JsonPointer, &mut String),
) {
    match value {
        Value::String(text) => visit(at, text),
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                each_string_mut(item, &at.child(index), visit);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                each_string_mut(member, &at.child(key), visit);
            }
        }
        _ => {}
    }
}

/// A path within an object in which `*` stands for any one key or index, as `--redact` and
/// `--ignore` take it.
#[derive(Clone, Debug)]
pub struct PointerPattern(Vec<String>);

/// Why text is no `PointerPattern`.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PatternError {
    #[error("give a path within the object, such as /spec/token or /spec/users/*/password")]
    Empty,
    #[error("give a JSON Pointer, such as /spec/volumes/*/name; a / within a key is written ~1")]
    NotAPointer,
    #[error("* stands for one whole segment, as in /metadata/annotations/*")]
    PartialWildcard,
}

impl FromStr for PointerPattern {
    type Err = PatternError;

    /// Takes a JSON Pointer or a dotted path such as `$.spec.users[*].password`. Either may start
    /// at the review, with `request` and `object`.
    fn from_str(text: &str) -> Result<Self, PatternError> {
        let text = text.trim();
        let mut keys = if text.starts_with('/') {
            let pointer = text.parse::<JsonPointer>();
            pointer.map_err(|_| PatternError::NotAPointer)?.keys()
        } else {
            text.split(['.', '[', ']']).map(Into::into).collect()
        };
        keys.retain(|key| !key.is_empty() && key != "$");
        for prefix in ["request", "object"] {
            if keys.len() > 1 && keys[0] == prefix {
                keys.remove(0);
            }
        }
        if keys.is_empty() {
            return Err(PatternError::Empty);
        }
        Ok(Self(keys))
    }
}

impl PointerPattern {
    /// Takes only a JSON Pointer, and no `*` that is part of a key.
    pub fn from_pointer(text: &str) -> Result<Self, PatternError> {
        if !text.starts_with('/') {
            return Err(PatternError::NotAPointer);
        }
        if text.split('/').any(|key| key.contains('*') && key != "*") {
            return Err(PatternError::PartialWildcard);
        }
        text.parse()
    }

    /// Whether the field with these keys matches the pattern, or is inside one that does.
    pub fn covers(&self, keys: &[String]) -> bool {
        let mut pairs = self.0.iter().zip(keys);
        self.0.len() <= keys.len() && pairs.all(|(wanted, key)| wanted == "*" || wanted == key)
    }

    /// Whether any of the patterns covers the pointer.
    pub fn any_covers(patterns: &[Self], pointer: &JsonPointer) -> bool {
        if patterns.is_empty() {
            return false;
        }
        let keys = pointer.keys();
        patterns.iter().any(|pattern| pattern.covers(&keys))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_escaped_and_read_back() {
        let pointer = JsonPointer::from_keys(["a"]).child("b/c~1").child(0);
        assert_eq!(pointer.to_string(), "/a/b~1c~01/0");
        assert_eq!(pointer.keys(), ["a", "b/c~1", "0"]);
        assert!(pointer.is_within("") && pointer.is_within("/a/b~1c~01"));
        assert!(!pointer.is_within("/a/b"));
    }

    #[test]
    fn a_pattern_covers_what_it_names_in_either_notation() {
        let covers = |pattern: &str, pointer: &str| {
            PointerPattern::any_covers(&[pattern.parse().unwrap()], &pointer.parse().unwrap())
        };
        for pattern in ["/spec/*/key", "$.request.object.spec[*].key"] {
            assert!(covers(pattern, "/spec/0/key") && covers(pattern, "/spec/a/key/b"));
            assert!(!covers(pattern, "/spec/0") && !covers(pattern, "/spec/0/keys"));
        }
    }

    #[test]
    fn a_pattern_that_would_match_nothing_or_everything_is_refused() {
        for (text, error) in [
            ("/", PatternError::Empty),
            ("metadata/labels", PatternError::NotAPointer),
            ("/a~2", PatternError::NotAPointer),
            ("/metadata/lab*", PatternError::PartialWildcard),
        ] {
            assert_eq!(PointerPattern::from_pointer(text).unwrap_err(), error);
        }
    }
}
