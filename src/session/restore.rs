//! Undoing a session. The command, its janitors and `detach` may all do so at once.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde::de::IgnoredAny;
use tokio::time::sleep;

use super::created;
use super::propagation::EveryApiserver;
use super::revert_object::{LateWrite, revert};
use super::undo_record::{
    Change, ChangePhase, SelectorChange, SessionKind, SessionState, UndoRecord, by_object,
};
use crate::cluster::kinds::VALIDATING;
use crate::cluster::ports::SERVICE_NAME_LABEL;
use crate::cluster::{Cluster, HasMetadata, Polling};

/// How long the proxy stays for requests that had entered admission before their apiserver learnt
/// of the restore, and for kube-proxy to follow a restored selector.
const DRAIN_TIME: Duration = Duration::from_millis(1500);
/// The pause between two reads of something that is on its way out.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long the EndpointSlice controller is given to follow a restored selector.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a proxy pod is given to finish its calls in flight, which take at most 30 s.
const POD_EXIT_TIMEOUT: Duration = Duration::from_secs(40);

async fn undo_all(
    cluster: &Cluster,
    record: &UndoRecord,
    changes: &[Change],
    late_write: LateWrite,
) -> Result<()> {
    let each = by_object(changes)
        .map(|(target, changes)| revert(cluster, record, target, changes, late_write));
    join_all(each).await.into_iter().collect()
}

/// Deletes the objects at these paths, and returns those that were there to delete.
pub async fn delete_all<'a>(
    cluster: &Cluster,
    record: &UndoRecord,
    paths: &'a [String],
) -> Result<Vec<&'a str>> {
    let delete = async |path: &'a String| {
        Ok(created::delete(cluster, record, path)
            .await?
            .then_some(path.as_str()))
    };
    let results = join_all(paths.iter().map(delete)).await;
    results.into_iter().filter_map(Result::transpose).collect()
}

/// Takes back the changes that move calls, and leaves the cleaning up.
#[tracing::instrument(skip_all)]
pub async fn restore(
    cluster: &Cluster,
    record: &UndoRecord,
    mut late_write: LateWrite,
) -> Result<()> {
    let mut marked_as_ending = Ok(true);
    if record.state == SessionState::Restored {
        late_write = LateWrite::RuledOut;
    } else {
        marked_as_ending = record.set_state(cluster, SessionState::Ending).await;
    }
    // The record only coordinates, so failing to mark it must not hold up the undoing.
    let changes = record
        .undo
        .changes_in(&[ChangePhase::Switch, ChangePhase::Redial]);
    undo_all(cluster, record, &changes, late_write).await?;
    delete_all(cluster, record, &record.undo.copies).await?;
    // But unless it was marked, the command may yet make its change.
    if let Err(error) = marked_as_ending
        && error.code != Some(403)
    {
        return Err(error.into());
    }
    let _ = record.set_state(cluster, SessionState::Restored).await;
    Ok(())
}

/// Waits until the Service's endpoints name no proxy. The janitor pod may not list them, and so
/// does not wait.
async fn wait_until_pointing_back(cluster: &Cluster, record: &UndoRecord, change: &SelectorChange) {
    let selector = format!("{SERVICE_NAME_LABEL}={}", change.service);
    let is_settled = async || {
        let Ok(slices) = cluster
            .list::<EndpointSlice>(&change.namespace, &selector)
            .await
        else {
            return true;
        };
        let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        let mut pods = endpoints.filter_map(|endpoint| endpoint.target_ref.as_ref()?.name.as_ref());
        !pods.any(|pod| pod.starts_with(&record.undo.object_name()))
    };
    Polling::new(POLL_INTERVAL, CONTROLLER_TIMEOUT)
        .until(is_settled)
        .await;
}

/// Lets the calls drain, and removes all that was created.
#[tracing::instrument(skip_all)]
pub async fn clean_up(cluster: &Cluster, record: &UndoRecord, late_write: LateWrite) -> Result<()> {
    for change in &record.undo.changes {
        if let Change::Selector(change) = change {
            wait_until_pointing_back(cluster, record, change).await;
        }
    }
    if record.undo.kind == SessionKind::Attach {
        sleep(DRAIN_TIME).await;
    }
    let start = Instant::now();
    for pod in delete_all(cluster, record, &record.undo.proxies).await? {
        let time_left = POD_EXIT_TIMEOUT.saturating_sub(start.elapsed());
        let has_gone = async || cluster.read::<IgnoredAny>(pod).await.is_err();
        Polling::new(POLL_INTERVAL, time_left).until(has_gone).await;
    }
    undo_all(
        cluster,
        record,
        &record.undo.changes_in(&[ChangePhase::Preparation]),
        late_write,
    )
    .await?;
    delete_all(cluster, record, &record.undo.created).await?;
    if let Some(record) = record.fetch_again(cluster).await? {
        let path = VALIDATING.path("", record.name());
        created::delete_or_empty(cluster, &path, &record.metadata).await?;
    }
    Ok(())
}

/// Undoes the whole session, waits until every apiserver has that, and deletes its record last.
pub async fn restore_and_clean_up(
    cluster: &Cluster,
    record: &UndoRecord,
    late_write: LateWrite,
) -> Result<()> {
    restore(cluster, record, late_write).await?;
    if !record.undo.changes.is_empty() {
        let apiservers = EveryApiserver::new(cluster);
        match apiservers.wait_until_current(&record.undo).await {
            Ok(coverage) if coverage.is_complete() => {}
            Ok(coverage) => tracing::warn!("the restore is proven only on {coverage}"),
            Err(error) => tracing::warn!("{error}"),
        }
    }
    clean_up(cluster, record, late_write).await
}
