//! The checks, and what each can find.

use serde::Serialize;
use serde_json::Value;

use crate::record::{Cause, Note};
use crate::util::string_enum;

string_enum! {
    /// One way in which `test` holds a webhook to what the apiserver expects.
    ContractCheck {
        Answers = "answers",
        KeepsUnknownFields = "keeps_unknown_fields",
        KeepsListItems = "keeps_list_items",
        MirrorPod = "mirror_pod",
        Idempotent = "idempotent",
        SparseObject = "sparse_object",
        Delete = "delete",
        BadObject = "bad_object",
        Deterministic = "deterministic",
        Concurrent = "concurrent",
        LargeObject = "large_object",
    }
}

impl ContractCheck {
    /// Every check, in the order in which they run.
    pub const ALL: [Self; 11] = [
        Self::Answers,
        Self::KeepsUnknownFields,
        Self::KeepsListItems,
        Self::MirrorPod,
        Self::Idempotent,
        Self::SparseObject,
        Self::Delete,
        Self::BadObject,
        Self::Deterministic,
        Self::Concurrent,
        Self::LargeObject,
    ];

    /// What the author should do about a failure of this check.
    fn fix(self, cause: Option<Cause>) -> &'static str {
        match (self, cause) {
            (Self::Answers, Some(cause)) => cause.next_step(),
            (Self::Answers, None) => "Read the webhook's log for this review.",
            (Self::KeepsUnknownFields, Some(_)) => {
                "Let the decoder pass over fields that it does not know. Each Kubernetes release \
                 adds some."
            }
            (Self::KeepsUnknownFields, None) => {
                "Patch only what you change, and add to a list instead of replacing it. If the \
                 patch is a diff, take it between your type before and after the change, not from \
                 the request's raw JSON. Newer API types mend it only until the next release."
            }
            (Self::KeepsListItems, _) => {
                "Append with the path LIST/-, and add the list itself only where the object has none."
            }
            (Self::MirrorPod, _) => {
                "Return no patch for a pod with the annotation kubernetes.io/config.mirror, or exclude \
                 those with a matchCondition. The kubelet runs the pod's file, so the change never takes effect."
            }
            (Self::Idempotent, _) => {
                "Look for your own change before making it. The webhook meets its result on \
                 reinvocation, on updates, and in copies of an object."
            }
            (Self::SparseObject, _) => {
                "Expect no name where there is a generateName. Add the map of labels or \
                 annotations itself where it is missing, before a key in it."
            }
            (Self::Delete, _) => {
                "On DELETE, read `oldObject`, since `object` is null, and return no patch. If the \
                 webhook's rules never list DELETE, give `--skip delete`."
            }
            (Self::BadObject, _) => {
                "Where the object does not decode, answer HTTP 200 with the request's uid, \
                 `allowed: false` and the reason in `status`. Otherwise failurePolicy decides, \
                 and Ignore admits it."
            }
            (Self::Deterministic, _) => {
                "Sort what comes from a map or a set, and keep no state between calls. If a value \
                 is meant to vary, name it with `--ignore`."
            }
            (Self::Concurrent, _) => {
                "Keep the review, the decoded object and the patch in variables of the call, and \
                 copy any shared template before changing it."
            }
            (Self::LargeObject, Some(Cause::Timeout)) => {
                "Look for work that grows faster than the object, such as a diff or a regular \
                 expression over all of it."
            }
            (Self::LargeObject, _) => {
                "Read the whole body, and raise its limit to 7 MiB, in any proxy in front too. \
                 The apiserver takes 3 MiB, and an update's review holds the object twice."
            }
        }
    }
}

string_enum! {
    /// How a check ended.
    CheckStatus {
        Pass = "pass",
        Fail = "fail",
        Skipped = "skipped",
    }
}

string_enum! {
    /// Why a check was skipped, with the most informative reason first.
    SkipReason {
        GeneratedValues = "generated_values",
        Unanswered = "unanswered",
        Denied = "denied",
        NotApplicable = "not_applicable",
        Requested = "asked",
    }
}

impl SkipReason {
    pub fn because(self, why: impl Into<String>) -> CheckOutcome {
        CheckOutcome::Skipped(self, why.into())
    }
}

/// What one check found with one base review. Its text has been filtered.
pub enum CheckOutcome {
    Pass(String),
    Skipped(SkipReason, String),
    Fail(CheckFailure),
}

/// A failed check, with the review that made it fail.
pub struct CheckFailure {
    /// The word for the failure in the output.
    pub code: &'static str,
    /// Why the call failed, if that is what happened.
    pub cause: Option<Cause>,
    pub evidence: String,
    pub review: Value,
}

impl CheckOutcome {
    pub fn fail(code: &'static str, evidence: String, review: &Value) -> Self {
        Self::Fail(CheckFailure {
            code,
            cause: None,
            evidence,
            review: review.clone(),
        })
    }

    pub fn is_pass(&self) -> bool {
        matches!(self, Self::Pass(_))
    }

    pub fn failure(&self) -> Option<&CheckFailure> {
        match self {
            Self::Fail(failure) => Some(failure),
            _ => None,
        }
    }
}

/// The result of one check over all base reviews. It is an entry of `checks` in the JSON.
#[derive(Serialize)]
pub struct CheckResult {
    pub name: ContractCheck,
    pub result: CheckStatus,
    /// The word for why it failed or was skipped.
    pub cause: Option<&'static str>,
    pub evidence: String,
    pub fix: Option<&'static str>,
    /// The smallest review that was found to provoke a failure, redacted.
    pub review: Option<Value>,
}

impl CheckResult {
    pub fn passed(name: ContractCheck, evidence: String) -> Self {
        Self {
            name,
            result: CheckStatus::Pass,
            cause: None,
            evidence,
            fix: None,
            review: None,
        }
    }

    pub fn skipped(name: ContractCheck, skip: SkipReason, why: String) -> Self {
        Self {
            result: CheckStatus::Skipped,
            cause: Some(skip.as_str()),
            ..Self::passed(name, why)
        }
    }

    pub fn failed(name: ContractCheck, failure: CheckFailure) -> Self {
        let fix = if failure.code == Note::MetadataDropped.as_str() {
            "Give that value its type. A label or an annotation is a string, even if it holds a \
             number or `true`."
        } else {
            name.fix(failure.cause)
        };
        Self {
            name,
            result: CheckStatus::Fail,
            cause: Some(failure.code),
            evidence: failure.evidence,
            fix: Some(fix),
            review: Some(failure.review),
        }
    }
}
