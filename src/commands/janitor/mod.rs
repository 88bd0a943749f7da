//! `janitor`: the hidden command that a session starts, beside itself and in a pod.

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::session::janitor::Janitor;
use crate::session::janitor::pipe::CommandPipe;

/// Watches one session until it is undone. A pod gives its own `cluster`. A janitor process has
/// none, and gets its credentials from the command, on stdin.
pub async fn run(
    cluster: Option<Cluster>,
    record_name: String,
    session: String,
    stop_signal: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let stopping = CancellationToken::new();
    let stop = stopping.clone();
    tokio::spawn(async move {
        stop_signal.await;
        stop.cancel();
    });
    let (cluster, command) = match cluster {
        Some(cluster) => (cluster, None),
        None => {
            let (cluster, command) = CommandPipe::open().await?;
            (cluster, Some(command))
        }
    };
    Janitor::new(cluster, record_name, session, command, stopping)
        .run()
        .await
}
