//! Writing values as block YAML, in kubectl's style.

use serde_json::Value;

use super::scalar;
use crate::util::text::printable_json;

/// The value as a YAML document.
pub fn to_yaml(value: &Value) -> String {
    block(value, 0) + "\n"
}

/// Whether the value is written on lines of its own.
pub fn is_block(value: &Value) -> bool {
    value.as_array().is_some_and(|items| !items.is_empty())
        || value.as_object().is_some_and(|map| !map.is_empty())
}

/// The value from the current column, which is `indent`, on. It has no final line break.
pub fn block(value: &Value, indent: usize) -> String {
    let lines: Vec<String> = match value {
        Value::Array(items) if !items.is_empty() => items
            .iter()
            .map(|item| format!("- {}", block(item, indent + 2)))
            .collect(),
        Value::Object(map) if !map.is_empty() => map
            .iter()
            .map(|(key, value)| string(key) + ":" + &after_colon(value, indent))
            .collect(),
        Value::String(text) => return string(text),
        other => return other.to_string(),
    };
    lines.join(&line_break(indent))
}

/// What follows the colon of a key at column `indent`.
pub fn after_colon(value: &Value, indent: usize) -> String {
    let inner = if value.is_array() { indent } else { indent + 2 };
    if is_block(value) {
        line_break(inner) + &block(value, inner)
    } else {
        format!(" {}", block(value, 0))
    }
}

pub fn line_break(indent: usize) -> String {
    format!("\n{}", " ".repeat(indent))
}

/// A string as a scalar. It is unquoted only where no YAML parser could take it for anything else.
pub fn string(text: &str) -> String {
    let is_plain = (text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        || text.starts_with("--") && !text.starts_with("---"))
        && !text.ends_with(':')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./=:,@+".contains(c))
        && scalar::resolve(text, true, None).is_ok_and(|value| value.is_string());
    if is_plain {
        text.to_owned()
    } else if text.contains('"') && text.chars().all(|c| matches!(c, ' '..='~')) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        printable_json(&Value::from(text).to_string()).into_owned()
    }
}
