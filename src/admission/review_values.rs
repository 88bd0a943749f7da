//! Gathering the values of a review that may not be shown, in one pass over its text.

use super::ReviewScanner;
use super::go_json::{JsonCursor, RawJson};
use crate::redact::{FieldRule, SHORTEST_WORD, Visibility, WITHHELD, WithheldValues};
use crate::util::text::lossy;

/// How many copies of the object may be nested in annotations. A deeper one is taken as text.
pub const MAX_COPY_DEPTH: usize = 3;
/// What lies deeper in an object is passed over, which bounds the stack.
const MAX_DEPTH: usize = 128;
/// Text is cut to this many bytes before it is searched. A record shows less than that.
const LONGEST_TEXT: usize = 16 << 10;

/// Replaces the values that a capture would redact, wherever the texts quote them.
pub fn redact_quoted_values(review: &[u8], texts: &mut [&mut String]) {
    if texts.is_empty() {
        return;
    }
    let values = withheld_values(review, &ReviewScanner::read(review).field_rule());
    for text in texts {
        let start = &text[..text.floor_char_boundary(LONGEST_TEXT)];
        **text = values.redact_message(start, WITHHELD);
    }
}

/// The values that the rule withholds from the review's objects and from its user's extras.
pub fn withheld_values(review: &[u8], rule: &FieldRule<'_>) -> WithheldValues {
    let mut gatherer = ValueGatherer {
        rule,
        values: WithheldValues::default(),
        copy_depth: 0,
    };
    let review = lossy(review);
    gatherer.add_review(&mut JsonCursor(&review));
    gatherer.values
}

/// Whether these keys lead to an annotation's value.
pub fn is_annotation(keys: &[String]) -> bool {
    matches!(keys, [.., map, _] if map == "annotations")
}

/// Whether the text starts as a JSON object or list does.
pub fn is_json_container(text: &str) -> bool {
    text.trim_start().starts_with(['{', '['])
}

/// The state of one reading of a review.
struct ValueGatherer<'a> {
    rule: &'a FieldRule<'a>,
    values: WithheldValues,
    /// How many annotations that hold JSON surround what is being read.
    copy_depth: usize,
}

impl ValueGatherer<'_> {
    fn add_review(&mut self, cursor: &mut JsonCursor<'_>) {
        let mut open_maps = usize::from(cursor.pass('{'));
        while open_maps > 0 {
            if !cursor.has_more_before('}') {
                open_maps -= 1;
                continue;
            }
            match &*cursor.next_or_null().string().unwrap_or_default() {
                "request" | "userInfo" if cursor.pass('{') => open_maps += 1,
                "object" | "oldObject" | "extra" => self.add(cursor, &mut Vec::new()),
                "objects" if cursor.pass('[') => {
                    while cursor.has_more_before(']') {
                        self.add(cursor, &mut Vec::new());
                    }
                }
                "name" | "namespace" => {
                    let name = cursor.next_or_null().string().unwrap_or_default();
                    self.values.add(&[], &name, Visibility::Shown);
                }
                _ => {
                    cursor.next_or_null();
                }
            }
        }
    }

    fn add(&mut self, cursor: &mut JsonCursor<'_>, keys: &mut Vec<String>) {
        let may_descend = keys.len() < MAX_DEPTH;
        if may_descend && cursor.pass('{') {
            while cursor.has_more_before('}') {
                keys.push(cursor.next_or_null().string().unwrap_or_default().into());
                self.add(cursor, keys);
                keys.pop();
            }
        } else if may_descend && cursor.pass('[') {
            let mut index = 0;
            while cursor.has_more_before(']') {
                keys.push(format!("{index}"));
                self.add(cursor, keys);
                keys.pop();
                index += 1;
            }
        } else {
            self.add_scalar(cursor.next_or_null(), keys);
        }
    }

    fn add_scalar(&mut self, value: RawJson<'_>, keys: &[String]) {
        let Some(text) = value.string() else {
            if value.text().len() >= SHORTEST_WORD && value.literal::<i64>().is_some() {
                let visibility = self.rule.number_visibility(keys);
                if visibility != Visibility::Shown {
                    self.values.add(keys, value.text(), visibility);
                }
            }
            return;
        };
        if is_annotation(keys)
            && is_json_container(&text)
            && self.copy_depth < MAX_COPY_DEPTH
            && let Ok(copy) = RawJson::parse(&text)
        {
            self.copy_depth += 1;
            self.add(&mut copy.cursor(), &mut Vec::new());
            self.copy_depth -= 1;
            if self.rule.visibility(keys) == Visibility::Shown {
                return;
            }
        }
        // An annotation may repeat a secret, so that it is shown does not make its text harmless.
        let may_be_copy = is_annotation(keys) || self.copy_depth > 0;
        match self.rule.string_visibility(keys, &text) {
            Visibility::UnlistedWithKeys => {}
            Visibility::Shown if may_be_copy => {}
            visibility => self.values.add(keys, &text, visibility),
        }
    }
}
