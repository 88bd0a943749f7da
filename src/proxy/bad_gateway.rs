//! The 502 with which the proxy reports a failed call.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header, response};

use crate::record::{Cause, Failure};
use crate::redact::TextFilter;
use crate::util::text::printable;

/// The answer to a failed call. `None` stands for a request whose body broke off. `failurePolicy`
/// applies to it, and kubectl prints a `Status` message as it is. It never has `Retry-After`, which
/// would make the apiserver send the call again.
pub fn for_failure(failure: Option<&Failure>, trace_id: &str) -> (response::Parts, Bytes) {
    let broken = Cause::CallerCancelled.because("the request's body broke off");
    let failure = failure.unwrap_or(&broken);
    // Only the caller gets this, and without us it would have had the webhook's own bytes.
    let detail = TextFilter::Open.detail_of(failure);
    let cause = failure.cause;
    let message = format!(
        "webhook-tap: {cause}: {} (trace {trace_id})",
        printable(&detail)
    );
    with_message(&message, Some(cause))
}

/// A 502 whose body is a v1 `Status` with this message.
pub fn with_message(message: &str, cause: Option<Cause>) -> (response::Parts, Bytes) {
    let status = serde_json::json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": "InternalError",
        "details": {"causes": [{"reason": cause}]},
        "code": 502,
    });
    let (mut head, ()) = Response::new(()).into_parts();
    head.status = StatusCode::BAD_GATEWAY;
    head.headers.insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/json"),
    );
    (head, status.to_string().into())
}
