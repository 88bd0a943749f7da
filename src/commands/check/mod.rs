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

use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use serde_json::Value;

use crate::cluster::{Cluster, Polling};
use crate::output::NotChecked;
use crate::record::TextPolicy;
use crate::record::finding_code::Code;
use crate::util::text::some_of;
use crate::webhooks::WebhookSelector;
pub use finding::Severity;
pub use report::CheckReport;
pub use text::text;

/// The pause between two checks of `--wait`.
const WAIT_INTERVAL: Duration = Duration::from_secs(1);

/// What to check.
pub struct CheckOptions {
    /// With a selector, only what bears on the chosen webhooks is reported.
    pub selector: Option<WebhookSelector>,
    /// The objects of `-f`.
    pub objects: Vec<Value>,
    /// The namespace of those objects that name none, if it is not the context's.
    pub namespace: Option<String>,
    pub probe: Option<ProbeOptions>,
    /// The codes of the findings to leave out.
    pub ignored: Vec<Code>,
    /// The least grave finding that counts as a failure.
    pub fail_on: Severity,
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
    let reconciled = reconcile::reconcile(&evidence, findings, &options.ignored);
    Ok(CheckReport::new(
        &evidence,
        reconciled,
        options.probe.is_some(),
    ))
}

/// Checks again and again, until nothing fails and every probe is answered, or else for `timeout`.
/// Returns the last result. An error is waited out too, since the webhook may not be registered yet.
pub async fn wait(
    cluster: &Cluster,
    options: &CheckOptions,
    timeout: Duration,
    progress: &ProgressBar,
) -> Result<CheckReport> {
    let attempt = async || {
        cluster.forget_lost_request();
        match check(cluster, options, progress).await {
            Ok(report)
                if !report.has_finding(options.fail_on) && report.is_answered() != Some(false) =>
            {
                Ok(report)
            }
            unfinished => Err(unfinished),
        }
    };
    let mut report = Polling::new(WAIT_INTERVAL, timeout)
        .until_ok(attempt)
        .await
        .or_else(|last| last)?;
    if let Some(servers) = report
        .unanswered
        .as_ref()
        .filter(|servers| !servers.is_empty())
        && !report.has_finding(Severity::Error)
    {
        let what = format!("whether {} answers every apiserver", some_of(servers, 5));
        report.not_checked.push(NotChecked::failed(
            what,
            "no probe showed that in the time given",
        ));
    }
    Ok(report)
}
