//! Finding each webhook error in a paste.

use std::ops::Range;

use super::boundary::MessageBoundaries;
use super::explanation::{Explanation, explanation};
use super::pasted_text::{PastedText, is_quote};
use super::{built_in, call, certificate, configuration, conversion, pattern};
use crate::record::Cause::*;
use crate::record::finding_code::Fault::*;

/// How the errors about a call or a patch start.
const ERROR_START: &str = concat!(
    r"failedcalling(?:admission)?webhook|admissionwebhook|conversionwebhookfor",
    r"|failedtocallwebhook:|posthttps://",
    r"|webhook-tap:|receivedinvalidwebhookresponse:|expectedwebhookresponseof",
    r"|(?:internalerroroccurred:)?(?:jsonpatch)?(?:add|remove|replace|move|copy",
    r"|test)operationdoesnotapply",
    r"|internalerroroccurred:(?:unexpectedkind:|testingvalue|errorin[a-z]{3,7}forpath",
    r"|unabletoremovenonexistentkey",
    r"|invalidcharacter|unexpectedendofjsoninput",
    r"|unabletoaccessinvalidindex|[a-z]{3,7}operationfailedtodecode|invalidoperation",
    r"|json:cannotunmarshal|v1\.[a-z]+\.[a-z]+:)",
);

/// One occurrence of an error in a pasted text.
pub struct ErrorMatch {
    pub webhook: Option<String>,
    /// Whether the name was made from a kind, as for a conversion webhook.
    pub name_is_guessed: bool,
    pub failed_open: bool,
    pub explanation: Explanation,
    pub span: Range<usize>,
    /// Where the search goes on: past whatever the webhook wrote.
    pub resume: usize,
}

/// An error that is not about a call, before its extent in the text is known.
pub struct ParsedError {
    pub webhook: Option<String>,
    pub explanation: Explanation,
    /// From its first word to the last that was read.
    pub words: Range<usize>,
}

impl ParsedError {
    pub fn new(explanation: Explanation, words: Range<usize>) -> Self {
        Self {
            webhook: None,
            explanation,
            words,
        }
    }
}

/// Each error in the text, in order.
pub fn errors(paste: &PastedText) -> impl Iterator<Item = ErrorMatch> {
    let any_start = pattern!(
        &[
            ERROR_START,
            built_in::ERROR_START,
            configuration::ERROR_START,
            certificate::ERROR_START
        ]
        .join("|")
    );
    let scan = Scanner {
        paste,
        boundaries: MessageBoundaries::new(paste, pattern!(ERROR_START)),
    };
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let words = any_start.find_at(&paste.normalized, at)?;
            at = words.end();
            if let Some(found) = scan.read(words.as_str(), words.start(), words.end()) {
                at = at.max(found.resume);
                return Some(found);
            }
        }
    })
}

/// Reads the errors in one pasted text.
pub struct Scanner<'a> {
    pub paste: &'a PastedText,
    pub boundaries: MessageBoundaries,
}

impl Scanner<'_> {
    fn read(&self, opening: &str, start: usize, at: usize) -> Option<ErrorMatch> {
        match opening {
            "failedcallingwebhook" | "failedcallingadmissionwebhook" => self.named_call(start, at),
            "admissionwebhook" => self.named_answer(start, at),
            "conversionwebhookfor" => self.conversion(start, at),
            "failedtocallwebhook:" => Some(self.call(start, start, http_error())),
            "posthttps://" if !self.is_webhook_url(at) => None,
            "posthttps://" => Some(self.call(start, start, http_error())),
            "receivedinvalidwebhookresponse:" | "expectedwebhookresponseof" => {
                Some(self.call(start, start, http_error()))
            }
            "webhook-tap:" => call::from_proxy(self.paste.ahead(start, 60))
                .map(|_| self.call(start, start, http_error())),
            _ if pattern!(ERROR_START).is_match(opening) => self.patch(opening, start, at),
            _ => self.other_error(start, at),
        }
    }

    /// A match that names no webhook, and runs to the end of its line.
    pub fn found(&self, explanation: Explanation, start: usize, resume: usize) -> ErrorMatch {
        let span = start..self.boundaries.line_end(resume);
        ErrorMatch {
            webhook: None,
            name_is_guessed: false,
            failed_open: false,
            explanation,
            span,
            resume,
        }
    }

    /// Reads a refusal by the apiserver itself, or an error about a configuration or a certificate.
    fn other_error(&self, start: usize, at: usize) -> Option<ErrorMatch> {
        let ParsedError {
            webhook,
            explanation,
            words,
        } = built_in::read(self.paste, start, at)
            .or_else(|| configuration::read(self.paste, start, at))
            .or_else(|| certificate::refused_by_client(self.paste, start))
            .or_else(|| certificate::without_its_call(self.paste, start))?;
        let is_policy = [PolicyDenied, PolicyFailed]
            .iter()
            .any(|fault| explanation.causes == [(*fault).into()]);
        let mut found = self.found(explanation, words.start, words.end - 1);
        // A policy's message is free text.
        found.resume = if is_policy { found.span.end } else { words.end };
        Some(ErrorMatch { webhook, ..found })
    }

    /// Reads a failed call whose reason starts at `at`. `relayed` explains a reason that the
    /// webhook wrote.
    fn call(&self, start: usize, at: usize, relayed: Explanation) -> ErrorMatch {
        let reason = call::reason(self.paste, at, relayed);
        let mut found = self.found(reason.explanation, start, reason.start);
        // A known reason may also be the opening of an error that stands alone.
        if !found.explanation.causes.is_empty() && reason.start < self.paste.normalized.len() {
            found.resume += 1;
        }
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

    /// Reads what follows `failed calling webhook`.
    fn named_call(&self, start: usize, mut at: usize) -> Option<ErrorMatch> {
        let logged = pattern!(concat!(
            r"^,failing(open|closed)(?:(?:webhook=)?[a-z0-9._-]*?(?::",
            r"|err=)failedcalling(?:admission)?webhook)?",
        ));
        let logged = logged.captures(self.paste.ahead(at, 320));
        at += logged.as_ref().map_or(0, |words| words[0].len());
        let (webhook, mut at) = self.name(at)?;
        at += usize::from(self.paste.ahead(at, 1) == ":");
        let failed_open = logged.is_some_and(|words| &words[1] == "open");
        Some(ErrorMatch {
            webhook,
            failed_open,
            ..self.call(start, at, http_error())
        })
    }

    /// The webhook's name at a position, and the position after it. `None` for prose about
    /// webhooks. A name that is redacted, cut or impossible is left out.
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
        let bare = pattern!(concat!(
            r"^([a-z0-9][a-z0-9-]*\.[a-z0-9.-]+?)(?::|deniedtherequest",
            r"|attemptedtomodify|doesnotsupport)",
        ));
        match bare.captures(self.paste.ahead(at, 300)) {
            Some(name) => Some((Some(name[1].to_owned()), at + name[1].len())),
            None if self.paste.ahead(at, 1) == ":" => Some((None, at)),
            None if self.paste.gap(at).contains(is_quote) => {
                Some((None, self.boundaries.line_end(at)))
            }
            None => None,
        }
    }

    /// Reads what follows `conversion webhook for`.
    fn conversion(&self, start: usize, at: usize) -> Option<ErrorMatch> {
        let subject = pattern!(concat!(
            r"^(?:([a-z0-9][a-z0-9.-]*)/[a-z0-9]+,kind=([a-z0-9]+?)|&\{.*?\}",
            r"|[^:]{1,120}?,kind=[^:]{0,80}?)(failed:|returned)",
        ));
        let subject = subject.captures(self.paste.ahead(at, 2000))?;
        let webhook = subject.get(1).zip(subject.get(2)).map(|(group, kind)| {
            let as_pasted = self.paste.original(at + kind.start()..at + kind.end());
            let mut kind = kind.as_str();
            if as_pasted.trim_end().ends_with("List") {
                kind = kind.strip_suffix("list").unwrap_or(kind);
            }
            conversion::webhook(group.as_str(), kind)
        });
        let established = "The conversion webhook answered, but did not convert the objects.";
        let failed = explanation!([ConversionFailed], Attach, established).fix(
            "TLS and the path work, so go by the message. If the webhook does not know a \
             version, upgrade it or stop serving that version.",
        );
        let at = at + subject[0].len();
        let mut found = if &subject[3] == "returned" {
            self.found(failed, start, at)
        } else {
            self.call(start, at, failed)
        };
        // A converter that cannot decode an object reports it in the same words as the apiserver
        // would.
        if [UndecodableReview, WrongReviewType]
            .iter()
            .any(|cause| found.explanation.causes == [(*cause).into()])
        {
            found.explanation.causes.push(ConversionFailed.into());
            found.explanation = found.explanation.inconclusive().establishing(
                "Something did not decode: the answer, or an object inside the conversion webhook.",
            );
        }
        Some(ErrorMatch {
            name_is_guessed: webhook.is_some(),
            webhook,
            ..found
        })
    }

    /// Reads the error of a JSON Patch, which names no webhook. `None` if it is from another tool,
    /// such as kustomize.
    fn patch(&self, opening: &str, start: usize, at: usize) -> Option<ErrorMatch> {
        let is_no_patch =
            pattern!(r"^[a-z]+intogovalueoftypejsonpatch\.").is_match(self.paste.ahead(at, 60));
        let explanation = if is_no_patch {
            let established = "A mutating webhook's patch is not an array of operations. Before \
                               Kubernetes 1.34 the apiserver does not say whose, and Ignore does \
                               not cover it.";
            explanation!([InvalidPatch], Trace, established)
        } else if pattern!("invalidcharacter|endofjson").is_match(opening) {
            let established = "Something was not JSON inside the apiserver. Before Kubernetes \
                               1.34 it says so of a mutating webhook's patch, and Ignore does \
                               not cover that.";
            explanation!([InvalidPatch], Trace, established).inconclusive()
        } else if pattern!(r"cannotunmarshal|:v1\.").is_match(opening) {
            let established = "An object did not decode inside the apiserver. A mutating \
                               webhook's patch can leave a field of the wrong type.";
            explanation!([PatchDoesNotApply], Trace, established).inconclusive()
        } else if opening.starts_with("internalerror") {
            let established = "A JSON Patch failed inside the apiserver, which does not say \
                               which mutating webhook sent it.";
            explanation!([PatchDoesNotApply], Trace, established)
        } else if pattern!("kustomizebuild|accumulating|kubectlpatch|requestisinvalid|^error:$")
            .is_match(self.text_before(start))
        {
            return None;
        } else {
            let established =
                "A JSON Patch failed. If the apiserver said so, it came from a mutating webhook.";
            explanation!([PatchDoesNotApply], Trace, established).inconclusive()
        };
        let mut found = self.found(explanation, start, at);
        // The library wraps its errors, so that one failure can have two of these wordings.
        let wrapped = pattern!(r"^[^,&]*?operationdoesnotapply").find(self.paste.ahead(at, 40));
        found.resume += wrapped.map_or(0, |words| words.end());
        Some(found)
    }

    /// Whether the URL at a position is a webhook's. Clients of the apiserver add `?timeout=` too,
    /// so that alone does not tell.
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
    pub fn text_before(&self, start: usize) -> &str {
        let entry_start = self.boundaries.entry_start(start);
        &self.paste.normalized[entry_start.max(start.saturating_sub(200))..start]
    }
}

/// The explanation of a reason that is in the webhook's words.
fn http_error() -> Explanation {
    explanation!(
        [HttpStatus],
        Attach,
        "The call failed, in words that are not the apiserver's usual ones. It repeats a \
         webhook's HTTP error that way."
    )
    .inconclusive()
}
