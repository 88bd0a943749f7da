//! `webhook-tap tail`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::flags::{ClusterFlags, FilterFlags, LiveViewFlags};
use crate::cluster::ObjectName;
use crate::commands::tail::{Options, Tail};
use crate::output::{RecordFormat, RecordPrinter};
use crate::util::units::parse_duration;
use crate::webhooks::Selector;

#[derive(clap::Args)]
#[command(mut_arg("object_namespace", |arg| arg.visible_alias("namespace").short('n')))]
pub struct Args {
    /// [mutating/|validating/][CONFIGURATION/]NAME, a configuration's name, or conversion/CRD
    #[arg(required_unless_present = "service")]
    webhook: Option<Selector>,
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
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    let options = Options {
        webhook: args.webhook,
        service: args.service,
        since: args.since,
        follow: !args.no_follow,
        filter: args.filter.into(),
    };
    let mut tail = Tail::start(&cluster, options).await?;
    let live = args.live.start()?;
    let mut out = RecordPrinter::new(args.output);
    if !out.print(live.show(&tail.backlog().await?)).await? || args.no_follow {
        return Ok(ExitCode::SUCCESS);
    }
    let streaming = async {
        while out.print(live.show(&tail.next().await)).await? {}
        anyhow::Ok(())
    };
    tokio::select! {
        result = streaming => result?,
        () = super::interrupted()? => drop(tokio::time::timeout(Duration::from_secs(1), out.print(&tail.finish())).await),
    }
    Ok(ExitCode::SUCCESS)
}
