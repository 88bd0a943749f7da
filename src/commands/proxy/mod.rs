//! `webhook-tap proxy`: checks the options, loads the certificates, opens the ports and the log,
//! and serves until it is told to stop.

mod serving_certificate;
mod upstream_tls;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use http::HeaderValue;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::Instrument;

use crate::capture;
use crate::net::Origin;
use crate::net::listen::ListenAddress;
use crate::output::RecordFormat;
use crate::proxy::{LimitOptions, PassthroughPort, Proxy, ProxySettings, Routes, process_memory};
use crate::record::{KubeVersion, TextPolicy, WebhookFlag};
use crate::telemetry::{LogDestination, Recorder, Telemetry};
use crate::tls::{PemFile, TlsIdentity};
use crate::util::memory_budget::POOL;
use crate::view::LiveView;
pub use serving_certificate::{CertificateSource, ServingTlsOptions};
pub use upstream_tls::UpstreamTlsOptions;

/// What the flags of `webhook-tap proxy` ask for. `--help` says what each means.
pub struct ProxyOptions {
    pub listen: ListenAddress,
    pub admin_listen: Option<ListenAddress>,
    pub serving_tls: ServingTlsOptions,
    pub upstream: Origin,
    pub upstream_host: Option<HeaderValue>,
    pub upstream_tls: UpstreamTlsOptions,
    /// The text of each `--webhook`.
    pub webhooks: Vec<String>,
    pub kube_version: Option<KubeVersion>,
    pub shutdown_delay: Duration,

    pub log: Option<PathBuf>,
    pub log_format: Option<RecordFormat>,
    pub text_policy: TextPolicy,
    pub late_answer_grace: Duration,
    pub slow_call: Duration,
    pub pod: Option<String>,
    pub live_view: LiveView,
    pub capture: capture::CaptureOptions,

    pub limits: LimitOptions,
    pub max_memory: Option<u64>,

    // Only `attach` sets these, for the proxy that it runs in the cluster.
    pub self_test_path: Option<String>,
    pub self_test_cert: Option<PathBuf>,
    pub pass_through: Vec<PassthroughPort>,
    pub capture_port: Option<u16>,
}

/// Serves until `interrupted` ends, and then until the calls in flight have.
pub async fn run(
    options: ProxyOptions,
    telemetry: &mut Telemetry,
    interrupted: impl Future,
) -> Result<()> {
    let shutdown_delay = options.shutdown_delay;
    let (proxy, listener) = start(options, telemetry)
        .instrument(tracing::info_span!("start-up"))
        .await?;
    let stop = async {
        interrupted.await;
        tracing::info!("shutting down once the calls in flight have ended");
        proxy.announce_shutdown(shutdown_delay).await;
    };
    proxy.clone().serve(listener, stop).await;
    Ok(())
}

async fn start(
    options: ProxyOptions,
    telemetry: &mut Telemetry,
) -> Result<(Arc<Proxy>, TcpListener)> {
    // With no log to reopen, tokio still goes on catching the signal, so it never ends the proxy.
    let sighup = signal(SignalKind::hangup())?;
    crate::tls::follow_apiserver(options.kube_version);
    POOL.keep_within(options.max_memory, process_memory::limit);
    let routes = Routes::new(&parse_webhooks(&options.webhooks)?);

    let port = options.listen.reserve("--listen")?;
    let admin_port = options
        .admin_listen
        .map(|admin| admin.reserve("--admin-listen"));
    let admin_port = admin_port.transpose()?;
    let address = port.address()?;
    let admin_address = admin_port.as_ref().map(|port| port.address()).transpose()?;
    check_addresses(address, admin_address, &options.upstream)?;

    let mut serving = options.serving_tls.load().await?;
    let upstream_tls = options.upstream_tls.load(&options.upstream, &serving)?;
    let mirror = serving.start_mirror(
        &options.upstream,
        upstream_tls.as_ref(),
        &options.upstream_tls,
    )?;
    let log = match &options.log {
        Some(path) => LogDestination::append_to(path, options.log_format)?,
        None => LogDestination::stdout(options.log_format)?,
    };
    let capture = telemetry.capture(&options.capture, options.capture_port)?;
    // This comes last, so that a start that fails leaves the file of a running proxy alone.
    serving.write_generated_ca()?;

    let mut passed_ports = Vec::new();
    for passthrough in options.pass_through {
        let port = ListenAddress::Everywhere(passthrough.port).reserve("--pass-through")?;
        passed_ports.push((passthrough, port.listen()?));
    }
    let listener = port.listen()?;
    tracing::info!("listening on {address}, forwarding to {}", options.upstream);

    let self_test_cert = options.self_test_cert.as_deref();
    let settings = ProxySettings {
        identity: serving.identity,
        mirror,
        client_ca: serving.client_ca,
        target: options.upstream,
        upstream_tls,
        upstream_host: options.upstream_host,
        self_test_path: options.self_test_path,
        self_test_identity: self_test_cert.map(read_self_test_identity).transpose()?,
        routes,
        kube_version: options.kube_version,
        pod: options.pod,
        text_policy: options.text_policy,
        capture,
        late_answer_grace: options.late_answer_grace,
        limits: options.limits,
    };
    let listeners = options.live_view.listeners();
    let recorder = telemetry.recorder(Some(log), options.slow_call, listeners)?;
    if let Some(path) = options.log {
        tokio::spawn(reopen_log(
            sighup,
            path,
            options.log_format,
            recorder.clone(),
        ));
    }
    let proxy = Proxy::new(settings, telemetry, recorder)?;
    for (passthrough, listener) in passed_ports {
        tokio::spawn(passthrough.serve(listener, proxy.clone()));
    }
    if let Some(port) = admin_port {
        let address = port.address()?;
        tokio::spawn(proxy.clone().serve_admin(port.listen()?));
        tracing::info!("health and metrics on {address}");
    }
    Ok((proxy, listener))
}

/// Parses each `--webhook`. A blank one, as a template may leave, is skipped.
fn parse_webhooks(flags: &[String]) -> Result<Vec<WebhookFlag>> {
    let parse = |flag: &String| {
        flag.parse()
            .map_err(|why| anyhow!("--webhook {flag}: {why}"))
    };
    let given = flags.iter().filter(|flag| !flag.trim().is_empty());
    given.map(parse).collect()
}

fn read_self_test_identity(path: &Path) -> Result<TlsIdentity> {
    let file = PemFile::new("--self-test-cert", path);
    file.identity(&file)
}

/// Refuses addresses with which the proxy would call itself, or serve two things on one port.
fn check_addresses(listen: SocketAddr, admin: Option<SocketAddr>, upstream: &Origin) -> Result<()> {
    if is_own_address(upstream, listen) {
        bail!("--upstream {upstream} is the proxy's own --listen address; give the webhook's port");
    }
    if admin.is_some_and(|admin| admin.port() == listen.port()) {
        bail!("--admin-listen and --listen name the same port; choose two");
    }
    Ok(())
}

fn is_own_address(upstream: &Origin, ours: SocketAddr) -> bool {
    let same_host = match upstream.host.parse::<IpAddr>() {
        Ok(ip) if !ours.ip().is_unspecified() => ip == ours.ip(),
        _ => upstream.is_loopback() && (ours.ip().is_unspecified() || ours.ip().is_loopback()),
    };
    same_host && upstream.port == ours.port()
}

/// Opens the log again at each SIGHUP, as logrotate expects.
async fn reopen_log(
    mut sighup: Signal,
    path: PathBuf,
    format: Option<RecordFormat>,
    recorder: Recorder,
) {
    while sighup.recv().await.is_some() {
        let (path, recorder) = (path.clone(), recorder.clone());
        // Opening can block, as on a pipe that nobody reads.
        let reopened =
            tokio::task::spawn_blocking(move || match LogDestination::append_to(&path, format) {
                Ok(log) => {
                    recorder.switch_log(log);
                    tracing::info!("reopened the log {}", path.display());
                }
                Err(error) => {
                    tracing::warn!("records still go to the file that was open: {error:#}")
                }
            });
        let _ = reopened.await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upstream_is_ours_if_we_listen_on_its_address_and_port() {
        for (upstream, listen, is_ours) in [
            ("https://localhost:8443", "0.0.0.0:8443", true),
            ("https://127.0.0.1:8443", "127.0.0.1:8443", true),
            ("https://127.0.0.2:8443", "127.0.0.1:8443", false),
            ("https://localhost:9443", "0.0.0.0:8443", false),
            ("https://policy.example.com:8443", "0.0.0.0:8443", false),
        ] {
            let (target, _) = Origin::parse_url(upstream).unwrap();
            let found = is_own_address(&target, listen.parse().unwrap());
            assert_eq!(found, is_ours, "{upstream} {listen}");
        }
    }
}
