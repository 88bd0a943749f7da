//! `webhook-tap status`

use std::process::ExitCode;

use anyhow::Result;

use super::flags::ClusterFlags;
use crate::commands::status;
use crate::output::ResultFormat;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let sessions = status::run(&args.cluster.connect().await?).await?;
    args.output
        .emit(&sessions, |style| status::text(&sessions, style))
        .await?;
    Ok(ExitCode::SUCCESS)
}
