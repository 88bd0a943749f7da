//! Explaining the webhook errors in a pasted text or a log.

mod audit_log;
mod source;
pub mod text;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::explain::{Diagnosis, MOST_DIAGNOSES, diagnose, notes};
pub use source::read_text;

/// What to do about a text that is over a limit.
const TOO_MUCH_TEXT_FIX: &str =
    "give the part that matters, as with `tail -n 10000` or `grep -i webhook`";

/// What `explain` found in a text. It is also the JSON output.
#[derive(Serialize)]
pub struct ExplainResult {
    pub errors: Vec<Diagnosis>,
    /// Remarks on what only looks like a webhook's fault. There are none if an error was found.
    pub notes: Vec<&'static str>,
}

/// Finds the errors in a text.
pub fn run(text: &str) -> Result<ExplainResult> {
    let from_audit_log = audit_log::errors_in(text);
    let text = from_audit_log
        .as_ref()
        .map_or(text, |audited| &audited.text);
    let mut errors = diagnose(text);
    errors.extend(
        from_audit_log
            .iter()
            .flat_map(|audited| audited.failed_open.clone()),
    );
    ensure!(
        errors.len() < MOST_DIAGNOSES,
        "the text reaches the limit of {MOST_DIAGNOSES} different errors; {TOO_MUCH_TEXT_FIX}"
    );
    let notes = if errors.is_empty() {
        notes(text)
    } else {
        Vec::new()
    };
    Ok(ExplainResult { errors, notes })
}
