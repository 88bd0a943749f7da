//! `check`: finds the faults that stop calls from arriving. It stores nothing in the cluster.
//!
//! It has three steps:
//!
//! 1. `gather` does all the I/O, the probe's too, and gives the `Evidence`.
//! 2. Each of the `rules` is a pure function from the evidence to findings. No rule sees the
//!    findings of another.
//! 3. `reconcile` decides, once, which findings supersede or follow from which.
//!
//! Only then is each `Fix` put into words, for the `CheckReport`.

mod evidence;
mod finding;
mod fix;
mod gather;
mod hop;
mod reconcile;
mod report;
mod rules;
mod text;

use anyhow::Result;
use indicatif::ProgressBar;
use serde_json::Value;

use crate::cluster::Cluster;
use crate::record::TextPolicy;
use crate::webhooks::WebhookSelector;
pub use report::CheckReport;
pub use text::text;

/// What to check.
pub struct CheckOptions {
    /// With a selector, only what bears on the chosen webhooks is reported.
    pub selector: Option<WebhookSelector>,
    /// The objects of `-f`.
    pub objects: Vec<Value>,
    /// The namespace of those objects that name none, if it is not the context's.
    pub namespace: Option<String>,
    pub probe: Option<ProbeOptions>,
}

/// How to probe each chosen webhook.
#[derive(Clone, Copy)]
pub struct ProbeOptions {
    /// How many requests go through the apiserver.
    pub count: u32,
    pub text_policy: TextPolicy,
}

/// Checks the webhooks of a cluster.
#[tracing::instrument(skip_all)]
pub async fn check(
    cluster: &Cluster,
    options: &CheckOptions,
    progress: &ProgressBar,
) -> Result<CheckReport> {
    let evidence = gather::gather(cluster, options, progress).await?;
    let findings = rules::run(&evidence);
    let reconciled = reconcile::reconcile(&evidence, findings);
    Ok(CheckReport::new(&evidence, reconciled))
}
