//! Finding the values that a webhook makes anew for each call, such as a time or a random name.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;

use super::capture_index::CaptureIndex;
use super::result::{AnswerPart, ReplayResult};
use super::tally::NewAnswer;
use crate::admission::patched_object;
use crate::util::json::Fields;
use crate::util::json_diff::scalars;
use crate::util::json_pointer::JsonPointer;

/// How many changed calls are sent twice more.
const MAX_SAMPLES: usize = 20;
/// The time between the two, in which a clock that counts seconds moves on.
const PAUSE: Duration = Duration::from_millis(1100);

/// The values that differ between two new answers to the same call, among the calls whose object changed.
/// `send` takes an index of the capture.
pub async fn values(
    result: &ReplayResult,
    capture: &CaptureIndex,
    send: impl AsyncFn(usize) -> Result<NewAnswer>,
) -> Result<BTreeSet<JsonPointer>> {
    let mut seen = HashSet::new();
    let changed = result
        .changed
        .iter()
        .filter(|call| call.what.contains(&AnswerPart::Object));
    let samples: Vec<_> = changed
        .filter(|call| seen.insert(&call.paths))
        .take(MAX_SAMPLES)
        .collect();
    let object_of = async |index: usize| -> Result<Option<Value>> {
        let call = capture.call(index)?;
        let Ok(answer) = send(index).await else {
            return Ok(None);
        };
        // The uid is new in each call, and is put back before answers are compared.
        let patch = answer
            .verdict
            .changes
            .unwrap_or_default()
            .replace(&answer.uid, "");
        let patch = serde_json::from_str(&patch).ok();
        Ok(patch.and_then(|patch| patched_object(call.request.at("/request/object"), &patch)))
    };
    let mut firsts = Vec::new();
    for call in &samples {
        firsts.extend(
            object_of(call.call - 1)
                .await?
                .map(|object| (call.call - 1, object)),
        );
    }
    let mut varying = BTreeSet::new();
    if !firsts.is_empty() {
        tokio::time::sleep(PAUSE).await;
    }
    for (index, first) in firsts {
        let second = object_of(index).await?.unwrap_or_default();
        let again = scalars(&second);
        let differs = |(pointer, value): &(JsonPointer, &Value)| {
            again.get(pointer).is_some_and(|other| other != value)
        };
        varying.extend(
            scalars(&first)
                .into_iter()
                .filter(differs)
                .map(|(pointer, _)| pointer),
        );
    }
    Ok(varying)
}
