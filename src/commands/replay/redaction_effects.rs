//! Whether a change may come from redaction: the first answer was to the real request, and the
//! second to the redacted one.

use std::collections::HashSet;

use serde_json::Value;

use crate::capture::{Placeholder, REDACTED, has_placeholder};
use crate::util::json_diff::{Op, ValueChange};

/// The length of the shortest start of a hash that is commonly used.
const SHORTEST_DIGEST: usize = 7;
/// Words in the name of a field that holds a hash.
const DIGEST_WORDS: [&str; 4] = ["hash", "checksum", "digest", "sha256"];

/// Whether redaction may be why the objects differ in this way.
pub fn explains_change(change: &ValueChange, is_request_redacted: bool) -> bool {
    let ValueChange {
        op,
        path,
        before,
        after,
    } = change;
    if !is_request_redacted {
        // Only `--redact` in version 1 takes from one answer what it leaves in the other.
        return *op == Op::Replace && before == REDACTED;
    }
    // An injector may decide by one variable whether to add another.
    let lost_variable = *op == Op::Remove && path.keys().iter().any(|step| step == "env");
    // A hash is redacted too, so only the name of its field tells what it is.
    let field = path.to_ascii_lowercase();
    let is_named_digest = *op == Op::Replace
        && DIGEST_WORDS.iter().any(|word| field.contains(word))
        && after.as_str().is_some_and(has_placeholder);
    lost_variable
        || is_named_digest
        || repeats_input(before)
        || repeats_input(after)
        || (is_digest(before) && is_digest(after))
}

/// Whether redaction may be why only one of the answers has this text.
pub fn explains_text(text: &str, request: &Value) -> bool {
    let mut names = HashSet::from(["env"]);
    redacted_names(request, "", &mut names);
    let mut words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    has_placeholder(text) || words.any(|word| !word.is_empty() && names.contains(word))
}

/// Collects the names of the variables and fields whose values were taken out.
fn redacted_names<'a>(value: &'a Value, name: &'a str, names: &mut HashSet<&'a str>) {
    match value {
        Value::String(text) if text.ends_with(REDACTED) => {
            names.insert(name);
        }
        Value::Array(items) => items
            .iter()
            .for_each(|item| redacted_names(item, name, names)),
        Value::Object(members) => {
            for (key, member) in members {
                let name = match value["name"].as_str() {
                    Some(variable) if key == "value" => variable,
                    _ => key,
                };
                redacted_names(member, name, names);
            }
        }
        _ => {}
    }
}

/// Whether the value was made from a placeholder in the request.
fn repeats_input(value: &Value) -> bool {
    match value {
        Value::String(text) => match Placeholder::parse(text) {
            Some(Placeholder::Checksum { inputs, .. }) => inputs > 0,
            _ => has_placeholder(text),
        },
        Value::Array(items) => items.iter().any(repeats_input),
        Value::Object(members) => members.values().any(repeats_input),
        _ => false,
    }
}

/// Whether the value looks like a hash in hexadecimal.
fn is_digest(value: &Value) -> bool {
    let text = value.as_str().unwrap_or_default();
    let hex = text.strip_prefix("sha256:").unwrap_or(text);
    let is_number = hex.bytes().all(|byte| byte.is_ascii_digit());
    hex.len() >= SHORTEST_DIGEST && !is_number && hex.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_bears_a_trace_of_a_redacted_value_is_put_down_to_redaction() {
        for (before, after, expected) in [
            ("v1", "v2", false),
            ("REDACTED:0a1", "REDACTED:0a2", false),
            ("REDACTED:0a1+1", "REDACTED:0a2+1", true),
            ("info", "redacted", true),
            ("9f86d081", "60303ae2", true),
        ] {
            let change = ValueChange::new("/a".parse().unwrap(), &before.into(), &after.into());
            assert_eq!(explains_change(&change, true), expected, "{before}");
            assert!(!explains_change(&change, false));
        }
        let request = json!({"env": [{"name": "DB_URL", "value": "REDACTED"}]});
        assert!(explains_text("DB_URL: not a URL", &request));
        assert!(!explains_text("the label team has no value", &request));
    }
}
