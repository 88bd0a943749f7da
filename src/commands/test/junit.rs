//! The results as the XML that CI systems read.

use std::path::Path;

use anyhow::{Context, Result};

use super::text::details;
use super::{CheckStatus, TestResult};
use crate::output::FileKind;
use crate::util::text::printable;

/// How our document starts, which tells it from a file that must not be overwritten.
const ROOT: &str = r#"<testsuites name="webhook-tap test""#;

/// The only kind of existing file that is overwritten.
const FILE: FileKind = FileKind {
    name: "the results of `test`",
    starts_like: |start| start.contains(ROOT),
};

/// The text for an XML attribute or element. XML has no way to write most control characters, or
/// the last two of the first plane.
fn escaped(text: &str) -> String {
    let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    let entities = [
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("\"", "&quot;"),
    ];
    (entities.iter()).fold(text, |text, (sign, entity)| text.replace(sign, entity))
}

/// Refuses a path that holds something else, before any work is done.
pub(super) fn check_path(path: &Path) -> Result<()> {
    FILE.check(path)
        .with_context(|| format!("--junit {}", path.display()))
}

/// Writes the result to the file of `--junit`.
pub fn write(path: &Path, result: &TestResult) -> Result<()> {
    FILE.replace(path, &document(result))
        .with_context(|| format!("--junit {}", path.display()))
}

fn document(result: &TestResult) -> String {
    let target = escaped(&result.target);
    let counts = format!(
        r#"tests="{}" failures="{}" errors="0" skipped="{}""#,
        result.checks.len(),
        result.count(CheckStatus::Fail),
        result.count(CheckStatus::Skipped)
    );
    let mut lines = vec![
        r#"<?xml version="1.0" encoding="UTF-8"?>"#.to_owned(),
        format!("{ROOT} {counts}>"),
        format!(r#"  <testsuite name="{target}" {counts}>"#),
    ];
    for check in &result.checks {
        let (name, evidence) = (check.name, escaped(&check.evidence));
        let content = match check.result {
            CheckStatus::Pass => format!("<system-out>{evidence}</system-out>"),
            CheckStatus::Skipped => format!(r#"<skipped message="{evidence}"/>"#),
            CheckStatus::Fail => {
                let cause = check.cause.unwrap_or_default();
                let details = details(check)
                    .iter()
                    .map(|line| escaped(line))
                    .collect::<Vec<_>>()
                    .join("\n");
                format!(
                    "<failure type=\"{cause}\" message=\"{evidence}\">\
                     {evidence}\n{details}</failure>"
                )
            }
        };
        lines.push(format!(
            r#"    <testcase name="{name}" classname="{target}">{content}</testcase>"#
        ));
    }
    lines.join("\n") + "\n  </testsuite>\n</testsuites>\n"
}
