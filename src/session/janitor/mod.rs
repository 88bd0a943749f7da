//! Restores when the command cannot. One runs as a process beside the command, and one as a pod
//! beside the proxies.

pub mod pipe;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use pipe::Sign;
use super::liveness::Pulse;
use super::restore::{delete_all, finish};
use super::revert_object::LateWrite;
use super::undo_record::{Entry, HEARTBEAT, JANITOR, State};
use crate::cluster::{ApiError, Cluster, Object};

const LOOK: Duration = Duration::from_secs(1);
/// How long the command may be silent. A proxy inside the command stops when it does.
const SILENCE_LOCAL: Duration = Duration::from_secs(7);
const SILENCE_REMOTE: Duration = Duration::from_secs(15);
/// Whoever began a restore gets this long to finish it.
const RESTORE_BY_OTHERS: Duration = Duration::from_secs(5);
/// The apiserver gives up on a write after 34 s.
const LATE_WRITES: Duration = Duration::from_secs(36);
/// A janitor beside the command keeps trying for this long while the cluster is out of reach.
const PERSISTENCE: Duration = Duration::from_secs(24 * 3600);

pub struct Janitor<'a> {
    pub cluster: &'a Cluster,
    pub record: &'a str,
    pub session: &'a str,
    /// `None` in a pod, which hears of the command only through the record's heartbeat.
    pub lifeline: Option<watch::Receiver<Sign>>,
    /// It is told to stop.
    pub stopping: CancellationToken,
    /// Takes the reason for a restore that the command should know of.
    pub tell: &'a dyn Fn(&str),
}

/// What the janitor has seen, besides the record.
#[derive(Default)]
struct Evidence {
    is_released: bool,
    silent_for: Duration,
    in_this_state_for: Duration,
}

#[derive(Debug, PartialEq)]
enum Reason {
    Released,
    Silent,
    Unfinished,
    Expired,
    ProxyDied,
}

impl Reason {
    fn of(entry: &Entry, evidence: &Evidence, now: Timestamp) -> Option<Self> {
        let silence = if entry.undo.proxies.is_empty() {
            SILENCE_LOCAL
        } else {
            SILENCE_REMOTE
        };
        match entry.state {
            _ if evidence.is_released => Some(Self::Released),
            _ if evidence.silent_for > silence => Some(Self::Silent),
            // Whoever restored is cleaning up.
            State::Restored => None,
            State::Ending => {
                (evidence.in_this_state_for > RESTORE_BY_OTHERS).then_some(Self::Unfinished)
            }
            // A moment late, so that a command that is alive comes first.
            _ => (entry.expires + LOOK < now).then_some(Self::Expired),
        }
    }

    fn as_str(&self) -> &'static str {
        match self {
            Self::Released => "the command has gone, or the janitor is stopping",
            Self::Silent => "the command has fallen silent",
            Self::Unfinished => "a restore was begun",
            Self::Expired => "the time is up",
            Self::ProxyDied => "the proxy has died",
        }
    }
}

impl Janitor<'_> {
    pub async fn run(&self) -> Result<()> {
        match self.until_restored().await? {
            Some(entry) if self.lifeline.is_some() && !entry.undo.copies.is_empty() => {
                self.sweep(&entry).await
            }
            _ => {}
        }
        Ok(())
    }

    fn sign(&self) -> Option<Sign> {
        Some(*self.lifeline.as_ref()?.borrow())
    }

    fn is_released(&self) -> bool {
        self.stopping.is_cancelled() || self.sign() == Some(Sign::Gone)
    }

    /// Waits, but not past the command's end.
    async fn pause(&self, length: Duration) {
        let mut lifeline = self.lifeline.clone();
        let has_left = async {
            lifeline
                .as_mut()?
                .wait_for(|sign| !matches!(sign, Sign::HeardAt(_)))
                .await
                .ok()
                .map(drop)
        };
        let is_new = !self.is_released();
        tokio::select! {
            () = sleep(length) => {}
            () = self.stopping.cancelled(), if is_new => {}
            Some(()) = has_left, if is_new => {}
        }
    }

    /// Returns the record as it was last seen, unless the command has seen to everything.
    async fn until_restored(&self) -> Result<Option<Entry>> {
        let (cluster, in_cluster) = (self.cluster, self.lifeline.is_none());
        let (mut last, mut pulse, mut released_at) = (None::<Entry>, Pulse::default(), None);
        let (mut heartbeat_at, mut state_since) = (Instant::now(), Instant::now());
        loop {
            self.pause(if last.is_some() || released_at.is_some() {
                LOOK
            } else {
                LOOK / 10
            })
            .await;
            released_at = released_at.or(self.is_released().then(Instant::now));
            let released_for = released_at.map_or(Duration::ZERO, |at| at.elapsed());
            if released_for > PERSISTENCE {
                bail!("gave up on reaching the cluster");
            }
            let asked = Instant::now();
            // With no earlier sight of the record there is nothing to do but wait for it.
            let max_wait = if last.is_some() {
                5 * LOOK
            } else {
                PERSISTENCE
            };
            let found = timeout(max_wait, Entry::fetch(cluster, self.record, self.session)).await;
            if self.sign() == Some(Sign::Dismissed) {
                return Ok(None);
            }
            // While the apiserver is away or slow, the command cannot be heard through it.
            if !matches!(found, Ok(Ok(_))) || asked.elapsed() > 2 * LOOK {
                heartbeat_at = Instant::now();
            }
            let entry = match (found, &last) {
                (Ok(Ok(Some(entry))), _) => entry,
                // If it was deleted by hand, what we remember still undoes it.
                (Ok(Ok(None)), Some(earlier)) => {
                    match finish(cluster, earlier, LateWrite::RuledOut).await {
                        Ok(()) => return Ok(last),
                        Err(_) => continue,
                    }
                }
                // The record may have been on its way when the command died.
                (Ok(Ok(None)), None) if released_for > LATE_WRITES => return Ok(None),
                // Its rights were deleted with everything else.
                (
                    Ok(Err(ApiError {
                        code: Some(401 | 403),
                        ..
                    })),
                    _,
                ) if in_cluster && released_at.is_some() => return Ok(None),
                // A slow apiserver may still take the restoring write.
                (_, Some(earlier)) => earlier.clone(),
                (_, None) => continue,
            };
            let earlier = last.replace(entry.clone());
            if earlier
                .as_ref()
                .is_none_or(|earlier| earlier.annotation(HEARTBEAT) != entry.annotation(HEARTBEAT))
            {
                heartbeat_at = Instant::now();
            }
            if earlier.is_none_or(|earlier| earlier.state != entry.state) {
                state_since = Instant::now();
            }
            if in_cluster && entry.state == State::Restored && released_at.is_some() {
                return Ok(None);
            }
            if in_cluster && entry.annotation(JANITOR).is_none() {
                let _ = entry
                    .annotate(cluster, None, &[(JANITOR, "watching".into())])
                    .await;
            }
            let heard_at = if let Some(Sign::HeardAt(at)) = self.sign() {
                at
            } else {
                heartbeat_at
            };
            let evidence = Evidence {
                is_released: released_at.is_some(),
                silent_for: heard_at.elapsed(),
                in_this_state_for: state_since.elapsed(),
            };
            let mut reason = Reason::of(&entry, &evidence, Timestamp::now());
            if in_cluster && entry.state == State::Switched && reason.is_none() {
                reason = (!pulse.any_alive(cluster, &entry.undo.proxies).await)
                    .then_some(Reason::ProxyDied);
            }
            let Some(reason) = reason else { continue };
            tracing::info!("restoring, since {}", reason.as_str());
            if reason == Reason::Silent && entry.state <= State::Switched {
                (self.tell)("this command had stopped responding");
            }
            match finish(cluster, &entry, LateWrite::Possible).await {
                Ok(()) => return Ok(last),
                Err(error) => tracing::warn!("{error:#}; trying again"),
            }
        }
    }

    /// No fence stops the creation of a copy, so it looks for one until none can arrive any more.
    async fn sweep(&self, entry: &Entry) {
        while !self.is_released() {
            if self.sign() == Some(Sign::Dismissed) {
                return;
            }
            self.pause(LOOK).await;
        }
        let start = Instant::now();
        while start.elapsed() < LATE_WRITES && !self.stopping.is_cancelled() {
            let _ = delete_all(self.cluster, entry, &entry.undo.copies).await;
            sleep(LOOK).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::undo_record::{Kind, Undo};

    #[test]
    fn it_steps_in_only_when_nobody_else_will() {
        let seconds = Duration::from_secs;
        let silent = |length| Evidence {
            silent_for: seconds(length),
            ..Evidence::default()
        };
        let stuck = Evidence {
            in_this_state_for: seconds(6),
            ..Evidence::default()
        };
        let released = Evidence {
            is_released: true,
            ..Evidence::default()
        };
        for (state, evidence, overdue, expected) in [
            (State::Switched, silent(6), 0, None),
            (State::Switched, silent(8), 0, Some(Reason::Silent)),
            (State::Switched, silent(0), 2, Some(Reason::Expired)),
            (State::Ending, silent(0), 2, None),
            (State::Ending, stuck, 0, Some(Reason::Unfinished)),
            (State::Restored, silent(0), 60, None),
            (State::Restored, released, 0, Some(Reason::Released)),
        ] {
            let undo = Undo::new(
                Kind::Bypass,
                "1".into(),
                String::new(),
                Vec::new(),
                Vec::new(),
            );
            let entry = Entry {
                undo,
                state,
                expires: Timestamp::UNIX_EPOCH,
                metadata: Default::default(),
            };
            let now = entry.expires + seconds(overdue);
            assert_eq!(Reason::of(&entry, &evidence, now), expected, "{state}");
        }
    }
}
