//! `webhook-tap bench`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::flags::{PlacementFlags, TargetFlags, parse_rate};
use crate::commands::bench;
use crate::commands::bench::html;
use crate::commands::bench::{Baseline, Judgement, Results, Route, Run, Threshold, text};
use crate::load::{Guards, Inputs, Where};
use crate::output::stdout::{Document, progress_bar};
use crate::util::text::printable_json;
use crate::util::units::{parse_lifetime, show_duration};

const NAMESPACE_HELP: &str = "The namespace of manifests that name none; with --in-cluster, where the pod runs instead of the webhook's";

#[derive(clap::Args)]
#[command(mut_arg("namespace", |flag| flag.help(NAMESPACE_HELP)))]
pub struct Args {
    /// A URL, or a live webhook's name
    #[arg(value_name = "URL|WEBHOOK")]
    target: Where,
    /// Reviews, captures or plain manifests to send in turn [default: what the webhook's rules match; for a URL, a Pod]
    #[arg(long, short = 'f', value_name = "FILE", num_args = 1..)]
    review: Vec<PathBuf>,
    /// Calls a second; with --sweep, the first rate
    #[arg(long, value_name = "N", default_value = "20", value_parser = parse_rate)]
    rate: f64,
    /// How long to send; with --sweep, at each rate
    #[arg(long, default_value = "10s", value_parser = parse_lifetime)]
    duration: Duration,
    /// Find the highest rate at which no call fails and no backlog grows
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
    /// Exit 1 if this run is worse than that earlier `-o json`
    #[arg(long, value_name = "FILE", conflicts_with = "compare")]
    baseline: Option<PathBuf>,
    /// How much worse than the baseline a figure may be, beyond chance
    #[arg(long, value_name = "PERCENT", default_value = "20%", requires = "baseline", value_parser = parse_percent)]
    tolerance: f64,
    /// Also write the results and their plots as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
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

fn parse_percent(text: &str) -> Result<f64, String> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    percent
        .filter(|percent| (0.0..=1e4).contains(percent))
        .ok_or_else(|| "give a percentage, such as 20%".into())
}

fn flag(name: &str, path: &Path) -> String {
    format!("--{name} {}", path.display())
}

impl Args {
    fn route(&self) -> Route {
        match (self.through_apiserver, self.in_cluster) {
            (true, _) => Route::Apiserver,
            (_, true) => Route::InCluster,
            _ => Route::Direct,
        }
    }

    fn read_baseline(&self, path: &Path) -> Result<Baseline> {
        let baseline = Baseline::read(path)?;
        baseline.check((!self.sweep).then_some(self.rate), self.route())?;
        Ok(baseline)
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    if let Some(path) = &args.html {
        html::FILE
            .check_with_folder(path)
            .with_context(|| flag("html", path))?;
    }
    let baseline = (args.baseline.as_ref())
        .map(|path| {
            args.read_baseline(path)
                .with_context(|| flag("baseline", path))
        })
        .transpose()?;
    let mut results = measure(&args).await?;
    results.baseline = baseline.map(|baseline| baseline.compare(&results, args.tolerance));
    let document = match args.output {
        Document::Json => format!("{}\n", printable_json(&serde_json::to_string(&results)?)),
        Document::Text => text::text(&results),
    };
    args.output.print(document).await?;
    for caveat in text::caveats(&results) {
        tracing::warn!("{caveat}");
    }
    if let Some(path) = &args.html {
        html::write(path, &results).with_context(|| flag("html", path))?;
    }
    let has_failed = is_failure(&results, &args.fail_if);
    match &results.baseline {
        Some(comparison) if comparison.result == Judgement::Regressed => {
            tracing::error!("{}", comparison.sentence());
            Ok(ExitCode::FAILURE)
        }
        _ if has_failed => Ok(ExitCode::FAILURE),
        Some(comparison) if comparison.result == Judgement::NotComparable => {
            bail!("{}", comparison.sentence())
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

async fn measure(args: &Args) -> Result<Results> {
    let mut guards = Guards::from(args.target_flags.clone());
    let namespace = args
        .placement
        .namespace
        .clone()
        .filter(|name| !name.is_empty());
    if namespace.is_some() && !args.in_cluster {
        guards.cluster.namespace = namespace;
    }
    let mut inputs = Inputs::read(&args.review)?.in_namespace(guards.cluster.namespace.clone());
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
            if !args.through_apiserver {
                inputs = inputs
                    .for_webhook(&cluster, &webhook, guards.text_policy)
                    .await?;
            }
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
    let mut results = match &live {
        Some((cluster, webhook)) if args.through_apiserver => {
            bench::through_apiserver(&run, cluster, webhook, &inputs).await?
        }
        Some((cluster, webhook)) if args.in_cluster => {
            let placement = args.placement.clone().resolve(cluster).await?;
            bench::run_in_cluster(&run, cluster, webhook, &placement, &inputs, dry_run).await?
        }
        Some((cluster, webhook)) => {
            destinations.insert(0, guards.at_webhook(cluster, webhook).await?);
            run.direct(&destinations, &inputs, dry_run).await?
        }
        None => run.direct(&destinations, &inputs, dry_run).await?,
    };
    run.progress.finish_and_clear();
    if !args.through_apiserver {
        results.reviews = Some(inputs.describe());
    }
    results.route = Some(args.route());
    Ok(results)
}

/// Any failed call is a failure, unless a threshold says how many may fail.
fn is_failure(results: &Results, thresholds: &[Threshold]) -> bool {
    let failed_open = results.failed_open.filter(|count| *count > 0);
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
