//! The flags of `webhook-tap demo`.

use std::process::ExitCode;

use anyhow::Result;

use crate::commands::demo;
use crate::output::RecordFormat;
use crate::telemetry::Telemetry;

#[derive(clap::Args)]
pub struct Args {
    /// Go through the cases once, and exit
    #[arg(long)]
    once: bool,
    /// The records' format [default: table on a terminal, json otherwise]
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<RecordFormat>,
}

pub async fn run(args: Args, telemetry: &mut Telemetry) -> Result<ExitCode> {
    let interrupted = super::interrupted()?;
    demo::run(args.once, args.output, telemetry, interrupted).await?;
    Ok(ExitCode::SUCCESS)
}
