//! The way back. The command, its janitors and `detach` may all take it at once.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde::de::IgnoredAny;
use tokio::time::{sleep, timeout};

use super::created;
use super::revert_object::{LateWrite, revert};
use super::undo_record::{Change, Entry, Kind, Repoint, State, Step, by_object};
use crate::cluster::kinds::VALIDATING;
use crate::cluster::ports::SERVICE_NAME_LABEL;
use crate::cluster::{Cluster, Object};

/// For every apiserver, and kube-proxy, to see the change.
const PROPAGATION: Duration = Duration::from_millis(1500);
const POLL: Duration = Duration::from_millis(250);
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(30);
/// A proxy finishes its calls in flight, which take at most 30 s.
const PODS_GONE: Duration = Duration::from_secs(40);

async fn undo_all(
    cluster: &Cluster,
    entry: &Entry,
    changes: &[Change],
    late_write: LateWrite,
) -> Result<()> {
    let each = by_object(changes).map(|changes| revert(cluster, entry, changes, late_write));
    join_all(each).await.into_iter().collect()
}

/// Returns those that were there to delete.
pub async fn delete_all<'a>(
    cluster: &Cluster,
    entry: &Entry,
    paths: &'a [String],
) -> Result<Vec<&'a str>> {
    let delete = async |path: &'a String| {
        Ok(created::delete(cluster, entry, path)
            .await?
            .then_some(path.as_str()))
    };
    let results = join_all(paths.iter().map(delete)).await;
    results.into_iter().filter_map(Result::transpose).collect()
}

/// Takes back the changes that move calls, and leaves the cleaning up.
#[tracing::instrument(skip_all)]
pub async fn restore(cluster: &Cluster, entry: &Entry, late_write: LateWrite) -> Result<()> {
    let (marked, late_write) = match entry.state {
        State::Restored => (Ok(true), LateWrite::RuledOut),
        _ => (entry.set_state(cluster, State::Ending).await, late_write),
    };
    // The record only coordinates, so failing to mark it must not hold up the undoing.
    let changes = [Step::Switch, Step::Redial].map(|step| entry.undo.changes_of(step));
    undo_all(cluster, entry, &changes.concat(), late_write).await?;
    delete_all(cluster, entry, &entry.undo.copies).await?;
    // But unless it was marked, the command may yet make its change.
    match marked {
        Err(error) if error.code != Some(403) => return Err(error.into()),
        _ => drop(entry.set_state(cluster, State::Restored).await),
    }
    Ok(())
}

/// Until the Service's endpoints name no proxy. The janitor's pod may not look, and does not wait.
async fn until_pointing_back(cluster: &Cluster, entry: &Entry, repoint: &Repoint) -> Result<()> {
    let selector = format!("{SERVICE_NAME_LABEL}={}", repoint.service);
    loop {
        let slices: Vec<EndpointSlice> = cluster.list(&repoint.namespace, &selector).await?;
        let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        let mut pods = endpoints.filter_map(|endpoint| endpoint.target_ref.as_ref()?.name.as_ref());
        if !pods.any(|pod| pod.starts_with(&entry.undo.object_name())) {
            return Ok(());
        }
        sleep(POLL).await;
    }
}

/// Lets the calls drain, and removes all that was created.
#[tracing::instrument(skip_all)]
pub async fn clean_up(cluster: &Cluster, entry: &Entry, late_write: LateWrite) -> Result<()> {
    for change in &entry.undo.changes {
        if let Change::Selector(repoint) = change {
            let _ = timeout(
                CONTROLLER_TIMEOUT,
                until_pointing_back(cluster, entry, repoint),
            )
            .await;
        }
    }
    if entry.undo.kind == Kind::Attach {
        sleep(PROPAGATION).await;
    }
    let start = Instant::now();
    for pod in delete_all(cluster, entry, &entry.undo.proxies).await? {
        while start.elapsed() < PODS_GONE && cluster.read::<IgnoredAny>(pod).await.is_ok() {
            sleep(POLL).await;
        }
    }
    undo_all(
        cluster,
        entry,
        &entry.undo.changes_of(Step::Preparation),
        late_write,
    )
    .await?;
    delete_all(cluster, entry, &entry.undo.created).await?;
    if let Some(record) = Entry::fetch(cluster, entry.name(), &entry.undo.session).await? {
        cluster
            .delete_exactly(&VALIDATING.path("", record.name()), record.uid())
            .await?;
    }
    Ok(())
}

pub async fn finish(cluster: &Cluster, entry: &Entry, late_write: LateWrite) -> Result<()> {
    restore(cluster, entry, late_write).await?;
    clean_up(cluster, entry, late_write).await
}
