//! `webhook-tap top`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::flags::ClusterFlags;
use crate::commands::top::{TopSampler, show_continuously, text};
use crate::output::ResultFormat;
use crate::util::units::parse_duration;
use crate::webhooks::WebhookSelector;

/// The shortest `--interval`.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// A webhook's name or a unique part of it, its configuration or its Service [default: all]
    webhook: Option<WebhookSelector>,
    /// Print one window, and end
    #[arg(long)]
    once: bool,
    /// The length of a window. Each costs every apiserver one read of its /metrics
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_interval)]
    interval: Duration,
    /// json is a document a line, unless --once is given
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    #[command(flatten)]
    cluster: ClusterFlags,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = parse_duration(text)?;
    if interval < MIN_INTERVAL {
        return Err("give 100ms or more: an apiserver's metrics are megabytes long".into());
    }
    Ok(interval)
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    let start = TopSampler::start(cluster, args.webhook, args.interval);
    if args.once {
        let report = start.await?.once().await?;
        args.output
            .emit(&report, |style| text::render(&report, style))
            .await?;
        return Ok(ExitCode::SUCCESS);
    }
    let interrupted = super::interrupted()?;
    tokio::select! {
        result = async { show_continuously(start.await?, args.output).await } => result?,
        () = interrupted => {}
    }
    Ok(ExitCode::SUCCESS)
}
