//! `webhook-tap explain`

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;

use crate::commands::explain;
use crate::output::ResultFormat;

/// The flags of `explain`.
#[derive(clap::Args)]
pub struct Args {
    /// The error, from kubectl, Helm, an event or a log, or the files that hold it. With none, or
    /// `-`, it is read from stdin
    text: Vec<OsString>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let result = explain::run(&explain::read_text(&args.text)?)?;
    args.output
        .emit(&result, |_| explain::text::render(&result))
        .await?;
    Ok(ExitCode::SUCCESS)
}
