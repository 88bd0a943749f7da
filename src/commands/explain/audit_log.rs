//! Putting the errors that an audit log shows in place of its events.

use std::io::{self, Cursor};

use crate::explain::failed_open_line;
use crate::logs::{AuditReader, EntryKind, chunks};
use crate::record::{Effect, Outcome, TextPolicy};
use crate::util::text::lossy;

/// The text with each request's errors once, one to a line. `None` if it has no audit event.
pub fn errors_in(text: &str) -> Option<String> {
    if !["auditID", "AuditId", "protoPayload"]
        .iter()
        .any(|mark| text.contains(mark))
    {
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
    while let Some(request) = reader.next_request() {
        // A call whose cause is known has its own line in the apiserver's log.
        let failed_open = request.calls.iter().filter(|call| {
            call.outcome == Outcome::Failed
                && call.effect != Effect::Rejected
                && call.cause.is_none()
        });
        lines.extend(
            failed_open
                .filter_map(|call| call.webhook.as_deref())
                .map(failed_open_line),
        );
        lines.extend(request.refusal.map(|refusal| refusal.sentence));
    }
    (read.is_ok() && reader.counts.requests > 0).then(|| lines.join("\n\n"))
}
