//! Which reviews hold credentials, and so how much of a webhook's text about them may be shown.

use serde_json::{Value, json};

use super::go_json::Json;
use super::patch::Patch;
use super::{Review, Scanner, redact_secret_values};
use crate::record::gate::{Gate, Reason, Said, TextPolicy, WITHHELD};
use crate::record::{Outcome, Request};
use crate::util::text::lossy;

/// How the name of a kind that holds credentials ends, in any group.
const ENDINGS: [&str; 7] = [
    "secret",
    "token",
    "credential",
    "password",
    "apikey",
    "accesskey",
    "privatekey",
];

pub fn names_credentials(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let stem = ["s", "list", "review", "request", "s"]
        .iter()
        .fold(name.as_str(), |name, suffix| {
            name.strip_suffix(suffix).unwrap_or(name)
        });
    ENDINGS.iter().any(|ending| stem.ends_with(ending))
}

pub(super) fn holds_credentials(request: &Request) -> bool {
    [&request.kind, &request.resource, &request.subresource]
        .into_iter()
        .flatten()
        .any(|name| names_credentials(name))
}

impl Review {
    /// Why nothing may be shown of this review that is not known to be safe.
    pub fn reason_to_withhold(&self) -> Option<Reason> {
        if holds_credentials(&self.request) {
            return Some(Reason::Credentials);
        }
        // A conversion of no objects names no kind.
        let kind_is_known = self.request.kind.is_some() || self.request.objects == Some(0);
        (self.is_cut_short || !kind_is_known).then_some(Reason::Unread)
    }
}

/// `body` is the request, unless it was too large to keep.
pub(super) fn gate<'a>(
    reason: Option<Reason>,
    body: Option<&'a [u8]>,
    policy: TextPolicy,
) -> Gate<'a> {
    match (policy, reason, body) {
        (TextPolicy::Omit, ..) => Gate::Closed(Reason::Omitted),
        (_, None, _) => Gate::Open,
        (TextPolicy::Guarded, Some(reason), _) => Gate::Closed(reason),
        (TextPolicy::Keep, _, Some(body))
            if body.is_empty() || Json::parse(&lossy(body)).is_ok() =>
        {
            Gate::Redacting(body, redact_secret_values)
        }
        (TextPolicy::Keep, ..) => Gate::Closed(Reason::NotComparable),
    }
}

/// The gate for text about this review, whether the webhook or the apiserver relays it.
pub fn gate_for(review: &[u8], policy: TextPolicy) -> Gate<'_> {
    let reason = Scanner::read(review).reason_to_withhold();
    gate(reason, Some(review), policy)
}

/// A patch with only its operations and the known start of each path. Of converted objects nothing is left.
pub fn withheld_changes(changes: &str, outcome: Outcome) -> Value {
    let (Ok(patch), false) = (Patch::parse(changes), outcome == Outcome::Converted) else {
        return WITHHELD.into();
    };
    let said = Said {
        patch: patch.steps(),
        ..Said::default()
    };
    let steps = Gate::Closed(Reason::NotJudged).pass(said).patch.into_iter();
    steps
        .map(|step| json!({"op": step.op, "path": step.path, "value": WITHHELD}))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_holds_credentials_if_it_is_named_after_them() {
        let holding = "Secret secrets TokenReview tokenreviews TokenRequest token SealedSecret \
            OAuthAccessToken TokenCredentialRequest CloudCredentials";
        for name in holding.split(' ') {
            assert!(names_credentials(name), "{name}");
        }
        for name in "Pod ConfigMap SecretStore SubjectAccessReview status".split(' ') {
            assert!(!names_credentials(name), "{name}");
        }
    }

    #[test]
    fn no_start_of_a_secrets_review_opens_the_gate() {
        let review = include_bytes!("../../tests/samples/reviews/secret-create.json");
        for end in 1..review.trim_ascii_end().len() {
            for policy in [TextPolicy::Guarded, TextPolicy::Keep] {
                let gate = gate_for(&review[..end], policy);
                assert!(matches!(gate, Gate::Closed(_)), "{end}");
            }
        }
    }
}
