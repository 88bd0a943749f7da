//! `webhook-tap status`

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::flags::ClusterFlags;
use crate::cluster::{Object, suggest};
use crate::output::stdout::{Document, table};
use crate::session::undo_record;
use crate::util::json::Fields;
use crate::util::text::printable;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let entries = undo_record::entries(&args.cluster.connect().await?).await?;
    entries
        .iter()
        .filter_map(|entry| entry.as_ref().err())
        .for_each(|error| tracing::warn!("{error}"));
    let mut active = Vec::new();
    for entry in entries.iter().flatten() {
        active.extend(entry.undo.webhooks.iter().map(|hook| {
            json!({
                "webhook": hook.name, "configuration": hook.configuration, "type": hook.webhook_type,
                "kind": entry.undo.kind, "by": entry.undo.by, "expires": format!("{:.0}", entry.expires),
                "overdue": entry.is_overdue(), "state": entry.state, "record": entry.name(),
            })
        }));
    }
    let row = |one: &serde_json::Value| {
        let state = if one["overdue"] == true {
            "OVERDUE".into()
        } else if one["state"] == "restored" {
            "restored, cleaning up".into()
        } else {
            one.text("/state").into()
        };
        ["/webhook", "/kind", "/by", "/expires"]
            .map(|field| one.text(field).to_owned())
            .into_iter()
            .chain([state])
            .collect()
    };
    let document = match args.output {
        Document::Json => format!("{:#}\n", json!({"active": active})),
        Document::Text if active.is_empty() => "Nothing is redirected or bypassed.\n".into(),
        Document::Text => {
            let overdue = active.iter().filter(|one| one["overdue"] == true);
            let detach = |one: &serde_json::Value| {
                suggest(&format!("detach {}", printable(one.text("/webhook"))))
            };
            let advice = overdue.map(|one| format!("OVERDUE: run `{}`\n", detach(one)));
            let titles = ["WEBHOOK", "KIND", "BY", "EXPIRES", "STATE"];
            table(&titles, active.iter().map(row)) + &advice.collect::<String>()
        }
    };
    args.output.print(document).await?;
    Ok(ExitCode::SUCCESS)
}
