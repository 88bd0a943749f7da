//! The flags of `webhook-tap proxy`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::flags::{CaptureFlags, ClusterFlags, LiveViewFlags};
use super::proxy_tls::{ServingArgs, UpstreamArgs};
use crate::commands::proxy::{self, ProxyOptions};
use crate::net::Origin;
use crate::net::listen::ListenAddress;
use crate::output::RecordFormat;
use crate::proxy::{LimitOptions, PassthroughPort};
use crate::record::{KubeVersion, TextPolicy};
use crate::telemetry::Telemetry;
use crate::util::units::{parse_duration, parse_size};

#[derive(clap::Args)]
pub struct Args {
    /// Where the apiserver connects: HOST:PORT, or :PORT for every address
    #[arg(long, value_name = "ADDR", default_value = ":8443")]
    listen: ListenAddress,
    /// The webhook, as https://HOST:PORT or http://HOST:PORT
    #[arg(long, value_name = "URL", value_parser = parse_upstream)]
    upstream: Origin,
    /// The Host header to send it [default: the caller's]
    #[arg(long, value_name = "HOST")]
    upstream_host: Option<http::HeaderValue>,
    #[arg(long, hide = true)]
    self_test_path: Option<String>,
    #[arg(long, hide = true)]
    self_test_cert: Option<PathBuf>,
    /// Name the webhook on a path, since a call does not say; repeatable.
    /// Any of these, joined by commas: name=N path=P type=mutating|validating|conversion
    /// failure-policy=Fail|Ignore configuration=C
    #[arg(long, value_name = "FIELDS")]
    webhook: Vec<String>,
    /// The apiservers' version, such as 1.33. Without it, an effect that depends on it is recorded
    /// as unknown
    #[arg(long, value_name = "VERSION")]
    kube_version: Option<KubeVersion>,
    /// Serve /healthz, /readyz, /metrics and /drain here
    #[arg(long, value_name = "ADDR")]
    pub admin_listen: Option<ListenAddress>,
    #[command(flatten)]
    live: LiveViewFlags,
    /// After SIGTERM, keep serving this long while endpoints update
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    shutdown_delay: Duration,

    #[command(flatten)]
    serving: ServingArgs,
    #[command(flatten)]
    upstream_tls: UpstreamArgs,

    /// Append records to this file instead of stdout; SIGHUP reopens it
    #[arg(long, value_name = "FILE", help_heading = "Records")]
    log: Option<PathBuf>,
    /// The records' format [default: table on a terminal, json otherwise]
    #[arg(long, short, value_name = "FORMAT", help_heading = "Records")]
    output: Option<RecordFormat>,
    /// Leave the webhook's own messages, warnings and error text out of records and spans
    #[arg(long, help_heading = "Records")]
    omit_messages: bool,
    /// Keep the webhook's text about Secrets, and the values that it quotes of other objects
    #[arg(long, help_heading = "Records")]
    keep_messages: bool,
    /// After the caller gives up, wait this long to record what the answer would have been
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "0s",
        value_parser = parse_duration,
        help_heading = "Records"
    )]
    late_answer_grace: Duration,
    /// Export a call this slow whatever the sampler's ratio
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "1s",
        value_parser = parse_duration,
        help_heading = "Records"
    )]
    slow_call: Duration,
    /// This pod's name, for the records
    #[arg(long, value_name = "NAME", help_heading = "Records")]
    pod: Option<String>,

    /// Fail a call whose request or answer is larger
    #[arg(
        long,
        value_name = "SIZE",
        default_value = "64MiB",
        value_parser = parse_body_limit,
        help_heading = "Limits"
    )]
    max_body: u64,
    /// Fail a call that arrives while this many are open
    #[arg(
        long,
        value_name = "COUNT",
        default_value_t = LimitOptions::default().max_in_flight as u32,
        value_parser = clap::value_parser!(u32).range(1..),
        help_heading = "Limits"
    )]
    max_in_flight: u32,
    /// Fail a call that would take the proxy past this much memory
    /// [default: the container's limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_limit, help_heading = "Limits")]
    max_memory: Option<u64>,
    /// Memory for keeping requests until their patches are checked; past it the check is skipped
    #[arg(
        long,
        value_name = "SIZE",
        default_value = "8MiB",
        value_parser = parse_size,
        help_heading = "Limits"
    )]
    check_memory: u64,
    /// Threads that carry calls
    #[arg(
        long,
        value_name = "COUNT",
        default_value = "1",
        value_parser = clap::value_parser!(u8).range(1..),
        help_heading = "Limits"
    )]
    pub threads: u8,

    #[arg(long, hide = true)]
    pass_through: Vec<PassthroughPort>,
    #[arg(long, hide = true)]
    capture_port: Option<u16>,
    #[command(flatten)]
    capture: CaptureFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

/// Parses a URL that has no path or query.
pub fn parse_upstream(url: &str) -> Result<Origin, String> {
    match Origin::parse_url(url)? {
        (target, path) if path == "/" => Ok(target),
        (target, _) => Err(format!(
            "each call keeps its own path and query, so give just {target}"
        )),
    }
}

fn parse_body_limit(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    if size == 0 {
        return Err("that would fail every call; give a size such as 64MiB".into());
    }
    Ok(size)
}

fn parse_memory_limit(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    if size < 32 << 20 {
        return Err("the proxy needs at least 32MiB; give a size such as 256MiB".into());
    }
    Ok(size)
}

pub async fn run(args: Args, telemetry: &mut Telemetry) -> Result<ExitCode> {
    let interrupted = super::interrupted()?;
    let options = ProxyOptions {
        listen: args.listen,
        admin_listen: args.admin_listen,
        serving_tls: args.serving.into_options(&args.cluster),
        upstream: args.upstream,
        upstream_host: args.upstream_host,
        upstream_tls: args.upstream_tls.into(),
        webhooks: args.webhook,
        kube_version: args.kube_version,
        shutdown_delay: args.shutdown_delay,
        log: args.log,
        log_format: args.output,
        text_policy: TextPolicy::from_flags(args.keep_messages, args.omit_messages),
        late_answer_grace: args.late_answer_grace,
        slow_call: args.slow_call,
        pod: args.pod,
        live_view: args.live.start()?,
        capture: args.capture.into(),
        limits: LimitOptions {
            max_body: args.max_body,
            max_in_flight: args.max_in_flight as usize,
            check_memory: args.check_memory,
        },
        max_memory: args.max_memory,
        self_test_path: args.self_test_path,
        self_test_cert: args.self_test_cert,
        pass_through: args.pass_through,
        capture_port: args.capture_port,
    };
    proxy::run(options, telemetry, interrupted).await?;
    Ok(ExitCode::SUCCESS)
}
