//! What a replay found. It is the command's JSON.

use serde::Serialize;

use crate::output::NotChecked;
use crate::record::summary::LatencyPercentiles;
use crate::record::{Cause, Outcome};
use crate::util::json::weight;
use crate::util::json_diff::ValueChange;
use crate::util::string_enum;

/// The most memory that the values of all listed changes may take.
const MAX_LISTED_MEMORY: usize = 32 << 20;
/// The most changed calls that are listed.
const MAX_LISTED_CALLS: usize = 10_000;

/// The result of replaying a capture.
#[derive(Default, Serialize)]
pub struct ReplayResult {
    pub calls: u64,
    pub changed: Vec<ChangedCall>,
    /// The number of changed calls that the list has no room for.
    pub changed_unlisted: usize,
    /// The number of captured calls that were for another webhook.
    pub skipped: usize,
    /// Why the replay ended before the last call.
    pub stopped: Option<String>,
    pub latency_before_ms: LatencyPercentiles,
    pub latency_ms: LatencyPercentiles,
    pub not_checked: Vec<NotChecked>,
    /// Whether it stopped because the target went away.
    #[serde(skip)]
    pub lost_target: bool,
    /// Whether values could not be compared, since the capture's key is not here.
    #[serde(skip)]
    pub lacks_key: bool,
    /// The memory that the values of the listed changes take.
    #[serde(skip)]
    pub(super) listed_memory: usize,
}

/// A call that was answered differently in the replay than in the capture.
#[derive(Default, Serialize)]
pub struct ChangedCall {
    /// The call's position in the capture, from 1.
    pub call: usize,
    pub uid: String,
    /// The object and the user, as in `Pod shop/web by admin`.
    pub object: String,
    pub what: Vec<AnswerPart>,
    pub before: AnswerSummary,
    pub after: AnswerSummary,
    /// Where the patched or converted objects differ.
    pub paths: Vec<String>,
    /// From the object that the first answer leaves to the one that the second does.
    pub changes: Vec<ObjectChange>,
    pub changes_unlisted: usize,
    pub latency_change_ms: f64,
    pub redaction_may_be_the_reason: bool,
}

string_enum! {
    /// A part of an answer that a replay compares.
    AnswerPart {
        Verdict = "verdict",
        Message = "message",
        Object = "object",
    }
}

/// What the user of the cluster sees of an answer.
#[derive(Default, Serialize)]
pub struct AnswerSummary {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub message: Option<String>,
    pub warnings: Vec<String>,
}

/// One difference between the objects that two answers leave.
#[derive(Serialize)]
pub struct ObjectChange {
    #[serde(flatten)]
    pub change: ValueChange,
    /// The name that goes with an `env` value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variable: Option<String>,
}

impl ReplayResult {
    /// Lists as much of the call as there is room for, and counts the rest.
    pub(super) fn add_changed(&mut self, mut changed: ChangedCall) {
        if self.changed.len() == MAX_LISTED_CALLS {
            self.changed_unlisted += 1;
            return;
        }
        for listed in std::mem::take(&mut changed.changes) {
            let memory = weight(&listed.change.before) + weight(&listed.change.after);
            if self.listed_memory + memory <= MAX_LISTED_MEMORY {
                self.listed_memory += memory;
                changed.changes.push(listed);
            } else {
                changed.changes_unlisted += 1;
            }
        }
        self.changed.push(changed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changed_calls_past_ten_thousand_are_counted_and_not_listed() {
        let mut result = ReplayResult::default();
        for call in 1..=10_003 {
            result.add_changed(ChangedCall {
                call,
                ..ChangedCall::default()
            });
        }
        assert_eq!((result.changed.len(), result.changed_unlisted), (10_000, 3));
    }
}
