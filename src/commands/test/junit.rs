//! The results as the XML that CI systems read.

use super::text::{count, details};
use super::{Checked, Grade};
use crate::output::FileKind;
use crate::util::text::printable;

const ROOT: &str = r#"<testsuites name="webhook-tap test""#;

pub const FILE: FileKind = FileKind {
    name: "the results of `test`",
    starts_like: |start| start.contains(ROOT),
};

/// XML has no way to write most control characters, or the last two of the first plane.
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

pub fn document(target: &str, checks: &[Checked]) -> String {
    let target = escaped(target);
    let counts = format!(
        r#"tests="{}" failures="{}" errors="0" skipped="{}""#,
        checks.len(),
        count(checks, Grade::Fail),
        count(checks, Grade::Skipped)
    );
    let mut lines = vec![
        r#"<?xml version="1.0" encoding="UTF-8"?>"#.to_owned(),
        format!("{ROOT} {counts}>"),
        format!(r#"  <testsuite name="{target}" {counts}>"#),
    ];
    for check in checks {
        let (name, evidence) = (check.name, escaped(&check.evidence));
        let content = match check.result {
            Grade::Pass => format!("<system-out>{evidence}</system-out>"),
            Grade::Skipped => format!(r#"<skipped message="{evidence}"/>"#),
            Grade::Fail => {
                let cause = check.cause.unwrap_or_default();
                let details = details(check)
                    .iter()
                    .map(|line| escaped(line))
                    .collect::<Vec<_>>()
                    .join("\n");
                format!(
                    "<failure type=\"{cause}\" message=\"{evidence}\">{evidence}\n{details}</failure>"
                )
            }
        };
        lines.push(format!(
            r#"    <testcase name="{name}" classname="{target}">{content}</testcase>"#
        ));
    }
    lines.join("\n") + "\n  </testsuite>\n</testsuites>\n"
}
