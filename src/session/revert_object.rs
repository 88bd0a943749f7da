//! Taking a session's changes out of one object, for good.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::undo_record;
use super::undo_record::{Change, ObjectField, UndoRecord};
use crate::cluster::{ApiError, Cluster, MANAGER};
use crate::explain::Refusal;
use crate::util::json::Fields;

/// How often an object is written before we give up on another writer who keeps changing it.
const MAX_WRITES: usize = 30;
/// An annotation that is set and removed again only to give an object a new resourceVersion.
const BUMP_ANNOTATION: &str = "webhook-tap/fence";

/// Whether a write of the command's may still be on its way.
///
/// Each of its writes names the resourceVersion that it read before it last saw the session alive.
/// So once the session is marked as ending, any new version of the object makes that write conflict.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LateWrite {
    Possible,
    RuledOut,
}

/// Takes `changes` out of `target`, and ends once the object has been read back without them,
/// without our annotation and without our field manager.
pub async fn revert(
    cluster: &Cluster,
    record: &UndoRecord,
    target: ObjectField<'_>,
    changes: &[Change],
    late_write: LateWrite,
) -> Result<()> {
    let mut needs_new_version = late_write == LateWrite::Possible;
    for _ in 0..MAX_WRITES {
        let found = target.get_object(cluster).await?;
        let mut undone = without(changes.iter(), &found);
        // Asked after the object was read, so that the write fails if a later session begins now.
        if undone != found && is_superseded(cluster, record).await? {
            undone = without(
                changes.iter().filter(|change| change.names_its_session()),
                &found,
            );
        }
        let is_needed = undone != found;
        let result = if is_needed {
            cluster
                .write_field(target.kind, &undone, target.field)
                .await
        } else if needs_new_version && !found.is_null() {
            set_bump_annotation(
                cluster,
                target,
                &found,
                fastrand::u32(..).to_string().into(),
            )
            .await
        } else if found.at("/metadata/annotations")[BUMP_ANNOTATION].is_string() {
            set_bump_annotation(cluster, target, &found, Value::Null).await
        } else if let Some(tidied) = without_our_manager(&found) {
            cluster
                .write_field(target.kind, &tidied, "/metadata/managedFields")
                .await
        } else {
            return Ok(());
        };
        needs_new_version = false;
        match result {
            Ok(_) => {}
            Err(error) if error.code == Some(409) => {
                sleep(Duration::from_millis(fastrand::u64(..50))).await
            }
            // Nothing of the change is there, and what refuses this write would refuse a late one.
            Err(error) if !is_needed && is_rejected(&error) => return Ok(()),
            Err(error) => return Err(error).with_context(|| format!("cannot change {target}")),
        }
    }
    bail!("another writer keeps changing {target}")
}

fn without<'a>(changes: impl Iterator<Item = &'a Change>, object: &Value) -> Value {
    let mut undone = object.clone();
    changes.for_each(|change| change.undo(&mut undone));
    undone
}

/// Whether the apiserver or its admission chain rejected the request, so that a retry would not
/// help.
fn is_rejected(error: &ApiError) -> bool {
    matches!(error.code, Some(400 | 403 | 404 | 422))
        || matches!(error.refusal(), Refusal::CallFailed { .. })
}

/// Whether this session has been ended, and another has begun on one of its webhooks.
async fn is_superseded(cluster: &Cluster, record: &UndoRecord) -> Result<bool> {
    let ours = &record.undo;
    if record.fetch_again(cluster).await?.is_some() {
        return Ok(false);
    }
    let records = match undo_record::list(cluster).await {
        // The janitor pod may not list them, and does not outlast its record for long.
        Err(error) if is_rejected(&error) => Vec::new(),
        listed => listed?,
    };
    let mut plans = records.iter().flatten().map(|other| &other.undo);
    Ok(plans.any(|other| {
        other.kind == ours.kind && other.webhooks.iter().any(|id| ours.webhooks.contains(id))
    }))
}

/// Sets the annotation, or removes it if `value` is null, unless the object has changed since.
async fn set_bump_annotation(
    cluster: &Cluster,
    target: ObjectField<'_>,
    found: &Value,
    value: Value,
) -> Result<Value, ApiError> {
    let version = found.at("/metadata/resourceVersion");
    let patch =
        json!({"metadata": {"resourceVersion": version, "annotations": {BUMP_ANNOTATION: value}}});
    cluster
        .patch(target.kind, target.namespace, target.name, &patch)
        .await
}

/// The object without our entries in `managedFields`, if it has any. Fields left under our name
/// would make their owner's next server-side apply conflict.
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
