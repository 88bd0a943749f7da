//! Captures: redacted requests with their answers, a line of JSON each, under a line that gives
//! the format's version.

mod file;
mod placeholder;
mod reader;
mod redactor;
mod version1;
mod writer;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::admission::{Verdict, withheld_changes};
use crate::record::{Cause, Outcome, WebhookType};
use crate::redact::{TextFilter, WITHHELD, is_marker};
pub use placeholder::{Placeholder, REDACTED, has_placeholder, may_stand_for};
pub use reader::{Bookmark, CaptureReader};
pub use redactor::{EnvValues, Redactor};
pub use writer::{CaptureOptions, CaptureWriter};

/// The version of the format that is written.
const VERSION: u64 = 2;
/// The key under which a capture's first line gives the version.
const HEADER_KEY: &str = "webhook_tap_capture";

/// One line of a capture: a redacted request and its answer.
///
/// The proxy holds the `Json` parts as text, since it has no memory to spare for a tree.
#[derive(Serialize, Deserialize)]
#[serde(bound(deserialize = "Json: Deserialize<'de> + Default"))]
pub struct CapturedCall<Json = Value> {
    pub time: jiff::Timestamp,
    /// The names of the webhooks that are registered for the path, with commas between them.
    pub webhook: Option<String>,
    #[serde(rename = "type")]
    pub webhook_type: Option<WebhookType>,
    pub path: String,
    pub latency_ms: f64,
    /// Whether anything was taken out of the request.
    pub redacted: bool,
    /// Each call says how it was redacted, since several proxies may have added to one file.
    #[serde(default)]
    pub env_values: EnvValues,
    /// The `--redact` paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub redact: Vec<String>,
    pub request: Json,
    pub answer: CapturedAnswer<Json>,
}

/// A redacted answer as the apiserver understood it, whatever its encoding was.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CapturedAnswer<Json = Value> {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub http_status: Option<u16>,
    pub code: Option<i32>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
    /// The JSON Patch, or the converted objects.
    pub changes: Json,
}

impl<Json: DeserializeOwned + Default> CapturedAnswer<Json> {
    pub fn of(verdict: Verdict, redactor: &mut Redactor<'_>) -> Self {
        let changes = verdict
            .changes
            .and_then(|changes| redactor.changes(&changes, verdict.outcome))
            .and_then(|changes| serde_json::from_str(&changes).ok());
        // A replay quotes the placeholder where the first answer quoted a value that was withheld.
        let mut redacted = |text: &String| redactor.text(text).replace(WITHHELD, REDACTED);
        let response = verdict.response;
        Self {
            outcome: verdict.outcome,
            cause: verdict.cause,
            http_status: response.http_status,
            code: response.code,
            message: response.message.as_ref().map(&mut redacted),
            warnings: response.warnings.iter().map(redacted).collect(),
            changes: changes.unwrap_or_default(),
        }
    }
}

impl CapturedAnswer {
    /// Whether a closed `TextFilter` left markers in the place of its text.
    pub fn is_withheld(&self) -> bool {
        let mut texts = self.message.iter().chain(&self.warnings);
        texts.any(|text| is_marker(text)) || self.changes.to_string().contains(WITHHELD)
    }

    /// The answer as it would have been captured with this filter.
    pub fn filtered(mut self, filter: TextFilter<'_>) -> Self {
        if matches!(filter, TextFilter::Closed(_)) && !self.is_withheld() {
            for text in self.message.iter_mut().chain(&mut self.warnings) {
                *text = filter.prose(&*text);
            }
            if !self.changes.is_null() {
                self.changes = withheld_changes(&self.changes.to_string(), self.outcome);
            }
        }
        self
    }
}

/// The version that a file's first line states, if it is a capture.
pub fn version_of(text: &str) -> Option<u64> {
    serde_json::from_str::<Value>(text.lines().next()?).ok()?[HEADER_KEY].as_u64()
}
