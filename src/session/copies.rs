//! Planning the copies that take a webhook's calls, and keeping each like its original.

use std::collections::HashMap;

use serde_json::Value;

use super::guard::SessionGuard;
use super::undo_record::{CONDITION_PREFIX, Change, ObjectField};
use crate::cluster::suggest;
use crate::webhooks::Registration;

/// The error for a webhook that already has another session's condition.
#[derive(Debug, thiserror::Error)]
#[error(
    "another session has moved {webhook} to a copy; wait for it to end, or see `{}`",
    suggest("status")
)]
pub struct AlreadyCopied {
    webhook: String,
}

/// Fails if another session has copied the webhook. Its copy would get no call any more.
pub fn refuse_second_copy(webhook: &Registration) -> Result<(), AlreadyCopied> {
    let mut conditions = webhook.match_conditions.iter();
    if conditions.any(|condition| condition.name.starts_with(CONDITION_PREFIX)) {
        let webhook = webhook.to_string();
        return Err(AlreadyCopied { webhook });
    }
    Ok(())
}

/// Keeps a session's copies like their originals, which an upgrade changes alone.
#[derive(Default)]
pub struct CopyFollower {
    /// For each configuration, the webhooks that our last write replaced.
    replaced: HashMap<String, Value>,
}

impl CopyFollower {
    /// Call it whenever the configuration is read: a write that fails is tried again by the next
    /// call. It never adds a copy or a condition, so it cannot bring back one that was undone.
    pub async fn follow(&mut self, guard: &SessionGuard, target: ObjectField<'_>, found: &Value) {
        let changes = guard.record.undo.changes.iter();
        let to_this_object = changes.filter(|change| change.target() == target);
        let mut followed = found.clone();
        let mut is_whole = true;
        for copy in to_this_object.filter_map(Change::as_copy) {
            is_whole &= copy.is_made_in(found);
            copy.follow(&mut followed);
        }
        // A controller that has put back what we replaced wants the copy so, and is not fought.
        let is_put_back = self.replaced.get(&target.to_string()) == Some(&found["webhooks"]);
        if followed == *found || (is_whole && is_put_back) {
            return;
        }
        let cluster = &guard.cluster;
        match cluster
            .write_field(target.kind, &followed, target.field)
            .await
        {
            Ok(_) => {
                let replaced = found["webhooks"].clone();
                self.replaced.insert(target.to_string(), replaced);
            }
            Err(error) => tracing::debug!("cannot update the copy in {target}: {error}"),
        }
    }
}
