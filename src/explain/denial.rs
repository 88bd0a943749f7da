//! What follows `admission webhook "NAME"`: mostly a denial, meant or not.

use super::explanation::explanation;
use super::pattern;
use super::scan::{ErrorMatch, Scanner};
use crate::admission::reads_like_internal_error;
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

impl Scanner<'_> {
    /// Reads what follows `admission webhook`.
    pub fn named_answer(&self, start: usize, at: usize) -> Option<ErrorMatch> {
        let (webhook, at) = self.name(at)?;
        let text = self.paste.ahead(at, 40);
        let found = if text.starts_with("attemptedtomodifytheobject") {
            let established =
                "The webhook returned a patch for a request without an object, such as a DELETE.";
            self.found(
                explanation!([PatchDoesNotApply, InvalidPatch], Attach, established),
                start,
                at,
            )
        } else if text.starts_with("doesnotsupportdry") {
            let established = "The apiserver refused the dry run without a call, because the \
                               webhook's `sideEffects` is Some or Unknown.";
            let fix = "Set `sideEffects` to None, or to NoneOnDryRun if the webhook honours \
                       `dryRun`. A real request is not affected.";
            self.found(
                explanation!([DryRunUnsupported], Check, established).fix(fix),
                start,
                at,
            )
        } else if text.starts_with("deniedtherequestwithoutexplanation") {
            let established = "The webhook's answer did not allow the request, and gave no reason.";
            self.found(
                explanation!([Denied, AccidentalDenial], Attach, established),
                start,
                at,
            )
        } else {
            self.denial(
                start,
                at + pattern!("^deniedtherequest:?").find(text)?.end(),
            )
        };
        Some(ErrorMatch { webhook, ..found })
    }

    /// Reads a denial whose message starts at `at`, and judges whether it hides an error of the
    /// webhook's.
    fn denial(&self, start: usize, at: usize) -> ErrorMatch {
        let resume = self.boundaries.entry_end(at - 1);
        // Kyverno starts its message on a line of its own, and goes on for several.
        let end = if self.paste.gap(at).contains('\n') {
            resume
        } else {
            self.boundaries.line_end(at - 1)
        };
        let message = self.paste.original(at..end);
        let next_field = pattern!(r#"", ?"\w+":|" \w+=""#).find(message);
        let message = next_field.map_or(message, |field| &message[..field.start()]);
        // A line may have been broken between words, or inside one.
        let is_internal =
            reads_like_internal_error(&message.split_whitespace().collect::<Vec<_>>().join(" "))
                || reads_like_internal_error(&message.replace('\n', ""))
                || self.text_before(start).contains("(internalerror)");
        let doubt = "The webhook denied the request, in words that suggest an error of its own. \
                     If so, changing the object will not help.";
        let discovery =
            pattern!("completelistofserverapis|gotemptyresponsefor|failedtogetapigroupresources");
        let explanation = if discovery.is_match(&self.paste.normalized[at..end]) {
            explanation!(
                [InternalErrorAsDenial, ApiDiscoveryBroken, Denied],
                Check,
                doubt
            )
            .fix(discovery_fix(&self.paste.normalized[at..end]))
        } else if is_internal {
            explanation!([InternalErrorAsDenial, Denied], Attach, doubt)
        } else {
            let established = "The webhook was reached, and denied the request. `failurePolicy` \
                               does not apply to a denial.";
            explanation!([Denied], Attach, established).inconclusive()
        };
        ErrorMatch {
            span: start..end,
            ..self.found(explanation, start, resume)
        }
    }
}

/// What to do about a webhook whose own API discovery failed.
fn discovery_fix(message: &str) -> String {
    let api =
        pattern!(r"(?:serverapis|responsefor):([a-z0-9.-]+/v[0-9]+(?:(?:alpha|beta)[0-9]+)?)")
            .captures(message);
    let api = api.as_ref().map_or("an aggregated API", |api| &api[1]);
    format!(
        "The webhook's discovery of {api} failed. Mend or remove what serves it: `kubectl get \
         apiservices` names the Service, and may still show it as available."
    )
}
