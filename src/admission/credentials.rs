//! Which reviews hold credentials, and so how much of a webhook's text about them may be shown.

use serde_json::{Value, json};

use super::go_json::RawJson;
use super::patch::JsonPatch;
use super::review_values::redact_quoted_values;
use super::{ReviewScanner, ReviewSummary, redact_credentials};
use crate::record::text_filter::ResponseText;
use crate::record::{Outcome, RequestSummary, TextPolicy};
use crate::redact::{FieldRule, TextFilter, WITHHELD, WithholdReason, names_credentials};
use crate::util::text::lossy;

pub(super) fn holds_credentials(request: &RequestSummary) -> bool {
    [&request.kind, &request.resource, &request.subresource]
        .into_iter()
        .flatten()
        .any(|name| names_credentials(name))
}

impl ReviewSummary {
    /// Why only what is known to be safe may be shown of this review, if that is so.
    pub fn reason_to_withhold(&self) -> Option<WithholdReason> {
        if holds_credentials(&self.request) {
            return Some(WithholdReason::Credentials);
        }
        // A conversion of no objects names no kind.
        let kind_is_known = self.request.kind.is_some() || self.request.objects == Some(0);
        (self.is_cut_short || !kind_is_known).then_some(WithholdReason::Unread)
    }

    /// The default rule for the fields of this review's objects.
    pub fn field_rule(&self) -> FieldRule<'static> {
        FieldRule {
            kind: self.request.kind.clone().unwrap_or_default(),
            shows_only_listed: self.reason_to_withhold().is_some(),
            withholds_free_text: true,
            ..FieldRule::default()
        }
    }
}

/// The filter that the user's policy asks for. `body` is the request, unless it was too large to
/// keep.
pub(super) fn text_filter(
    reason: Option<WithholdReason>,
    body: Option<&[u8]>,
    policy: TextPolicy,
) -> TextFilter<'_> {
    match (policy, reason, body) {
        (TextPolicy::Omit, ..) => TextFilter::Closed(WithholdReason::Omitted),
        (TextPolicy::Keep, None, _) => TextFilter::Open,
        (TextPolicy::Guarded, None, body) => TextFilter::Searching(body, redact_quoted_values),
        (TextPolicy::Guarded, Some(reason), _) => TextFilter::Closed(reason),
        (TextPolicy::Keep, _, Some(body))
            if body.is_empty() || RawJson::parse(&lossy(body)).is_ok() =>
        {
            TextFilter::Redacting(body, redact_credentials)
        }
        (TextPolicy::Keep, ..) => TextFilter::Closed(WithholdReason::NotComparable),
    }
}

/// The filter for text about this review, whether the webhook or the apiserver relays it.
pub fn text_filter_for(review: &[u8], policy: TextPolicy) -> TextFilter<'_> {
    let reason = ReviewScanner::read(review).reason_to_withhold();
    text_filter(reason, Some(review), policy)
}

/// A patch with only its operations and the known start of each path. Of converted objects,
/// nothing is left.
pub fn withheld_changes(changes: &str, outcome: Outcome) -> Value {
    if outcome == Outcome::Converted {
        return WITHHELD.into();
    }
    let Ok(patch) = JsonPatch::parse(changes) else {
        return WITHHELD.into();
    };
    let text = ResponseText {
        patch: patch.steps(),
        ..ResponseText::default()
    };
    let shown = TextFilter::Closed(WithholdReason::NotJudged).apply(text);
    let steps = shown.patch.into_iter();
    steps
        .map(|step| json!({"op": step.op, "path": step.path, "value": WITHHELD}))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_about_a_secrets_review_is_withheld_wherever_the_review_is_cut() {
        let review = include_bytes!("../../tests/samples/reviews/secret-create.json");
        for end in 1..review.trim_ascii_end().len() {
            for policy in [TextPolicy::Guarded, TextPolicy::Keep] {
                let filter = text_filter_for(&review[..end], policy);
                assert!(matches!(filter, TextFilter::Closed(_)), "{end}");
            }
        }
    }
}
