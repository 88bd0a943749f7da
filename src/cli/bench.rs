//! `webhook-tap bench`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use super::flags::{PlacementFlags, TargetFlags, parse_rate};
use crate::commands::bench::{self, Baseline, BenchOptions, FailCondition, LoadPath, html, text};
use crate::load::{LoadOptions, UrlOrWebhook};
use crate::output::ResultFormat;
use crate::pods::spec::PodSettings;
use crate::util::units::parse_lifetime;

/// How many times the first rate a sweep goes up to, unless `--max-rate` says otherwise.
const DEFAULT_SWEEP_FACTOR: f64 = 20.0;

const NAMESPACE_HELP: &str = "The namespace of manifests that name none; \
    with --in-cluster, where the pod runs instead of the webhook's";

#[derive(clap::Args)]
#[command(mut_arg("namespace", |flag| flag.help(NAMESPACE_HELP)))]
pub struct Args {
    /// A URL, or a live webhook's name
    #[arg(value_name = "URL|WEBHOOK")]
    target: UrlOrWebhook,
    /// Reviews, captures or plain manifests to send in turn
    /// [default: what the webhook's rules match; for a URL, a Pod]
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
    #[arg(long, value_name = "URL")]
    #[arg(conflicts_with_all = ["sweep", "through_apiserver", "in_cluster"])]
    compare: Option<UrlOrWebhook>,
    /// Send server-side dry runs, and so measure what users feel
    #[arg(long, conflicts_with_all = ["in_cluster", "no_dry_run"])]
    through_apiserver: bool,
    /// Send the load from a short-lived pod, to every replica
    #[arg(long)]
    in_cluster: bool,
    /// Exit 1 if this holds, as in 'p99>200ms' or 'failed>1%'; repeatable
    #[arg(long, value_name = "CONDITION")]
    fail_if: Vec<FailCondition>,
    /// Exit 1 if this run is worse than that earlier `-o json`
    #[arg(long, value_name = "FILE", conflicts_with = "compare")]
    baseline: Option<PathBuf>,
    /// How much worse than the baseline a figure may be, beyond chance
    #[arg(long, value_name = "PERCENT", default_value = "20%")]
    #[arg(requires = "baseline", value_parser = parse_percent)]
    tolerance: f64,
    /// Also write the results and their plots as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    /// For the pod of --in-cluster: another URL that shares the rate
    #[arg(long, hide = true, conflicts_with = "compare")]
    replica: Vec<UrlOrWebhook>,
    /// For the pod of --in-cluster: stop at 1% of failures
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
    fn options(&self) -> BenchOptions {
        let path = match (self.through_apiserver, self.in_cluster) {
            (true, _) => LoadPath::Apiserver,
            (_, true) => LoadPath::InCluster,
            _ => LoadPath::Direct,
        };
        let mut load = LoadOptions::from(self.target_flags.clone());
        let pod = PodSettings::from(self.placement.clone());
        let has_namespace = pod.namespace.as_ref().is_some_and(|name| !name.is_empty());
        if self.in_cluster {
            // The flag then places the pod, and says nothing of the manifests.
            load.cluster.namespace = None;
        } else if has_namespace {
            load.cluster.namespace.clone_from(&pod.namespace);
        }
        let highest = self.max_rate.unwrap_or(self.rate * DEFAULT_SWEEP_FACTOR);
        BenchOptions {
            target: self.target.clone(),
            compare: self.compare.clone(),
            replicas: self.replica.clone(),
            path,
            review_files: self.review.clone(),
            rate: self.rate,
            duration: self.duration,
            sweep_to: self.sweep.then_some(highest.max(self.rate)),
            stops_on_failures: self.careful,
            load,
            pod,
        }
    }
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let options = args.options();
    if let Some(path) = &args.html {
        html::FILE
            .check_with_folder(path)
            .with_context(|| flag("html", path))?;
    }
    let baseline = match &args.baseline {
        Some(path) => {
            Some(Baseline::read_for(path, &options).with_context(|| flag("baseline", path))?)
        }
        None => None,
    };
    let mut result = bench::run(&options, super::interruption).await?;
    result.baseline = baseline.map(|baseline| baseline.compare(&result, args.tolerance));
    // On one line, since the result of a pod is read from its log.
    args.output
        .emit_line(&result, |_| text::text(&result))
        .await?;
    for caveat in text::caveats(&result) {
        tracing::warn!("{caveat}");
    }
    let verdict = bench::judge(&result, &args.fail_if);
    if let Some(path) = &args.html {
        html::write(path, &result, &verdict).with_context(|| flag("html", path))?;
    }
    match verdict {
        bench::BenchVerdict::Passed => Ok(ExitCode::SUCCESS),
        bench::BenchVerdict::Inconclusive(why) => Err(anyhow::Error::msg(why)),
        bench::BenchVerdict::Failed(reasons) => {
            for reason in reasons {
                tracing::error!("{reason}");
            }
            Ok(ExitCode::FAILURE)
        }
    }
}
