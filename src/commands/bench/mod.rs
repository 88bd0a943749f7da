//! `bench`: measuring a webhook under load.
//!
//! The load takes one of three paths, each with a file: `direct`, `through_apiserver` and
//! `in_cluster`. `benchmark` sends it at one rate or in a sweep, whichever path it takes.

mod backlog;
mod baseline;
mod benchmark;
mod chart;
mod conclusion;
mod connections;
mod counted_calls;
mod direct;
mod fail_condition;
pub mod html;
mod in_cluster;
mod measurement;
mod result;
mod sweep;
pub mod text;
mod through_apiserver;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::load::{LoadOptions, LoadTarget, ReviewInputs, UrlOrWebhook};
use crate::output::progress_bar;
use crate::pods::spec::PodSettings;
use crate::util::units::show_duration;
use crate::webhooks::Registration;
pub use baseline::{Baseline, BaselineVerdict};
use benchmark::Benchmark;
pub use conclusion::{BenchVerdict, judge};
pub use fail_condition::FailCondition;
pub use result::{BenchResult, LoadPath, Measurement};

/// What to measure, and under what load.
pub struct BenchOptions {
    pub target: UrlOrWebhook,
    /// A second URL, which gets the same load so that the two can be compared.
    pub compare: Option<UrlOrWebhook>,
    /// More URLs, which share the load with the target.
    pub replicas: Vec<UrlOrWebhook>,
    pub path: LoadPath,
    pub review_files: Vec<PathBuf>,
    /// Calls a second, or the first rate of a sweep.
    pub rate: f64,
    pub duration: Duration,
    /// The highest rate of a sweep, if this is one.
    pub sweep_to: Option<f64>,
    /// Whether the load on a URL stops at 1% of failures, as that on a live webhook always does.
    pub stops_on_failures: bool,
    pub load: LoadOptions,
    /// The pod of `LoadPath::InCluster`.
    pub pod: PodSettings,
}

/// Sends the load, and returns what was measured. Signals are listened for only once the user has
/// agreed, so that Ctrl-C ends the question.
pub async fn run(
    options: &BenchOptions,
    listen_for_interrupt: impl FnOnce() -> Result<CancellationToken>,
) -> Result<BenchResult> {
    let load = &options.load;
    let inputs = ReviewInputs::read(&options.review_files)?;
    let inputs = inputs.in_namespace(load.cluster.namespace.clone());
    let other_targets = options.other_targets()?;
    let mut result = match &options.target {
        UrlOrWebhook::Url(..) if options.path != LoadPath::Direct => {
            bail!("--through-apiserver and --in-cluster need a live webhook's name, not a URL")
        }
        UrlOrWebhook::Url(target, path) => {
            let target = load.at_url(target, path)?;
            let benchmark = options.benchmark(None, listen_for_interrupt()?);
            direct::measure(&benchmark, target, other_targets, &inputs).await?
        }
        UrlOrWebhook::Webhook(selector) => {
            let (cluster, webhook) = load.webhook(selector).await?;
            load.confirm(&webhook, &options.describe_load())?;
            // The apiserver builds its own reviews.
            let inputs = match options.path {
                LoadPath::Apiserver => inputs,
                _ => {
                    inputs
                        .for_webhook(&cluster, &webhook, load.text_policy)
                        .await?
                }
            };
            let benchmark = options.benchmark(Some(&webhook), listen_for_interrupt()?);
            measure_live(
                options,
                &benchmark,
                &cluster,
                &webhook,
                other_targets,
                &inputs,
            )
            .await?
        }
    };
    result.route = Some(options.path);
    Ok(result)
}

async fn measure_live(
    options: &BenchOptions,
    benchmark: &Benchmark,
    cluster: &Cluster,
    webhook: &Registration,
    other_targets: Vec<LoadTarget>,
    inputs: &ReviewInputs,
) -> Result<BenchResult> {
    match options.path {
        LoadPath::Direct => {
            let target = options.load.at_webhook(cluster, webhook).await?;
            if target.uses_port_forward() {
                tracing::warn!(
                    "the times include the port-forward; --in-cluster needs none, and reaches \
                     every replica"
                );
            }
            direct::measure(benchmark, target, other_targets, inputs).await
        }
        LoadPath::Apiserver => {
            through_apiserver::measure(benchmark, cluster, webhook, inputs).await
        }
        LoadPath::InCluster => {
            let settings = options.pod.clone().prepare(cluster).await?;
            in_cluster::measure(benchmark, cluster, webhook, &settings, inputs).await
        }
    }
}

impl BenchOptions {
    fn other_targets(&self) -> Result<Vec<LoadTarget>> {
        let target = |other: &UrlOrWebhook| match other {
            UrlOrWebhook::Url(target, path) => self.load.at_url(target, path),
            UrlOrWebhook::Webhook(_) => bail!("--compare takes a URL, with https://"),
        };
        self.compare
            .iter()
            .chain(&self.replicas)
            .map(target)
            .collect()
    }

    /// The load, as the question before it puts it.
    fn describe_load(&self) -> String {
        let rate = self.rate;
        let duration = show_duration(self.duration);
        match self.sweep_to {
            Some(highest) => {
                format!("from {rate} up to {highest} calls a second, in steps of {duration}")
            }
            None => format!("{rate} calls a second for {duration}"),
        }
    }

    fn benchmark(&self, live: Option<&Registration>, interrupted: CancellationToken) -> Benchmark {
        Benchmark {
            rate: self.rate,
            duration: self.duration,
            sweep_to: self.sweep_to,
            comparing: self.compare.is_some(),
            stops_on_failures: self.stops_on_failures || live.is_some(),
            dry_run: !self.load.no_dry_run,
            timeout: self.load.timeout(live),
            text_policy: self.load.text_policy,
            progress: progress_bar(0),
            interrupted,
        }
    }
}
