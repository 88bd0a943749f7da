//! Captures: redacted requests with their answers, a line of JSON each, under a line that gives
//! the format's version.

mod checksum;
mod file;
mod key_file;
mod placeholder;
mod reader;
mod redactor;
mod version1;
mod writer;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::admission::{ReviewSummary, Verdict, withheld_changes};
use crate::record::{Cause, Outcome, WebhookType};
use crate::redact::{FieldRule, TextFilter, WITHHELD, is_marker};
use crate::util::json_pointer::PointerPattern;
pub use checksum::{CaptureKey, Checksummer};
pub use key_file::KEY_VARIABLE;
pub use placeholder::{Placeholder, REDACTED, has_placeholder, may_stand_for};
pub use reader::{Bookmark, CaptureReader};
pub use redactor::{EnvValues, Redactor};
pub use writer::{CaptureOptions, CaptureWriter};

/// The version of the format that is written.
const VERSION: u64 = 3;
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
    /// The `--keep` paths.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keep: Vec<String>,
    /// Whether only listed strings were kept, as they are from version 3.
    #[serde(default)]
    pub free_text_redacted: bool,
    /// The id of the key that its checksums were made with.
    #[serde(default)]
    pub key_id: Option<String>,
    pub request: Json,
    pub answer: CapturedAnswer<Json>,
}

/// What the user added to the default rule and took from it.
#[derive(Default)]
pub struct RuleChanges {
    also_secret: Vec<PointerPattern>,
    also_shown: Vec<PointerPattern>,
    shows_env: bool,
    /// True for a call that was captured before version 3.
    shows_free_text: bool,
}

impl RuleChanges {
    pub fn rule_for(&self, review: &ReviewSummary) -> FieldRule<'_> {
        FieldRule {
            also_secret: &self.also_secret,
            also_shown: &self.also_shown,
            shows_env: self.shows_env,
            withholds_free_text: !self.shows_free_text,
            ..review.field_rule()
        }
    }
}

impl CapturedCall {
    /// How the rule that it was redacted by differs from the default.
    pub fn rule_changes(&self) -> RuleChanges {
        let parsed = |paths: &[String]| paths.iter().flat_map(|path| path.parse()).collect();
        RuleChanges {
            also_secret: parsed(&self.redact),
            also_shown: parsed(&self.keep),
            shows_env: self.env_values == EnvValues::Kept,
            shows_free_text: !self.free_text_redacted,
        }
    }

    /// Whether the user kept values in it that the default rule takes out.
    pub fn keeps_more(&self) -> bool {
        self.free_text_redacted && (self.env_values == EnvValues::Kept || !self.keep.is_empty())
    }

    /// How its checksums were made, with one of these keys. Version 1 has none.
    pub fn checksummer(&self, keys: &[CaptureKey]) -> Option<Checksummer> {
        if !self.free_text_redacted {
            return (self.env_values == EnvValues::Checksums).then_some(Checksummer::Version2);
        }
        let key = keys.iter().find(|key| Some(key.id()) == self.key_id);
        Some(key.map_or(Checksummer::KeyMissing, |key| {
            Checksummer::Keyed(key.clone(), self.time)
        }))
    }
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
        let redacted = |text: &String| redactor.text(text).replace(WITHHELD, REDACTED);
        let response = verdict.response;
        Self {
            outcome: verdict.outcome,
            cause: verdict.cause,
            http_status: response.http_status,
            code: response.code,
            message: response.message.as_ref().map(redacted),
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

    pub fn has_redacted_text(&self) -> bool {
        let mut texts = self.message.iter().chain(&self.warnings);
        texts.any(|text| text.contains(REDACTED))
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
