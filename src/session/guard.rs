//! The command's side of a session: its janitor process, its undo record, and the writes that make
//! and undo its changes.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::janitor::pipe::JanitorProcess;
use super::propagation::{Coverage, EveryApiserver, NotPropagated};
use super::restore::{clean_up, restore};
use super::revert_object::LateWrite;
use super::undo_record::{
    Change, ChangePhase, EXPIRES_ANNOTATION, HEARTBEAT_ANNOTATION, ObjectField, STATE_ANNOTATION,
    SessionState, UndoPlan, UndoRecord, by_object,
};
use super::way_back;
use crate::cluster::kinds::{Kind, VALIDATING};
use crate::cluster::{ApiError, Cluster, HasMetadata, Polling, suggest};
use crate::util::json::typed;

/// The pause between two heartbeats.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// How long a record lasts before the switch, which is when the TTL starts.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(300);
/// How the command keeps trying to restore or clean up, before it leaves that to the janitor.
const RESTORE_RETRIES: Polling = Polling::new(Duration::from_secs(2), Duration::from_secs(30));
/// How often a write that met a conflict is tried again.
const CONFLICT_RETRIES: usize = 30;
/// A difference from the apiserver's clock that is taken for none. It tells only whole seconds.
const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(3);

/// The error of a command whose session someone else ended while it was still making changes.
#[derive(Debug, thiserror::Error)]
#[error("the session was ended by `detach` or a janitor before the switch")]
pub struct SessionEnded;

/// An open session. While it exists, a janitor process runs and an undo record is in the cluster.
///
/// A command ends it with [`Self::restore`] and then [`Self::close`]. If it never gets that far,
/// the janitor does both.
pub struct SessionGuard {
    pub cluster: Cluster,
    /// The record as it was created.
    pub record: UndoRecord,
    pub janitor: JanitorProcess,
    pub apiservers: EveryApiserver,
    /// How far the apiserver's clock is ahead of ours. The record's times are by the apiserver's,
    /// which all who read it share.
    clock_offset: SignedDuration,
    /// How many writes were sent and not answered for certain, and so may still land.
    unanswered_writes: Cell<u32>,
    /// The kubectl commands that undo the session by hand.
    undo_commands: Vec<String>,
    _heartbeat: AbortOnDropHandle<()>,
}

impl SessionGuard {
    /// Starts the janitor process, writes the undo record, and tries the way back. Nothing else is
    /// changed yet.
    pub async fn open(cluster: &Cluster, undo: &UndoPlan, ttl: Duration) -> Result<Self> {
        way_back::try_writes(cluster, undo).await?;
        let guard = Self::write_record(cluster, undo, ttl).await?;
        if let Err(error) = guard.try_way_back().await {
            guard.close().await?;
            return Err(error);
        }
        Ok(guard)
    }

    /// Tries what could not be tried before the record existed.
    async fn try_way_back(&self) -> Result<()> {
        let undo = &self.record.undo;
        let denial = way_back::try_deletion(&self.cluster, VALIDATING, self.record.name()).await;
        // A session that creates nothing else can end all the same, by emptying its record.
        if let Some(denial) = denial
            && !(undo.created.is_empty() && undo.copies.is_empty())
        {
            bail!(
                "an admission policy forbids deleting the configurations that this {} would \
                 create, so nothing was changed: {denial}",
                undo.kind
            );
        }
        way_back::try_transitions(&self.cluster, &self.record).await
    }

    async fn write_record(cluster: &Cluster, undo: &UndoPlan, ttl: Duration) -> Result<Self> {
        if let Some(warning) = cluster.renewal_warning(ttl) {
            tracing::warn!("{warning}");
        }
        let janitor = JanitorProcess::start(cluster, undo).await;
        let janitor =
            janitor.context("cannot start the janitor process, so nothing was changed")?;
        let clock_offset = clock_offset(cluster).await;
        let now = Timestamp::now() + clock_offset;
        let created = create_record(cluster, &undo.record(now, now + SET_UP_TIMEOUT)).await;
        if created.as_ref().is_err_and(was_not_stored) {
            janitor.dismiss().await;
        }
        let object = match created {
            Err(error) if error.code == Some(409) => {
                let status = suggest("status");
                bail!(
                    "another {} of this webhook is active; see `{status}`",
                    undo.kind
                )
            }
            created => created.context("cannot write the undo record, so nothing was changed")?,
        };
        let record = UndoRecord::read(&object).context("the undo record lost its annotation")??;
        let undo_commands = undo.kubectl_commands(cluster);
        // What a trace leaves behind does nothing, so there is no hurry to undo it.
        if !undo.changes.is_empty() {
            tracing::info!("wrote the undo record {}. To undo by hand:", object.name());
            for command in &undo_commands {
                tracing::info!("  {command}");
            }
        }
        let heartbeats = send_heartbeats(cluster.clone(), record.clone(), clock_offset);
        let heartbeat = tokio::spawn(heartbeats);
        Ok(Self {
            cluster: cluster.clone(),
            record,
            janitor,
            apiservers: EveryApiserver::new(cluster),
            clock_offset,
            unanswered_writes: Cell::new(0),
            undo_commands,
            _heartbeat: AbortOnDropHandle::new(heartbeat),
        })
    }

    /// The record as it is now, unless it has gone.
    pub async fn current_record(&self) -> Result<Option<UndoRecord>, ApiError> {
        self.record.fetch_again(&self.cluster).await
    }

    async fn check_ended(&self) -> Result<bool, ApiError> {
        let record = self.current_record().await?;
        Ok(record.is_none_or(|record| record.state > SessionState::Switched))
    }

    /// Whether a janitor or `detach` is known to have begun to restore.
    pub async fn is_ended(&self) -> bool {
        self.check_ended().await.unwrap_or(false)
    }

    /// Starts the TTL, unless a janitor or `detach` has ended the session meanwhile.
    pub async fn begin(&self, ttl: Duration) -> Result<Timestamp> {
        self.start_ttl(SessionState::Preparing, ttl).await
    }

    /// Starts the TTL of a session that has begun anew.
    pub async fn restart_ttl(&self, ttl: Duration) -> Result<Timestamp> {
        self.start_ttl(SessionState::Switched, ttl).await
    }

    /// Returns when the session expires, by our own clock.
    async fn start_ttl(&self, state: SessionState, ttl: Duration) -> Result<Timestamp> {
        let now = Timestamp::now();
        let switched = [
            (STATE_ANNOTATION, json!(SessionState::Switched)),
            (HEARTBEAT_ANNOTATION, json!(now + self.clock_offset)),
            (EXPIRES_ANNOTATION, json!(now + self.clock_offset + ttl)),
        ];
        let record = &self.record;
        if !record
            .annotate(&self.cluster, Some(state), &switched)
            .await?
        {
            bail!(SessionEnded);
        }
        Ok(now + ttl)
    }

    /// Waits until every apiserver acts on what has been made or restored so far.
    pub async fn wait_for_apiservers(&self) -> Result<Coverage, NotPropagated> {
        self.apiservers.wait_until_current(&self.record.undo).await
    }

    /// Creates an object that the record lists among its copies.
    pub async fn create(&self, kind: Kind, object: &Value) -> Result<(), ApiError> {
        self.track_write(self.cluster.create(kind, object)).await?;
        Ok(())
    }

    /// Sends a write. It stays counted as unanswered if it is dropped or its outcome is unknown.
    async fn track_write<T>(
        &self,
        write: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        self.unanswered_writes.update(|count| count + 1);
        let result = write.await;
        if result.as_ref().err().is_none_or(was_not_stored) {
            self.unanswered_writes.update(|count| count - 1);
        }
        result
    }

    /// Makes the changes of one phase.
    pub async fn make(&self, phase: ChangePhase) -> Result<()> {
        self.edit(&self.record.undo.changes_in(&[phase]), Change::make)
            .await
    }

    /// Edits the target of each change with `apply`, which returns false if the object is not as
    /// planned. Each object is written once, and again if someone else wrote in between.
    pub async fn edit(
        &self,
        changes: &[Change],
        apply: impl Fn(&Change, &mut Value) -> bool,
    ) -> Result<()> {
        for (target, changes) in by_object(changes) {
            let mut attempts = 0;
            while !self.try_edit(target, changes, &apply).await? {
                attempts += 1;
                if attempts > CONFLICT_RETRIES {
                    bail!("another writer keeps changing {target}");
                }
                sleep(Duration::from_millis(fastrand::u64(..50))).await;
            }
        }
        Ok(())
    }

    /// Reads, edits and writes one object. Returns false on a conflict.
    async fn try_edit(
        &self,
        target: ObjectField<'_>,
        changes: &[Change],
        apply: impl Fn(&Change, &mut Value) -> bool,
    ) -> Result<bool> {
        let mut object = target.get_object(&self.cluster).await?;
        // This check comes between the read and the write. A restore that begins after it gives the
        // object a new resourceVersion, and so makes the write conflict.
        if self.check_ended().await? {
            bail!(SessionEnded);
        }
        if !changes.iter().all(|change| apply(change, &mut object)) {
            bail!("{target} has changed since it was read; try again");
        }
        let write = self.cluster.write_field(target.kind, &object, target.field);
        match self.track_write(write).await {
            Err(error) if error.code == Some(409) => Ok(false),
            result => result
                .map(|_| true)
                .with_context(|| format!("cannot change {target}")),
        }
    }

    fn late_write(&self) -> LateWrite {
        match self.unanswered_writes.get() {
            0 => LateWrite::RuledOut,
            _ => LateWrite::Possible,
        }
    }

    /// Takes back the changes that move calls, and ends once the objects have been read back
    /// without them.
    pub async fn restore(&self) -> Result<()> {
        let result = keep_trying("restore", async || {
            restore(&self.cluster, &self.record, self.late_write()).await
        });
        result.await.map_err(|error| {
            let commands = self.undo_commands.join("\n  ");
            anyhow::anyhow!(
                "COULD NOT RESTORE: {error:#}. The janitor keeps trying. To undo by hand:\n  \
                 {commands}"
            )
        })
    }

    /// Deletes what the session created, and its record. If this fails or is never reached, the
    /// janitor process takes over when the command exits.
    pub async fn close(&self) -> Result<()> {
        let result = keep_trying("clean up", async || {
            clean_up(&self.cluster, &self.record, self.late_write()).await
        });
        result
            .await
            .context("it is restored, but the janitor has to finish cleaning up")?;
        // Otherwise the janitor stays, to delete a copy whose creation is still in flight.
        if self.late_write() == LateWrite::RuledOut || self.record.undo.copies.is_empty() {
            self.janitor.dismiss().await;
        }
        Ok(())
    }
}

/// Creates the undo record, or fills an earlier one that could only be emptied.
async fn create_record(
    cluster: &Cluster,
    record: &Value,
) -> Result<ValidatingWebhookConfiguration, ApiError> {
    let conflict = match cluster.create_as(record).await {
        Err(error) if error.code == Some(409) => error,
        created => return created,
    };
    let name = record["metadata"]["name"].as_str().unwrap_or_default();
    let earlier = cluster
        .get::<ValidatingWebhookConfiguration>("", name)
        .await?;
    let is_emptied = |found: &ValidatingWebhookConfiguration| {
        UndoRecord::read(found).is_none() && found.annotation(STATE_ANNOTATION).is_some()
    };
    let Some(emptied) = earlier.filter(is_emptied) else {
        return Err(conflict);
    };
    let mut patch = record.clone();
    patch["metadata"]["resourceVersion"] = json!(emptied.metadata.resource_version);
    Ok(typed(&cluster.patch(VALIDATING, "", name, &patch).await?))
}

/// How far the apiserver's clock is ahead of ours. It is zero if that is too little to tell.
async fn clock_offset(cluster: &Cluster) -> SignedDuration {
    let before = Timestamp::now();
    let theirs = cluster.clock().await.unwrap_or(before);
    // It was read at some moment while we waited.
    let offset = theirs.duration_since(theirs.clamp(before, Timestamp::now().max(before)));
    if offset.abs() > CLOCK_TOLERANCE {
        offset
    } else {
        SignedDuration::ZERO
    }
}

/// Whether the error shows for certain that the apiserver did not store the write.
fn was_not_stored(error: &ApiError) -> bool {
    matches!(error.code, Some(400..500))
}

/// Repeats `attempt` until it succeeds or the time for that is up, and warns of each failure.
async fn keep_trying(what: &str, attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    let warn = |error: &anyhow::Error| tracing::warn!("cannot {what} yet: {error:#}");
    RESTORE_RETRIES
        .until_ok(async || attempt().await.inspect_err(warn))
        .await
}

/// Keeps changing the record's heartbeat, by which the janitor pod knows that the command lives.
async fn send_heartbeats(cluster: Cluster, record: UndoRecord, clock_offset: SignedDuration) {
    loop {
        sleep(HEARTBEAT_INTERVAL).await;
        let now = [(HEARTBEAT_ANNOTATION, json!(Timestamp::now() + clock_offset))];
        let _ = timeout(
            2 * HEARTBEAT_INTERVAL,
            record.annotate(&cluster, None, &now),
        )
        .await;
    }
}
