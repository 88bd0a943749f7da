//! The flags of the commands that send calls to a webhook.

use std::path::PathBuf;
use std::time::Duration;

use super::ClusterFlags;
use crate::load::LoadOptions;
use crate::record::{TextPolicy, WebhookType};
use crate::util::units::parse_lifetime;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "The target")]
pub struct TargetFlags {
    /// With a URL: the CAs to trust [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// With a URL: the name that its certificate must have [default: the URL's host]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// With a URL: mutating or validating [default: a patch is taken to be legal]
    #[arg(long = "type", value_name = "TYPE")]
    webhook_type: Option<WebhookType>,
    /// Each call's time budget [default: the webhook's timeoutSeconds, or 10s]
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime)]
    timeout: Option<Duration>,
    /// Do not mark the calls as dry runs, so that the webhook may act on them
    #[arg(long)]
    no_dry_run: bool,
    /// Send load to a live webhook without asking
    #[arg(long, short)]
    yes: bool,
    /// Keep the webhook's text about Secrets, and the values that it quotes of other objects
    #[arg(long)]
    keep_messages: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
}

impl From<TargetFlags> for LoadOptions {
    fn from(flags: TargetFlags) -> Self {
        Self {
            ca: flags.ca,
            server_name: flags.server_name,
            webhook_type: flags.webhook_type,
            timeout: flags.timeout,
            no_dry_run: flags.no_dry_run,
            yes: flags.yes,
            text_policy: TextPolicy::from_flags(flags.keep_messages, false),
            cluster: flags.cluster.options(),
        }
    }
}

pub fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text
        .trim()
        .trim_end_matches("/s")
        .parse()
        .ok()
        .filter(|rate| (0.01..=1e6).contains(rate));
    rate.ok_or_else(|| "give the calls a second, from 0.01 to 1000000".into())
}
