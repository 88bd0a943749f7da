//! The janitor, which undoes a session when its command cannot. One runs as a process beside the
//! command, and one as a pod beside the proxies. [`JanitorState`] describes its life.

pub mod pipe;
mod state;
#[cfg(test)]
mod state_tests;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::liveness::ProxyLiveness;
use super::restore::{clean_up, delete_all, restore, restore_and_clean_up};
use super::revert_object::LateWrite;
use super::undo_record::{JANITOR_ANNOTATION, SessionState, UndoRecord};
use crate::cluster::{Cluster, HasMetadata};
use pipe::{CommandPipe, CommandStatus};
use state::{
    JanitorObservation, JanitorState, RecordRead, RestoreReason, WRITE_TIMEOUT, WatchedRecord,
};

/// The pause between two reads of the record.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The pause while the command is about to write the record.
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a read may take before the janitor goes on with the record as it remembers it.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a janitor that is left alone keeps trying while the cluster is out of reach.
const GIVE_UP_AFTER: Duration = Duration::from_secs(24 * 3600);

/// The janitor of one session.
pub struct Janitor {
    cluster: Cluster,
    record_name: String,
    session: String,
    /// `None` in a pod, which hears of the command only through the record's heartbeat.
    command: Option<CommandPipe>,
    /// Cancelled by SIGINT or SIGTERM.
    stopping: CancellationToken,
    /// When the janitor first noticed that it is abandoned.
    abandoned_at: Option<Instant>,
    proxies: ProxyLiveness,
}

impl Janitor {
    pub fn new(
        cluster: Cluster,
        record_name: String,
        session: String,
        command: Option<CommandPipe>,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            cluster,
            record_name,
            session,
            command,
            stopping,
            abandoned_at: None,
            proxies: ProxyLiveness::default(),
        }
    }

    /// Runs until the session is undone, by this janitor or by anyone else.
    pub async fn run(mut self) -> Result<()> {
        let mut state = JanitorState::AwaitingRecord;
        while !matches!(state, JanitorState::Done) {
            state = self.step(state).await?;
        }
        Ok(())
    }

    /// Does the work of one state, and returns the next.
    async fn step(&mut self, state: JanitorState) -> Result<JanitorState> {
        Ok(match state {
            JanitorState::AwaitingRecord => {
                let is_abandoned = self.abandoned_at.is_some();
                self.pause(if is_abandoned {
                    POLL_INTERVAL
                } else {
                    FIRST_POLL_INTERVAL
                })
                .await;
                // With no record to remember, there is nothing to do but wait for the answer.
                let seen = self.observe(GIVE_UP_AFTER).await?;
                self.with_pod_duties(JanitorState::after_read(None, &seen))
                    .await
            }
            JanitorState::Watching(watched) => {
                self.pause(POLL_INTERVAL).await;
                let seen = self.observe(READ_TIMEOUT).await?;
                self.with_pod_duties(JanitorState::after_read(Some(watched), &seen))
                    .await
            }
            JanitorState::Restoring(watched, reason) => {
                match self.restore(&watched, reason).await {
                    Ok(()) => JanitorState::after_restore(watched.record, self.is_pod()),
                    Err(error) => {
                        tracing::warn!("{error:#}; trying again");
                        JanitorState::Watching(watched)
                    }
                }
            }
            JanitorState::AwaitingCommandExit(record) => {
                if self.is_abandoned() {
                    let until = Instant::now() + WRITE_TIMEOUT;
                    JanitorState::DeletingLateCopies { record, until }
                } else if self.command_status() == Some(CommandStatus::Finished) {
                    JanitorState::Done
                } else {
                    self.pause(POLL_INTERVAL).await;
                    JanitorState::AwaitingCommandExit(record)
                }
            }
            JanitorState::DeletingLateCopies { record, until } => {
                if Instant::now() >= until || self.stopping.is_cancelled() {
                    JanitorState::Done
                } else {
                    let _ = delete_all(&self.cluster, &record, &record.undo.copies).await;
                    sleep(POLL_INTERVAL).await;
                    JanitorState::DeletingLateCopies { record, until }
                }
            }
            JanitorState::Done => JanitorState::Done,
        })
    }

    fn is_pod(&self) -> bool {
        self.command.is_none()
    }

    fn command_status(&self) -> Option<CommandStatus> {
        self.command.as_ref().map(CommandPipe::status)
    }

    /// Whether the command has exited without finishing, or the janitor has been told to stop.
    fn is_abandoned(&self) -> bool {
        self.stopping.is_cancelled() || self.command_status() == Some(CommandStatus::Exited)
    }

    /// Sleeps, but wakes early if the command ends or the janitor is told to stop meanwhile.
    async fn pause(&self, length: Duration) {
        if self.is_abandoned() {
            return sleep(length).await;
        }
        let sleeping = self.stopping.run_until_cancelled(sleep(length));
        match &self.command {
            Some(command) => tokio::select! {
                _ = sleeping => {}
                () = command.until_closed() => {}
            },
            None => {
                sleeping.await;
            }
        }
    }

    /// Reads the record, and gathers all else that decides the next state.
    async fn observe(&mut self, read_timeout: Duration) -> Result<JanitorObservation> {
        if self.is_abandoned() {
            self.abandoned_at.get_or_insert_with(Instant::now);
        }
        let abandoned_for = self.abandoned_at.map(|at| at.elapsed());
        if abandoned_for > Some(GIVE_UP_AFTER) {
            bail!("gave up on reaching the cluster");
        }
        let start = Instant::now();
        let fetch = UndoRecord::fetch(&self.cluster, &self.record_name, &self.session);
        let read = match timeout(read_timeout, fetch).await {
            Ok(Ok(Some(record))) => RecordRead::Found(record.into()),
            Ok(Ok(None)) => RecordRead::NotFound,
            Ok(Err(error)) if matches!(error.code, Some(401 | 403)) => RecordRead::Forbidden,
            Ok(Err(_)) | Err(_) => RecordRead::Failed,
        };
        Ok(JanitorObservation {
            read,
            read_took: start.elapsed(),
            command: self.command_status(),
            abandoned_for,
            at: Instant::now(),
            now: Timestamp::now(),
        })
    }

    /// Does what only a watching pod does: it shows the command that it runs, and turns to
    /// `Restoring` if every proxy has died. Any other state is returned as it is.
    async fn with_pod_duties(&mut self, state: JanitorState) -> JanitorState {
        let watched = match state {
            JanitorState::Watching(watched) if self.is_pod() => watched,
            other => return other,
        };
        let record = &watched.record;
        if record.annotation(JANITOR_ANNOTATION).is_none() {
            let running = [(JANITOR_ANNOTATION, "watching".into())];
            let _ = record.annotate(&self.cluster, None, &running).await;
        }
        if record.state == SessionState::Switched
            && !self
                .proxies
                .any_alive(&self.cluster, &record.undo.proxies)
                .await
        {
            return JanitorState::Restoring(watched, RestoreReason::ProxyDied);
        }
        JanitorState::Watching(watched)
    }

    async fn restore(&self, watched: &WatchedRecord, reason: RestoreReason) -> Result<()> {
        let record = &watched.record;
        if reason == RestoreReason::RecordDeleted {
            // This is also how a session ends that someone else has undone, so nothing is logged.
            restore(&self.cluster, record, LateWrite::RuledOut).await?;
            return clean_up(&self.cluster, record, LateWrite::RuledOut).await;
        }
        tracing::info!("restoring, since {reason}");
        if let Some(command) = &self.command
            && reason == RestoreReason::CommandSilent
            && record.state <= SessionState::Switched
        {
            command.report_silence();
        }
        restore_and_clean_up(&self.cluster, record, LateWrite::Possible).await
    }
}
