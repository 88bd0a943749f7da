//! Noticing what other writers do to an object that we have changed.

use std::time::Duration;

use futures_util::stream::{StreamExt, select_all};
use serde_json::Value;
use tokio::time::timeout;

use super::guard::Guard;
use super::owners::last_writer;
use super::undo_record::{Change, Entry, Place, by_object};
use crate::cluster::Cluster;
use crate::util::json::typed;

const LOOK: Duration = Duration::from_secs(1);

/// A change that no longer holds.
pub struct Damage {
    /// Who did what.
    pub blame: String,
    pub object: Value,
}

/// Calls `inspect` with each object: at once, on every change to it, and now and then in case
/// watching is not allowed. Ends with the first finding.
pub async fn inspect_until<T>(
    cluster: &Cluster,
    places: &[Place<'_>],
    mut inspect: impl AsyncFnMut(Place<'_>, Value) -> Option<T>,
) -> T {
    let watches = places
        .iter()
        .map(|place| cluster.changes(place.kind, place.namespace, place.name));
    let mut hints = select_all(watches).chain(futures_util::stream::pending());
    loop {
        for place in places {
            if let Ok(object) = cluster
                .get_json(place.kind, place.namespace, place.name)
                .await
                && let Some(finding) = inspect(*place, object).await
            {
                return finding;
            }
        }
        let _ = timeout(LOOK, hints.next()).await;
    }
}

pub fn places(changes: &[Change]) -> Vec<Place<'_>> {
    by_object(changes)
        .map(|changes| changes[0].place())
        .collect()
}

/// Ends when `deed` finds that someone has done something to one of the changes.
pub async fn until_damaged(
    guard: &Guard,
    changes: &[Change],
    deed: impl Fn(&Change, &Value) -> Option<&'static str>,
) -> Damage {
    inspect_until(&guard.cluster, &places(changes), async |place, object| {
        let mut here = changes.iter().filter(|change| change.place() == place);
        let blame = here.find_map(|change| {
            Some(blame(&guard.entry, change, &object, deed(change, &object)?))
        })?;
        Some(Damage { blame, object })
    })
    .await
}

pub fn blame(record: &Entry, change: &Change, object: &Value, deed: &str) -> String {
    if object.is_null() {
        return format!("{} was deleted", change.place());
    }
    let began = &record.metadata.creation_timestamp;
    let writer = match last_writer(&typed(&object["metadata"]), change.key()) {
        // The apiserver records no name for a write that only removes something.
        Some((name, write)) if write.time.is_some() && write.time < *began => {
            format!("an unrecorded writer (the last before this session was {name:?})")
        }
        Some((name, _)) => format!("the writer {name:?}"),
        None => "another writer".into(),
    };
    format!("{writer} wrote {} and {deed}", change.place())
}
