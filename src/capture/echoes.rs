//! Finding removed values where they recur, in time that is linear in the values and the text.

use std::collections::{HashMap, HashSet};

use crate::admission::with_marks;

/// Shorter values, such as `true` or `8080`, occur anywhere by chance.
pub const SHORTEST: usize = 6;
/// A longer value is looked for in parts of this size, which bounds the work at each byte.
const LONGEST: usize = 32;

#[derive(Default)]
pub struct Echoes {
    parts: HashSet<Box<[u8]>>,
    /// For each start of a part, a bit for each length that a part with this start has.
    lengths: HashMap<[u8; SHORTEST], u64>,
}

impl Echoes {
    pub fn remember(&mut self, value: &[u8]) {
        let length = value.len().clamp(SHORTEST, LONGEST);
        let last = value.rchunks_exact(length).take(1);
        for part in value.chunks_exact(length).chain(last) {
            if let Some(start) = part.first_chunk() {
                *self.lengths.entry(*start).or_default() |= 1 << length;
                self.parts.insert(part.into());
            }
        }
    }

    /// The text with a mark for each value in it, or `None` if it holds none.
    pub fn replaced(&self, text: &str, mark: &str) -> Option<String> {
        if self.parts.is_empty() {
            return None;
        }
        let (bytes, mut hidden) = (text.as_bytes(), Vec::new());
        for at in 0..bytes.len() {
            let rest = &bytes[at..];
            let Some(lengths) = rest.first_chunk().and_then(|start| self.lengths.get(start)) else {
                continue;
            };
            let longest = (SHORTEST..=LONGEST.min(rest.len())).rfind(|length| {
                lengths & (1 << length) != 0 && self.parts.contains(&rest[..*length])
            });
            if let Some(length) = longest {
                hidden.resize(bytes.len(), false);
                hidden[at..at + length].fill(true);
            }
        }
        (!hidden.is_empty()).then(|| with_marks(text, &hidden, mark))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_whole_however_many_or_long_they_are() {
        let (mut echoes, long) = (Echoes::default(), "é0123456789".repeat(7));
        (0..5000).for_each(|number| echoes.remember(format!("value-{number}").as_bytes()));
        echoes.remember(long.as_bytes());
        echoes.remember(b"8080");
        let text = format!("value-4999, {long}, 8080");
        assert_eq!(echoes.replaced(&text, "X").unwrap(), "X, X, 8080");
        assert_eq!(echoes.replaced("value-x", "X"), None);
    }
}
