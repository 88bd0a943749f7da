//! `webhook-tap detach`

use std::process::ExitCode;

use anyhow::Result;

use super::flags::ClusterFlags;
use crate::commands::detach;
use crate::webhooks::WebhookSelector;

#[derive(clap::Args)]
pub struct Args {
    /// The webhook, as `status` lists it
    #[arg(required_unless_present = "all")]
    webhook: Option<WebhookSelector>,
    /// Every redirect, bypass and trace in the cluster
    #[arg(long, conflicts_with = "webhook")]
    all: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    detach::run(&cluster, args.webhook.as_ref()).await?;
    Ok(ExitCode::SUCCESS)
}
