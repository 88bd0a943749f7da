//! Reading a review, and judging its answer as the apiserver will. No I/O happens here.

mod admission_response;
mod build_review;
mod cel;
mod conversion_response;
mod credential_values;
mod credentials;
mod decode;
mod denial;
mod go_json;
mod go_type;
mod json_skip;
mod media_type;
mod object_types;
mod patch;
mod review_values;
mod scan;
mod schema;
mod verdict;

pub use self::cel::{CelError, CelVariables};
pub use build_review::{new_uid, wrap};
pub use credential_values::redact_credentials;
pub use credentials::{text_filter_for, withheld_changes};
pub use denial::{reads_like_crash, reads_like_internal_error};
pub use go_json::RawJson;
pub use object_types::{built_in_kind, is_built_in};
pub use patch::patched_object;
pub use review_values::{MAX_COPY_DEPTH, is_annotation, is_json_container, withheld_values};
pub use scan::ReviewScanner;
pub use verdict::{SentReview, Verdict, WebhookResponse, judge};

use crate::record::RequestSummary;

/// The type of a review: what its `apiVersion` and `kind` say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReviewType {
    pub conversion: bool,
    /// v1beta1 answers are checked less strictly.
    pub beta: bool,
}

impl ReviewType {
    fn named(api_version: &str, kind: &str) -> Option<Self> {
        let (group, version) = api_version.split_once('/')?;
        let review = Self {
            conversion: kind == "ConversionReview",
            beta: version == "v1beta1",
        };
        (review.kind() == kind && review.group() == group && review.version() == version)
            .then_some(review)
    }

    fn group(self) -> &'static str {
        if self.conversion {
            "apiextensions.k8s.io"
        } else {
            "admission.k8s.io"
        }
    }

    fn version(self) -> &'static str {
        if self.beta { "v1beta1" } else { "v1" }
    }

    fn kind(self) -> &'static str {
        if self.conversion {
            "ConversionReview"
        } else {
            "AdmissionReview"
        }
    }
}

/// What was read from a request body on its way through.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReviewSummary {
    /// `None` for a body that is not a review.
    pub review_type: Option<ReviewType>,
    pub request: RequestSummary,
    /// Whether there is an object that a patch could change.
    pub has_object: bool,
    /// Where in the body that object starts, if the body is laid out as the apiserver does.
    pub object_at: Option<usize>,
    /// The version that a conversion asks for.
    pub desired_api_version: Option<String>,
    /// Whether the body ended in the middle of the review.
    pub is_cut_short: bool,
}

impl ReviewSummary {
    pub fn is_conversion(&self) -> bool {
        self.review_type.is_some_and(|review| review.conversion)
    }
}
