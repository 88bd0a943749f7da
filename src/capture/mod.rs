//! Captures: redacted requests with their answers, a line of JSON each, under a line that gives
//! the format's version.

mod reader;
mod redact;
mod writer;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::admission::Verdict;
use crate::record::{Cause, Outcome, Record, WebhookType};
pub use reader::{Bookmark, Reader};
pub use redact::{FieldPath, Redactor};
pub use writer::{Capture, Options};

const VERSION: u64 = 1;
const HEADER_KEY: &str = "webhook_tap_capture";

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub time: jiff::Timestamp,
    pub webhook: Option<String>,
    #[serde(rename = "type")]
    pub webhook_type: Option<WebhookType>,
    pub path: String,
    pub latency_ms: f64,
    /// Whether anything was taken out of the request.
    pub redacted: bool,
    pub request: Value,
    pub answer: Answer,
}

/// An answer as the apiserver understood it, whatever its encoding was.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub http_status: Option<u16>,
    pub code: Option<i32>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
    /// The JSON Patch, or the converted objects.
    pub changes: Value,
}

impl Answer {
    pub fn of(verdict: Verdict, redactor: &mut Redactor<'_>) -> Self {
        let Verdict {
            outcome,
            cause,
            response,
            changes,
            ..
        } = verdict;
        let changes = changes
            .and_then(|text| serde_json::from_str(&text).ok())
            .unwrap_or_default();
        let mut answer = Self {
            outcome,
            cause,
            http_status: response.http_status,
            code: response.code,
            message: response.message,
            warnings: response.warnings,
            changes,
        };
        match answer.changes.as_array_mut() {
            Some(objects) if outcome == Outcome::Converted => objects
                .iter_mut()
                .for_each(|object| redactor.object(object)),
            _ => redactor.patch(&mut answer.changes),
        }
        answer
            .message
            .iter_mut()
            .chain(&mut answer.warnings)
            .for_each(|text| redactor.echoes(text));
        answer
    }
}

impl Call {
    fn of(
        record: Record,
        body: &[u8],
        changes: Option<String>,
        named: &[FieldPath],
    ) -> Option<Self> {
        let mut request: Value = serde_json::from_slice(body).ok()?;
        let mut redactor = Redactor::new(named, &request, body);
        redactor.review(&mut request);
        let redacted = redactor.changed;
        let verdict = Verdict {
            outcome: record.outcome,
            cause: record.cause,
            response: record.response,
            changes,
            ..Verdict::default()
        };
        let answer = Answer::of(verdict, &mut redactor);
        Some(Self {
            time: record.time,
            webhook: record.webhook,
            webhook_type: record.webhook_type,
            path: record.path?,
            latency_ms: record.timing.total_ms,
            redacted,
            request,
            answer,
        })
    }
}

/// The version that a file's first line states, if it is a capture.
pub fn version_of(text: &str) -> Option<u64> {
    serde_json::from_str::<Value>(text.lines().next()?).ok()?[HEADER_KEY].as_u64()
}
