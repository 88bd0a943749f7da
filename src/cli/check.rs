//! `webhook-tap check`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::flags::ClusterFlags;
use crate::commands::check::{self, CheckOptions, ProbeOptions};
use crate::manifests::Manifests;
use crate::output::{ResultFormat, progress_bar};
use crate::record::TextPolicy;
use crate::webhooks::WebhookSelector;

/// The exit code when no error was found, but a read was refused or did not get through.
const INCOMPLETE: u8 = 3;

#[derive(clap::Args)]
pub struct Args {
    /// A webhook's name or a unique part of it, its configuration or its Service, or
    /// conversion/CRD [default: all]
    webhook: Option<WebhookSelector>,
    /// Also send a server-side dry run that each webhook matches, and compare it with direct calls
    #[arg(long)]
    probe: bool,
    /// Probe this many times, to catch a fault that comes and goes
    #[arg(long, default_value = "1", requires = "probe")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    count: u32,
    /// Keep the webhook's text about Secrets, and the values that it quotes of other objects
    #[arg(long, requires = "probe")]
    keep_messages: bool,
    /// Say which webhooks these objects meet, and probe with them; - is stdin
    #[arg(long, short, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// The namespace of the objects in -f that name none [default: the context's]
    #[arg(long, short, value_name = "NAME", requires = "filename")]
    #[arg(value_parser = super::trace::name)]
    namespace: Option<String>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let objects = Manifests::read(&args.filename)?.objects();
    if objects.is_empty() && !args.filename.is_empty() {
        bail!("-f holds no object; give a manifest");
    }
    let mut options = CheckOptions {
        selector: args.webhook,
        objects,
        namespace: args.namespace,
        probe: None,
    };
    if args.probe {
        options.probe = Some(ProbeOptions {
            count: args.count,
            text_policy: TextPolicy::from_flags(args.keep_messages, false),
        });
    }
    let cluster = args.cluster.connect().await?;
    let progress = progress_bar(0);
    let report = check::check(&cluster, &options, &progress).await?;
    progress.finish_and_clear();
    args.output
        .emit(&report, |style| check::text(&report, style))
        .await?;
    Ok(if report.has_error() {
        ExitCode::FAILURE
    } else if report.is_incomplete() {
        ExitCode::from(INCOMPLETE)
    } else {
        ExitCode::SUCCESS
    })
}
