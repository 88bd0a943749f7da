//! The undo record: all that is needed to take a session's changes back, stored in the cluster.
//!
//! It is an annotated ValidatingWebhookConfiguration with no webhooks, because a dead catch-all
//! webhook can block a write to anything else. It owns all that a session creates, except copies
//! of webhook configurations.

mod change;
mod format;
mod orphans;
mod overlap;
mod plan;

use anyhow::Result;
use jiff::Timestamp;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::cluster::kinds::{MUTATING, VALIDATING};
use crate::cluster::{ApiError, Cluster, HasMetadata};
use crate::util::json_pointer::JsonPointer;
use crate::util::string_enum;
use crate::webhooks::WebhookConfiguration;
pub use change::{
    AddedServicePort, CONDITION_PREFIX, Change, ChangePhase, ClientConfigChange, CopyDifference,
    ObjectField, Reversion, SelectorChange, ServiceReferenceChange, SkipCondition, WebhookCopy,
    by_object, targets,
};
pub use overlap::refuse_overlap;
pub use plan::{UndoPlan, new_session_id};

/// The label whose value is the id of the session that an object belongs to.
pub const SESSION_LABEL: &str = "webhook-tap/session";
/// The label that marks a configuration as an undo record.
pub(super) const RECORD_LABEL: &str = "webhook-tap/undo";
/// The annotation that holds the [`UndoPlan`]. It never changes.
pub(super) const PLAN_ANNOTATION: &str = "webhook-tap/undo";
/// The annotation that holds the [`SessionState`].
pub const STATE_ANNOTATION: &str = "webhook-tap/state";
/// The annotation that holds the time after which a janitor restores, by the apiserver's clock.
pub const EXPIRES_ANNOTATION: &str = "webhook-tap/expires";
/// The annotation in which the command keeps writing the time, by the same clock, to show the
/// janitor pod that it is alive.
pub const HEARTBEAT_ANNOTATION: &str = "webhook-tap/heartbeat";
/// The annotation that the janitor pod sets, to show that it runs and has its permissions.
pub const JANITOR_ANNOTATION: &str = "webhook-tap/janitor";

string_enum! {
    /// The command that began a session.
    SessionKind {
        Attach = "attach",
        Bypass = "bypass",
        Trace = "trace",
    }
}

string_enum! {
    /// How far a session has got, as its record tells everyone. The states come in this order.
    SessionState {
        /// No call has been moved yet.
        Preparing = "preparing",
        /// The changes that move calls are made, or are about to be.
        Switched = "switched",
        /// Someone has begun to restore, so nobody may switch any more.
        Ending = "ending",
        /// Only the cleaning up is left.
        Restored = "restored",
    }
}

/// An undo record as it stood in the cluster when it was read.
#[derive(Clone, Debug)]
pub struct UndoRecord {
    pub undo: UndoPlan,
    pub state: SessionState,
    pub expires: Timestamp,
    pub metadata: ObjectMeta,
}

/// An undo record whose plan this build cannot read.
#[derive(Debug, thiserror::Error)]
#[error(
    "the undo record {name} is damaged or from a newer webhook-tap; upgrade, or read its \
     annotation {PLAN_ANNOTATION} and undo it by hand"
)]
pub struct UnreadableRecord {
    name: String,
}

impl HasMetadata for UndoRecord {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn kind_name(&self) -> &str {
        VALIDATING.kind
    }
}

impl UndoRecord {
    /// Reads the record that a configuration holds. `None` if it is no record of ours.
    ///
    /// A missing state or expiry is read as switched and overdue, so that someone undoes it.
    pub fn read(object: &impl HasMetadata) -> Option<Result<Self, UnreadableRecord>> {
        let Some(undo) = format::decode(object.annotation(PLAN_ANNOTATION)?) else {
            let name = object.name().into();
            return Some(Err(UnreadableRecord { name }));
        };
        let annotation = |key| object.annotation(key).unwrap_or_default();
        Some(Ok(Self {
            undo,
            state: annotation(STATE_ANNOTATION)
                .parse()
                .unwrap_or(SessionState::Switched),
            expires: annotation(EXPIRES_ANNOTATION).parse().unwrap_or_default(),
            metadata: object.meta().clone(),
        }))
    }

    /// Gets one session's record. `None` once it has gone, even if a later session has its name.
    pub async fn fetch(
        cluster: &Cluster,
        name: &str,
        session: &str,
    ) -> Result<Option<Self>, ApiError> {
        let object = cluster
            .get::<ValidatingWebhookConfiguration>("", name)
            .await?;
        let record = object.as_ref().and_then(Self::read).and_then(Result::ok);
        Ok(record.filter(|record| record.undo.session == session))
    }

    /// Gets this record as it is now. `None` once it has gone.
    pub async fn fetch_again(&self, cluster: &Cluster) -> Result<Option<Self>, ApiError> {
        Self::fetch(cluster, self.name(), &self.undo.session).await
    }

    /// Whether it should have been restored by now, as this machine's clock has it.
    pub fn is_overdue(&self) -> bool {
        self.is_overdue_at(Timestamp::now())
    }

    pub fn is_overdue_at(&self, now: Timestamp) -> bool {
        self.state != SessionState::Restored && self.expires < now
    }

    /// Sets annotations on the record. Returns false, and sets none, if the record has gone, is
    /// another session's by now, or is not in the state `only_in`.
    pub async fn annotate(
        &self,
        cluster: &Cluster,
        only_in: Option<SessionState>,
        annotations: &[(&str, Value)],
    ) -> Result<bool, ApiError> {
        let operation = |op: &str, key: &str, value: Value| {
            let path = JsonPointer::from_keys(["metadata", "annotations", key]);
            json!({"op": op, "path": &*path, "value": value})
        };
        // The plan identifies the record. Its uid does not, since `kubectl replace --force` changes it.
        let plan = self.annotation(PLAN_ANNOTATION);
        let mut patch = vec![operation("test", PLAN_ANNOTATION, plan.into())];
        if let Some(state) = only_in {
            patch.push(operation("test", STATE_ANNOTATION, json!(state)));
        }
        for (key, value) in annotations {
            patch.push(operation("add", key, value.clone()));
        }
        match cluster
            .patch(VALIDATING, "", self.name(), &patch.into())
            .await
        {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.code, Some(404 | 422)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Stores a new state. Returns false if the record has gone.
    pub async fn set_state(
        &self,
        cluster: &Cluster,
        state: SessionState,
    ) -> Result<bool, ApiError> {
        self.annotate(cluster, None, &[(STATE_ANNOTATION, json!(state))])
            .await
    }

    /// The `ownerReference` by which the garbage collector deletes an object with this record.
    pub fn owner_reference(&self) -> Value {
        json!({
            "apiVersion": VALIDATING.api_version,
            "kind": VALIDATING.kind,
            "name": self.name(),
            "uid": self.uid(),
        })
    }
}

/// Lists the cluster's configurations, and returns [`records_in`] them.
pub async fn list(
    cluster: &Cluster,
) -> Result<Vec<Result<UndoRecord, UnreadableRecord>>, ApiError> {
    // The records are listed last, so that one which was written meanwhile is not missed.
    let mut objects = match cluster.list_json(MUTATING, "", "").await {
        Err(error) if error.code == Some(403) => Vec::new(),
        listed => listed?,
    };
    objects.extend(cluster.list_json(VALIDATING, "", "").await?);
    let configurations: Vec<_> = objects
        .iter()
        .filter_map(WebhookConfiguration::read)
        .collect();
    Ok(records_in(&configurations))
}

/// Every record among these configurations, and a rebuilt one for each session whose record is lost.
pub fn records_in(
    configurations: &[WebhookConfiguration],
) -> Vec<Result<UndoRecord, UnreadableRecord>> {
    let mut records: Vec<_> = configurations
        .iter()
        .filter(|found| found.kind == VALIDATING && found.labels().contains_key(RECORD_LABEL))
        .filter_map(UndoRecord::read)
        .collect();
    // What looks orphaned may belong to a record that cannot be read.
    if records.iter().all(Result::is_ok) {
        let readable = records.iter().flatten();
        let sessions: Vec<&str> = readable
            .map(|record| record.undo.session.as_str())
            .collect();
        let rebuilt = orphans::rebuild_records(configurations, &sessions);
        records.extend(rebuilt.into_iter().map(Ok));
    }
    records
}

/// The records that are really stored. It fails if one cannot be read, since that one may cover
/// any webhook.
pub fn stored_in(
    configurations: &[WebhookConfiguration],
) -> Result<Vec<UndoRecord>, UnreadableRecord> {
    configurations.iter().filter_map(UndoRecord::read).collect()
}

#[cfg(test)]
impl UndoRecord {
    /// A record that expired at the epoch.
    pub fn for_test(undo: UndoPlan, state: SessionState) -> Self {
        Self {
            undo,
            state,
            expires: Timestamp::UNIX_EPOCH,
            metadata: ObjectMeta::default(),
        }
    }
}
