//! `webhook-tap janitor`, which `attach` and `bypass` start.

use std::process::ExitCode;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::flags::ClusterFlags;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    record: String,
    #[arg(long)]
    session: String,
    /// In a pod. Otherwise the end of stdin means that the command has gone
    #[arg(long)]
    in_cluster: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    let (_ignored, interrupted) = (signal(SignalKind::hangup())?, super::interrupted()?);
    let command_gone = async {
        super::output::print("ready\n").await.ok();
        match args.in_cluster {
            true => std::future::pending().await,
            false => drop(tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await),
        }
    };
    let released = async {
        tokio::select! {
            () = interrupted => {}
            () = command_gone => {}
        }
    };
    crate::commands::redirect::watch_over(
        &cluster,
        &args.record,
        &args.session,
        args.in_cluster,
        released,
    )
    .await
    .map(|()| ExitCode::SUCCESS)
}
