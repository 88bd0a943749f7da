//! `webhook-tap tail`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::flags::{ClusterFlags, FilterFlags, LiveViewFlags};
use crate::cluster::ObjectName;
use crate::commands::tail::{SidecarLogs, TailOptions};
use crate::output::RecordFormat;
use crate::record::RecordFilter;
use crate::util::units::parse_duration;
use crate::webhooks::WebhookSelector;

#[derive(clap::Args)]
pub struct Args {
    /// A webhook's name or a unique part of it, its configuration or its Service, or conversion/CRD
    #[arg(required_unless_present = "service")]
    webhook: Option<WebhookSelector>,
    /// Follow the pods of this Service instead, with all the webhooks that they serve
    #[arg(long, value_name = "NS/NAME", conflicts_with = "webhook")]
    service: Option<ObjectName>,
    /// Begin with the calls of this much of the past
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    since: Duration,
    /// Print those and exit
    #[arg(long)]
    no_follow: bool,
    /// The records' format [default: table on a terminal, json otherwise]
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<RecordFormat>,
    #[command(flatten)]
    live: LiveViewFlags,
    #[command(flatten)]
    filter: FilterFlags,
    /// The same as --object-namespace
    #[arg(long, short, value_name = "NS")]
    namespace: Vec<String>,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    let mut filter = RecordFilter::from(args.filter);
    filter.namespaces.extend(args.namespace);
    let options = TailOptions {
        webhook: args.webhook,
        service: args.service,
        since: args.since,
        follow: !args.no_follow,
        filter,
        format: args.output,
    };
    let logs = SidecarLogs::find(&cluster, options).await?;
    logs.print(&args.live.start()?, super::interrupted).await?;
    Ok(ExitCode::SUCCESS)
}
