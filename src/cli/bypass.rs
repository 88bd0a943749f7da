//! `webhook-tap bypass`

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::process::{Pid, Signal, kill_process};

use super::flags::ClusterFlags;
use crate::commands::redirect::bypass::{Bypass, Options};
use crate::k8s::Selector;
use crate::telemetry::Telemetry;
use crate::util::units::parse_lifetime;

/// A Ctrl-C at the terminal reaches the command too, which gets this long to act on it.
const OWN_SIGNAL_GRACE: Duration = Duration::from_secs(3);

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
    let mut bypass = Bypass::begin(&cluster, &args.cluster.access(), &options).await?;
    if interrupted.is_cancelled() {
        return end(bypass)
            .await
            .and(Err(anyhow!("interrupted before the command was started")));
    }
    telemetry.flush_diagnostics();
    let mut child = match tokio::process::Command::new(&args.command[0])
        .args(&args.command[1..])
        .spawn()
    {
        Ok(child) => child,
        Err(error) => {
            return end(bypass).await.and(Err(anyhow!(
                "cannot run {:?}: {error}; check its name and PATH",
                args.command[0]
            )));
        }
    };
    tokio::select! {
        _ = child.wait() => {}
        Some(reason) = async { Some(bypass.as_mut()?.keep_up().await) } => tracing::warn!("{reason}; the command goes on"),
        () = interrupted.cancelled() => {}
        () = tokio::time::sleep(args.ttl) => tracing::warn!("the TTL ran out, so the bypass ends while the command goes on"),
    }
    let restored = end(bypass).await;
    tokio::select! {
        _ = child.wait() => {}
        () = async { interrupted.cancelled().await; tokio::time::sleep(OWN_SIGNAL_GRACE).await } => {
            let _ = child.id().and_then(|id| Pid::from_raw(id as i32)).map(|pid| kill_process(pid, Signal::TERM));
        }
    }
    let status = child.wait().await?;
    restored
        .map(|()| ExitCode::from(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8))
}
