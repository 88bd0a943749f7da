//! The source is built in floors, and imports point only down. `docs/contributing/architecture.md` shows them.

use std::path::{Path, PathBuf};

use regex::Regex;

/// From the top. Folders on one floor do not import each other.
const FLOORS: &[&[&str]] = &[
    &["cli", "fuzz"],
    &["commands"],
    &["recovery"],
    &["session", "load", "view"],
    &["webhooks"],
    &["pods"],
    &["manifests", "cluster"],
    &["proxy"],
    &["telemetry"],
    &["capture", "upstream", "logs"],
    &["tls", "net"],
    &["output", "input"],
    &["explain"],
    &["admission"],
    &["redact"],
    &["record", "yaml"],
    &["util"],
];
const FIRST_FLOOR_WITHOUT_IO: &str = "explain";

fn floor(folder: &str) -> Option<usize> {
    FLOORS.iter().position(|floor| floor.contains(&folder))
}

/// The path under `src` of each module that the text names through `crate` or `super`. A group in braces that could
/// hold other folders ends in `{`, which is no module, and so is reported.
fn imports(module: &[&str], text: &str) -> Vec<Vec<String>> {
    let path = Regex::new(r"\b(crate|super)((?:::(?:\w+|\{))+)").unwrap();
    let resolve = |found: regex::Captures<'_>| {
        let mut resolved: Vec<String> = Vec::new();
        if &found[1] == "super" {
            resolved.extend(module.iter().map(ToString::to_string));
            resolved.pop();
        }
        for segment in found[2].split("::").skip(1) {
            match segment {
                "super" => drop(resolved.pop()),
                name => resolved.push(name.into()),
            }
        }
        resolved
    };
    // In an inline test module, `super` is the file itself.
    let text = text.replace("    use super::*;", "");
    path.captures_iter(&text).map(resolve).collect()
}

/// What is wrong with the file at this path under `src`.
fn faults(file: &str, text: &str) -> Vec<String> {
    let module: Vec<&str> = file
        .trim_end_matches(".rs")
        .trim_end_matches("/mod")
        .split('/')
        .collect();
    let Some(own_floor) = floor(module[0]) else {
        return vec![format!("{file} is on no floor")];
    };
    let mut faults = Vec::new();
    for import in imports(&module, text) {
        let is_allowed = match import[0].as_str() {
            "commands" if module[0] == "commands" => {
                import.get(1).map(String::as_str) == module.get(1).copied()
            }
            folder => folder == module[0] || floor(folder).is_some_and(|floor| floor > own_floor),
        };
        if !is_allowed {
            faults.push(format!("{file} imports {}", import.join("::")));
        }
    }
    if module[0] != "cli" && text.contains("clap") {
        faults.push(format!("{file} uses clap"));
    }
    let does_io = ["tokio::", "std::fs", "std::process", "TcpStream"]
        .iter()
        .any(|mark| text.contains(mark));
    // Tests read their samples from files.
    let is_test = file.ends_with("_tests.rs");
    if does_io && !is_test && Some(own_floor) >= floor(FIRST_FLOOR_WITHOUT_IO) {
        faults.push(format!("{file} does I/O"));
    }
    faults
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let entries = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| {
        if path.is_dir() {
            rust_files(&path)
        } else {
            vec![path]
        }
    });
    files
        .filter(|path| path.extension().is_some_and(|ending| ending == "rs"))
        .collect()
}

#[test]
fn imports_point_only_down() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let files = rust_files(&source);
    assert!(files.len() > 100, "the source was not found");
    let mut found = Vec::new();
    for path in files {
        let file = path.strip_prefix(&source).unwrap().to_str().unwrap();
        if file != "lib.rs" && file != "main.rs" {
            found.extend(faults(file, &std::fs::read_to_string(&path).unwrap()));
        }
    }
    assert!(
        found.is_empty(),
        "move what is shared down a floor:\n{}",
        found.join("\n")
    );
}

#[test]
fn each_way_to_break_the_floors_is_caught() {
    for (file, text, is_fault) in [
        ("cluster/mod.rs", "use crate::record::Record;", false),
        ("cluster/mod.rs", "use crate::manifests::Manifests;", true),
        ("tls/pem.rs", "let a = crate::telemetry::style_of();", true),
        ("tls/pem.rs", "use super::super::net::Target;", true),
        ("tls/mod.rs", "use super::net::Target;", true),
        ("tls/pem.rs", "use crate::{record, cli};", true),
        ("commands/bench/run.rs", "use super::{Inputs, Run};", false),
        (
            "commands/bench/run.rs",
            "use crate::commands::bench::Run;",
            false,
        ),
        (
            "commands/bench/run.rs",
            "use crate::commands::check::Report;",
            true,
        ),
        ("commands/bench/mod.rs", "use super::check::Report;", true),
        ("commands/tail.rs", "use super::{check, view};", true),
        ("cluster/mod.rs", "#[derive(clap::Args)]", true),
        ("record/mod.rs", "std::fs::read(path)", true),
        ("loose.rs", "", true),
    ] {
        assert_eq!(!faults(file, text).is_empty(), is_fault, "{file}: {text}");
    }
}

#[test]
fn the_architecture_page_shows_these_floors() {
    let page = include_str!("../../docs/contributing/architecture.md");
    let folder = Regex::new(r"`(\w+)/`").unwrap();
    let first_cells = page
        .lines()
        .filter_map(|line| line.strip_prefix("| ")?.split(" | ").next());
    let folders = |cell| {
        folder
            .captures_iter(cell)
            .map(|found| found.get(1).unwrap().as_str())
            .collect::<Vec<_>>()
    };
    let shown: Vec<Vec<&str>> = first_cells
        .map(folders)
        .filter(|floor| !floor.is_empty())
        .collect();
    assert_eq!(shown, FLOORS);
}
