//! `webhook-tap report`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

use crate::commands::report::text::text;
use crate::commands::report::{Logs, html};
use crate::output::ResultFormat;
use crate::record::TextPolicy;
use crate::telemetry::Telemetry;

#[derive(clap::Args)]
pub struct Args {
    /// Call records, audit logs and the apiserver's own log, plain or gzipped; - is stdin
    #[arg(value_name = "LOG", default_value = "-")]
    logs: Vec<PathBuf>,
    /// Also write the report here, as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also send what is read to OTEL_EXPORTER_OTLP_ENDPOINT, as traces at their own times
    #[arg(long)]
    export: bool,
    /// Keep an audit log's messages about Secrets, and the values that they quote of other objects
    #[arg(long)]
    keep_messages: bool,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
}

pub async fn run(args: Args, telemetry: &Telemetry) -> Result<ExitCode> {
    let html_flag = |path: &Path| format!("--html {}", path.display());
    if let Some(path) = &args.html {
        html::FILE.check(path).with_context(|| html_flag(path))?;
    }
    let no_endpoint = "--export has no collector to send to; set OTEL_EXPORTER_OTLP_ENDPOINT";
    let exporter = args
        .export
        .then(|| telemetry.patient_exporter().context(no_endpoint))
        .transpose()?;
    // What has been read is still sent, and reported, after Ctrl-C.
    let stop = if args.export {
        super::interruption()?
    } else {
        CancellationToken::new()
    };
    let mut logs = Logs::new(TextPolicy::from_flags(args.keep_messages, false), exporter);
    let read = move || {
        args.logs
            .iter()
            .try_for_each(|path| logs.read_file(path, &stop))?;
        logs.finish().map(|()| logs)
    };
    let logs = tokio::task::spawn_blocking(read).await??;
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
