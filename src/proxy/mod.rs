//! The proxy: it passes calls through untouched, and hands what it saw to the recorder.

mod admin;
mod bad_gateway;
mod call;
mod connection;
mod failed_handshakes;
mod finished_call;
mod handshake;
mod headers;
mod keep_alive;
mod limits;
#[cfg(test)]
mod panic_tests;
mod passthrough;
mod read_ahead;
mod read_size;
mod request_body;
mod response_body;
mod retried_calls;
mod routes;
mod self_test;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::capture::CaptureWriter;
use crate::net::ACCEPT_RETRY_PAUSE;
use crate::net::Origin;
use crate::record::{KubeVersion, TextPolicy, UpstreamAddress};
use crate::telemetry::{Metrics, Recorder, Sampler, Telemetry};
use crate::tls::{self, ClientTls, Reloadable, TlsIdentity, TrustRoots, Verification};
use crate::upstream::UpstreamPool;
pub use admin::WAITING_FOR_CERTIFICATE;
use failed_handshakes::FailedHandshakes;
use keep_alive::KeepAlivePolicy;
pub use limits::{LimitOptions, process_memory};
use limits::{Limits, timeouts};
pub use passthrough::PassthroughPort;
use retried_calls::RetriedCalls;
pub use routes::Routes;
pub use self_test::SelfTestAnswer;

/// The most idle connections to the webhook that are kept.
const MAX_IDLE_UPSTREAM: usize = 128;

/// Everything that a proxy is told before it starts.
pub struct ProxySettings {
    /// The certificate that the proxy serves.
    pub identity: Reloadable<TlsIdentity>,
    /// Set if that certificate, and the oldest version of TLS, follow the webhook's.
    pub mirror: Option<tls::TlsMirror>,
    /// If set, callers must present a certificate from one of these CAs.
    pub client_ca: Option<Reloadable<TrustRoots>>,
    /// The webhook.
    pub target: Origin,
    pub upstream_tls: Option<ClientTls>,
    /// The Host header to send in place of the caller's.
    pub upstream_host: Option<http::HeaderValue>,
    /// The path that the proxy answers itself, for `attach`.
    pub self_test_path: Option<String>,
    /// A certificate for the proxy's own name, with which `attach` tries that path.
    pub self_test_identity: Option<TlsIdentity>,
    pub routes: Routes,
    pub kube_version: Option<KubeVersion>,
    pub pod: Option<String>,
    pub text_policy: TextPolicy,
    pub capture: Option<CaptureWriter>,
    /// How long to wait for an answer after its caller has left.
    pub late_answer_grace: Duration,
    pub limits: LimitOptions,
}

impl ProxySettings {
    pub fn new(
        identity: Reloadable<TlsIdentity>,
        target: Origin,
        upstream_tls: Option<ClientTls>,
        routes: Routes,
    ) -> Self {
        Self {
            identity,
            mirror: None,
            client_ca: None,
            target,
            upstream_tls,
            routes,
            kube_version: None,
            pod: None,
            capture: None,
            upstream_host: None,
            self_test_path: None,
            self_test_identity: None,
            text_policy: TextPolicy::default(),
            late_answer_grace: Duration::ZERO,
            limits: LimitOptions::default(),
        }
    }
}

/// A running proxy: what all its connections and calls share.
pub struct Proxy {
    settings: ProxySettings,
    server_tls: Arc<rustls::ServerConfig>,
    /// The same, for a webhook that takes no TLS 1.2.
    server_tls13: Arc<rustls::ServerConfig>,
    upstream: Arc<UpstreamPool>,
    peer: Arc<UpstreamAddress>,
    recorder: Recorder,
    metrics: Arc<Metrics>,
    sampler: Sampler,
    limits: Limits,
    retried_calls: RetriedCalls,
    keep_alive: KeepAlivePolicy,
    failed_handshakes: FailedHandshakes,
    /// The connections, and the calls that outlive theirs. Shutdown waits for them.
    tasks: TaskTracker,
    /// Whether `/readyz` fails. The proxy still serves until `stopping` is cancelled.
    is_shutting_down: AtomicBool,
    /// Cancelled once no more connections are accepted.
    stopping: CancellationToken,
}

impl Proxy {
    pub fn new(
        settings: ProxySettings,
        telemetry: &Telemetry,
        recorder: Recorder,
    ) -> Result<Arc<Self>> {
        let server_config = |versions: tls::TlsVersions<'_>| {
            tls::server_config(
                settings.identity.clone(),
                settings.self_test_identity.clone(),
                settings.client_ca.clone(),
                versions,
            )
        };
        let proxy = Self {
            server_tls: server_config(rustls::ALL_VERSIONS)?,
            server_tls13: server_config(&[&rustls::version::TLS13])?,
            upstream: UpstreamPool::new(
                settings.target.clone(),
                settings.upstream_tls.clone(),
                MAX_IDLE_UPSTREAM,
            ),
            peer: Arc::new(UpstreamAddress {
                host: settings.target.host.clone(),
                port: settings.target.port,
                origin: settings.target.to_string(),
            }),
            recorder,
            metrics: telemetry.metrics.clone(),
            sampler: telemetry.sampler,
            limits: Limits::new(settings.limits, settings.capture.is_some()),
            retried_calls: RetriedCalls::default(),
            keep_alive: KeepAlivePolicy::default(),
            failed_handshakes: FailedHandshakes::default(),
            tasks: TaskTracker::new(),
            is_shutting_down: AtomicBool::new(false),
            stopping: CancellationToken::new(),
            settings,
        };
        proxy.watch_certificates();
        // aws-lc gathers entropy for tens of milliseconds at first use, which no call should wait for.
        let _ = aws_lc_rs::rand::fill(&mut [0]);
        Ok(Arc::new(proxy))
    }

    /// Serves until `stop` ends, then finishes the calls in flight.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        tokio::select! {
            () = self.accept(&listener) => {}
            () = keep_alive::close_when_webhook_dies(&self) => {}
            () = failed_handshakes::summarise_periodically(&self) => {}
            () = stop => {}
        }
        self.accept_backlog(listener);
        self.keep_alive.retire_for(timeouts::SHUTDOWN);
        self.stopping.cancel();
        self.tasks.close();
        let ended = tokio::time::timeout(timeouts::SHUTDOWN, self.tasks.wait()).await;
        if ended.is_err() {
            tracing::warn!("giving up on the connections that are still open");
        }
        self.failed_handshakes.summarise(&self.recorder);
    }

    async fn accept(self: &Arc<Self>, listener: &TcpListener) {
        let mut is_failing = false;
        loop {
            self.limits.connections.wait_for_room().await;
            match listener.accept().await {
                Ok((socket, peer)) => {
                    is_failing = false;
                    connection::spawn(self, socket, peer);
                }
                Err(error) => {
                    if !is_failing {
                        tracing::warn!("cannot accept a connection, and will keep trying: {error}");
                    }
                    is_failing = true;
                    tokio::time::sleep(ACCEPT_RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Serves the connections that the kernel has already accepted, and closes the listener, which
    /// would otherwise reset them.
    fn accept_backlog(self: &Arc<Self>, listener: TcpListener) {
        let Ok(listener) = listener.into_std() else {
            return;
        };
        while let Ok((socket, peer)) = listener.accept() {
            if socket.set_nonblocking(true).is_ok()
                && let Ok(socket) = TcpStream::from_std(socket)
            {
                connection::spawn(self, socket, peer);
            }
        }
    }

    /// Reports when certificates expire, and redials the webhook when they change.
    fn watch_certificates(&self) {
        let identity = |which, current: &Reloadable<TlsIdentity>| {
            let current = current.clone();
            self.redial_on_change(&current);
            self.metrics.watch_certificate(which, move || {
                current.get().ok().map(|identity| identity.expires)
            });
        };
        let bundle = |which, current: &Reloadable<TrustRoots>| {
            let current = current.clone();
            self.redial_on_change(&current);
            self.metrics
                .watch_certificate(which, move || current.get().ok()?.expires());
        };
        identity("serving", &self.settings.identity);
        if let Some(ca) = &self.settings.client_ca {
            bundle("client_ca", ca);
        }
        let Some(tls) = &self.settings.upstream_tls else {
            return;
        };
        if let Some(ours) = &tls.identity {
            identity("upstream_client", ours);
        }
        if let Verification::Enforce(ca) | Verification::Report(ca) = &tls.verification {
            bundle("upstream_ca", ca);
        }
        let upstream = self.upstream.clone();
        self.metrics
            .watch_certificate("upstream", move || upstream.certificate_expires());
    }

    fn redial_on_change<T: Send + Sync + 'static>(&self, current: &Reloadable<T>) {
        let (mut changes, upstream) = (current.changes(), self.upstream.clone());
        tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                upstream.retire_connections();
            }
        });
    }
}
