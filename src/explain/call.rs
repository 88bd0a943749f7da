//! The reason for a failed call. It is read from its start, one layer at a time, because the same words
//! further on may be the webhook's own.

use super::pasted_text::Paste;
use super::explanation::{Reading, reading, stump};
use super::{response, certificate, pattern, transport};
use crate::record::Cause;
use crate::record::finding_code::Fault;

/// Longer than any wording, with its addresses.
const REACH: usize = 400;

pub struct Reason {
    pub reading: Reading,
    pub start: usize,
    /// Whether the webhook wrote what follows `start`.
    pub is_quotation: bool,
}

/// `relayed` is the reading of a message that is the webhook's and not the apiserver's.
pub fn reason(paste: &Paste, mut at: usize, relayed: Reading) -> Reason {
    let mut skip = |layer: &regex::Regex| {
        layer
            .find(paste.ahead(at, REACH))
            .map(|found| at += found.end())
            .is_some()
    };
    let is_layered = skip(pattern!(
        r"^(?:failedtocallwebhook|receivedinvalidwebhookresponse|couldnotgetrestclient):"
    ));
    let is_shortened = skip(pattern!(r"^\[?\.\.\.\]?:?"));
    let url = url_length(paste.ahead(at, REACH));
    let has_url = url.is_some();
    at += url.unwrap_or(0);
    at += wrappers_length(paste.ahead(at, REACH));
    let text = paste.ahead(at, REACH);
    let transport = || {
        transport::RULES
            .read(text)
            .or_else(|| transport::RULES.complete(text))
    };
    let is_status_phrase = |reading: &Reading| {
        reading.causes.first() == Some(&Fault::ApiserverProxy.into())
            && !text.starts_with("proxyconnect")
    };
    let known = if has_url {
        transport()
    } else {
        // Without a URL, the words of a network error are the webhook's, unless somebody shortened the text.
        from_proxy(text)
            .or_else(|| response::RULES.read(text))
            .or_else(|| is_shortened.then(transport)?)
            .or_else(|| {
                (!is_layered)
                    .then(transport)?
                    .filter(|reading| !is_status_phrase(reading))
            })
            .or_else(|| response::RULES.complete(text))
    };
    let is_cut = [
        "failedtocallwebhook:",
        "posthttps://",
        "receivedinvalidwebhookresponse:",
    ]
    .iter()
    .any(|layer| layer.starts_with(stump(text)));
    let is_unknown =
        has_url || is_shortened || is_cut || pattern!(r"^post[^a-z]*https?:").is_match(text);
    let is_quotation = match known {
        Some(_) => text.starts_with("anerrorontheserver") || text.starts_with("webhook-tap:"),
        None => !is_unknown,
    };
    let reading = match known {
        Some(reading) => certificate::particular(paste, at).unwrap_or(reading),
        None if is_unknown => reading!(
            [],
            Probe,
            "The call failed. The reason is cut off, or is not a known one."
        ),
        None => relayed,
    };
    Reason {
        reading,
        start: at,
        is_quotation,
    }
}

/// The length of `Post "URL":`. People redact the URL, and editors damage it.
fn url_length(text: &str) -> Option<usize> {
    let whole = pattern!(concat!(
        r"^(?:post|get)[\[<(]?(?:https?://[^?,]*\?timeout=[0-9.]+m?s(?:%22|[\]>)])*:?",
        r"|(?:https://[^?,]*\?timeout=[0-9a-z.]+|https://(?:\[[0-9a-f:]+\])?[^:]*(?::[0-9]+[^:]*)?|<[^:]*>|\.\.\.):)"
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
        transport::RULES
            .read(&reason[wrappers_length(reason)..])
            .is_some()
    })
}

/// The length of the words that only pass another error on.
fn wrappers_length(text: &str) -> usize {
    let wrappers = pattern!(
        r"^(?:tls:failedtoverifycertificate:|net/http:http/1\.xtransportconnectionbroken:|errortryingtoreachservice:|rpcerror:code=[a-z]+desc=)+"
    );
    wrappers.find(text).map_or(0, |words| words.end())
}

/// The proxy's own 502, which states the cause.
pub fn from_proxy(text: &str) -> Option<Reading> {
    let cause: Cause = pattern!(r"^webhook-tap:([a-z_]+):").captures(text)?[1]
        .parse()
        .ok()?;
    Some(reading!(
        [cause],
        Tail,
        "The call reached the webhook-tap proxy, which saw this cause itself."
    ))
}
