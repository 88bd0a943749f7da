//! Captures: redacted requests with their answers, a line of JSON each, under a line that gives
//! the format's version.

mod echoes;
mod marks;
mod reader;
mod redact;
mod rules;
mod writer;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::admission::{Scanner, Verdict, withheld_changes};
use crate::record::gate::WITHHELD_START;
use crate::record::{Cause, Gate, Outcome, Record, WebhookType};
pub use echoes::Echoes;
pub use marks::{Mark, PLACEHOLDER, has_placeholder, may_stand_for};
pub use reader::{Bookmark, Reader};
pub use redact::Redactor;
pub use rules::{EnvValues, FieldPath, is_env_value};
pub use writer::{Capture, Options};

const VERSION: u64 = 2;
const HEADER_KEY: &str = "webhook_tap_capture";

/// The proxy writes its JSON as text, since it has no memory to spare for a tree.
#[derive(Serialize, Deserialize)]
#[serde(bound(deserialize = "Json: Deserialize<'de> + Default"))]
pub struct Call<Json = Value> {
    pub time: jiff::Timestamp,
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
    pub answer: Answer<Json>,
}

/// An answer as the apiserver understood it, whatever its encoding was.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Answer<Json = Value> {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub http_status: Option<u16>,
    pub code: Option<i32>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
    /// The JSON Patch, or the converted objects.
    pub changes: Json,
}

impl<Json: DeserializeOwned + Default> Answer<Json> {
    pub fn of(verdict: Verdict, redactor: &mut Redactor<'_>) -> Self {
        let changes = verdict
            .changes
            .and_then(|changes| redactor.changes(&changes, verdict.outcome))
            .and_then(|changes| serde_json::from_str(&changes).ok());
        let mut cleaned = |text: &String| {
            let text = redactor.without_echoes(text);
            text.replace("[redacted]", PLACEHOLDER)
        };
        let response = verdict.response;
        Self {
            outcome: verdict.outcome,
            cause: verdict.cause,
            http_status: response.http_status,
            code: response.code,
            message: response.message.as_ref().map(&mut cleaned),
            warnings: response.warnings.iter().map(cleaned).collect(),
            changes: changes.unwrap_or_default(),
        }
    }
}

impl Answer {
    /// Whether a closed gate left marks in the place of its text.
    pub fn is_withheld(&self) -> bool {
        let mut texts = self.message.iter().chain(&self.warnings);
        texts.any(|text| text.starts_with(WITHHELD_START))
            || self.changes.to_string().contains(WITHHELD_START)
    }

    /// As it would have been captured behind this gate.
    pub fn behind(mut self, gate: Gate<'_>) -> Self {
        if matches!(gate, Gate::Closed(_)) && !self.is_withheld() {
            for text in self.message.iter_mut().chain(&mut self.warnings) {
                *text = gate.prose(&*text);
            }
            if !self.changes.is_null() {
                self.changes = withheld_changes(&self.changes.to_string(), self.outcome);
            }
        }
        self
    }
}

impl Call<Box<RawValue>> {
    fn of(
        record: Record,
        body: &[u8],
        changes: Option<String>,
        named: &[FieldPath],
        options: &Options,
    ) -> Option<Self> {
        let mut redactor =
            Redactor::new(named, &Scanner::read(body)).with_env(options.env_values());
        let request = RawValue::from_string(redactor.review(body)?).ok()?;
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
            env_values: options.env_values(),
            redact: options.redact.clone(),
            request,
            answer,
        })
    }
}

/// The version that a file's first line states, if it is a capture.
pub fn version_of(text: &str) -> Option<u64> {
    serde_json::from_str::<Value>(text.lines().next()?).ok()?[HEADER_KEY].as_u64()
}
