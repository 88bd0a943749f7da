//! Every name that has been released still works. They are listed in `tests/samples/released-names.txt`.

mod codes;
mod command_line;
mod outputs;
mod real;
mod telemetry;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_json::Value;

use crate::support::in_repository;

static RELEASED: LazyLock<String> = LazyLock::new(|| {
    std::fs::read_to_string(in_repository("tests/samples/released-names.txt")).unwrap()
});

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

/// With `--nocapture`, this also prints the names that are new, to be added at the next release.
#[track_caller]
fn assert_kept(section: &str, seen: impl IntoIterator<Item = String>) {
    let seen: BTreeSet<String> = seen.into_iter().collect();
    let released: BTreeSet<String> = released(section).into_iter().map(Into::into).collect();
    for name in seen.difference(&released) {
        println!("new under [{section}]: {name}");
    }
    let gone: Vec<_> = released.difference(&seen).collect();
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
