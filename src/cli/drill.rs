//! `webhook-tap drill`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::flags::ClusterFlags;
use super::objects_in;
use crate::commands::drill::{self, DrillOptions};
use crate::output::ResultFormat;
use crate::webhooks::WebhookSelector;

/// The flags of `drill`.
#[derive(clap::Args)]
pub struct Args {
    /// Drill the loss of only these webhooks' pods, and list all that it does [default: each]
    #[arg(value_name = "WEBHOOK")]
    webhooks: Vec<WebhookSelector>,
    /// Count these objects as installed, such as a chart's output; - is stdin
    #[arg(long, short, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// Drill the files alone, and ask no cluster
    #[arg(long, requires = "filename")]
    no_cluster: bool,
    /// The namespace of the objects in -f that name none [default: their webhook's]
    #[arg(long, short, value_name = "NAME", requires = "filename")]
    #[arg(value_parser = super::trace::name)]
    namespace: Option<String>,
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: ResultFormat,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let objects = objects_in(&args.filename)?;
    let options = DrillOptions {
        selectors: args.webhooks,
        objects,
        namespace: args.namespace,
    };
    let cluster = if args.no_cluster {
        None
    } else {
        Some(args.cluster.connect().await?)
    };
    let result = drill::run(cluster.as_ref(), &options).await?;
    args.output
        .emit(&result, |style| drill::text(&result, style))
        .await?;
    Ok(ExitCode::from(u8::from(result.is_stuck())))
}
