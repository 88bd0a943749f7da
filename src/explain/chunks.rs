//! Cutting a long log between its entries. Searching a text takes up to thirty times its size.

use super::boundary::starts_entry;

/// The most bytes that are searched at once.
const CHUNK_SIZE: usize = 4 << 20;
/// How many lines back the start of an entry is looked for.
const LONGEST_ENTRY: usize = 200;

/// The text in chunks, each of which ends where a log entry does if it can.
pub fn of(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (chunk, rest) = text.split_at(first_cut(text, CHUNK_SIZE));
        text = rest;
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// The length of the first chunk.
fn first_cut(text: &str, most: usize) -> usize {
    if text.len() <= most {
        return text.len();
    }
    let head = &text[..text.floor_char_boundary(most)];
    // A log that is quoted in JSON has its line breaks escaped.
    let line_break = if head.contains('\n') { "\n" } else { r"\n" };
    let breaks = head.rmatch_indices(line_break);
    let mut starts = breaks.map(|(at, _)| at + line_break.len()).peekable();
    let last_line = starts.peek().copied();
    let entry = starts
        .take(LONGEST_ENTRY)
        .find(|start| starts_entry(&head[*start..]));
    entry.or(last_line).unwrap_or(head.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_keeps_an_entry_whole_or_else_a_line_or_else_a_character() {
        assert_eq!(first_cut("ok\nError: a\nwrapped\nline", 22), 3);
        assert_eq!(first_cut("one\ntwo\nthree", 10), 8);
        assert_eq!(first_cut(r"one\ntwo and three", 10), 5);
        assert_eq!(first_cut("ééé", 3), 2);
        assert_eq!(first_cut("a\nb", 3), 3);
    }
}
