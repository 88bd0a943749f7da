//! `webhook-tap janitor`, which `attach`, `bypass` and `trace` start.

use std::process::ExitCode;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::flags::ClusterFlags;
use crate::commands::janitor;

#[derive(clap::Args)]
pub struct Args {
    /// The name of the undo record
    #[arg(long)]
    record: String,
    /// The session's id
    #[arg(long)]
    session: String,
    /// In a pod. Otherwise the command is heard on stdin
    #[arg(long)]
    in_cluster: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    // While this handler exists, the closing of the command's terminal does not end the janitor.
    let _hang_up = signal(SignalKind::hangup())?;
    let stop_signal = super::interrupted()?;
    let cluster = if args.in_cluster {
        Some(args.cluster.connect().await?)
    } else {
        None
    };
    janitor::run(cluster, args.record, args.session, stop_signal).await?;
    Ok(ExitCode::SUCCESS)
}
