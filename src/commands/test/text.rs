//! The results of `test` as text.

use super::{Checked, Grade};
use crate::record::table::{GREEN, RED, YELLOW};
use crate::telemetry::style_of;
use crate::util::json::Fields;
use crate::util::text::{capped, printable};

const LONGEST_OBJECT: usize = 2000;

pub fn count(checks: &[Checked], grade: Grade) -> usize {
    checks.iter().filter(|check| check.result == grade).count()
}

/// The lines that follow a failure's evidence.
pub fn details(check: &Checked) -> Vec<String> {
    let review = check.review.iter().map(|review| {
        let request = &review["request"];
        let object = Some(&request["object"]).filter(|object| !object.is_null());
        let object = object.unwrap_or(&request["oldObject"]).to_string();
        let operation = request.text("/operation");
        format!("review: {operation} of {}", capped(&object, LONGEST_OBJECT))
    });
    review
        .chain(check.fix.map(|fix| format!("fix: {fix}")))
        .collect()
}

pub fn text(checks: &[Checked]) -> String {
    let (style, mut text) = (style_of(&std::io::stdout()), String::new());
    for check in checks {
        let colour = match check.result {
            Grade::Pass => GREEN,
            Grade::Fail => RED,
            Grade::Skipped => YELLOW,
        };
        let result = style.paint(colour, &format!("{:7}", check.result));
        text += &format!(
            "{result}  {:20}  {}\n",
            check.name,
            printable(&check.evidence)
        );
        for line in details(check) {
            text += &format!("{:9}{}\n", "", printable(&line));
        }
    }
    let [passed, failed, skipped] =
        [Grade::Pass, Grade::Fail, Grade::Skipped].map(|grade| count(checks, grade));
    text + &format!("\n{passed} passed, {failed} failed, {skipped} skipped.\n")
}
