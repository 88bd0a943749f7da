//! The reason for a failed call. It is read from its start, one layer at a time, because the same
//! words further on may be the webhook's own.

use super::explanation::{Explanation, before_truncation, explanation};
use super::pasted_text::PastedText;
use super::{certificate, pattern, response, transport};
use crate::record::Cause;
use crate::record::finding_code::Fault;

/// How far ahead a reason is read. It is longer than any phrase with its addresses.
const LONGEST_REASON: usize = 400;

/// The reason that an error gives for a failed call, and where it starts.
pub struct CallFailureReason {
    pub explanation: Explanation,
    pub start: usize,
    /// Whether the webhook wrote what follows `start`.
    pub is_quotation: bool,
}

/// Reads the reason at a position. `relayed` explains a message that is the webhook's and not the
/// apiserver's.
pub fn reason(paste: &PastedText, mut at: usize, relayed: Explanation) -> CallFailureReason {
    let mut skip = |layer: &regex::Regex| {
        let found = layer.find(paste.ahead(at, LONGEST_REASON));
        at += found.map_or(0, |found| found.end());
        found.is_some()
    };
    let is_layered = skip(pattern!(
        r"^(?:failedtocallwebhook|receivedinvalidwebhookresponse|couldnotgetrestclient):"
    ));
    let is_shortened = skip(pattern!(r"^\[?\.\.\.\]?:?"));
    let url = url_length(paste.ahead(at, LONGEST_REASON));
    let has_url = url.is_some();
    at += url.unwrap_or(0);
    at += wrappers_length(paste.ahead(at, LONGEST_REASON));
    let text = paste.ahead(at, LONGEST_REASON);
    let transport = || {
        let phrases = &transport::PHRASES;
        phrases.read(text).or_else(|| phrases.read_truncated(text))
    };
    let is_status_phrase = |explanation: &Explanation| {
        explanation.causes.first() == Some(&Fault::ApiserverProxy.into())
            && !text.starts_with("proxyconnect")
    };
    // Without a URL, a network error is in the webhook's words, unless the text was shortened or
    // comes from an apiserver that did not yet name the layers.
    let transport_without_url = || {
        if is_shortened {
            transport()
        } else if is_layered {
            None
        } else {
            transport().filter(|explanation| !is_status_phrase(explanation))
        }
    };
    let known = if has_url {
        transport()
    } else {
        from_proxy(text)
            .or_else(|| response::PHRASES.read(text))
            .or_else(transport_without_url)
            .or_else(|| response::PHRASES.read_truncated(text))
    };
    let is_cut = [
        "failedtocallwebhook:",
        "posthttps://",
        "receivedinvalidwebhookresponse:",
    ]
    .iter()
    .any(|layer| layer.starts_with(before_truncation(text)));
    let is_unknown =
        has_url || is_shortened || is_cut || pattern!(r"^post[^a-z]*https?:").is_match(text);
    let is_quotation = match known {
        Some(_) => text.starts_with("anerrorontheserver") || text.starts_with("webhook-tap:"),
        None => !is_unknown,
    };
    let explanation = match known {
        Some(explanation) => certificate::explain_name_mismatch(paste, at).unwrap_or(explanation),
        None if is_unknown => explanation!(
            [],
            Probe,
            "The call failed. The reason is cut off, or is not a known one."
        ),
        None => relayed,
    };
    CallFailureReason {
        explanation,
        start: at,
        is_quotation,
    }
}

/// The length of `Post "URL":`. People redact the URL, and editors damage it.
fn url_length(text: &str) -> Option<usize> {
    let whole = pattern!(concat!(
        r"^(?:post|get)[\[<(]?(?:https?://[^?,]*\?timeout=[0-9.]+m?s(?:%22|[\]>)])*:?",
        r"|(?:https://[^?,]*\?timeout=[0-9a-z.]+|https://(?:\[[0-9a-f:]+\])?[^:]*",
        r"(?::[0-9]+[^:]*)?|<[^:]*>|\.\.\.):)"
    ));
    if let Some(url) = whole.find(text) {
        return Some(url.end());
    }
    let rest = text.strip_prefix("post")?;
    let ends = rest
        .match_indices(':')
        .map(|(colon, _)| "post:".len() + colon);
    ends.take(3).find(|end| {
        let reason = &text[*end..];
        transport::PHRASES
            .read(&reason[wrappers_length(reason)..])
            .is_some()
    })
}

/// The length of the words that only pass another error on.
fn wrappers_length(text: &str) -> usize {
    let wrappers = pattern!(concat!(
        r"^(?:tls:failedtoverifycertificate:",
        r"|net/http:http/1\.xtransportconnectionbroken:|errortryingtoreachservice:",
        r"|rpcerror:code=[a-z]+desc=)+",
    ));
    wrappers.find(text).map_or(0, |words| words.end())
}

/// Explains the proxy's own 502, which states the cause.
pub fn from_proxy(text: &str) -> Option<Explanation> {
    let cause: Cause = pattern!(r"^webhook-tap:([a-z_]+):").captures(text)?[1]
        .parse()
        .ok()?;
    Some(explanation!(
        [cause],
        Tail,
        "The call reached the webhook-tap proxy, which saw this cause itself."
    ))
}
