//! The command's hold on a change: its janitor process, its undo record and its heartbeat.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio_util::task::AbortOnDropHandle;

use super::copies::Copies;
use super::restore::{self, edit};
use crate::k8s::kinds::VALIDATING;
use crate::k8s::undo_record::{EXPIRES, Entry, HEARTBEAT, STATE, State, Step, Undo, by_object};
use crate::k8s::{Access, Cluster, Object};

use crate::util::sync::lock;

const BEAT: Duration = Duration::from_secs(2);
/// The TTL starts at the switch. Until then the record expires after this.
pub const SET_UP_TIME: Duration = Duration::from_secs(300);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Guard {
    pub cluster: Cluster,
    pub entry: Entry,
    janitor: std::sync::Mutex<Child>,
    /// The janitor takes the end of this pipe for our death.
    _lifeline: Option<tokio::process::ChildStdin>,
    by_hand: Vec<String>,
    _heartbeat: AbortOnDropHandle<()>,
}

impl Guard {
    pub async fn open(cluster: &Cluster, access: &Access, undo: &Undo) -> Result<Self> {
        let mut janitor = start_janitor(access, undo)
            .await
            .context("cannot start the janitor process, so nothing was changed")?;
        let object = match cluster
            .create_as::<ValidatingWebhookConfiguration>(
                &undo.record(Timestamp::now() + SET_UP_TIME),
            )
            .await
        {
            Err(error) if error.code == Some(409) => {
                bail!(
                    "another {} of this webhook is active; see `webhook-tap status`",
                    undo.kind
                )
            }
            created => created.context("cannot write the undo record, so nothing was changed")?,
        };
        let entry = Entry::read(&object).context("the undo record lost its annotation")??;
        let by_hand = undo.by_hand(&access.kubectl());
        tracing::info!("wrote the undo record {}. To undo by hand:", object.name());
        by_hand
            .iter()
            .for_each(|command| tracing::info!("  {command}"));

        let (beating, client) = (entry.clone(), cluster.clone());
        let heartbeat = tokio::spawn(async move {
            let mut beat = tokio::time::interval_at(tokio::time::Instant::now() + BEAT, BEAT);
            beat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                beat.tick().await;
                let _ = tokio::time::timeout(
                    2 * BEAT,
                    beating.annotate(&client, json!({HEARTBEAT: Timestamp::now()})),
                )
                .await;
            }
        });
        Ok(Self {
            cluster: cluster.clone(),
            entry,
            _lifeline: janitor.stdin.take(),
            janitor: janitor.into(),
            by_hand,
            _heartbeat: AbortOnDropHandle::new(heartbeat),
        })
    }

    pub fn has_janitor(&self) -> bool {
        matches!(lock(&self.janitor).try_wait(), Ok(None))
    }

    /// The record as it is now, unless it has gone.
    pub async fn current(&self) -> Result<Option<Entry>> {
        Ok(Entry::fetch(&self.cluster, self.entry.name(), &self.entry.undo.session).await?)
    }

    /// Makes the changes, unless a janitor or `detach` has ended the session meanwhile.
    #[tracing::instrument(skip_all)]
    pub async fn switch(&self, ttl: Duration, copies: &Copies<'_>) -> Result<Timestamp> {
        let expires = Timestamp::now() + ttl;
        let at = |key: &str| format!("/metadata/annotations/{}", key.replace('/', "~1"));
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": self.entry.uid()},
            {"op": "test", "path": at(STATE), "value": State::Preparing},
            {"op": "replace", "path": at(STATE), "value": State::Switched},
            {"op": "replace", "path": at(EXPIRES), "value": expires},
        ]);
        self.cluster
            .patch(VALIDATING, "", self.entry.name(), &patch)
            .await
            .context("the session was ended before the switch")?;
        copies.create(&self.cluster).await?;
        self.make(Step::Switch).await?;
        Ok(expires)
    }

    pub async fn make(&self, step: Step) -> Result<()> {
        for changes in by_object(&self.entry.undo.changes_of(step)) {
            let place = changes[0].place();
            let make = |object: &mut Value| match changes.iter().all(|change| change.make(object)) {
                true => Ok(()),
                false => bail!("{place} has changed since it was read; try again"),
            };
            edit(&self.cluster, place, make).await?;
        }
        Ok(())
    }

    /// Whether a janitor or `detach` has begun to restore.
    pub async fn is_ended(&self) -> bool {
        let current = self.current().await;
        current.is_ok_and(|entry| entry.is_none_or(|entry| entry.state > State::Switched))
    }

    pub async fn restore(&self) -> Result<()> {
        let start = Instant::now();
        loop {
            match restore::restore(&self.cluster, &self.entry).await {
                Err(error) if start.elapsed() > RESTORE_TIMEOUT => {
                    bail!(
                        "COULD NOT RESTORE: {error:#}. The janitor keeps trying. To undo by hand:\n  {}",
                        self.by_hand.join("\n  ")
                    );
                }
                Err(error) => tracing::warn!("cannot restore yet: {error:#}"),
                Ok(()) => return Ok(()),
            }
            tokio::time::sleep(BEAT).await;
        }
    }

    /// If this fails or is never reached, the janitor process takes over when we exit.
    pub async fn close(&self) -> Result<()> {
        restore::report_leftovers(restore::clean_up(&self.cluster, &self.entry).await?);
        let _ = lock(&self.janitor).start_kill();
        Ok(())
    }
}

async fn start_janitor(access: &Access, undo: &Undo) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args([
            "janitor",
            "--record",
            &undo.record_name(),
            "--session",
            &undo.session,
        ])
        .args(access.flags());
    // In a group of its own, so that what the terminal sends to ours does not reach it.
    let mut janitor = command
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut said = janitor.stdout.take().context("it has no stdout")?;
    tokio::time::timeout(Duration::from_secs(60), said.read_u8())
        .await?
        .context("it exited; run the command again with a kubeconfig that is a file")?;
    Ok(janitor)
}
