//! Denials that are probably not a policy's decision.

use super::decode::ResultStatus;
use crate::record::Note;

/// Wording by which a denial shows itself to be a crash that a framework caught. The status code
/// does not tell, since some frameworks give 500 to every denial.
const CRASHES: &[&str] = &[
    "panic:",
    "runtime error:",
    "nil pointer dereference",
    "nullpointerexception",
    "traceback (most recent call last)",
    "index out of range",
    "interface conversion:",
    "assignment to entry in nil map",
    "cannot read properties of undefined",
    "'nonetype' object",
    "keyerror:",
    "java.lang.",
];

/// Wording of client-go and Go's network stack, which no policy author writes.
const INTERNAL_ERRORS: &[&str] = &[
    "unable to retrieve the complete list of server apis",
    "got empty response for",
    "the server is currently unable to handle the request",
    "the server could not find the requested resource",
    "the server was unable to return a response",
    "failed to get api group resources",
    "the cache is not started",
    "informer to sync",
    "client rate limiter wait",
    "context deadline exceeded",
    "context canceled",
    "client.timeout exceeded",
    "connection refused",
    "connection reset by peer",
    "i/o timeout",
    "no such host",
    "dial tcp",
    "tls handshake timeout",
    "x509: certificate",
    "etcdserver:",
    "encountered error",
    "encountered an error",
    "internal error",
    "internal server error",
    // A cloud's SDK that has no credentials.
    "failed to retrieve credentials",
    "failed to refresh cached credentials",
    "nocredentialproviders",
    // A template that does not parse or run, in Go's text/template.
    "\" at <.",
    "template: inject:",
    "failed to execute template",
    "failed to parse template",
    // Decoding the review, as apimachinery and controller-runtime word it.
    "object 'kind' is missing",
    "couldn't get version/kind",
    "is registered for version",
    "there is no content to decode",
    "unexpected end of json input",
    "no matches for kind",
    "the object has been modified",
];

/// The note and its reason, for a denial that is probably a mistake or an error. `stated` is
/// whether the answer held `allowed: false` at all.
pub fn accident_note(
    stated: bool,
    miscased_key: Option<&str>,
    status: &ResultStatus<'_>,
) -> Option<(Note, String)> {
    if !stated {
        let why = match miscased_key {
            Some(key) => {
                format!(
                    "the answer has the key {key:?}, but keys are case-sensitive \
                     and only \"allowed\" counts"
                )
            }
            None => "the answer has no `allowed`, which the apiserver takes as a denial".to_owned(),
        };
        return Some((Note::AccidentalDenial, why));
    }
    let evidence = match status.code {
        Some(code @ 500..) => format!("its status code is {code}"),
        _ if status.reason == "InternalError" => "its reason is InternalError".to_owned(),
        _ if reads_like_internal_error(&status.message) => {
            "its message has the wording of one".to_owned()
        }
        _ => return None,
    };
    let why = format!(
        "this may be an error inside the webhook rather than a policy decision, since {evidence}"
    );
    Some((Note::InternalErrorAsDenial, why))
}

/// Whether a denial's message has the wording of a crash.
pub fn reads_like_crash(message: &str) -> bool {
    let message = message.to_ascii_lowercase();
    CRASHES.iter().any(|wording| message.contains(wording))
}

/// Whether a denial's message has the wording of an error inside the webhook.
pub fn reads_like_internal_error(message: &str) -> bool {
    let message = message[..message.floor_char_boundary(16 << 10)].to_ascii_lowercase();
    let lacks_permission = message.contains("is forbidden: user \"system:serviceaccount:");
    lacks_permission
        || reads_like_crash(&message)
        || INTERNAL_ERRORS
            .iter()
            .any(|wording| message.contains(wording))
}
