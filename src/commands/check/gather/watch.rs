//! Watching for a moment what changes: the apiservers' counts, and configurations that are
//! rewritten.

use futures_util::future::join_all;

use crate::cluster::{Cluster, HasMetadata};
use crate::commands::check::evidence::{Evidence, WATCH_TIME, WatchedCallCounts, recent_writers};
use crate::webhooks::{Apiservers, Registration, WebhookConfiguration};

/// How many more times a configuration is read while it is watched.
const READS: u32 = 10;

/// What every apiserver counts meanwhile, if a chosen webhook has ever failed.
pub async fn calls(cluster: &Cluster, evidence: &Evidence) -> Option<WatchedCallCounts> {
    let has_failed = |webhook: &Registration| {
        let total = evidence.total_calls(webhook);
        total.is_some_and(|total| total.failed + total.condition_errors > 0)
    };
    if !evidence.chosen.iter().any(has_failed) {
        return None;
    }
    let mut apiservers = Apiservers::find(cluster).await.ok()?;
    tokio::time::sleep(WATCH_TIME).await;
    Some(WatchedCallCounts {
        window: apiservers.next_window().await?,
        apiservers: apiservers.windows().len(),
    })
}

/// Each chosen configuration that was rewritten lately, as it was at every read.
pub async fn configurations(
    cluster: &Cluster,
    evidence: &Evidence,
) -> Vec<Vec<WebhookConfiguration>> {
    let rewritten = evidence.configurations.iter().filter(|configuration| {
        configuration.metadata.generation > Some(1)
            && recent_writers(configuration, evidence.now).next().is_some()
            && evidence.chosen_in(configuration).is_some()
    });
    let histories = join_all(rewritten.map(|first| history(cluster, first))).await;
    histories.into_iter().flatten().collect()
}

async fn history(
    cluster: &Cluster,
    first: &WebhookConfiguration,
) -> Option<Vec<WebhookConfiguration>> {
    let mut history = vec![first.clone()];
    for _ in 0..READS {
        tokio::time::sleep(WATCH_TIME / READS).await;
        let object = cluster.get_json(first.kind, "", first.name()).await.ok()?;
        history.push(WebhookConfiguration::read(&object)?);
    }
    Some(history)
}
