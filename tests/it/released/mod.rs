//! Every name that the docs of a release showed still works. `tests/samples/released-names.txt`
//! lists them.

mod codes;
mod command_line;
mod outputs;
mod real;
mod telemetry;

use std::collections::BTreeSet;

use serde_json::Value;

const RELEASED: &str = include_str!("../../samples/released-names.txt");

/// The lines under `[section]`.
fn released(section: &str) -> Vec<&'static str> {
    let heading = format!("[{section}]");
    let lines = RELEASED.lines().skip_while(|line| *line != heading).skip(1);
    let names: Vec<_> = lines
        .take_while(|line| !line.starts_with('['))
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();
    assert!(!names.is_empty(), "nothing is listed under {heading}");
    names
}

/// Fails if a name under `[section]` is not among those seen.
#[track_caller]
fn assert_kept(section: &str, seen: impl IntoIterator<Item = String>) {
    let seen: BTreeSet<String> = seen.into_iter().collect();
    let mut gone = released(section);
    gone.retain(|name| !seen.contains(*name));
    assert!(gone.is_empty(), "gone from [{section}]: {gone:#?}");
}

/// The path of every field within, such as `.findings[].code`.
fn fields(value: &Value) -> Vec<String> {
    let under = |step: &str, child: &Value| -> Vec<String> {
        let paths = fields(child).into_iter();
        paths.map(|path| format!("{step}{path}")).collect()
    };
    match value {
        Value::Array(items) => items.iter().flat_map(|item| under("[]", item)).collect(),
        Value::Object(members) => members
            .iter()
            .flat_map(|(key, member)| [vec![format!(".{key}")], under(&format!(".{key}"), member)])
            .flatten()
            .collect(),
        _ => Vec::new(),
    }
}

fn json_lines(text: &str) -> Vec<Value> {
    let parse = |line| serde_json::from_str(line).unwrap();
    text.lines().map(parse).collect()
}

/// Splits `SETTING OTHERS…` into the settings with the first, and those without it.
fn with_and_without(line: &str) -> [Vec<&str>; 2] {
    let with: Vec<_> = line.split_whitespace().collect();
    let without = with[1..].to_vec();
    [with, without]
}
