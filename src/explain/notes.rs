//! Texts that people take for a webhook's fault, though they prove none.

use super::pasted_text::PastedText;
use super::{chunks, pattern};

/// What can be said of a text in which no error was found.
pub fn notes(text: &str) -> Vec<&'static str> {
    let known = [
        (
            pattern!(r"tlshandshakeerrorfrom[^g-z]{0,60}(?:eof|readtcp)"),
            "`TLS handshake error … EOF`, or a reset, in a webhook's log is harmless by itself: \
             a probe or a spare connection closed before it carried a request.",
        ),
        (
            pattern!("wouldviolatepodsecurity|validationfailedforvalidatingadmissionpolicy"),
            "A policy warned, and did not refuse this request. No webhook is involved.",
        ),
        (
            pattern!("forinitcontainerswithoutrestartpolicy"),
            "If your manifest does set `restartPolicy: Always`, a mutating webhook that predates \
             the field removed it. `webhook-tap trace -f FILE` shows which; upgrade it.",
        ),
        (
            pattern!("cnipluginnotinitialized"),
            "This has many causes. One is a webhook on the pod network that gates Node updates, \
             which `webhook-tap check` looks for.",
        ),
        (
            pattern!(r"operationcannotbefulfilledon(?:mutating|validating)webhookconfigurations"),
            "Two writers changed a webhook configuration at once, which is harmless unless it \
             goes on. `webhook-tap check` shows who writes it.",
        ),
    ];
    let mut notes = Vec::new();
    for paste in chunks::of(text).map(PastedText::new) {
        for (wording, note) in known {
            if !notes.contains(&note) && wording.is_match(&paste.normalized) {
                notes.push(note);
            }
        }
    }
    notes
}
