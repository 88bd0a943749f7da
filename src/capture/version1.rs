//! Converting a call from version 1 of the format, as it is read.

use super::{CapturedCall, EnvValues, REDACTED, Redactor};
use crate::admission::ReviewScanner;
use crate::redact::FieldRule;

/// What stood in a message for a Secret's value.
const OLD_MARKER: &str = "[redacted]";

/// Makes a call of version 1 what version 2 would have captured, but for the checksums that it lacks.
/// A later call, which has checksums or the values themselves, stays as it is.
pub fn convert(call: &mut CapturedCall) {
    if call.env_values != EnvValues::Redacted {
        return;
    }
    let answer = &mut call.answer;
    for text in answer.message.iter_mut().chain(&mut answer.warnings) {
        *text = text.replace(OLD_MARKER, REDACTED);
    }
    // Version 1 kept more of a patch to credentials, which a replay would take for a change.
    if answer.changes.is_array() {
        let review = ReviewScanner::read(call.request.to_string().as_bytes());
        let rule = FieldRule {
            withholds_free_text: false,
            ..review.field_rule()
        };
        let changes =
            Redactor::with_rule(rule, None).changes(&answer.changes.to_string(), answer.outcome);
        if let Some(changes) = changes.and_then(|text| serde_json::from_str(&text).ok()) {
            answer.changes = changes;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_answer_about_a_secret_is_redacted_as_it_would_be_today() {
        let capture = include_str!("../../tests/samples/formats/capture-v1.jsonl");
        let mut call: CapturedCall = serde_json::from_str(capture.lines().nth(1).unwrap()).unwrap();
        let labelling =
            |value| json!([{"op": "add", "path": "/metadata/labels/a", "value": value}]);
        call.answer.changes = labelling("kept");
        call.answer.warnings = vec!["[redacted] is weak".into()];
        convert(&mut call);
        assert_eq!(call.answer.changes, labelling(REDACTED));
        assert_eq!(call.answer.warnings, ["REDACTED is weak"]);
    }
}
