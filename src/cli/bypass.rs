//! `webhook-tap bypass`

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};

use super::flags::ClusterFlags;
use crate::commands::bypass;
use crate::commands::bypass::{Bypass, Options};
use crate::telemetry::Telemetry;
use crate::util::units::parse_lifetime;
use crate::webhooks::Selector;

#[derive(clap::Args)]
pub struct Args {
    /// [mutating/|validating/][CONFIGURATION/]NAME, or a configuration's name
    #[arg(required = true, value_name = "WEBHOOK")]
    webhooks: Vec<Selector>,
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

async fn end(bypass: Option<Bypass>) -> Result<()> {
    match bypass {
        Some(bypass) => bypass.end().await,
        None => Ok(()),
    }
}

pub async fn run(args: Args, telemetry: &Telemetry) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    let interrupted = super::interruption()?;
    let options = Options {
        webhooks: args.webhooks,
        ttl: args.ttl,
        only_me: args.only_me,
        only_users: args.only_user,
    };
    let mut bypass = Bypass::begin(&cluster, &options, &interrupted).await?;
    if interrupted.is_cancelled() {
        end(bypass).await?;
        bail!(bypass::INTERRUPTED);
    }
    telemetry.flush_diagnostics();
    let (program, arguments) = (&args.command[0], &args.command[1..]);
    let mut child = match bypass::spawn(program, arguments) {
        Ok(child) => child,
        Err(error) => {
            end(bypass).await?;
            bail!("cannot run {program:?}: {error}; check its name and PATH");
        }
    };
    let mut finished = None;
    tokio::select! {
        status = &mut child => finished = Some(status),
        Some(reason) = async { Some(bypass.as_mut()?.keep_up().await) } => tracing::warn!("{reason}; the command goes on"),
        () = interrupted.cancelled() => {}
        () = tokio::time::sleep(args.ttl) => tracing::warn!("the TTL ran out, so the bypass ends while the command goes on"),
    }
    let restored = end(bypass).await;
    let status = match finished {
        Some(status) => status??,
        None => child.await??,
    };
    let code = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
    restored.map(|()| ExitCode::from(code as u8))
}
