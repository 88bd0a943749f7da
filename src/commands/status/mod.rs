//! `status`: lists the sessions that are active in a cluster.

mod text;

use anyhow::Result;
use serde::Serialize;

use crate::cluster::{Cluster, HasMetadata};
use crate::record::WebhookType;
use crate::session::undo_record::{self, SessionKind, SessionState};
pub use text::text;

/// The result of `status`.
#[derive(Serialize)]
pub struct ActiveSessions {
    active: Vec<WebhookInSession>,
}

/// One webhook that a session has attached, bypassed or created.
#[derive(Serialize)]
struct WebhookInSession {
    webhook: String,
    configuration: String,
    #[serde(rename = "type")]
    webhook_type: WebhookType,
    kind: SessionKind,
    by: String,
    /// In RFC 3339, to the second.
    expires: String,
    overdue: bool,
    state: SessionState,
    /// The name of the undo record.
    record: String,
}

/// Reads the undo records, and warns of each that cannot be read.
pub async fn run(cluster: &Cluster) -> Result<ActiveSessions> {
    let mut active = Vec::new();
    let records = undo_record::list(cluster).await?;
    let now = cluster.clock().await?;
    for record in records {
        match record {
            Ok(record) => active.extend(record.undo.webhooks.iter().map(|id| WebhookInSession {
                webhook: id.name.clone(),
                configuration: id.configuration.clone(),
                webhook_type: id.webhook_type,
                kind: record.undo.kind,
                by: record.undo.by.clone(),
                expires: format!("{:.0}", record.expires),
                overdue: record.is_overdue_at(now),
                state: record.state,
                record: record.name().into(),
            })),
            Err(unreadable) => tracing::warn!("{unreadable}"),
        }
    }
    Ok(ActiveSessions { active })
}
