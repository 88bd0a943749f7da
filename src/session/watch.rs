//! Noticing what other writers do to an object that we have changed.

use std::fmt;
use std::time::Duration;

use futures_util::stream::{StreamExt, pending, select_all};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;
use tokio::time::timeout;

use super::guard::SessionGuard;
use super::owners::{last_writer, last_writer_owns_whole_entry};
use super::undo_record::{Change, ObjectField, Reversion, UndoRecord, targets};
use crate::cluster::Cluster;
use crate::util::json::typed;

/// The longest time between two reads of an object, in case it may not be watched.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);

/// A change of ours that someone else has reverted, and who that was.
#[derive(Clone, Debug, PartialEq)]
pub struct RevertedChange {
    /// The object's kind and name.
    pub object: String,
    pub reversion: Reversion,
    pub by: RevertedBy,
    /// Whether the writer owns the webhook's whole entry, and so would revert any edit of it.
    pub rewrites_whole_entry: bool,
}

/// Who reverted a change, as far as `managedFields` tells.
#[derive(Clone, Debug, PartialEq)]
pub enum RevertedBy {
    /// Someone deleted the whole object.
    Deletion,
    FieldManager(String),
    /// The apiserver records no name for a write that only removes something. This is the last
    /// field manager from before the session, who need not be the one.
    UnrecordedAfter(String),
    Unknown,
}

impl RevertedChange {
    /// Finds out who reverted `change`, from the object as it is now.
    pub fn new(record: &UndoRecord, change: &Change, object: &Value, reversion: Reversion) -> Self {
        let metadata: ObjectMeta = typed(&object["metadata"]);
        let session_began = &record.metadata.creation_timestamp;
        let by = match last_writer(&metadata, change.managed_field()) {
            Some((name, write)) if write.time.is_some() && write.time < *session_began => {
                RevertedBy::UnrecordedAfter(name.into())
            }
            Some((name, _)) => RevertedBy::FieldManager(name.into()),
            None if object.is_null() => RevertedBy::Deletion,
            None => RevertedBy::Unknown,
        };
        Self {
            object: change.target().to_string(),
            reversion,
            by,
            rewrites_whole_entry: last_writer_owns_whole_entry(&metadata),
        }
    }

    /// Each of the record's changes to `target` that no longer holds in `object`.
    pub fn all_in(record: &UndoRecord, target: ObjectField<'_>, object: &Value) -> Vec<Self> {
        let reverted = |change: &Change| {
            let reversion = change.reverted_by_others(object)?;
            Some(Self::new(record, change, object, reversion))
        };
        let changes = record.undo.changes.iter();
        changes
            .filter(|change| change.target() == target)
            .filter_map(reverted)
            .collect()
    }
}

impl fmt::Display for RevertedChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let writer = match &self.by {
            RevertedBy::Deletion => return write!(f, "{} was deleted", self.object),
            RevertedBy::FieldManager(name) => format!("the writer {name:?}"),
            RevertedBy::UnrecordedAfter(name) => {
                format!("an unrecorded writer (the last before this session was {name:?})")
            }
            RevertedBy::Unknown => "another writer".into(),
        };
        write!(f, "{writer} wrote {} and {}", self.object, self.reversion)
    }
}

/// Calls `inspect` with each object: at once, on every change to it, and now and then in case
/// watching is not allowed. Ends with the first value that `inspect` returns.
pub async fn watch_until<T>(
    cluster: &Cluster,
    targets: &[ObjectField<'_>],
    mut inspect: impl AsyncFnMut(ObjectField<'_>, Value) -> Option<T>,
) -> T {
    let watches = targets
        .iter()
        .map(|target| cluster.changes(target.kind, target.namespace, target.name));
    let mut events = select_all(watches).chain(pending());
    loop {
        for target in targets {
            if let Ok(object) = target.get_object(cluster).await
                && let Some(result) = inspect(*target, object).await
            {
                return result;
            }
        }
        let _ = timeout(REREAD_INTERVAL, events.next()).await;
    }
}

/// Ends when `find_reversion` says that someone has reverted one of these changes.
pub async fn until_reverted(
    guard: &SessionGuard,
    changes: &[Change],
    find_reversion: impl Fn(&Change, &Value) -> Option<Reversion>,
) -> RevertedChange {
    watch_until(&guard.cluster, &targets(changes), async |target, object| {
        let mut to_this_object = changes.iter().filter(|change| change.target() == target);
        to_this_object.find_map(|change| {
            let reversion = find_reversion(change, &object)?;
            Some(RevertedChange::new(
                &guard.record,
                change,
                &object,
                reversion,
            ))
        })
    })
    .await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::session::undo_record::{SessionKind, SessionState, UndoPlan};

    #[test]
    fn only_a_write_since_the_session_began_is_blamed() {
        let mut undo = UndoPlan::new(SessionKind::Attach, "1", "admin");
        let change = json!({
            "change": "service_port", "namespace": "a", "service": "b", "name": "tap-1", "port": 1,
        });
        undo.changes.push(serde_json::from_value(change).unwrap());
        let mut record = UndoRecord::for_test(undo, SessionState::Switched);
        record.metadata = typed(&json!({"creationTimestamp": "2026-01-01T12:00:00Z"}));
        let written_at = |time: &str| json!({"metadata": {"managedFields": [{"manager": "helm", "time": time}]}});
        for (object, expected) in [
            (
                written_at("2026-01-01T12:00:00Z"),
                RevertedBy::FieldManager("helm".into()),
            ),
            (
                written_at("2026-01-01T11:59:59Z"),
                RevertedBy::UnrecordedAfter("helm".into()),
            ),
            (json!({"metadata": {}}), RevertedBy::Unknown),
            (Value::Null, RevertedBy::Deletion),
        ] {
            let found = RevertedChange::all_in(&record, record.undo.changes[0].target(), &object);
            assert_eq!(found[0].by, expected);
        }
    }
}
