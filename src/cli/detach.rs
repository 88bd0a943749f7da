//! `webhook-tap detach`

use std::process::ExitCode;

use anyhow::Result;
use futures_util::future::join_all;

use super::flags::ClusterFlags;
use crate::session;
use crate::session::LateWrite;
use crate::session::undo_record;
use crate::session::undo_record::Entry;
use crate::webhooks::Selector;

#[derive(clap::Args)]
pub struct Args {
    /// The webhook, as `status` lists it
    #[arg(required_unless_present = "all")]
    webhook: Option<Selector>,
    /// Every redirect, bypass and trace in the cluster
    #[arg(long, conflicts_with = "webhook")]
    all: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let cluster = args.cluster.connect().await?;
    let mut entries = undo_record::entries(&cluster).await?;
    if let Some(selector) = &args.webhook {
        let is_named = |entry: &Entry| {
            let mut webhooks = entry.undo.webhooks.iter();
            webhooks.any(|hook| selector.names(hook.webhook_type, &hook.configuration, &hook.name))
        };
        // If none is, a record that cannot be read may be the one.
        let is_found = entries.iter().flatten().any(is_named);
        entries.retain(|entry| entry.as_ref().map_or(!is_found, is_named));
    }
    if entries.is_empty() {
        tracing::info!(
            "nothing{} is redirected or bypassed",
            args.webhook
                .map(|selector| format!(" called {selector}"))
                .unwrap_or_default()
        );
    }
    let end = async |entry: Result<Entry>| {
        let entry = entry?;
        session::finish(&cluster, &entry, LateWrite::Possible).await?;
        entry.undo.webhooks.iter().for_each(|hook| {
            tracing::info!(
                "restored {}, ending the {} by {}",
                hook.name,
                entry.undo.kind,
                entry.undo.by
            )
        });
        anyhow::Ok(())
    };
    join_all(entries.into_iter().map(end))
        .await
        .into_iter()
        .collect::<Result<()>>()
        .map(|()| ExitCode::SUCCESS)
}
