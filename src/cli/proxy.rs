//! `webhook-tap proxy`

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::Instrument;

use super::flags::{CaptureFlags, ClusterFlags, LiveViewFlags};
use super::proxy_tls::{ServingArgs, UpstreamArgs};
use crate::net::listen::Address;
use crate::net::target::Target;
use crate::proxy::{Limits, Passthrough, Proxy, Routes, Settings, memory_limit};
use crate::record::{Version, Webhook};
use crate::telemetry::{Format, Log, Recorder, Telemetry};
use crate::tls::FileSource;
use crate::util::memory_budget::POOL;
use crate::util::units::{parse_duration, parse_size};

#[derive(clap::Args)]
pub struct Args {
    /// Where the apiserver connects: HOST:PORT, or :PORT for every address
    #[arg(long, value_name = "ADDR", default_value = ":8443")]
    listen: Address,
    /// The webhook, as https://HOST:PORT or http://HOST:PORT
    #[arg(long, value_name = "URL", value_parser = parse_upstream)]
    upstream: Target,
    /// The Host header to send it [default: the caller's]
    #[arg(long, value_name = "HOST")]
    upstream_host: Option<http::HeaderValue>,
    #[arg(long, hide = true)]
    self_test_path: Option<String>,
    #[arg(long, hide = true)]
    self_test_cert: Option<PathBuf>,
    /// Name the webhook on a path, since a call does not say; repeatable.
    /// Any of these, joined by commas: name=N path=P type=mutating|validating|conversion failure-policy=Fail|Ignore configuration=C
    #[arg(long, value_name = "FIELDS")]
    webhook: Vec<String>,
    /// The apiservers' version, such as 1.33. Without it, an effect that depends on it is recorded as unknown
    #[arg(long, value_name = "VERSION")]
    kube_version: Option<Version>,
    /// Serve /healthz, /readyz, /metrics and /drain here
    #[arg(long, value_name = "ADDR")]
    pub admin_listen: Option<Address>,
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
    output: Option<Format>,
    /// Leave the webhook's own messages, warnings and error text out of records and spans
    #[arg(long, help_heading = "Records")]
    omit_messages: bool,
    /// Keep the webhook's text for Secrets, tokens and unreadable reviews too. It may quote them
    #[arg(long, help_heading = "Records")]
    keep_messages: bool,
    /// After the caller gives up, wait this long to record what the answer would have been
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration, help_heading = "Records")]
    late_answer_grace: Duration,
    /// Export a call this slow whatever the sampler's ratio
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_duration, help_heading = "Records")]
    slow_call: Duration,
    /// This pod's name, for the records
    #[arg(long, value_name = "NAME", help_heading = "Records")]
    pod: Option<String>,

    /// Fail a call whose request or answer is larger
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_body_limit, help_heading = "Limits")]
    max_body: u64,
    /// Fail a call that arrives while this many are open
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().max_in_flight as u32, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Limits")]
    max_in_flight: u32,
    /// Fail a call that would take the proxy past this much memory [default: the container's limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_limit, help_heading = "Limits")]
    max_memory: Option<u64>,
    /// Memory for keeping requests until their patches are checked; past it the check is skipped
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = parse_size, help_heading = "Limits")]
    check_memory: u64,
    /// Threads that carry calls
    #[arg(long, value_name = "COUNT", default_value = "1", value_parser = clap::value_parser!(u8).range(1..), help_heading = "Limits")]
    pub threads: u8,

    #[arg(long, hide = true)]
    pass_through: Vec<Passthrough>,
    #[arg(long, hide = true)]
    capture_port: Option<u16>,
    #[command(flatten)]
    capture: CaptureFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

pub fn parse_upstream(url: &str) -> Result<Target, String> {
    match Target::parse_url(url)? {
        (target, path) if path == "/" => Ok(target),
        (target, _) => Err(format!(
            "each call keeps its own path and query, so give just {target}"
        )),
    }
}

fn parse_body_limit(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|size| *size > 0)
        .ok_or_else(|| "that would fail every call; give a size such as 64MiB".into())
}

fn parse_memory_limit(text: &str) -> Result<u64, String> {
    Some(parse_size(text)?)
        .filter(|size| *size >= 32 << 20)
        .ok_or_else(|| "the proxy needs at least 32MiB; give a size such as 256MiB".into())
}

pub async fn run(args: Args, telemetry: &mut Telemetry) -> Result<ExitCode> {
    let (interrupted, delay) = (super::interrupted()?, args.shutdown_delay);
    let (proxy, listener) = start(args, telemetry)
        .instrument(tracing::info_span!("start-up"))
        .await?;
    let stop = async {
        interrupted.await;
        tracing::info!("shutting down once the calls in flight have ended");
        proxy.leave(delay).await;
    };
    proxy.clone().serve(listener, stop).await;
    Ok(ExitCode::SUCCESS)
}

async fn start(args: Args, telemetry: &mut Telemetry) -> Result<(Arc<Proxy>, TcpListener)> {
    let hang_ups = signal(SignalKind::hangup())?;
    crate::tls::follow_apiserver(args.kube_version);
    POOL.keep_within(args.max_memory, memory_limit::of_this_process);
    let lines = args.webhook.iter().filter(|line| !line.trim().is_empty());
    let webhooks = lines
        .map(|line| {
            line.parse()
                .map_err(|why| anyhow!("--webhook {line}: {why}"))
        })
        .collect::<Result<Vec<Webhook>>>()?;
    let live = args.live.start()?;
    let port = args.listen.reserve("--listen")?;
    let admin = args
        .admin_listen
        .map(|address| address.reserve("--admin-listen"))
        .transpose()?;
    let address = port.address()?;
    if is_own_address(&args.upstream, address) {
        bail!(
            "--upstream {} is the proxy's own --listen address; give the webhook's port",
            args.upstream
        );
    }
    if admin.as_ref().is_some_and(|admin| {
        admin
            .address()
            .is_ok_and(|admin| admin.port() == address.port())
    }) {
        bail!("--admin-listen and --listen name the same port; choose two");
    }

    let client_ca = args.serving.client_ca()?;
    let (identity, ca_to_write) = args.serving.identity(&args.cluster).await?;
    let upstream_tls =
        args.upstream_tls
            .settings(&args.upstream, &identity, client_ca.is_some())?;
    let log = args.log.as_deref().map_or_else(
        || Log::stdout(args.output),
        |path| Log::append_to(path, args.output),
    )?;
    let capture = telemetry.capture(&args.capture.into(), args.capture_port)?;
    // Last, so that a start that fails leaves the file of a running proxy alone.
    ca_to_write.iter().try_for_each(|file| file.write())?;

    for other in args.pass_through {
        let port = Address::Everywhere(other.port).reserve("--pass-through")?;
        tokio::spawn(other.serve(port.listen()?));
    }
    let listener = port.listen()?;
    tracing::info!("listening on {address}, forwarding to {}", args.upstream);
    let settings = Settings {
        client_ca,
        upstream_host: args.upstream_host,
        self_test_path: args.self_test_path,
        self_test_identity: args
            .self_test_cert
            .map(|path| FileSource::new("--self-test-cert", &path))
            .map(|file| file.identity(&file))
            .transpose()?,
        kube_version: args.kube_version,
        pod: args.pod,
        capture,
        text_policy: crate::record::TextPolicy::from_flags(args.keep_messages, args.omit_messages),
        late_answer_grace: args.late_answer_grace,
        limits: Limits {
            max_body: args.max_body,
            max_in_flight: args.max_in_flight as usize,
            check_memory: args.check_memory,
        },
        ..Settings::new(
            identity,
            args.upstream,
            upstream_tls,
            Routes::new(&webhooks),
        )
    };
    let recorder = telemetry.recorder(Some(log), args.slow_call, live.listeners())?;
    // With no file there is nothing to do, and tokio goes on catching the signal.
    if let Some(path) = args.log {
        tokio::spawn(reopen_log(hang_ups, path, args.output, recorder.clone()));
    }
    let proxy = Proxy::new(settings, telemetry, recorder)?;
    if let Some(admin) = admin {
        let address = admin.address()?;
        tokio::spawn(proxy.clone().serve_admin(admin.listen()?));
        tracing::info!("health and metrics on {address}");
    }
    Ok((proxy, listener))
}

async fn reopen_log(
    mut hang_ups: Signal,
    path: PathBuf,
    format: Option<Format>,
    recorder: Recorder,
) {
    while hang_ups.recv().await.is_some() {
        let (path, recorder) = (path.clone(), recorder.clone());
        // Opening can block, as on a pipe that nobody reads.
        let reopened = tokio::task::spawn_blocking(move || match Log::append_to(&path, format) {
            Ok(log) => {
                recorder.switch_log(log);
                tracing::info!("reopened the log {}", path.display());
            }
            Err(error) => tracing::warn!("records still go to the file that was open: {error:#}"),
        });
        let _ = reopened.await;
    }
}

fn is_own_address(upstream: &Target, ours: SocketAddr) -> bool {
    let same_host = match upstream.host.parse::<IpAddr>() {
        Ok(ip) if !ours.ip().is_unspecified() => ip == ours.ip(),
        _ => upstream.is_loopback() && (ours.ip().is_unspecified() || ours.ip().is_loopback()),
    };
    same_host && upstream.port == ours.port()
}
