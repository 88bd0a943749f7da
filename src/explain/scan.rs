//! Finding each webhook error in a paste.

use std::ops::Range;

use super::boundary::Boundaries;
use super::pasted_text::{Paste, is_quote};
use super::explanation::{Reading, reading};
use super::{built_in, call, certificate, configuration, conversion, pattern};
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

/// How the errors about a call or a patch start.
const OPENING: &str = concat!(
    r"failedcalling(?:admission)?webhook|admissionwebhook|conversionwebhookfor|failedtocallwebhook:|posthttps://",
    r"|webhook-tap:|receivedinvalidwebhookresponse:|expectedwebhookresponseof",
    r"|(?:internalerroroccurred:)?(?:jsonpatch)?(?:add|remove|replace|move|copy|test)operationdoesnotapply",
    r"|internalerroroccurred:(?:unexpectedkind:|testingvalue|errorin[a-z]{3,7}forpath|unabletoremovenonexistentkey",
    r"|invalidcharacter|unexpectedendofjsoninput",
    r"|unabletoaccessinvalidindex|[a-z]{3,7}operationfailedtodecode|invalidoperation|json:cannotunmarshal|v1\.[a-z]+\.[a-z]+:)",
);

pub struct Found {
    pub webhook: Option<String>,
    pub name_is_guessed: bool,
    pub failed_open: bool,
    pub reading: Reading,
    pub span: Range<usize>,
    /// Where the search goes on: past whatever the webhook wrote.
    pub resume: usize,
}

/// An error that is no call's, as the module that knows its wording reads it.
pub struct Statement {
    pub webhook: Option<String>,
    pub reading: Reading,
    /// From its first word to the last that was read.
    pub words: Range<usize>,
}

impl Statement {
    pub fn new(reading: Reading, words: Range<usize>) -> Self {
        Self {
            webhook: None,
            reading,
            words,
        }
    }
}

pub fn errors(paste: &Paste) -> impl Iterator<Item = Found> {
    let any_opening = pattern!(
        &[
            OPENING,
            built_in::OPENING,
            configuration::OPENING,
            certificate::OPENING
        ]
        .join("|")
    );
    let scan = Scan {
        paste,
        boundaries: Boundaries::new(paste, pattern!(OPENING)),
    };
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let words = any_opening.find_at(&paste.key, at)?;
            at = words.end();
            if let Some(found) = scan.read(words.as_str(), words.start(), words.end()) {
                at = at.max(found.resume);
                return Some(found);
            }
        }
    })
}

pub struct Scan<'a> {
    pub paste: &'a Paste,
    pub boundaries: Boundaries,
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
            "receivedinvalidwebhookresponse:" | "expectedwebhookresponseof" => {
                Some(self.call(start, start, http_error()))
            }
            "webhook-tap:" => call::from_proxy(self.paste.ahead(start, 60))
                .map(|_| self.call(start, start, http_error())),
            _ if pattern!(OPENING).is_match(opening) => self.patch(opening, start, at),
            _ => self.statement(start, at),
        }
    }

    pub fn found(&self, reading: Reading, start: usize, resume: usize) -> Found {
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

    fn statement(&self, start: usize, at: usize) -> Option<Found> {
        let Statement {
            webhook,
            reading,
            words,
        } = built_in::read(self.paste, start, at)
            .or_else(|| configuration::read(self.paste, start, at))
            .or_else(|| certificate::refused_by_client(self.paste, start))
            .or_else(|| certificate::without_its_call(self.paste, start))?;
        let is_policy = reading.causes == [PolicyDenied.into()];
        let mut found = self.found(reading, words.start, words.end - 1);
        // A policy's message is free text.
        found.resume = if is_policy { found.span.end } else { words.end };
        Some(Found { webhook, ..found })
    }

    fn call(&self, start: usize, at: usize, relayed: Reading) -> Found {
        let reason = call::reason(self.paste, at, relayed);
        let mut found = self.found(reason.reading, start, reason.start);
        // A known reason may also be the opening of an error that stands alone.
        found.resume +=
            usize::from(!found.reading.causes.is_empty() && reason.start < self.paste.key.len());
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
    pub fn name(&self, at: usize) -> Option<(Option<String>, usize)> {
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
            r"^([a-z0-9][a-z0-9-]*\.[a-z0-9.-]+?)(?::|deniedtherequest|attemptedtomodify|doesnotsupport)"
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

    fn conversion(&self, start: usize, at: usize) -> Option<Found> {
        let subject = pattern!(
            r"^(?:([a-z0-9][a-z0-9.-]*)/[a-z0-9]+,kind=([a-z0-9]+?)|&\{.*?\}|[^:]{1,120}?,kind=[^:]{0,80}?)(failed:|returned)"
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
            reading!([ConversionFailed], Attach, established).fix(
"TLS and the path work, so go by the message. If the webhook does not know a version, upgrade it or stop serving that version."),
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
            found.reading = found.reading.doubted().saying(
                "Something did not decode: the answer, or an object inside the conversion webhook.",
            );
        }
        Some(Found {
            name_is_guessed: webhook.is_some(),
            webhook,
            ..found
        })
    }

    fn patch(&self, opening: &str, start: usize, at: usize) -> Option<Found> {
        let is_no_patch =
            pattern!(r"^[a-z]+intogovalueoftypejsonpatch\.").is_match(self.paste.ahead(at, 60));
        let reading = if is_no_patch {
            let established = "A mutating webhook's patch is not an array of operations. Before Kubernetes 1.34 the apiserver does not say whose, and Ignore does not cover it.";
            reading!([InvalidPatch], Trace, established)
        } else if pattern!("invalidcharacter|endofjson").is_match(opening) {
            let established = "Something was not JSON inside the apiserver. Before Kubernetes 1.34 it says so of a mutating webhook's patch, and Ignore does not cover that.";
            reading!([InvalidPatch], Trace, established).doubted()
        } else if pattern!(r"cannotunmarshal|:v1\.").is_match(opening) {
            let established = "An object did not decode inside the apiserver. A mutating webhook's patch can leave a field of the wrong type.";
            reading!([PatchDoesNotApply], Trace, established).doubted()
        } else if opening.starts_with("internalerror") {
            let established = "A JSON Patch failed inside the apiserver, which does not say which mutating webhook sent it.";
            reading!([PatchDoesNotApply], Trace, established)
        } else if pattern!("kustomizebuild|accumulating|kubectlpatch|requestisinvalid|^error:$")
            .is_match(self.lead_up(start))
        {
            return None;
        } else {
            let established =
                "A JSON Patch failed. If the apiserver said so, it came from a mutating webhook.";
            reading!([PatchDoesNotApply], Trace, established).doubted()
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
    pub fn lead_up(&self, start: usize) -> &str {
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
    .doubted()
}
