//! Finding the faults that stop calls from arriving. It only reads, and installs nothing.
//!
//! The cluster is read first. Each `check` is then a pure function from what was read to findings.

mod ca_bundle;
mod certificate_faults;
mod certificates;
mod conclusion;
mod contention;
mod counters;
mod deadlock;
mod discovery;
mod foreign;
mod handshakes;
mod hazards;
mod hops;
mod index;
mod leftovers;
mod matches;
mod no_pods;
mod order;
mod pods;
mod probe;
mod proxy_fit;
mod reach;
mod report;
mod sidecar;
mod slowness;
mod surroundings;
mod survey;
#[cfg(test)]
mod tests;
mod timeouts;
mod wiring;

use anyhow::Result;

use crate::cluster::Cluster;
use crate::webhooks::Selector;
pub use hops::Status;
pub use matches::{default_namespace, matches};
pub use probe::{Options as ProbeOptions, probe};
pub use report::{Finding, Report, Row, Severity};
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
    let mut survey = Survey::take(cluster, selector, &mut report).await?;
    progress.set_message("shaking hands with each replica");
    let connections = async {
        let handshakes = handshakes::shake_hands(cluster, &survey, progress).await;
        (reach::ask(cluster, &survey, &handshakes).await, handshakes)
    };
    let ((reaches, handshakes), window, apis, rewritten, readiness) = tokio::join!(
        connections,
        counters::watch(cluster, &survey),
        discovery::read(cluster),
        contention::watch(cluster, &survey),
        sidecar::ask(cluster, &survey)
    );
    (survey.reaches, survey.window) = (reaches, window);
    for webhook in &survey.chosen {
        deadlock::check(&survey, webhook, &mut report);
        let sidecar = sidecar::check(&survey, webhook, &readiness, &mut report);
        report.webhooks.push(report::Row {
            sidecar,
            tried: hops::tried(&survey, webhook, &handshakes),
            ..survey.row(webhook)
        });
        wiring::check(&survey, webhook, &handshakes, &mut report);
        certificates::check(&survey, webhook, &handshakes, &mut report);
        reach::check(&survey, webhook, &mut report);
        counters::check(&survey, webhook, &mut report);
        hazards::check(&survey, webhook, &mut report);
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

/// Once the probes are in: why a webhook is slow, and which finding is the root cause.
pub async fn conclude(cluster: &Cluster, survey: &Survey, report: &mut Report) {
    for webhook in &survey.chosen {
        slowness::explain(cluster, survey, webhook, report).await;
        counters::note_unexplained(survey, webhook, report);
    }
    report.conclude(survey);
}
