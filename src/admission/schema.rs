//! The Go types of a review. A known field of the wrong type fails the whole call.

use super::ReviewType;
use super::go_json::RawJson;
use super::go_type::GoType::{self, Any, Flag, Int32, Int64, List, Map, Struct, Text};
use super::go_type::PathStep;

const KIND: GoType = Struct(&[("group", Text), ("version", Text), ("kind", Text)]);
const RESOURCE: GoType = Struct(&[("group", Text), ("version", Text), ("resource", Text)]);
const USER: GoType = Struct(&[
    ("username", Text),
    ("uid", Text),
    ("groups", List(&Text)),
    ("extra", Map(&List(&Text))),
]);
const LIST_META: GoType = Struct(&[
    ("selfLink", Text),
    ("resourceVersion", Text),
    ("continue", Text),
    ("remainingItemCount", Int64),
]);
const DETAILS: GoType = Struct(&[
    ("name", Text),
    ("group", Text),
    ("kind", Text),
    ("uid", Text),
    (
        "causes",
        List(&Struct(&[
            ("reason", Text),
            ("message", Text),
            ("field", Text),
        ])),
    ),
    ("retryAfterSeconds", Int32),
]);
const STATUS: GoType = Struct(&[
    ("kind", Text),
    ("apiVersion", Text),
    ("metadata", LIST_META),
    ("status", Text),
    ("message", Text),
    ("reason", Text),
    ("details", DETAILS),
    ("code", Int32),
]);
const ADMISSION_REQUEST: GoType = Struct(&[
    ("uid", Text),
    ("kind", KIND),
    ("resource", RESOURCE),
    ("subResource", Text),
    ("requestKind", KIND),
    ("requestResource", RESOURCE),
    ("requestSubResource", Text),
    ("name", Text),
    ("namespace", Text),
    ("operation", Text),
    ("userInfo", USER),
    ("dryRun", Flag),
]);
// `patch` is left out: a bad one has a cause of its own.
const ADMISSION_RESPONSE: GoType = Struct(&[
    ("uid", Text),
    ("allowed", Flag),
    ("status", STATUS),
    ("patchType", Text),
    ("auditAnnotations", Map(&Text)),
    ("warnings", List(&Text)),
]);
const ADMISSION: GoType = Struct(&[
    ("request", ADMISSION_REQUEST),
    ("response", ADMISSION_RESPONSE),
]);
const CONVERSION: GoType = Struct(&[
    (
        "request",
        Struct(&[
            ("uid", Text),
            ("desiredAPIVersion", Text),
            ("objects", List(&Any)),
        ]),
    ),
    (
        "response",
        Struct(&[
            ("uid", Text),
            ("convertedObjects", List(&Any)),
            ("result", STATUS),
        ]),
    ),
]);

/// Names the first field whose value Go could not decode.
pub fn check(review: ReviewType, body: RawJson<'_>) -> Result<(), String> {
    let schema = if review.conversion {
        &CONVERSION
    } else {
        &ADMISSION
    };
    schema.check(&mut body.cursor()).map_err(|mismatch| {
        let steps = mismatch.steps.iter().rev().map(|step| match step {
            PathStep::Field(name) => format!(".{name}"),
            PathStep::Key(_) | PathStep::Index(_) => "[…]".into(),
        });
        let path: String = steps.collect();
        let path = path.trim_start_matches('.');
        format!("{path} is {}, not {}", mismatch.found, mismatch.wanted)
    })
}
