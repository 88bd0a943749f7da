//! What follows `admission webhook "NAME"`: mostly a denial, meant or not.

use super::pattern;
use super::explanation::reading;
use super::scan::{Found, Scan};
use crate::admission::reads_like_internal_error;
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

impl Scan<'_> {
    pub fn verdict(&self, start: usize, at: usize) -> Option<Found> {
        let (webhook, at) = self.name(at)?;
        let text = self.paste.ahead(at, 40);
        let found = if text.starts_with("attemptedtomodifytheobject") {
            let established =
                "The webhook returned a patch for a request without an object, such as a DELETE.";
            self.found(
                reading!([PatchDoesNotApply, InvalidPatch], Attach, established),
                start,
                at,
            )
        } else if text.starts_with("doesnotsupportdry") {
            let established = "The apiserver refused the dry run without a call, because the webhook's `sideEffects` is Some or Unknown.";
            let fix = "Set `sideEffects` to None, or to NoneOnDryRun if the webhook honours `dryRun`. A real request is not affected.";
            self.found(
                reading!([DryRunUnsupported], Check, established).fix(fix),
                start,
                at,
            )
        } else if text.starts_with("deniedtherequestwithoutexplanation") {
            let established = "The webhook's answer did not allow the request, and gave no reason.";
            self.found(
                reading!([Denied, AccidentalDenial], Attach, established),
                start,
                at,
            )
        } else {
            self.denial(
                start,
                at + pattern!("^deniedtherequest:?").find(text)?.end(),
            )
        };
        Some(Found { webhook, ..found })
    }

    fn denial(&self, start: usize, at: usize) -> Found {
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
                || self.lead_up(start).contains("(internalerror)");
        let doubt = "The webhook denied the request, in words that suggest an error of its own. If so, changing the object will not help.";
        let discovery =
            pattern!("completelistofserverapis|gotemptyresponsefor|failedtogetapigroupresources");
        let reading = if discovery.is_match(&self.paste.key[at..end]) {
            reading!(
                [InternalErrorAsDenial, ApiDiscoveryBroken, Denied],
                Check,
                doubt
            )
            .fix(discovery_fix(&self.paste.key[at..end]))
        } else if is_internal {
            reading!([InternalErrorAsDenial, Denied], Attach, doubt)
        } else {
            let established = "The webhook was reached, and denied the request. `failurePolicy` does not apply to a denial.";
            reading!([Denied], Attach, established).doubted()
        };
        Found {
            span: start..end,
            ..self.found(reading, start, resume)
        }
    }
}

fn discovery_fix(message: &str) -> String {
    let api =
        pattern!(r"(?:serverapis|responsefor):([a-z0-9.-]+/v[0-9]+(?:(?:alpha|beta)[0-9]+)?)")
            .captures(message);
    let api = api.as_ref().map_or("an aggregated API", |api| &api[1]);
    format!(
        "The webhook's discovery of {api} failed. Mend or remove what serves it: `kubectl get apiservices` names the Service, and may still show it as available."
    )
}
