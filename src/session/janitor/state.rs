//! The janitor's states, and the pure decision of which one follows a read of the undo record.

use std::fmt;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};

use super::pipe::CommandStatus;
use crate::cluster::HasMetadata;
use crate::session::undo_record::{HEARTBEAT_ANNOTATION, SessionState, UndoRecord};

/// How long a command that runs the proxy itself may be silent. Its calls fail meanwhile.
const LOCAL_SILENCE_LIMIT: Duration = Duration::from_secs(7);
/// How long a command whose proxies are pods may be silent.
const REMOTE_SILENCE_LIMIT: Duration = Duration::from_secs(15);
/// How long someone who has begun a restore is given to finish it.
const RESTORE_GRACE: Duration = Duration::from_secs(5);
/// How long after the expiry the janitor restores, so that a command that is alive comes first.
const EXPIRY_GRACE: SignedDuration = SignedDuration::from_secs(1);
/// A read that takes longer shows an apiserver too slow for heartbeats to be relied on.
const SLOW_READ: Duration = Duration::from_secs(2);
/// How long a write may be in flight. The apiserver gives up on one after 34 s.
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(36);

/// Where a janitor is in its life.
///
/// ```text
/// AwaitingRecord -> Watching <-> Restoring -> AwaitingCommandExit -> DeletingLateCopies -> Done
/// ```
///
/// Any state leads straight to `Done` once nothing is left for the janitor to do.
#[derive(Debug)]
pub enum JanitorState {
    /// The record has not been seen yet. The janitor process starts before it is written.
    AwaitingRecord,
    /// The session is in the command's hands. The janitor reads the record once a second, and looks
    /// for a reason to restore.
    Watching(WatchedRecord),
    /// The janitor undoes the session and cleans up. If that fails it goes back to `Watching`, and
    /// so reads the record before it tries again.
    Restoring(WatchedRecord, RestoreReason),
    /// The session is undone, but the command still exists and may yet create a copy of a
    /// configuration. Only the janitor process of a session with copies gets here.
    AwaitingCommandExit(UndoRecord),
    /// The command has gone. A CREATE of a copy may still be in flight, and has no resourceVersion
    /// to conflict on, so the janitor keeps deleting until the apiserver's write timeout has passed.
    DeletingLateCopies { record: UndoRecord, until: Instant },
    /// The janitor exits.
    Done,
}

/// The undo record as it was last read, and when its changing parts last changed.
#[derive(Debug)]
pub struct WatchedRecord {
    pub record: UndoRecord,
    /// When the heartbeat last changed, or last could not be read.
    heartbeat_at: Instant,
    /// When the record was first seen in its present state.
    state_since: Instant,
    /// The heartbeat's time, and when it was first read. The expiry is measured from that, since
    /// the janitor's wall clock need not agree with the one that the record was written by.
    clock: Option<(Timestamp, Instant)>,
}

/// Why a janitor restores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RestoreReason {
    /// The command has exited, or the janitor has been told to stop.
    Abandoned,
    CommandSilent,
    /// Someone else began to restore, and has not finished.
    RestoreUnfinished,
    Expired,
    ProxyDied,
    /// If the record was deleted by hand, what the janitor remembers of it still undoes the session.
    RecordDeleted,
}

impl fmt::Display for RestoreReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Abandoned => "the command has gone, or the janitor is stopping",
            Self::CommandSilent => "the command has fallen silent",
            Self::RestoreUnfinished => "a restore was begun",
            Self::Expired => "the time is up",
            Self::ProxyDied => "the proxy has died",
            Self::RecordDeleted => "the record has gone",
        })
    }
}

/// The result of one attempt to read the undo record.
pub enum RecordRead {
    Found(Box<UndoRecord>),
    NotFound,
    /// The apiserver answered 401 or 403.
    Forbidden,
    /// Any other error, or no answer in time.
    Failed,
}

/// All that the janitor knows after one attempt to read the undo record.
pub struct JanitorObservation {
    pub read: RecordRead,
    pub read_took: Duration,
    /// What the pipe tells of the command. `None` in a pod, which has only the heartbeat.
    pub command: Option<CommandStatus>,
    /// How long before the read the command exited or the janitor was told to stop, if either has
    /// happened.
    pub abandoned_for: Option<Duration>,
    /// When the read ended, by the monotonic clock and by the wall clock.
    pub at: Instant,
    pub now: Timestamp,
}

impl JanitorState {
    /// The state that follows a read of the record. `earlier` is `None` until it has been seen.
    pub fn after_read(earlier: Option<WatchedRecord>, seen: &JanitorObservation) -> Self {
        if seen.command == Some(CommandStatus::Finished) {
            return Self::Done;
        }
        let is_stopping_pod = seen.command.is_none() && seen.abandoned_for.is_some();
        let mut watched = match (&seen.read, earlier) {
            (RecordRead::Found(record), earlier) => {
                WatchedRecord::updated(earlier, record, seen.at)
            }
            (RecordRead::NotFound, Some(earlier)) => {
                return Self::Restoring(earlier, RestoreReason::RecordDeleted);
            }
            // Until then, the record may have been on its way when the command died.
            (RecordRead::NotFound, None) if seen.abandoned_for > Some(WRITE_TIMEOUT) => {
                return Self::Done;
            }
            // The pod's permissions were deleted with everything else.
            (RecordRead::Forbidden, _) if is_stopping_pod => return Self::Done,
            // An apiserver that fails a read may still take the restoring write.
            (_, Some(earlier)) => earlier,
            (_, None) => return Self::AwaitingRecord,
        };
        // While the apiserver is away or slow, the command cannot be heard through it.
        if !matches!(seen.read, RecordRead::Found(_)) || seen.read_took > SLOW_READ {
            watched.heartbeat_at = seen.at;
        }
        // Whoever restored is cleaning up, and has deleted this pod.
        if is_stopping_pod && watched.record.state == SessionState::Restored {
            return Self::Done;
        }
        match watched.reason_to_restore(seen) {
            Some(reason) => Self::Restoring(watched, reason),
            None => Self::Watching(watched),
        }
    }

    /// The state that follows a restore that succeeded.
    pub fn after_restore(record: UndoRecord, is_pod: bool) -> Self {
        if is_pod || record.undo.copies.is_empty() {
            Self::Done
        } else {
            Self::AwaitingCommandExit(record)
        }
    }
}

impl WatchedRecord {
    fn updated(earlier: Option<Self>, record: &UndoRecord, at: Instant) -> Self {
        let heartbeat = record.annotation(HEARTBEAT_ANNOTATION);
        let mut updated = Self {
            record: record.clone(),
            heartbeat_at: at,
            state_since: at,
            clock: heartbeat.and_then(|time| Some((time.parse().ok()?, at))),
        };
        let Some(earlier) = earlier else {
            return updated;
        };
        if earlier.record.annotation(HEARTBEAT_ANNOTATION) == heartbeat {
            updated.heartbeat_at = earlier.heartbeat_at;
            updated.clock = earlier.clock;
        }
        if earlier.record.state == record.state {
            updated.state_since = earlier.state_since;
        }
        updated
    }

    /// Why the janitor must restore now, if nobody else will.
    fn reason_to_restore(&self, seen: &JanitorObservation) -> Option<RestoreReason> {
        if seen.abandoned_for.is_some() {
            return Some(RestoreReason::Abandoned);
        }
        let heard_at = match seen.command {
            Some(CommandStatus::HeardAt(at)) => at,
            _ => self.heartbeat_at,
        };
        let silence_limit = if self.record.undo.proxies.is_empty() {
            LOCAL_SILENCE_LIMIT
        } else {
            REMOTE_SILENCE_LIMIT
        };
        if seen.at > heard_at + silence_limit {
            return Some(RestoreReason::CommandSilent);
        }
        match self.record.state {
            SessionState::Preparing | SessionState::Switched => {
                let (time, read_at) = self.clock.unwrap_or((seen.now, seen.at));
                let ttl_left = self.record.expires.duration_since(time);
                let ttl_left = Duration::try_from(ttl_left + EXPIRY_GRACE).unwrap_or_default();
                let is_expired = seen.at.duration_since(read_at) >= ttl_left;
                is_expired.then_some(RestoreReason::Expired)
            }
            SessionState::Ending => {
                let is_stuck = seen.at > self.state_since + RESTORE_GRACE;
                is_stuck.then_some(RestoreReason::RestoreUnfinished)
            }
            // Whoever restored is cleaning up.
            SessionState::Restored => None,
        }
    }
}
