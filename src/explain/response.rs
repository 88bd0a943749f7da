//! What the apiserver says of an answer that it cannot use, or of a call that it cannot prepare.

use std::sync::LazyLock;

use super::explanation::{PhraseRow, PhraseTable, explanation};
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

/// The errors about an answer or about preparing a call, each with its explanation.
pub static PHRASES: LazyLock<PhraseTable> = LazyLock::new(|| PhraseTable::new(phrases()));

#[expect(clippy::too_many_lines, reason = "a plain table")]
fn phrases() -> Vec<PhraseRow> {
    vec![
        (
            &["unable to load root certificates"],
            explanation!(
                [CaBundleInvalid],
                Check,
                "The apiserver cannot read `caBundle`, and dialled nothing."
            )
            .fix(
                "Put the CA there as PEM, encoded in base64 once. If it holds a placeholder such \
                 as `Cg==`, the injector has not replaced it.",
            ),
        ),
        (
            &[
                "could not create admissionreview",
                "webhook does not accept known admissionreview versions",
            ],
            explanation!(
                [WrongReviewType],
                Check,
                "The configuration lists no review version that the apiserver speaks."
            ),
        ),
        (
            &["the server could not find the requested resource"],
            explanation!(
                [PathNotServed, HttpStatus, WrongServer],
                Probe,
                "The answer was HTTP 404: the path in the webhook's `clientConfig` is not \
                 served. No Kubernetes resource is missing."
            )
            .conclusive()
            .fix(
                "Make that path one that the webhook registers: its log often lists them at \
                 start. A configuration from another version than the pod's, or a Service that \
                 selects another program, gives the same error.",
            ),
        ),
        (
            &[
                "an error on the server",
                "the server rejected our request",
                "the server has asked for",
                "the server has received too many",
                "the server is currently unable",
                "the server was unable to",
                "the server responded with",
                "the server does not allow",
                "the server reported a conflict",
                "the body of the request was in an unknown format",
            ],
            explanation!(
                [HttpStatus],
                Attach,
                "The webhook, or something in front of it, answered with an HTTP error."
            ),
        ),
        (
            &[
                "(unexpected|stream) error when reading response body.{0,70}? original error: \
                 (context|net/http: request canceled)",
            ],
            explanation!(
                [Timeout],
                Attach,
                "The webhook began its answer, and did not finish it in time."
            ),
        ),
        (
            &[
                "(unexpected|stream) error when reading response body.{0,70}? original error: \
                 (read tcp|stream error)",
            ],
            explanation!(
                [ConnectionReset, EofInResponse, PodOomKilled],
                Attach,
                "The webhook began its answer, and then the connection broke."
            ),
        ),
        (
            &[
                "unexpected error when reading response body",
                "stream error when reading response body",
            ],
            explanation!(
                [EofInResponse, PodOomKilled, MalformedHttp],
                Attach,
                "The webhook began its answer, and the rest could not be read."
            ),
        ),
        (
            &["context canceled"],
            explanation!(
                [CallerCancelled, Timeout, HttpStatus],
                Probe,
                "The request ended before the call or between its retries, or the webhook reported \
                 so in an HTTP error."
            ),
        ),
        (
            &[
                "context deadline exceeded",
                "client rate limiter wait",
                r"rate: wait\(",
            ],
            explanation!(
                [Timeout, TimeoutBudget, HttpStatus],
                Probe,
                "Time ran out, before the call or between its retries, or the webhook reported \
                 so in an HTTP error."
            ),
        ),
        (
            &["webhook response was absent", "no response provided"],
            explanation!(
                [MissingResponse],
                Attach,
                "The webhook answered, without a verdict."
            ),
        ),
        (
            &[r"expected response\.uid"],
            explanation!(
                [UidMismatch],
                Attach,
                "The webhook answered, with another uid than the request's."
            ),
        ),
        (
            &[
                "expected webhook response of",
                r"converting \(",
                "no kind [a-z0-9]* is registered",
                "unexpected response type",
            ],
            explanation!(
                [WrongReviewType],
                Attach,
                "The webhook answered, with another type than the apiserver sent."
            ),
        ),
        (
            &[
                "validating webhook may not return",
                r"webhook returned (invalid)? response\.patch",
                "unsupported patch type",
                "illegal base64 data",
                "received undecodable patch",
                r"json: cannot unmarshal [a-z0-9]+ into go struct field [a-z.]*response\.patch",
                r"v1(beta1)?\.admissionreview\.response: v1(beta1)?\.admissionresponse\.patch",
            ],
            explanation!(
                [InvalidPatch],
                Attach,
                "The webhook answered, with a patch that the apiserver does not accept."
            ),
        ),
        (
            &[
                "0-length response",
                "couldnt get version/kind",
                "json: cannot unmarshal",
                "json parse error",
                "invalid character",
                "unexpected end of json",
                "(internal error occurred:)? mime:",
                "yaml:",
                "error converting yaml",
                "serializer for",
                "object (kind|apiversion) is missing",
                r"v1(beta1)?\.(admission|conversion)review",
            ],
            explanation!(
                [UndecodableReview],
                Attach,
                "The webhook answered with a successful status, but not with a review that \
                 decodes."
            ),
        ),
    ]
}
