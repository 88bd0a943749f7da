//! Finding what an object itself calls a password: by the name of a field, a flag or a setting, or
//! by its place in a URL. It is for objects whose other free text is to be shown.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::fields::is_env_value;
use super::listed::{is_commonplace, is_listed, is_named_secret};
use super::url::passwords_in_urls;
use crate::util::json_diff::scalars;

/// A name that a value follows, as in `--name value`, `name=value` and `"name": "value"`.
static NAME_OF_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?:(--?[\w.-]+) +|([\w.-]+)["']?[=:] *)["']?(?:(?:Bearer|Basic) )?"#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// The passwords in an object. With `skips_env`, those in `env` values are left out.
pub fn passwords_in(object: &Value, skips_env: bool) -> Vec<&str> {
    let mut found = Vec::new();
    for (pointer, value) in scalars(object) {
        let Some(text) = value.as_str() else {
            continue;
        };
        let keys = pointer.keys();
        if skips_env && is_env_value(&keys) {
            continue;
        }
        let label = label_of(object, &keys).map(|label| [label.to_owned()]);
        if (is_named_secret(&keys) && !is_listed(&keys, text))
            || (label.is_some_and(|label| is_named_secret(&label)) && !text.starts_with('-'))
        {
            found.push(text);
        }
        found.extend(passwords_in_urls(text));
        found.extend(named_passwords(text));
    }
    found.retain(|password| !is_commonplace(password));
    found
}

/// What names a string from beside it: the flag before an argument, or the `name` of a `value`.
fn label_of<'v>(object: &'v Value, keys: &[String]) -> Option<&'v str> {
    let (last, parents) = keys.split_last()?;
    let parent = parents.iter().try_fold(object, |value, key| match value {
        Value::Array(items) => items.get(key.parse::<usize>().ok()?),
        _ => value.get(key),
    })?;
    if last == "value" {
        return parent["name"].as_str();
    }
    let previous = parent[last.parse::<usize>().ok()?.checked_sub(1)?].as_str()?;
    let is_bare_flag = previous.starts_with('-') && !previous.contains(['=', ' ']);
    is_bare_flag.then_some(previous)
}

/// The values in a command line, a query or a configuration file that are named as passwords.
fn named_passwords(text: &str) -> impl Iterator<Item = &str> {
    NAME_OF_VALUE.captures_iter(text).filter_map(|found| {
        let name = found.get(1).or(found.get(2))?.as_str();
        // In a copy of an object, `key` is that of a label or a toleration.
        if name == "key" || !is_named_secret(&[name.into()]) {
            return None;
        }
        let is_end = |c: char| c.is_whitespace() || "\"'&{[".contains(c);
        let value = text[found.get(0)?.end()..].split(is_end).next()?;
        (!value.starts_with('-')).then_some(value)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_password_is_known_by_what_names_it() {
        let object = json!({
            "args": ["--token", "p1", "--db-password=p2", "--token-file", "/t", "--auth", "none"],
            "command": ["sh", "-c", "login --api-key p3 && curl https://u:p4@h/a?token=p5&b=c"],
            "data": {"config": "user: app\npassword: \"p6\"", "passwd": "p7"},
            "headers": [{"name": "Authorization", "value": "p8"}, {"name": "Host", "value": "h"}],
            "note": "the token expired",
            "tolerations": [{"key": "gpu"}],
        });
        let mut found = passwords_in(&object, false);
        found.sort_unstable();
        assert_eq!(found, ["p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8"]);
    }
}
