//! The way back. The command, its janitors and `detach` may all take it at once.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::k8s::kinds::VALIDATING;

use crate::k8s::undo_record::{Change, Entry, Kind, Place, STATE, State, Step, Undo, by_object};
use crate::k8s::{ApiError, Cluster, MANAGER, Object};
use crate::util::json::Fields;

const CONFLICT_RETRIES: usize = 30;
/// For every apiserver, and kube-proxy, to see the change.
const PROPAGATION: Duration = Duration::from_millis(1500);
/// A proxy finishes its calls in flight, which take at most 30 s.
const PODS_GONE: Duration = Duration::from_secs(40);

/// Reads, edits and writes an object, again if someone else wrote in between.
/// Returns it as it then is, or null if it does not exist.
pub async fn edit(
    cluster: &Cluster,
    place: Place<'_>,
    mut edit: impl FnMut(&mut Value) -> Result<()>,
) -> Result<Value> {
    let Place {
        kind,
        namespace,
        name,
        field,
    } = place;
    for attempt in 0.. {
        let found = cluster.get_json(kind, namespace, name).await?;
        let mut edited = found.clone();
        edit(&mut edited)?;
        if edited == found {
            return Ok(found);
        }
        match cluster.write_field(kind, &edited, field).await {
            Err(ApiError {
                code: Some(409), ..
            }) if attempt < CONFLICT_RETRIES => {
                sleep(Duration::from_millis(fastrand::u64(..50))).await
            }
            written => return written.with_context(|| format!("cannot change {place}")),
        }
    }
    Ok(Value::Null)
}

async fn undo_changes(cluster: &Cluster, changes: &[Change]) -> Result<()> {
    let undo_in_one = async |changes: &[Change]| {
        let mut object = edit(cluster, changes[0].place(), |object| {
            changes.iter().for_each(|change| change.undo(object));
            Ok(())
        })
        .await?;
        // Fields left under our name would make their owner's next server-side apply conflict.
        let managers = object.list("/metadata/managedFields");
        let others: Vec<Value> = managers
            .iter()
            .filter(|entry| entry["manager"] != MANAGER)
            .cloned()
            .collect();
        if others.len() < managers.len() {
            object["metadata"]["managedFields"] = if others.is_empty() {
                json!([{}])
            } else {
                others.into()
            };
            let _ = cluster
                .write_field(changes[0].place().kind, &object, "/metadata/managedFields")
                .await;
        }
        anyhow::Ok(())
    };
    join_all(by_object(changes).map(undo_in_one))
        .await
        .into_iter()
        .collect()
}

fn moving_calls(undo: &Undo) -> Vec<Change> {
    [undo.changes_of(Step::Switch), undo.changes_of(Step::Redial)].concat()
}

/// Takes the changes back, and leaves the cleaning up.
#[tracing::instrument(skip_all)]
pub async fn restore(cluster: &Cluster, entry: &Entry) -> Result<()> {
    if entry.state == State::Restored {
        return Ok(());
    }
    // The record only coordinates. Failing to write it must not stand in the way.
    let _ = entry.annotate(cluster, json!({STATE: State::Ending})).await;
    undo_changes(cluster, &moving_calls(&entry.undo)).await?;
    for copy in &entry.undo.copies {
        cluster.delete(copy).await?;
    }
    let _ = entry
        .annotate(cluster, json!({STATE: State::Restored}))
        .await;
    Ok(())
}

/// Lets the calls drain, and removes all that was created. Returns what could not be removed.
#[tracing::instrument(skip_all)]
pub async fn clean_up(cluster: &Cluster, entry: &Entry) -> Result<Vec<String>> {
    let undo = &entry.undo;
    if undo.kind == Kind::Attach {
        sleep(PROPAGATION).await;
        // Again, for a write that was still on its way when its sender was stopped.
        undo_changes(cluster, &moving_calls(undo)).await?;
    }
    let delete = async |path: &String| {
        cluster
            .delete(path)
            .await
            .err()
            .map(|error| format!("{path}: {error}"))
    };
    let mut left: Vec<String> = join_all(undo.proxies.iter().map(delete))
        .await
        .into_iter()
        .flatten()
        .collect();
    let start = Instant::now();
    for path in undo.proxies.iter().filter(|_| left.is_empty()) {
        while start.elapsed() < PODS_GONE && cluster.read::<Value>(path).await.is_ok() {
            sleep(Duration::from_millis(250)).await;
        }
    }
    undo_changes(cluster, &undo.changes_of(Step::Preparation)).await?;
    left.extend(
        join_all(undo.created.iter().map(delete))
            .await
            .into_iter()
            .flatten(),
    );
    if Entry::fetch(cluster, entry.name(), &undo.session)
        .await?
        .is_some()
    {
        cluster.delete(&VALIDATING.path("", entry.name())).await?;
    }
    Ok(left)
}

pub async fn finish(cluster: &Cluster, entry: &Entry) -> Result<()> {
    restore(cluster, entry).await?;
    report_leftovers(clean_up(cluster, entry).await?);
    Ok(())
}

pub fn report_leftovers(left: Vec<String>) {
    for what in left {
        tracing::warn!("left to the garbage collector: {what}");
    }
}
