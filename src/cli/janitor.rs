//! `webhook-tap janitor`, which `attach` and `bypass` start.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::flags::ClusterFlags;
use crate::session::janitor::{Janitor, pipe};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    record: String,
    #[arg(long)]
    session: String,
    /// In a pod. Otherwise the command is heard on stdin
    #[arg(long)]
    in_cluster: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (_ignored, interrupted) = (signal(SignalKind::hangup())?, super::interrupted()?);
    let (cluster, lifeline) = if args.in_cluster {
        (args.cluster.connect().await?, None)
    } else {
        pipe::listen()
            .await
            .map(|(cluster, lifeline)| (cluster, Some(lifeline)))?
    };
    // The command reads these lines, if it is still there.
    let tell = |line: &str| drop(writeln!(std::io::stdout(), "{line}"));
    let stopping = CancellationToken::new();
    let stop = stopping.clone();
    tokio::spawn(async move {
        interrupted.await;
        stop.cancel();
    });
    tell("ready");
    let janitor = Janitor {
        cluster: &cluster,
        record: &args.record,
        session: &args.session,
        lifeline,
        stopping,
        tell: &tell,
    };
    janitor.run().await.map(|()| ExitCode::SUCCESS)
}
