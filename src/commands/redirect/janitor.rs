//! Restores when the command cannot. One runs as a process beside the command, and one as a pod
//! beside the proxies.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::FutureExt;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::liveness::Pulse;
use super::restore::{clean_up, restore};
use crate::k8s::undo_record::{Entry, HEARTBEAT, JANITOR, State};
use crate::k8s::{Cluster, Object};

const LOOK: Duration = Duration::from_secs(1);
/// How long the command may be silent. A proxy inside the command stops when it does.
const SILENCE_LOCAL: Duration = Duration::from_secs(7);
const SILENCE_REMOTE: Duration = Duration::from_secs(15);
/// A janitor beside the command keeps trying for this long while the cluster is out of reach.
const PERSISTENCE: Duration = Duration::from_secs(24 * 3600);

/// `released` ends when the command has gone, or the janitor is told to stop.
pub async fn watch_over(
    cluster: &Cluster,
    record: &str,
    session: &str,
    in_cluster: bool,
    released: impl Future<Output = ()>,
) -> Result<()> {
    let mut released = pin!(released.fuse());
    let mut released_at: Option<Instant> = None;
    let (mut last, mut heard, mut pulse): (Option<Entry>, _, _) =
        (None, Instant::now(), Pulse::default());
    loop {
        tokio::select! {
            () = &mut released => released_at = Some(Instant::now()),
            () = sleep(if last.is_some() { LOOK } else { LOOK / 10 }) => {}
        }
        let entry = match (
            timeout(5 * LOOK, Entry::fetch(cluster, record, session)).await,
            last.take(),
        ) {
            (Ok(Ok(Some(entry))), earlier) => {
                if earlier.is_none_or(|earlier| {
                    earlier.annotation(HEARTBEAT) != entry.annotation(HEARTBEAT)
                }) {
                    heard = Instant::now();
                }
                entry
            }
            // Deleted by hand, which takes the proxies with it. What we remember still undoes it.
            (Ok(Ok(None)), Some(earlier)) => return restore(cluster, &earlier).await,
            // The record may have been on its way when the command died.
            (Ok(Ok(None)), None) if released_at.is_some_and(|at| at.elapsed() > 2 * LOOK) => {
                return Ok(());
            }
            // Its rights were deleted with everything else.
            (Ok(Err(error)), _)
                if in_cluster && released_at.is_some() && matches!(error.code, Some(401 | 403)) =>
            {
                return Ok(());
            }
            (_, earlier) if released_at.is_none_or(|at| at.elapsed() < PERSISTENCE) => {
                last = earlier;
                continue;
            }
            _ => anyhow::bail!("gave up on reaching the cluster"),
        };
        if in_cluster && entry.annotation(JANITOR).is_none() {
            let _ = entry.annotate(cluster, json!({JANITOR: "watching"})).await;
        }
        let silence = if entry.undo.proxies.is_empty() {
            SILENCE_LOCAL
        } else {
            SILENCE_REMOTE
        };
        let reason = match entry.state {
            State::Restored if in_cluster && released_at.is_some() => return Ok(()),
            _ if released_at.is_some() => Some("the command has gone, or the janitor is stopping"),
            _ if heard.elapsed() > silence => Some("the command has fallen silent"),
            // Whoever restored is cleaning up.
            State::Restored => None,
            State::Ending => Some("a restore was begun"),
            // A moment late, so that a command that is alive comes first.
            _ if entry.expires + LOOK < Timestamp::now() => Some("the time is up"),
            State::Switched
                if in_cluster && !pulse.any_alive(cluster, &entry.undo.proxies).await =>
            {
                Some("the proxy has died")
            }
            _ => None,
        };
        if let Some(reason) = reason {
            tracing::info!("restoring, since {reason}");
            // What this janitor may not delete goes with the record.
            match async {
                restore(cluster, &entry).await?;
                clean_up(cluster, &entry).await
            }
            .await
            {
                Ok(_) => return Ok(()),
                Err(error) => tracing::warn!("{error:#}; trying again"),
            }
        }
        last = Some(entry);
    }
}
