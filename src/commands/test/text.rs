//! The result of `test` as text.

use super::{CheckResult, CheckStatus, TestResult};
use crate::output::Style;
use crate::output::terminal::{GREEN, RED, YELLOW};
use crate::util::json::Fields;
use crate::util::text::{capped, printable};

/// The most that is shown of the object that provokes a failure.
const MAX_OBJECT_BYTES: usize = 2000;

/// A line for each check, with details under a failure, and a line of totals.
pub fn render(result: &TestResult, style: Style) -> String {
    let mut text = String::new();
    for check in &result.checks {
        let colour = match check.result {
            CheckStatus::Pass => GREEN,
            CheckStatus::Fail => RED,
            CheckStatus::Skipped => YELLOW,
        };
        let status = style.paint(colour, &format!("{:7}", check.result));
        let evidence = printable(&check.evidence);
        text += &format!("{status}  {:20}  {evidence}\n", check.name);
        for line in details(check) {
            text += &format!("{:9}{}\n", "", printable(&line));
        }
    }
    let passed = result.count(CheckStatus::Pass);
    let failed = result.count(CheckStatus::Fail);
    let skipped = result.count(CheckStatus::Skipped);
    text + &format!("\n{passed} passed, {failed} failed, {skipped} skipped.\n")
}

/// The lines that follow a failure's evidence.
pub(super) fn details(check: &CheckResult) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(review) = &check.review {
        let request = &review["request"];
        let object = match &request["object"] {
            serde_json::Value::Null => &request["oldObject"],
            object => object,
        };
        let object = capped(&object.to_string(), MAX_OBJECT_BYTES);
        lines.push(format!(
            "review: {} of {object}",
            request.text("/operation")
        ));
    }
    if let Some(fix) = check.fix {
        lines.push(format!("fix: {fix}"));
    }
    lines
}
