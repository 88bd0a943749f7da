//! `webhook-tap replay`

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::Value;

use super::flags::{TargetFlags, parse_rate};
use super::output::{Document, print, progress_bar};
use crate::commands::bench::{Captured, Guards, Where, replay};
use crate::util::json::Fields;
use crate::util::text::{counted, printable, printable_json, some_of};
use crate::util::units::show_millis;

#[derive(clap::Args)]
pub struct Args {
    /// A file that --capture wrote
    capture: PathBuf,
    /// The other build. A URL with no path takes each call's own
    #[arg(long, value_name = "URL|WEBHOOK")]
    to: Where,
    /// Calls a second
    #[arg(long, value_name = "N", default_value = "50", value_parser = parse_rate)]
    rate: f64,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Document,
    #[command(flatten)]
    target_flags: TargetFlags,
}

fn described(answer: &Value) -> String {
    let texts = [&answer["message"]]
        .into_iter()
        .chain(answer.list("/warnings"))
        .filter(|text| text.is_string());
    texts.fold(
        answer["cause"]
            .as_str()
            .unwrap_or(answer.text("/outcome"))
            .into(),
        |all, text| format!("{all} {text}"),
    )
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (captured, guards) = (
        Captured::read(&args.capture)?,
        Guards::from(args.target_flags),
    );
    let destination = match &args.to {
        Where::Url(target, path) => guards.at_url(target, path)?,
        Where::Webhook(selector) => {
            let (cluster, webhook) = guards.webhook(selector).await?;
            let destination = guards.at_webhook(&cluster, &webhook).await?;
            guards.confirm(
                &webhook,
                &format!(
                    "{} at {} a second",
                    counted(captured.places_for(&destination).len(), "call"),
                    args.rate
                ),
            )?;
            destination
        }
    };
    let replayed = replay(
        &destination,
        &captured,
        args.rate,
        !guards.no_dry_run,
        &progress_bar(0),
        &super::interruption()?,
    )
    .await?;
    replayed
        .stopped
        .iter()
        .for_each(|why| tracing::warn!("stopped early: {why}"));
    if replayed.skipped > 0 {
        tracing::warn!(
            "skipped {} to other webhooks",
            counted(replayed.skipped, "call")
        );
    }
    if replayed.changed_unlisted > 0 {
        tracing::warn!(
            "only the first {} changed calls are listed",
            replayed.changed.len()
        );
    }

    let mut text = String::new();
    for changed in &replayed.changed {
        let _ = writeln!(
            text,
            "call {}: {} ({:+.1} ms)",
            changed.call,
            printable(&changed.object),
            changed.latency_change_ms
        );
        let _ = writeln!(
            text,
            "  before: {}\n  after:  {}",
            printable(&described(&changed.before)),
            printable(&described(&changed.after))
        );
        if !changed.paths.is_empty() {
            let _ = writeln!(
                text,
                "  the object differs at {}",
                printable(&some_of(&changed.paths, 6))
            );
        }
        text += if changed.redaction_may_be_the_reason {
            "  this call was redacted, which may be the reason\n\n"
        } else {
            "\n"
        };
    }
    let _ = write!(
        text,
        "{} of {} changed.",
        replayed.changed.len() + replayed.changed_unlisted,
        counted(replayed.calls, "call")
    );
    let (before, after) = (&replayed.latency_before_ms, &replayed.latency_ms);
    if let [Some(a), Some(b), Some(c), Some(d)] =
        [before.p50, after.p50, before.p99, after.p99].map(|ms| ms.map(show_millis))
    {
        let _ = write!(text, " p50 went from {a} to {b}, and p99 from {c} to {d}.");
    }
    print(
        if args.output == Document::Json {
            printable_json(&serde_json::to_string_pretty(&replayed)?).into_owned()
        } else {
            text
        } + "\n",
    )
    .await?;
    Ok(if replayed.changed.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
