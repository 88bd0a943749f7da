//! Finding each webhook error in a paste.

use std::ops::Range;

use super::boundary::Boundaries;
use super::paste::{Paste, is_quote};
use super::rule::{Reading, reading};
use super::{call, conversion, pattern};
use crate::admission::reads_like_internal_error;
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

pub struct Found {
    pub webhook: Option<String>,
    pub name_is_guessed: bool,
    pub failed_open: bool,
    pub reading: Reading,
    pub span: Range<usize>,
    /// Where the search goes on: past whatever the webhook wrote.
    resume: usize,
}

pub fn errors(paste: &Paste) -> impl Iterator<Item = Found> {
    let opening = pattern!(concat!(
        r"failedcalling(?:admission)?webhook|admissionwebhook|conversionwebhookfor|failedtocallwebhook:|posthttps://",
        r"|webhook-tap:|timeout:requestdidnotcompletewithin",
        r"|(?:internalerroroccurred:)?(?:jsonpatch)?(?:add|remove|replace|move|copy|test)operationdoesnotapply",
        r"|internalerroroccurred:(?:unexpectedkind:|testingvalue|errorin[a-z]{3,7}forpath|unabletoremovenonexistentkey",
        r"|unabletoaccessinvalidindex|[a-z]{3,7}operationfailedtodecode|invalidoperation|json:cannotunmarshal|v1\.[a-z]+\.[a-z]+:)",
    ));
    let scan = Scan {
        paste,
        boundaries: Boundaries::new(paste, opening),
    };
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let words = opening.find_at(&paste.key, at)?;
            at = words.end();
            if let Some(found) = scan.read(words.as_str(), words.start(), words.end()) {
                at = at.max(found.resume);
                return Some(found);
            }
        }
    })
}

struct Scan<'a> {
    paste: &'a Paste,
    boundaries: Boundaries,
}

impl Scan<'_> {
    fn read(&self, opening: &str, start: usize, at: usize) -> Option<Found> {
        match opening {
            "failedcallingwebhook" | "failedcallingadmissionwebhook" => self.named_call(start, at),
            "admissionwebhook" => self.verdict(start, at),
            "conversionwebhookfor" => self.conversion(start, at),
            "failedtocallwebhook:" => Some(self.call(start, start, http_error())),
            "posthttps://" => self
                .is_webhook_url(at)
                .then(|| self.call(start, start, http_error())),
            "webhook-tap:" => call::from_proxy(self.paste.ahead(start, 60))
                .map(|_| self.call(start, start, http_error())),
            "timeout:requestdidnotcompletewithin" => {
                let reading = reading!(
                    [
                        TimeoutBudget,
                        Timeout,
                        NetworkPolicy,
                        UnreachableFromApiserver
                    ],
                    Check,
                    "The whole request ran out of time. Webhooks can cause that even under Ignore, but so can a slow etcd."
                );
                Some(self.found(reading, start, at))
            }
            _ => self.patch(opening, start, at),
        }
    }

    fn found(&self, reading: Reading, start: usize, resume: usize) -> Found {
        let span = start..self.boundaries.line_end(resume);
        Found {
            webhook: None,
            name_is_guessed: false,
            failed_open: false,
            reading,
            span,
            resume,
        }
    }

    fn call(&self, start: usize, at: usize, relayed: Reading) -> Found {
        let reason = call::reason(self.paste, at, relayed);
        let mut found = self.found(reason.reading, start, reason.start);
        if reason.is_quotation {
            // client-go cuts a body at 2,048 bytes, and closes it with a stock phrase.
            let text = self.paste.ahead(reason.start, 2200);
            let body = text
                .strip_prefix("anerrorontheserver")
                .and_then(|body| body.find(")haspreventedtherequest"));
            found.resume = body.map_or_else(
                || self.boundaries.entry_end(reason.start),
                |length| reason.start + "anerrorontheserver".len() + length,
            );
        }
        found
    }

    fn named_call(&self, start: usize, mut at: usize) -> Option<Found> {
        let logged = pattern!(
            r"^,failing(open|closed)(?:(?:webhook=)?[a-z0-9._-]*?(?::|err=)failedcalling(?:admission)?webhook)?"
        );
        let logged = logged.captures(self.paste.ahead(at, 320));
        at += logged.as_ref().map_or(0, |words| words[0].len());
        let (webhook, mut at) = self.name(at)?;
        at += usize::from(self.paste.ahead(at, 1) == ":");
        let failed_open = logged.is_some_and(|words| &words[1] == "open");
        Some(Found {
            webhook,
            failed_open,
            ..self.call(start, at, http_error())
        })
    }

    /// `None` for prose about webhooks. A name that is redacted, cut or impossible is left out.
    fn name(&self, at: usize) -> Option<(Option<String>, usize)> {
        if let Some((name, end)) = self.paste.quoted(at) {
            let name: String = name.split('\n').map(str::trim).collect();
            return Some((
                pattern!(r"^[A-Za-z0-9][A-Za-z0-9._-]*$")
                    .is_match(&name)
                    .then_some(name),
                end,
            ));
        }
        let bare = pattern!(
            r"^([a-z0-9][a-z0-9-]*\.[a-z0-9.-]+?)(?::|deniedtherequest|attemptedtomodify)"
        );
        match bare.captures(self.paste.ahead(at, 300)) {
            Some(name) => Some((Some(name[1].to_owned()), at + name[1].len())),
            None if self.paste.ahead(at, 1) == ":" => Some((None, at)),
            None => self
                .paste
                .gap(at)
                .contains(is_quote)
                .then(|| (None, self.boundaries.line_end(at))),
        }
    }

    fn verdict(&self, start: usize, at: usize) -> Option<Found> {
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
        } else if is_internal {
            reading!([InternalErrorAsDenial, Denied], Attach, doubt)
        } else {
            let established = "The webhook was reached, and denied the request. `failurePolicy` does not apply to a denial.";
            reading!([Denied], Attach, established)
        };
        Found {
            span: start..end,
            ..self.found(reading, start, resume)
        }
    }

    fn conversion(&self, start: usize, at: usize) -> Option<Found> {
        let subject = pattern!(
            r"^(?:([a-z0-9][a-z0-9.-]*)/[a-z0-9]+,kind=([a-z0-9]+?)|&\{.*?\})(failed:|returned)"
        );
        let subject = subject.captures(self.paste.ahead(at, 2000))?;
        let webhook = subject.get(1).zip(subject.get(2)).map(|(group, kind)| {
            let is_list = self
                .paste
                .original(at + kind.start()..at + kind.end())
                .trim_end()
                .ends_with("List");
            let kind = kind.as_str();
            conversion::webhook(
                group.as_str(),
                kind.strip_suffix("list")
                    .filter(|_| is_list)
                    .unwrap_or(kind),
            )
        });
        let established = "The conversion webhook answered, but did not convert the objects.";
        let (failed, at) = (
            reading!([ConversionFailed], Attach, established),
            at + subject[0].len(),
        );
        let mut found = if &subject[3] == "returned" {
            self.found(failed, start, at)
        } else {
            self.call(start, at, failed)
        };
        // A converter that cannot decode an object reports it in the same words as the apiserver would.
        if [UndecodableReview, WrongReviewType]
            .iter()
            .any(|cause| found.reading.causes == [(*cause).into()])
        {
            found.reading.causes.push(ConversionFailed.into());
            found.reading.established =
                "Something did not decode: the answer, or an object inside the conversion webhook.";
        }
        Some(Found {
            name_is_guessed: webhook.is_some(),
            webhook,
            ..found
        })
    }

    fn patch(&self, opening: &str, start: usize, at: usize) -> Option<Found> {
        let reading = if pattern!(r"cannotunmarshal|:v1\.").is_match(opening) {
            let established = "An object did not decode inside the apiserver. A mutating webhook's patch can leave a field of the wrong type.";
            reading!([PatchDoesNotApply], Match, established)
        } else if opening.starts_with("internalerror") {
            let established = "A JSON Patch failed inside the apiserver, which does not say which mutating webhook sent it.";
            reading!([PatchDoesNotApply], Match, established)
        } else if pattern!("kustomizebuild|accumulating|kubectlpatch|requestisinvalid|^error:$")
            .is_match(self.lead_up(start))
        {
            return None;
        } else {
            let established =
                "A JSON Patch failed. If the apiserver said so, it came from a mutating webhook.";
            reading!([PatchDoesNotApply], Match, established)
        };
        let mut found = self.found(reading, start, at);
        // The library wraps its errors, so that one failure can have two of these wordings.
        let wrapped = pattern!(r"^[^,&]*?operationdoesnotapply").find(self.paste.ahead(at, 40));
        found.resume += wrapped.map_or(0, |words| words.end());
        Some(found)
    }

    /// Clients of the apiserver add `?timeout=` too, so the rest must look like a webhook's address.
    fn is_webhook_url(&self, at: usize) -> bool {
        let url =
            pattern!(r"^([^/?]+)([^?:]*)\?timeout=[0-9]+s:").captures(self.paste.ahead(at, 400));
        url.is_some_and(|url| {
            !pattern!("^/(?:k8s/clusters/[^/]+/)?apis?/").is_match(&url[2])
                && (url[1].contains(".svc")
                    || pattern!("mutat|validat|admi[st]|conver|inject|hook").is_match(&url[0]))
        })
    }

    /// What the same entry says just before an error.
    fn lead_up(&self, start: usize) -> &str {
        &self.paste.key[self
            .boundaries
            .entry_start(start)
            .max(start.saturating_sub(200))..start]
    }
}

fn http_error() -> Reading {
    reading!(
        [HttpStatus],
        Attach,
        "The call failed, in words that are not the apiserver's usual ones. It repeats a webhook's HTTP error that way."
    )
}
