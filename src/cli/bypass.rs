//! `webhook-tap bypass`

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::flags::ClusterFlags;
use crate::commands::bypass::{self, BypassOptions};
use crate::telemetry::Telemetry;
use crate::util::units::parse_lifetime;
use crate::webhooks::WebhookSelector;

#[derive(clap::Args)]
pub struct Args {
    /// A webhook's name or a unique part of it, its configuration or its Service
    #[arg(required = true, value_name = "WEBHOOK")]
    webhooks: Vec<WebhookSelector>,
    /// Restore after this long, even if the command is still running
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_lifetime)]
    ttl: Duration,
    /// Only for your own requests. Controllers create pods under their own names
    #[arg(long)]
    only_me: bool,
    /// Only for this user's requests; repeatable
    #[arg(long, value_name = "USER")]
    only_user: Vec<String>,
    /// What to run meanwhile. Its exit code is passed on
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args, telemetry: &Telemetry) -> Result<ExitCode> {
    let options = BypassOptions {
        webhooks: args.webhooks,
        ttl: args.ttl,
        only_me: args.only_me,
        only_users: args.only_user,
        command: args.command,
    };
    let cluster = args.cluster.connect().await?;
    let status = bypass::run(&cluster, &options, telemetry, &super::interruption()?).await?;
    // A shell reports death by a signal in the same way.
    let code = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
    Ok(ExitCode::from(code as u8))
}
