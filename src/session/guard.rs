//! The command's hold on a change: its janitor process, its undo record and its heartbeat.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::copies::Copies;
use super::janitor::pipe::JanitorProcess;
use super::restore::{clean_up, restore};
use super::revert_object::LateWrite;
use super::undo_record::{Change, EXPIRES, Entry, HEARTBEAT, STATE, State, Step, Undo, by_object};
use crate::cluster::kinds::Kind;
use crate::cluster::{ApiError, Cluster, Object, suggest};

const BEAT: Duration = Duration::from_secs(2);
/// The TTL starts at the switch. Until then the record expires after this.
const SET_UP_TIME: Duration = Duration::from_secs(300);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(30);
const CONFLICT_RETRIES: usize = 30;
const ENDED: &str = "the session was ended by `detach` or a janitor before the switch";

pub struct Guard {
    pub cluster: Cluster,
    pub entry: Entry,
    pub janitor: JanitorProcess,
    /// Writes that were sent and never answered.
    in_doubt: Cell<u32>,
    by_hand: Vec<String>,
    _heartbeat: AbortOnDropHandle<()>,
}

impl Guard {
    pub async fn open(cluster: &Cluster, undo: &Undo, ttl: Duration) -> Result<Self> {
        if let Some(warning) = cluster.renewal_warning(ttl) {
            tracing::warn!("{warning}");
        }
        let janitor = JanitorProcess::start(cluster, undo).await;
        let janitor =
            janitor.context("cannot start the janitor process, so nothing was changed")?;
        let record = undo.record(Timestamp::now() + SET_UP_TIME);
        let created = cluster
            .create_as::<ValidatingWebhookConfiguration>(&record)
            .await;
        if created
            .as_ref()
            .is_err_and(|error| matches!(error.code, Some(400..500)))
        {
            janitor.dismiss().await;
        }
        let object = match created {
            Err(error) if error.code == Some(409) => {
                bail!(
                    "another {} of this webhook is active; see `{}`",
                    undo.kind,
                    suggest("status")
                )
            }
            created => created.context("cannot write the undo record, so nothing was changed")?,
        };
        let entry = Entry::read(&object).context("the undo record lost its annotation")??;
        let by_hand = undo.by_hand(cluster);
        // What a trace leaves behind does nothing, so there is no hurry to undo it.
        if !undo.changes.is_empty() {
            tracing::info!("wrote the undo record {}. To undo by hand:", object.name());
            by_hand
                .iter()
                .for_each(|command| tracing::info!("  {command}"));
        }
        let heartbeat = tokio::spawn(beat(cluster.clone(), entry.clone()));
        Ok(Self {
            cluster: cluster.clone(),
            entry,
            janitor,
            in_doubt: Cell::new(0),
            by_hand,
            _heartbeat: AbortOnDropHandle::new(heartbeat),
        })
    }

    /// The record as it is now, unless it has gone.
    pub async fn current(&self) -> Result<Option<Entry>> {
        Ok(Entry::fetch(&self.cluster, self.entry.name(), &self.entry.undo.session).await?)
    }

    async fn check_ended(&self) -> Result<bool> {
        Ok(self
            .current()
            .await?
            .is_none_or(|entry| entry.state > State::Switched))
    }

    /// Whether a janitor or `detach` is known to have begun to restore.
    pub async fn is_ended(&self) -> bool {
        self.check_ended().await.unwrap_or(false)
    }

    /// Starts the TTL, unless a janitor or `detach` has ended the session meanwhile.
    pub async fn begin(&self, ttl: Duration) -> Result<Timestamp> {
        let expires = Timestamp::now() + ttl;
        let switched = [(STATE, json!(State::Switched)), (EXPIRES, json!(expires))];
        if !self
            .entry
            .annotate(&self.cluster, Some(State::Preparing), &switched)
            .await?
        {
            bail!(ENDED);
        }
        Ok(expires)
    }

    /// For one that the record lists among its copies.
    pub async fn create(&self, kind: Kind, object: &Value) -> Result<(), ApiError> {
        self.in_doubt_until(self.cluster.create(kind, object))
            .await
            .map(drop)
    }

    async fn in_doubt_until<T>(
        &self,
        write: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        self.in_doubt.update(|count| count + 1);
        let result = write.await;
        if matches!(
            result,
            Ok(_)
                | Err(ApiError {
                    code: Some(400..500),
                    ..
                })
        ) {
            self.in_doubt.update(|count| count - 1);
        }
        result
    }

    /// Begins, and makes the changes.
    #[tracing::instrument(skip_all)]
    pub async fn switch(&self, ttl: Duration, copies: &Copies<'_>) -> Result<Timestamp> {
        let expires = self.begin(ttl).await?;
        self.in_doubt.update(|count| count + 1);
        copies.create(&self.cluster).await?;
        self.in_doubt.update(|count| count - 1);
        self.make(Step::Switch).await?;
        Ok(expires)
    }

    pub async fn make(&self, step: Step) -> Result<()> {
        self.edit(&self.entry.undo.changes_of(step), |change, object| {
            change.make(object)
        })
        .await
    }

    /// Writes each object once, and again if someone else wrote in between.
    pub async fn edit(
        &self,
        changes: &[Change],
        apply: impl Fn(&Change, &mut Value) -> bool,
    ) -> Result<()> {
        for changes in by_object(changes) {
            let mut attempts = 0;
            while !self.try_edit(changes, &apply).await? {
                attempts += 1;
                if attempts > CONFLICT_RETRIES {
                    bail!("another writer keeps changing {}", changes[0].place());
                }
                sleep(Duration::from_millis(fastrand::u64(..50))).await;
            }
        }
        Ok(())
    }

    /// False on a conflict.
    async fn try_edit(
        &self,
        changes: &[Change],
        apply: impl Fn(&Change, &mut Value) -> bool,
    ) -> Result<bool> {
        let place = changes[0].place();
        let mut object = self
            .cluster
            .get_json(place.kind, place.namespace, place.name)
            .await?;
        // Between the read and the write, which is what lets a restore shut the write out.
        if self.check_ended().await? {
            bail!(ENDED);
        }
        if !changes.iter().all(|change| apply(change, &mut object)) {
            bail!("{place} has changed since it was read; try again");
        }
        let write = self.cluster.write_field(place.kind, &object, place.field);
        match self.in_doubt_until(write).await {
            Err(error) if error.code == Some(409) => Ok(false),
            result => result
                .map(|_| true)
                .with_context(|| format!("cannot change {place}")),
        }
    }

    fn late_write(&self) -> LateWrite {
        match self.in_doubt.get() {
            0 => LateWrite::RuledOut,
            _ => LateWrite::Possible,
        }
    }

    /// Ends once the objects have been read back without our changes.
    pub async fn restore(&self) -> Result<()> {
        let result = keep_trying("restore", async || {
            restore(&self.cluster, &self.entry, self.late_write()).await
        });
        result.await.map_err(|error| {
            let by_hand = self.by_hand.join("\n  ");
            anyhow::anyhow!("COULD NOT RESTORE: {error:#}. The janitor keeps trying. To undo by hand:\n  {by_hand}")
        })
    }

    /// If this fails or is never reached, the janitor process takes over when we exit.
    pub async fn close(&self) -> Result<()> {
        let result = keep_trying("clean up", async || {
            clean_up(&self.cluster, &self.entry, self.late_write()).await
        });
        result
            .await
            .context("it is restored, but the janitor has to finish cleaning up")?;
        if self.late_write() == LateWrite::RuledOut || self.entry.undo.copies.is_empty() {
            self.janitor.dismiss().await;
        }
        Ok(())
    }
}

async fn keep_trying(what: &str, attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(error) if start.elapsed() < RESTORE_TIMEOUT => {
                tracing::warn!("cannot {what} yet: {error:#}")
            }
            result => return result,
        }
        sleep(BEAT).await;
    }
}

/// For the janitor in the cluster.
async fn beat(cluster: Cluster, entry: Entry) {
    loop {
        sleep(BEAT).await;
        let now = [(HEARTBEAT, json!(Timestamp::now()))];
        let _ = timeout(2 * BEAT, entry.annotate(&cluster, None, &now)).await;
    }
}
