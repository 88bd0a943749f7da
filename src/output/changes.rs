//! A change to an object, as a line of a diff.

use serde_json::Value;

use super::terminal::{Colour, GREEN, RED, YELLOW};
use crate::util::json_diff::{Op, ValueChange};
use crate::util::text::capped;

/// The bytes of a value that a line shows.
const MAX_VALUE_BYTES: usize = 240;

/// One line of a diff, such as `~ /spec/replicas: 1 → 2`, in parts for a terminal or a page.
pub struct DiffLine {
    /// The colour of the sign.
    pub colour: Colour,
    /// `+ `, `- ` or `~ `.
    pub sign: &'static str,
    /// The path and the values, which are not yet made printable.
    pub text: String,
}

impl DiffLine {
    pub fn of(change: &ValueChange) -> Self {
        let path = &change.path;
        let (before, after) = (show_value(&change.before), show_value(&change.after));
        let (colour, sign, text) = match change.op {
            Op::Add => (GREEN, "+ ", format!("{path}: {after}")),
            Op::Remove => (RED, "- ", format!("{path}: {before}")),
            Op::Replace => (YELLOW, "~ ", format!("{path}: {before} → {after}")),
        };
        Self { colour, sign, text }
    }
}

/// A value as JSON that is cut to fit a line or two, or `unset` for null.
pub fn show_value(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        value => capped(&value.to_string(), MAX_VALUE_BYTES),
    }
}
