//! `webhook-tap bench`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};

use super::flags::{PlacementFlags, TargetFlags, parse_rate};
use super::output::{Document, print, progress_bar};
use crate::commands::bench::{self, Guards, Inputs, Results, Run, Threshold, Where, plot};
use crate::util::text::printable_json;
use crate::util::units::{parse_lifetime, show_duration};

#[derive(clap::Args)]
pub struct Args {
    /// A URL, or a live webhook's name
    #[arg(value_name = "URL|WEBHOOK")]
    target: Where,
    /// Reviews, captures or plain manifests to send in turn [default: a built-in Pod]
    #[arg(long, short = 'f', value_name = "FILE", num_args = 1..)]
    review: Vec<PathBuf>,
    /// Calls a second; with --sweep, the first rate
    #[arg(long, value_name = "N", default_value = "20", value_parser = parse_rate)]
    rate: f64,
    /// How long to send; with --sweep, at each rate
    #[arg(long, default_value = "10s", value_parser = parse_lifetime)]
    duration: Duration,
    /// Raise the rate by half at each step, and report the highest that fits the timeout
    #[arg(long)]
    sweep: bool,
    /// Where a sweep ends [default: 20 times --rate]
    #[arg(long, value_name = "N", requires = "sweep", value_parser = parse_rate)]
    max_rate: Option<f64>,
    /// Interleave with this second target, and give the difference
    #[arg(long, value_name = "URL", conflicts_with_all = ["sweep", "through_apiserver", "in_cluster"])]
    compare: Option<Where>,
    /// Send server-side dry runs, and so measure what users feel
    #[arg(long, conflicts_with_all = ["in_cluster", "no_dry_run"])]
    through_apiserver: bool,
    /// Send the load from a short-lived pod, to every replica
    #[arg(long)]
    in_cluster: bool,
    /// Exit 1 if this holds, as in 'p99>200ms' or 'failed>1%'; repeatable
    #[arg(long, value_name = "CONDITION")]
    fail_if: Vec<Threshold>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
    /// For the pod of --in-cluster: more URLs that share the rate, and the stop at 1% of failures
    #[arg(long, hide = true, conflicts_with = "compare")]
    replica: Vec<Where>,
    #[arg(long, hide = true)]
    careful: bool,
    #[command(flatten)]
    target_flags: TargetFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (inputs, guards) = (Inputs::read(&args.review)?, Guards::from(args.target_flags));
    let sweep_to = args
        .sweep
        .then(|| args.max_rate.unwrap_or(args.rate * 20.0).max(args.rate));
    let mut destinations = Vec::new();
    for other in args.compare.iter().chain(&args.replica) {
        let Where::Url(target, path) = other else {
            bail!("--compare takes a URL, with https://")
        };
        destinations.push(guards.at_url(target, path)?);
    }
    let live = match &args.target {
        Where::Url(..) if args.through_apiserver || args.in_cluster => {
            bail!("--through-apiserver and --in-cluster need a live webhook's name, not a URL")
        }
        Where::Url(target, path) => {
            destinations.insert(0, guards.at_url(target, path)?);
            None
        }
        Where::Webhook(selector) => {
            let (cluster, webhook) = guards.webhook(selector).await?;
            let rate = sweep_to.map_or(format!("{} calls a second for", args.rate), |highest| {
                format!(
                    "from {} up to {highest} calls a second, in steps of",
                    args.rate
                )
            });
            guards.confirm(
                &webhook,
                &format!("{rate} {}", show_duration(args.duration)),
            )?;
            Some((cluster, webhook))
        }
    };
    let run = Run {
        rate: args.rate,
        duration: args.duration,
        sweep_to,
        comparing: args.compare.is_some(),
        careful: args.careful || live.is_some(),
        timeout: guards.timeout(live.as_ref().map(|(_, webhook)| webhook)),
        text_policy: guards.text_policy,
        progress: progress_bar(0),
        interrupted: super::interruption()?,
    };
    let dry_run = !guards.no_dry_run;
    let results = match &live {
        Some((cluster, webhook)) if args.through_apiserver => {
            bench::through_apiserver(&run, cluster, webhook, &inputs).await?
        }
        Some((cluster, webhook)) if args.in_cluster => {
            let placement = args.placement.resolve(cluster).await?;
            bench::run_in_cluster(&run, cluster, webhook, &placement, &inputs, dry_run).await?
        }
        Some((cluster, webhook)) => {
            destinations.insert(0, guards.at_webhook(cluster, webhook).await?);
            run.direct(&destinations, &inputs, dry_run).await?
        }
        None => run.direct(&destinations, &inputs, dry_run).await?,
    };
    run.progress.finish_and_clear();
    print(match args.output {
        Document::Json => format!("{}\n", printable_json(&serde_json::to_string(&results)?)),
        Document::Text => plot::text(&results),
    })
    .await?;
    Ok(if is_failure(&results, &args.fail_if) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// Any failed call is a failure, unless a threshold says how many may fail.
fn is_failure(results: &Results, thresholds: &[Threshold]) -> bool {
    let last = results.sweep.last().unwrap_or(&results.overall);
    if !last.kept_up {
        tracing::warn!(
            "we could not keep up with {} calls/s: over 1% left more than 10 ms late, so part of the latency is ours",
            last.rate
        );
    }
    last.stopped
        .iter()
        .for_each(|why| tracing::warn!("stopped early: {why}"));
    last.first_failure
        .iter()
        .for_each(|failure| tracing::warn!("the first failure was at {failure}"));
    let failed_open = results
        .failed_open
        .filter(|count| *count > 0)
        .inspect(|count| {
            tracing::warn!("the apiserver counted {count} calls that failed open meanwhile")
        });

    let measured = || [&results.overall].into_iter().chain(&results.compared);
    let breaches: Vec<String> = thresholds
        .iter()
        .flat_map(|threshold| measured().filter_map(|measured| threshold.breach(measured)))
        .collect();
    breaches
        .iter()
        .for_each(|breach| tracing::error!("{breach}"));
    let any_failed = measured().any(|measured| measured.failed() > 0)
        || (failed_open.is_some() && results.highest_rate.is_none());
    !breaches.is_empty()
        || (any_failed && !thresholds.iter().any(Threshold::is_about_failures))
        || (!results.sweep.is_empty() && results.highest_rate.is_none())
}
