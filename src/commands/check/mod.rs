//! Finding the faults that stop calls from arriving. It only reads, and installs nothing.

mod deadlock;
mod discovery;
mod hazards;
mod probe;
mod report;
mod survey;
mod timeouts;
mod tls;
mod wiring;

use anyhow::Result;

use crate::k8s::{Cluster, Selector};
pub use probe::{matches, probe};
pub use report::{Report, Severity};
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
    let (handshakes, discovery, contests) = tokio::join!(
        tls::shake_hands(cluster, &survey, progress),
        discovery::check(cluster, &survey),
        hazards::contests(cluster, &survey)
    );
    for webhook in &survey.chosen {
        wiring::check(&survey, webhook, &handshakes, &mut report);
        tls::check(&survey, webhook, &handshakes, &mut report);
        hazards::check(&survey, webhook, &mut report);
        deadlock::check(&survey, webhook, &mut report);
    }
    timeouts::check(&survey, &mut report);
    hazards::overdue(&survey, &mut report);
    report.merge(discovery);
    report.merge(contests);
    report.webhooks = survey
        .chosen
        .iter()
        .map(|webhook| survey.row(webhook))
        .collect();
    Ok((survey, report))
}
