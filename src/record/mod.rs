//! The call record. The log line, spans and metrics are all derived from it.

mod cause;
mod enums;
mod filter;
pub mod finding_code;
mod known_words;
pub mod summary;
pub mod text_filter;
mod trace;
mod version;
mod webhook;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

pub use cause::Cause;
pub use enums::{Effect, FailurePolicy, Note, Outcome, Phase, RecordSource, WebhookType};
pub use filter::RecordFilter;
pub use text_filter::{Detail, TextPolicy};
pub use trace::{TraceContext, UpstreamAddress};
pub use version::KubeVersion;
pub use webhook::WebhookFlag;

/// The version of the record's JSON. Fields may be added without changing it.
pub const SCHEMA: u32 = 1;

/// The name of the object in the dry runs with which `attach` and `check` try a webhook.
pub const PROBE_NAME: &str = "webhook-tap-probe";
/// How the names of `trace`'s temporary objects start. No name that anyone uses sorts before it.
pub const TRACE_PREFIX: &str = "0--webhook-tap-";

/// The most bytes that are recorded of a name or path that others choose.
pub const MAX_NAME: usize = 512;
/// The most bytes that are recorded of a webhook's message or warning.
pub const MAX_MESSAGE: usize = 1024;

/// All that is kept of one call. `docs/reference` describes its JSON field by field.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub schema: u32,
    #[serde(serialize_with = "to_the_millisecond")]
    pub time: Timestamp,
    pub trace_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<RecordSource>,
    pub webhook: Option<String>,
    pub configuration: Option<String>,
    #[serde(rename = "type")]
    pub webhook_type: Option<WebhookType>,
    pub method: Option<String>,
    pub path: Option<String>,
    pub pod: Option<String>,
    pub outcome: Outcome,
    pub effect: Effect,
    pub cause: Option<Cause>,
    /// The evidence for the cause, and any remarks.
    pub detail: Option<String>,
    /// Where a call that got no whole answer stopped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<Phase>,
    pub notes: Vec<Note>,
    /// How many failed handshakes this record sums up, when it stands for more than itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<u64>,
    pub request: RequestSummary,
    pub response: ResponseSummary,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub late_answer: Option<LateAnswer>,
    /// What happened to the pod at that moment. Only `tail` knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_event: Option<String>,
    pub timing: Timing,
    pub connection: ConnectionSummary,
    #[serde(skip)]
    pub trace: TraceContext,
}

/// What a record keeps of a review's request: who asked for what. Nothing of the object is here but
/// its identity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestSummary {
    pub uid: Option<String>,
    pub operation: Option<String>,
    pub group: Option<String>,
    pub version: Option<String>,
    pub kind: Option<String>,
    pub resource: Option<String>,
    pub subresource: Option<String>,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub user: Option<String>,
    pub dry_run: Option<bool>,
    /// How many objects a conversion carries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub objects: Option<usize>,
    pub bytes: u64,
}

/// What a record keeps of the webhook's answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ResponseSummary {
    pub http_status: Option<u16>,
    pub code: Option<i32>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
    pub patch: Vec<PatchStep>,
    pub bytes: u64,
}

/// One operation of a JSON Patch, without its value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PatchStep {
    pub op: String,
    pub path: String,
}

/// What the webhook said after the caller had given up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LateAnswer {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub late_ms: f64,
}

/// How long a call and each of its phases took, and the timeout that it had.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timing {
    pub total_ms: f64,
    pub budget_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connect_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub send_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receive_ms: Option<f64>,
}

/// What a record keeps of the connections from the caller and to the webhook.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ConnectionSummary {
    pub caller: Option<std::net::SocketAddr>,
    /// The caller's HTTP and TLS versions, such as `1.1` and `1.3`.
    pub http: Option<std::borrow::Cow<'static, str>>,
    pub tls: Option<std::borrow::Cow<'static, str>>,
    pub upstream: Option<String>,
    pub reused: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_ms: Option<f64>,
    /// Calls in the proxy when this one ended, itself included.
    pub in_flight: Option<usize>,
}

/// Why a call failed: a cause with its evidence.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{cause}: {detail}")]
pub struct Failure {
    pub cause: Cause,
    /// The evidence, with no text of the webhook's answer.
    pub detail: String,
    /// The detail with that text, where it quotes any.
    quotes: Option<Detail>,
    /// Set for a TLS failure that the apiserver may not have.
    pub tls_limit: Option<TlsLimit>,
}

/// Why the apiserver may complete a TLS handshake that failed for us.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TlsLimit {
    /// rustls or our verifier lacks something that Go has.
    Ours,
    /// Apiservers before this version accept it.
    RefusedFrom(KubeVersion),
    /// The webhook refused our ClientHello, and the apiserver's offers more.
    NothingShared,
}

impl Cause {
    /// A failure with this cause. `detail` must hold no text of the webhook's answer.
    pub fn because(self, detail: impl Into<String>) -> Failure {
        Failure {
            cause: self,
            detail: detail.into(),
            quotes: None,
            tls_limit: None,
        }
    }
}

impl Record {
    pub fn new(time: Timestamp, trace: TraceContext) -> Self {
        Self {
            schema: SCHEMA,
            time,
            trace_id: trace.id_hex(),
            trace,
            ..Self::default()
        }
    }

    pub fn fail(&mut self, failure: Failure) {
        self.outcome = Outcome::Failed;
        self.cause = Some(failure.cause);
        self.detail = Some(failure.detail);
    }

    /// Adds a sentence to the detail.
    pub fn remark(&mut self, remark: &str) {
        self.detail = Some(match self.detail.take() {
            Some(detail) => format!("{detail}; {remark}"),
            None => remark.to_owned(),
        });
    }

    /// Whether this is one of the dry runs with which `attach` and `check` try a webhook.
    pub fn is_own_probe(&self) -> bool {
        self.request.name.as_deref() == Some(PROBE_NAME) && self.request.dry_run == Some(true)
    }

    /// Whether the call's time says anything about the webhook. That of a failed handshake does
    /// not, and an audit log has none.
    pub fn has_latency(&self) -> bool {
        self.phase != Some(Phase::Accept) && self.source.is_none()
    }

    /// The share of its timeout that the call used.
    pub fn budget_used(&self) -> Option<f64> {
        let budget = self.timing.budget_ms.filter(|ms| *ms > 0)?;
        Some(self.timing.total_ms / budget as f64)
    }

    /// Appends the record as a line of JSON that is also safe to print.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        let start = out.len();
        // Writing plain structs to memory cannot fail.
        let _ = serde_json::to_writer(&mut *out, self);
        // A fold is vectorised, which `any` is not.
        let bytes = out[start..].iter();
        let may_be_unprintable = bytes.fold(false, |found, byte| found | (*byte >= 0x7f));
        if may_be_unprintable {
            let json = out.split_off(start);
            out.extend(
                crate::util::text::printable_json(&String::from_utf8_lossy(&json)).as_bytes(),
            );
        }
        out.push(b'\n');
    }
}

impl Timing {
    /// The phases that took place, in order.
    pub fn phases(&self) -> impl Iterator<Item = (Phase, f64)> {
        [
            (Phase::Dns, self.dns_ms),
            (Phase::Connect, self.connect_ms),
            (Phase::Tls, self.tls_ms),
            (Phase::Send, self.send_ms),
            (Phase::Wait, self.wait_ms),
            (Phase::Receive, self.receive_ms),
        ]
        .into_iter()
        .filter_map(|(phase, ms)| Some((phase, ms?)))
    }
}

impl Effect {
    /// What the apiserver does with a call. `policy` is `None` where it was not given, or differs
    /// between the webhooks on a path.
    pub fn of(outcome: Outcome, cause: Option<Cause>, policy: Option<FailurePolicy>) -> Self {
        match (outcome, cause, policy) {
            (Outcome::Allowed | Outcome::Patched | Outcome::Converted, ..) => Self::Admitted,
            (Outcome::Forwarded, ..) => Self::Unknown,
            (Outcome::Denied, ..)
            | (_, Some(Cause::PatchDoesNotApply), _)
            | (.., Some(FailurePolicy::Fail)) => Self::Rejected,
            // The apiserver drops a request whose client has left, but fails open if only
            // the path to the proxy broke. Both look the same from here.
            (_, Some(Cause::CallerCancelled), _) | (.., None) => Self::Unknown,
            (.., Some(FailurePolicy::Ignore)) => Self::FailedOpen,
        }
    }
}

fn to_the_millisecond<S: Serializer>(time: &Timestamp, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{time:.3}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_of_schema_1_opens_whole() {
        let log = include_str!("../../tests/samples/formats/records-v1.jsonl");
        assert!(log.lines().count() >= 6);
        for line in log.lines() {
            let record: Record = serde_json::from_str(line).unwrap();
            let mut written = Vec::new();
            record.write_json(&mut written);
            assert_eq!(String::from_utf8(written).unwrap().trim_end(), line);
        }
    }
}
