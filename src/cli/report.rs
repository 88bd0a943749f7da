//! `webhook-tap report`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::commands::report::text::text;
use crate::commands::report::{Logs, html};
use crate::output::ResultFormat;

#[derive(clap::Args)]
pub struct Args {
    /// Files of call records, plain or gzipped, also with the prefixes of `kubectl logs`; - is stdin
    #[arg(value_name = "LOG", default_value = "-")]
    logs: Vec<PathBuf>,
    /// Also write the report here, as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let html_flag = |path: &Path| format!("--html {}", path.display());
    if let Some(path) = &args.html {
        html::FILE.check(path).with_context(|| html_flag(path))?;
    }
    let logs = Logs::read(&args.logs)?;
    let report = logs.report()?;
    if let Some(path) = &args.html {
        html::write(path, &report).with_context(|| html_flag(path))?;
    }
    // The text ends in them, but whoever reads JSON with a script would miss them.
    if args.output == ResultFormat::Json {
        for caveat in &report.caveats {
            tracing::warn!("{caveat}");
        }
    }
    args.output
        .emit(&report, |style| text(&report, style))
        .await?;
    Ok(ExitCode::SUCCESS)
}
