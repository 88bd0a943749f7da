//! Taking a session's changes out of one object, for good.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::undo_record;
use super::undo_record::{Change, Entry, Place};
use crate::cluster::{ApiError, Cluster, MANAGER, Object};
use crate::util::json::Fields;

const ROUNDS: usize = 30;
const FENCE: &str = "webhook-tap/fence";

/// Whether a write of the command's may still be on its way.
///
/// Each of its writes names the version of the object that it read before it last saw the session
/// alive. So once the session is marked as ending, any new version of the object shuts it out.
#[derive(Clone, Copy, PartialEq)]
pub enum LateWrite {
    Possible,
    RuledOut,
}

/// Ends once the object has been read back without them. `changes` are all to one object.
pub async fn revert(
    cluster: &Cluster,
    entry: &Entry,
    changes: &[Change],
    late_write: LateWrite,
) -> Result<()> {
    let place = changes[0].place();
    let mut needs_fence = late_write == LateWrite::Possible;
    for _ in 0..ROUNDS {
        let found = cluster
            .get_json(place.kind, place.namespace, place.name)
            .await?;
        let mut undone = without(changes.iter(), &found);
        // Asked after the object was read, so that the write fails if a later session begins now.
        if undone != found && is_superseded(cluster, entry).await? {
            undone = without(
                changes.iter().filter(|change| change.names_its_session()),
                &found,
            );
        }
        let is_needed = undone != found;
        let result = if is_needed {
            cluster.write_field(place.kind, &undone, place.field).await
        } else if needs_fence && !found.is_null() {
            set_fence(cluster, place, &found, fastrand::u32(..).to_string().into()).await
        } else if found.at("/metadata/annotations")[FENCE].is_string() {
            set_fence(cluster, place, &found, Value::Null).await
        } else if let Some(tidied) = without_our_manager(&found) {
            cluster
                .write_field(place.kind, &tidied, "/metadata/managedFields")
                .await
        } else {
            return Ok(());
        };
        needs_fence = false;
        match result {
            Ok(_) => {}
            Err(error) if error.code == Some(409) => {
                sleep(Duration::from_millis(fastrand::u64(..50))).await
            }
            // Nothing of the change is there, and what refuses this write would refuse a late one.
            Err(error) if !is_needed && is_refusal(&error) => return Ok(()),
            Err(error) => return Err(error).with_context(|| format!("cannot change {place}")),
        }
    }
    bail!("another writer keeps changing {place}")
}

fn without<'a>(changes: impl Iterator<Item = &'a Change>, object: &Value) -> Value {
    let mut undone = object.clone();
    changes.for_each(|change| change.undo(&mut undone));
    undone
}

fn is_refusal(error: &ApiError) -> bool {
    matches!(error.code, Some(400 | 403 | 404 | 422))
        || error.message.contains("failed calling webhook")
}

/// Whether this session has been ended, and another has begun on one of its webhooks.
async fn is_superseded(cluster: &Cluster, entry: &Entry) -> Result<bool> {
    let ours = &entry.undo;
    if Entry::fetch(cluster, entry.name(), &ours.session)
        .await?
        .is_some()
    {
        return Ok(false);
    }
    let others = match undo_record::entries(cluster).await {
        // The janitor's pod may not list them, and does not outlast its record for long.
        Err(error) if error.downcast_ref().is_some_and(is_refusal) => Vec::new(),
        listed => listed?,
    };
    let mut same_kind = others
        .iter()
        .flatten()
        .filter(|other| other.undo.kind == ours.kind);
    Ok(same_kind.any(|other| {
        other
            .undo
            .webhooks
            .iter()
            .any(|webhook| ours.webhooks.contains(webhook))
    }))
}

async fn set_fence(
    cluster: &Cluster,
    place: Place<'_>,
    found: &Value,
    value: Value,
) -> Result<Value, ApiError> {
    let version = found.at("/metadata/resourceVersion");
    let patch = json!({"metadata": {"resourceVersion": version, "annotations": {FENCE: value}}});
    cluster
        .patch(place.kind, place.namespace, place.name, &patch)
        .await
}

/// Fields left under our name would make their owner's next server-side apply conflict.
fn without_our_manager(object: &Value) -> Option<Value> {
    let managers = object.list("/metadata/managedFields");
    let mut others = managers.to_vec();
    others.retain(|entry| entry["manager"] != MANAGER);
    (others.len() < managers.len()).then(|| {
        let mut tidied = object.clone();
        // An empty list would be taken for no change.
        tidied["metadata"]["managedFields"] = if others.is_empty() {
            json!([{}])
        } else {
            others.into()
        };
        tidied
    })
}
