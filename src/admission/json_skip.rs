//! Finds where a JSON value ends, without reading it. Most of a large object lies off a patch's
//! paths, and a parser would take as long over that as forwarding the call does.

use wide::{u8x16, u8x64};

use super::go_json::MAX_DEPTH;

/// How many bytes are looked at together.
const BLOCK: usize = 64;

/// The length of the value at the start of `text`. For text that is not JSON it means nothing,
/// but still ends at a character's boundary.
pub fn value_length(text: &[u8]) -> Option<usize> {
    match text.first()? {
        b'{' | b'[' => container_length(text),
        b'"' => string_length(text),
        _ => {
            let is_scalar = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
            Some(text.iter().take_while(is_scalar).count()).filter(|length| *length > 0)
        }
    }
}

/// The position of the first quote or backslash. Most strings are short, and end before `memchr`
/// would have chosen how to search.
#[inline]
pub fn find_quote_or_backslash(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    for block in text.as_chunks::<16>().0.iter().take(3) {
        let find = |wanted| u8x16::from_array(*block).simd_eq(u8x16::splat(wanted));
        match (find(b'"') | find(b'\\')).to_bitmask() {
            0 => at += block.len(),
            found => return Some(at + found.trailing_zeros() as usize),
        }
    }
    Some(at + memchr::memchr2(b'"', b'\\', &text[at..])?)
}

fn string_length(text: &[u8]) -> Option<usize> {
    let mut at = 1;
    loop {
        at += find_quote_or_backslash(text.get(at..)?)?;
        if text[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}

fn container_length(text: &[u8]) -> Option<usize> {
    let (blocks, rest) = text.as_chunks::<BLOCK>();
    let mut nesting = BlockNesting::default();
    for (number, block) in blocks.iter().enumerate() {
        if let Some(end) = nesting.end_in(block) {
            return Some(number * BLOCK + end);
        } else if nesting.depth > MAX_DEPTH as usize {
            return None;
        }
    }
    let mut last = [b' '; BLOCK];
    last[..rest.len()].copy_from_slice(rest);
    Some(blocks.len() * BLOCK + nesting.end_in(&last)?)
}

/// The depth and the string state that one block leaves for the next. In each mask, a bit stands
/// for a byte of the block.
#[derive(Default)]
struct BlockNesting {
    depth: usize,
    /// All ones or none.
    in_string: u64,
    starts_escaped: bool,
}

impl BlockNesting {
    /// The position after the bracket that closes the first one, if this block has it.
    #[inline(always)]
    fn end_in(&mut self, block: &[u8; BLOCK]) -> Option<usize> {
        let bytes = u8x64::from_array(*block);
        let find = |bytes: u8x64, wanted| bytes.simd_eq(u8x64::splat(wanted)).to_bitmask();
        let quotes = find(bytes, b'"') & !self.escaped(find(bytes, b'\\'));
        if quotes == 0 && self.in_string != 0 {
            return None;
        }
        // Each bit becomes the parity of the quotes up to it.
        let parity = [1, 2, 4, 8, 16, 32]
            .iter()
            .fold(quotes, |bits, shift| bits ^ (bits << shift));
        let strings = parity ^ self.in_string;
        self.in_string = (strings >> 63).wrapping_neg();

        // This bit is all that tells a brace from a square bracket.
        let braces = bytes | u8x64::splat(0x20);
        let (opening, closing) = (find(braces, b'{') & !strings, find(braces, b'}') & !strings);
        let closed = closing.count_ones() as usize;
        if closed < self.depth {
            self.depth += opening.count_ones() as usize;
            self.depth -= closed;
            return None;
        }
        let mut brackets = opening | closing;
        while brackets != 0 {
            let at = brackets.trailing_zeros();
            self.depth = self.depth + 2 * (opening >> at & 1) as usize - 1;
            if self.depth == 0 {
                return Some(at as usize + 1);
            }
            brackets &= brackets - 1;
        }
        None
    }

    /// The bytes that follow a backslash which is not itself escaped.
    #[inline(always)]
    fn escaped(&mut self, backslashes: u64) -> u64 {
        let mut escaped = u64::from(std::mem::take(&mut self.starts_escaped));
        let mut left = backslashes & !escaped;
        while left != 0 {
            let first = left & left.wrapping_neg();
            escaped |= first << 1;
            self.starts_escaped = first >> 63 == 1;
            left &= !(first | first << 1);
        }
        escaped
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn random_value(rng: &mut fastrand::Rng, depth: usize) -> Value {
        let text = |rng: &mut fastrand::Rng| -> String {
            let pieces = ["\\", "\"", "{", "]", "}", "[", "é", "\n", "a", "bbbbbbbbb"];
            (0..rng.usize(..12))
                .map(|_| pieces[rng.usize(..pieces.len())])
                .collect()
        };
        let children = 0..rng.usize(..5);
        match rng.usize(..if depth < 5 { 7 } else { 3 }) {
            0 => text(rng).into(),
            1 => (rng.f64() * -1e30).into(),
            2 => rng.bool().then_some(true).into(),
            3 | 4 => children.map(|_| random_value(rng, depth + 1)).collect(),
            _ => children
                .map(|_| (text(rng), random_value(rng, depth + 1)))
                .collect(),
        }
    }

    #[test]
    fn a_value_ends_where_serde_json_ended_it() {
        let mut rng = fastrand::Rng::with_seed(20);
        for round in 0..3000 {
            let value = random_value(&mut rng, 0);
            let text = match round % 4 {
                0 => format!("{value:#}"),
                _ => value.to_string(),
            };
            for after in ["", ",\"\\\"]}", &"]".repeat(70)] {
                let found = value_length(format!("{text}{after}").as_bytes());
                assert_eq!(found, Some(text.len()), "{text}");
            }
            if value.is_string() || value.is_array() || value.is_object() {
                let start = &text.as_bytes()[..rng.usize(..text.len())];
                assert_eq!(value_length(start), None, "{text}");
            }
        }
    }

    #[test]
    fn a_run_of_backslashes_is_counted_across_blocks() {
        for before in 0..2 * BLOCK {
            for pairs in [0, 1, 2, 40] {
                let string = "x".repeat(before) + &r"\\".repeat(pairs);
                for text in [format!(r#"["{string}"]"#), format!(r#"["{string}\"]"]"#)] {
                    let found = value_length(format!("{text}\"]").as_bytes());
                    assert_eq!(found, Some(text.len()), "{text}");
                }
            }
        }
    }
}
