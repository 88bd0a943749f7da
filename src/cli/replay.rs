//! `webhook-tap replay`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::flags::{TargetFlags, parse_rate};
use crate::capture::KEY_VARIABLE;
use crate::commands::replay::{self, ReplayOptions, text};
use crate::load::UrlOrWebhook;
use crate::output::ResultFormat;
use crate::util::json_pointer::PointerPattern;
use crate::util::text::counted;

#[derive(clap::Args)]
pub struct Args {
    /// A file that --capture wrote
    capture: PathBuf,
    /// The other build. A URL with no path takes each call's own
    #[arg(long, value_name = "URL|WEBHOOK")]
    to: UrlOrWebhook,
    /// Calls a second
    #[arg(long, value_name = "N", default_value = "50", value_parser = parse_rate)]
    rate: f64,
    /// A place in the object that may differ, such as /metadata/annotations/example.com~1time;
    /// `*` stands for one segment; repeatable
    #[arg(long, value_name = "POINTER", value_parser = PointerPattern::from_pointer)]
    ignore: Vec<PointerPattern>,
    /// Pass without the capture's key, though a change in a redacted value then goes unseen
    #[arg(long)]
    no_key: bool,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    #[command(flatten)]
    target_flags: TargetFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let options = ReplayOptions {
        capture: args.capture,
        target: args.to,
        rate: args.rate,
        ignored: args.ignore,
        load: args.target_flags.into(),
    };
    let result = replay::run(&options, super::interruption).await?;
    for warning in text::warnings(&result) {
        tracing::warn!("{warning}");
    }
    args.output
        .emit(&result, |style| text::render(&result, style))
        .await?;
    if let Some(why) = &result.stopped
        && result.lost_target
    {
        bail!("stopped after {}: {why}", counted(result.calls, "call"));
    }
    if result.lacks_key && result.changed.is_empty() && !args.no_key {
        bail!(
            "without the capture's key, a change in a redacted value cannot be ruled out; \
             set {KEY_VARIABLE}, or give --no-key to compare only the rest"
        );
    }
    Ok(if result.changed.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
