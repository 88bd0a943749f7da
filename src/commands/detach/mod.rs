//! `detach`: undoes sessions by their undo records, from any machine.

use anyhow::Result;
use futures_util::future::join_all;

use crate::cluster::Cluster;
use crate::session::undo_record::{self, UndoRecord, UnreadableRecord};
use crate::session::{LateWrite, restore_and_clean_up};
use crate::util::json::Fields;
use crate::webhooks::{Registration, WebhookId, WebhookSelector};

/// Undoes the sessions of one webhook, or all of them. One that fails does not stop the others.
pub async fn run(cluster: &Cluster, selector: Option<&WebhookSelector>) -> Result<()> {
    let mut records = undo_record::list(cluster).await?;
    if let Some(selector) = selector {
        let named = webhooks_named(cluster, &records, selector).await?;
        keep_named(&mut records, &named);
    }
    if records.is_empty() {
        let called = selector.map(|selector| format!(" called {selector}"));
        tracing::info!(
            "nothing{} is redirected or bypassed",
            called.unwrap_or_default()
        );
    }
    let undo = async |record: Result<UndoRecord, UnreadableRecord>| {
        let record = record?;
        restore_and_clean_up(cluster, &record, LateWrite::Possible).await?;
        let undo = &record.undo;
        for webhook in &undo.webhooks {
            tracing::info!(
                "restored {}, ending the {} by {}",
                webhook.name,
                undo.kind,
                undo.by
            );
        }
        Ok(())
    };
    join_all(records.into_iter().map(undo))
        .await
        .into_iter()
        .collect()
}

/// The webhooks that the selector names. A record is enough for an exact name, even if the
/// webhook has gone. Other names are looked up as they would have been before any session began.
async fn webhooks_named(
    cluster: &Cluster,
    records: &[Result<UndoRecord, UnreadableRecord>],
    selector: &WebhookSelector,
) -> Result<Vec<WebhookId>> {
    let plans = || records.iter().flatten().map(|record| &record.undo);
    let is_named = |id: &&WebhookId| selector.names(id.webhook_type, &id.configuration, &id.name);
    let recorded: Vec<_> = plans()
        .flat_map(|plan| &plan.webhooks)
        .filter(is_named)
        .cloned()
        .collect();
    if !recorded.is_empty() || records.is_empty() {
        return Ok(recorded);
    }
    let mut objects = cluster.configurations_json(Some(selector)).await?;
    for change in plans().flat_map(|plan| &plan.changes) {
        let target = change.target();
        for object in &mut objects {
            if object.text("/kind") == target.kind.kind && object.name() == target.name {
                change.undo(object);
            }
        }
    }
    let all = Registration::in_manifests(&objects);
    if !selector.fits_any(&all) {
        return Ok(Vec::new());
    }
    Ok(selector.choose(&all)?.iter().map(WebhookId::from).collect())
}

/// Keeps the records of this webhook. If there is none it keeps those that cannot be read, since one
/// of them may be it.
fn keep_named(records: &mut Vec<Result<UndoRecord, UnreadableRecord>>, named: &[WebhookId]) {
    let is_named = |id: &WebhookId| named.contains(id);
    let has_webhook = |record: &UndoRecord| record.undo.webhooks.iter().any(is_named);
    let is_found = records.iter().flatten().any(has_webhook);
    records.retain(|record| match record {
        Ok(record) => has_webhook(record),
        Err(_) => !is_found,
    });
}
