//! `webhook-tap check`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::flags::ClusterFlags;
use super::objects_in;
use crate::commands::check::{self, CheckOptions, ProbeOptions, Severity};
use crate::output::{ResultFormat, progress_bar};
use crate::record::TextPolicy;
use crate::record::finding_code::Code;
use crate::util::units::parse_duration;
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
    /// Check again until there is no error, for at most this long. With --probe, until every
    /// apiserver is answered
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// The least grave finding that makes the exit code 1
    #[arg(long, value_name = "SEVERITY", default_value = "error")]
    #[arg(value_parser = PossibleValuesParser::new(["error", "warning"]).try_map(|text| text.parse::<Severity>()))]
    fail_on: Severity,
    /// Leave out the findings with this code; may be repeated
    #[arg(long, value_name = "CODE", value_delimiter = ',')]
    ignore: Vec<Code>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let objects = objects_in(&args.filename)?;
    let mut options = CheckOptions {
        selector: args.webhook,
        objects,
        namespace: args.namespace,
        probe: None,
        ignored: args.ignore,
        fail_on: args.fail_on,
    };
    if args.probe {
        options.probe = Some(ProbeOptions {
            count: args.count,
            text_policy: TextPolicy::from_flags(args.keep_messages, false),
        });
    }
    let cluster = args.cluster.connect().await?;
    let progress = progress_bar(0);
    let report = match args.wait {
        Some(timeout) => check::wait(&cluster, &options, timeout, &progress).await?,
        None => check::check(&cluster, &options, &progress).await?,
    };
    progress.finish_and_clear();
    args.output
        .emit(&report, |style| check::text(&report, style))
        .await?;
    // A real call from every apiserver is what `--wait` is for, whatever else could not be read.
    let is_proven = args.wait.is_some() && report.is_answered() == Some(true);
    Ok(if report.has_finding(options.fail_on) {
        ExitCode::FAILURE
    } else if report.is_incomplete() && !is_proven {
        ExitCode::from(INCOMPLETE)
    } else {
        ExitCode::SUCCESS
    })
}
