//! `webhook-tap replay`

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use serde_json::Value;

use super::flags::{TargetFlags, parse_rate};
use crate::commands::replay::replay;
use crate::commands::replay::{Captured, Changed};
use crate::load::{Guards, Where};
use crate::output::changes::change_line;
use crate::output::stdout::{Document, progress_bar};
use crate::record::table::Style;
use crate::telemetry::style_of;
use crate::util::json::Fields;
use crate::util::json_pointer::PointerPattern;
use crate::util::text::{counted, printable, printable_json};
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
    /// A place in the object that may differ, such as /metadata/annotations/example.com~1time; `*` stands for one segment; repeatable
    #[arg(long, value_name = "POINTER", value_parser = PointerPattern::from_pointer)]
    ignore: Vec<PointerPattern>,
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

fn of_call(changed: &Changed, style: Style) -> String {
    let mut text = format!(
        "call {}: {} ({:+.1} ms)\n",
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
    for listed in &changed.changes {
        let (colour, sign, mut line) = change_line(&listed.change);
        line.extend(listed.variable.iter().map(|name| format!(" ({name})")));
        let _ = writeln!(text, "  {}{}", style.paint(colour, sign), printable(&line));
    }
    if changed.changes_unlisted > 0 {
        let _ = writeln!(
            text,
            "  and {} not listed",
            counted(changed.changes_unlisted, "change")
        );
    }
    if changed.redaction_may_be_the_reason {
        text += "  this call was redacted, which may be the reason\n";
    }
    text + "\n"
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
        &args.ignore,
        &progress_bar(0),
        &super::interruption()?,
    )
    .await?;
    replayed
        .stopped
        .iter()
        .filter(|_| !replayed.lost_target)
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

    for note in &replayed.not_checked {
        tracing::warn!("not checked: {}: {}", note.what, note.reason);
    }

    let style = style_of(&std::io::stdout());
    let mut text: String = replayed
        .changed
        .iter()
        .map(|changed| of_call(changed, style))
        .collect();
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
    let document = match args.output {
        Document::Json => printable_json(&serde_json::to_string_pretty(&replayed)?).into_owned(),
        Document::Text => text,
    };
    args.output.print(document + "\n").await?;
    if let Some(why) = replayed.stopped.filter(|_| replayed.lost_target) {
        bail!("stopped after {}: {why}", counted(replayed.calls, "call"));
    }
    Ok(if replayed.changed.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
