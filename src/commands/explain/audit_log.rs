//! Putting the errors that an audit log shows in place of its events.

use std::collections::BTreeMap;
use std::io::{self, Cursor};

use crate::explain::Diagnosis;
use crate::logs::{AuditReader, EntryKind, chunks, may_hold_audit_events};
use crate::record::TextPolicy;
use crate::util::text::lossy;

/// What a text with audit events says of webhooks.
pub struct AuditedErrors {
    /// The text, with each refusal once in place of the events.
    pub text: String,
    /// The calls that failed open, of which the text has no cause.
    pub failed_open: Vec<Diagnosis>,
}

/// `None` if the text has no audit event.
pub fn errors_in(text: &str) -> Option<AuditedErrors> {
    if !may_hold_audit_events(text) {
        return None;
    }
    let mut reader = AuditReader::new(TextPolicy::Guarded);
    let mut lines = Vec::new();
    let read = chunks::for_each(Cursor::new(text.to_owned()), |chunk| {
        let chunk = lossy(chunk.unwrap_or_default());
        let cut_before = reader.counts.cut_lines;
        // A piece of an event that someone pasted is still searched as text.
        if reader.read(&chunk) != EntryKind::AuditLog || reader.counts.cut_lines > cut_before {
            lines.push(chunk.into_owned());
        }
        io::Result::Ok(())
    });
    reader.finish();
    let mut counts = BTreeMap::<String, usize>::new();
    while let Some(mut request) = reader.next_request() {
        // A call whose cause is known has its own line in the apiserver's log.
        for call in request.calls_without_cause() {
            *counts
                .entry(call.webhook.clone().unwrap_or_default())
                .or_default() += 1;
        }
        // The prefix is kubectl's, which marks where one error ends and the next starts.
        lines.extend(
            request
                .refusal
                .map(|refusal| format!("Error from server: {}", refusal.sentence)),
        );
    }
    let failed_open = counts
        .iter()
        .map(|(webhook, count)| Diagnosis::of_failed_open(webhook, *count));
    (read.is_ok() && reader.counts.requests > 0).then(|| AuditedErrors {
        text: lines.join("\n\n"),
        failed_open: failed_open.collect(),
    })
}
