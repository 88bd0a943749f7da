//! `webhook-tap tail`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::output::Records;
use crate::k8s::pod_logs::{Follower, has_sidecar};
use crate::k8s::{Access, ObjectName, Selector, kinds, labels};
use crate::record::{Filter, Record};
use crate::telemetry::Format;
use crate::util::text::counted;
use crate::util::units::parse_duration;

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
    output: Option<Format>,
    #[command(flatten)]
    live: crate::commands::view::LiveArgs,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    cluster: Access,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    let (mut chosen, mut name) = (Vec::new(), args.service.unwrap_or_default());
    if let Some(selector) = &args.webhook {
        chosen = selector.choose(&cluster.webhooks(Some(selector)).await?)?;
        name = selector.one_service(&chosen)?.service;
    } else if name.namespace.is_empty() {
        cluster.client.default_namespace().clone_into(&mut name.namespace);
    }
    let service = cluster.service(&name).await?;
    let selector = labels::service_query(&service)
        .with_context(|| format!("the Service {name} has no selector, so it has no pods to follow"))?;
    let mut pods = cluster.list(kinds::PODS, &name.namespace, &selector).await?;
    let total = pods.len();
    pods.retain(has_sidecar);
    match (pods.len(), total) {
        (0, 1..) => bail!("no pod behind the Service {name} has the sidecar; add it with `webhook-tap inject`"),
        (0, 0) if args.no_follow => bail!("the Service {name} has no pods; start its workload"),
        (with, _) if with < total => tracing::warn!(
            "only {with} of {} have the sidecar; calls to the others are not shown",
            counted(total, "pod")
        ),
        _ => tracing::info!("reading {} behind the Service {name}", counted(total, "pod")),
    }

    // By path, since a sidecar does not know the names of webhooks that register themselves.
    let paths: Vec<String> = chosen.iter().map(|webhook| webhook.path().trim_end_matches('/').to_owned()).collect();
    let is_chosen = |path: &str| paths.is_empty() || paths.iter().any(|chosen| chosen == path.trim_end_matches('/'));
    let by_name = |record: &Record| {
        record
            .webhook
            .iter()
            .flat_map(|names| names.split(','))
            .any(|name| chosen.iter().any(|webhook| webhook.name == name))
    };
    let wanted = |record: &Record| {
        (record.path.as_deref().is_none_or(is_chosen) || by_name(record)) && args.filter.admits(record)
    };

    let mut follower = Follower::new(&cluster, &name.namespace, &selector, Timestamp::now() - args.since);
    let live = args.live.start()?;
    let mut out = Records::new(args.output);
    if !out.print(live.show(&follower.backlog(&pods, wanted).await?)).await? || args.no_follow {
        return Ok(ExitCode::SUCCESS);
    }
    let streaming = async {
        while out.print(live.show(&follower.next(wanted).await)).await? {}
        anyhow::Ok(())
    };
    tokio::select! {
        result = streaming => result?,
        () = super::interrupted()? => drop(tokio::time::timeout(Duration::from_secs(1), out.print(&follower.release(Duration::ZERO))).await),
    }
    Ok(ExitCode::SUCCESS)
}
