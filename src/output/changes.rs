//! A change to an object, as text.

use serde_json::Value;

use crate::record::table::{GREEN, RED, YELLOW};
use crate::util::json_diff::{Change, Op};
use crate::util::text::capped;

const LONGEST_VALUE: usize = 240;

/// A colour, the sign to paint in it, and text that is not yet safe for a terminal.
pub fn change_line(change: &Change) -> (&'static str, &'static str, String) {
    let (path, before, after) = (&change.path, shown(&change.before), shown(&change.after));
    match change.op {
        Op::Add => (GREEN, "+ ", format!("{path}: {after}")),
        Op::Remove => (RED, "- ", format!("{path}: {before}")),
        Op::Replace => (YELLOW, "~ ", format!("{path}: {before} → {after}")),
    }
}

pub fn shown(value: &Value) -> String {
    match value {
        Value::Null => "unset".into(),
        value => capped(&value.to_string(), LONGEST_VALUE),
    }
}
