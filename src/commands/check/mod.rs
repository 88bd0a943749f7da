//! Finding the faults that stop calls from arriving. It only reads, and installs nothing.
//!
//! The cluster is read first. Each `check` is then a pure function from what was read to findings.

mod certificates;
mod contention;
mod deadlock;
mod discovery;
mod handshakes;
mod hazards;
mod index;
mod matches;
mod probe;
mod probe_verdict;
mod report;
mod sidecar;
mod survey;
#[cfg(test)]
mod tests;
mod timeouts;
mod wiring;

use anyhow::Result;

use crate::k8s::{Cluster, Selector};
pub use matches::{default_namespace, matches};
pub use probe::probe;
pub use report::{Report, Severity};
pub use sidecar::Sidecars;
pub use survey::Survey;

/// With a selector, only what bears on the chosen webhooks is reported.
#[tracing::instrument(skip_all)]
pub async fn check(
    cluster: &Cluster,
    selector: Option<&Selector>,
    progress: &indicatif::ProgressBar,
) -> Result<(Survey, Report)> {
    let mut report = Report::default();
    progress.set_message("reading the cluster");
    let survey = Survey::take(cluster, selector, &mut report).await?;
    progress.set_message("shaking hands with each replica");
    let (handshakes, apis, rewritten, readiness) = tokio::join!(
        handshakes::shake_hands(cluster, &survey, progress),
        discovery::read(cluster),
        contention::watch(cluster, &survey),
        sidecar::ask(cluster, &survey)
    );
    for webhook in &survey.chosen {
        let sidecar = sidecar::check(&survey, webhook, &readiness, &mut report);
        report.webhooks.push(report::Row {
            sidecar,
            ..survey.row(webhook)
        });
        wiring::check(&survey, webhook, &handshakes, &mut report);
        certificates::check(&survey, webhook, &handshakes, &mut report);
        hazards::check(&survey, webhook, &mut report);
        deadlock::check(&survey, webhook, &mut report);
    }
    timeouts::check(&survey, &mut report);
    hazards::overdue(&survey, &mut report);
    let apis = report.read("aggregated APIs", apis).unwrap_or_default();
    discovery::check(apis, survey.is_narrowed, &mut report);
    for looks in &rewritten {
        contention::check(&survey, looks, &mut report);
    }
    Ok((survey, report))
}
