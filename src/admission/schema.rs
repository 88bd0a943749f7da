//! The Go types of a review. A known field of the wrong type fails the whole call.

use super::ReviewType;
use super::go_json::RawJson;

/// The type of a field in Go, as far as it decides whether JSON decodes.
enum GoType {
    Text,
    Flag,
    Int32,
    Int64,
    List(&'static GoType),
    Map(&'static GoType),
    Struct(&'static [(&'static str, GoType)]),
    Any,
}

use GoType::{Any, Flag, Int32, Int64, List, Map, Struct, Text};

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
    schema
        .check(body)
        .map_err(|problem| problem.trim_start_matches('.').to_owned())
}

impl GoType {
    fn check(&self, value: RawJson<'_>) -> Result<(), String> {
        let (fits, wanted) = match self {
            Text => (value.is_string(), "a string"),
            Flag => (value.literal::<bool>().is_some(), "a boolean"),
            Int32 => (value.literal::<i32>().is_some(), "a 32-bit integer"),
            Int64 => (value.literal::<i64>().is_some(), "an integer"),
            List(_) => (value.is_array(), "an array"),
            Map(_) | Struct(_) => (value.is_object(), "an object"),
            Any => return Ok(()),
        };
        if !fits && !value.is_null() {
            return Err(format!(" is {}, not {wanted}", value.type_name()));
        }
        let mut problem = None;
        let mut descend = |inner: &GoType, value, separator: &str, step: &str| {
            if problem.is_none() {
                problem = inner
                    .check(value)
                    .err()
                    .map(|rest| format!("{separator}{step}{rest}"));
            }
        };
        match self {
            List(inner) => value
                .items()
                .for_each(|item| descend(inner, item, "", "[…]")),
            Map(inner) => value.each_member(|_, member| descend(inner, member, "", "[…]")),
            Struct(fields) => value.each_member(|key, member| {
                if let Some((name, inner)) = fields.iter().find(|(name, _)| *name == key) {
                    descend(inner, member, ".", name);
                }
            }),
            _ => {}
        }
        problem.map_or(Ok(()), Err)
    }
}
