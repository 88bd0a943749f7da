//! The proxy: it passes calls through untouched, and hands what it saw to the recorder.

mod admin;
mod bad_gateway;
mod call;
#[path = "limits/bytes.rs"]
mod call_memory;
mod connection;
#[path = "limits/eviction.rs"]
mod connection_limit;
#[path = "limits/timeouts.rs"]
mod deadline;
mod failed_handshakes;
mod handshake;
mod headers;
mod keep_alive;
#[path = "limits/process_memory.rs"]
pub mod memory_limit;
#[path = "finished_call.rs"]
mod observation;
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
#[path = "limits/stalled_answers.rs"]
mod stalled_answers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::net::target::Target;
use crate::record::{Peer, Version};
use crate::telemetry::{Metrics, Recorder, Sampler, Telemetry};
use crate::tls::{self, Bundle, ClientTls, Current, Identity, Verification};
use crate::upstream::Upstream;
use crate::util::memory_budget::{MemoryBudget, POOL};
use connection_limit::ConnectionLimit;
use failed_handshakes::Refusals;
use keep_alive::KeepAlives;
pub use passthrough::Passthrough;
pub use routes::Routes;
pub use self_test::PASSED as SELF_TEST_PASSED;

/// No apiserver waits longer than 30 s, so whatever still runs after this is not a review.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(32);
/// Past this many calls that wait for a late answer, a hang-up is passed on at once.
const MAX_LATE_LISTENERS: usize = 256;
const MAX_IDLE: usize = 128;
/// A capture needs every request kept, and one may be 19 MB.
const CAPTURE_MEMORY: u64 = 64 << 20;
/// For all the answers that are gathered or wait to be judged.
const ANSWER_MEMORY: u64 = 64 << 20;
/// For all the requests that are read while the webhook takes none.
const READ_AHEAD_MEMORY: u64 = 16 << 20;
/// Between connections, while those that are open take more memory than there is for them.
const OVERDRAWN_PAUSE: Duration = Duration::from_millis(2);
/// Connections with no call: those that have had none yet, and as many that idle.
const MAX_WAITING: u64 = 1024;

pub struct Settings {
    pub identity: Current<Identity>,
    pub client_ca: Option<Current<Bundle>>,
    pub target: Target,
    pub upstream_tls: Option<ClientTls>,
    /// Replaces the Host of each call.
    pub upstream_host: Option<http::HeaderValue>,
    /// For `attach`: a path that the proxy answers itself, and a certificate for its own name.
    pub self_test_path: Option<String>,
    pub self_test_identity: Option<Identity>,
    pub routes: Routes,
    pub kube_version: Option<Version>,
    pub pod: Option<String>,
    pub text_policy: crate::record::TextPolicy,
    pub capture: Option<crate::capture::Capture>,
    pub late_answer_grace: Duration,
    pub limits: Limits,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub max_body: u64,
    pub max_in_flight: usize,
    /// The memory for requests that are kept until their answers have been judged.
    pub check_memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_body: 64 << 20,
            max_in_flight: 4096,
            check_memory: 8 << 20,
        }
    }
}

impl Settings {
    pub fn new(
        identity: Current<Identity>,
        target: Target,
        upstream_tls: Option<ClientTls>,
        routes: Routes,
    ) -> Self {
        let limits = Limits::default();
        Self {
            identity,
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
            text_policy: crate::record::TextPolicy::default(),
            late_answer_grace: Duration::ZERO,
            limits,
        }
    }
}

pub struct Proxy {
    settings: Settings,
    server_tls: Arc<rustls::ServerConfig>,
    upstream: Arc<Upstream>,
    peer: Arc<Peer>,
    recorder: Recorder,
    metrics: Arc<Metrics>,
    sampler: Sampler,
    in_flight: AtomicUsize,
    late_listeners: Arc<Semaphore>,
    attempts: retried_calls::Attempts,
    request_memory: Arc<MemoryBudget>,
    answer_memory: Arc<MemoryBudget>,
    read_ahead_memory: Arc<MemoryBudget>,
    newcomers: Arc<ConnectionLimit>,
    idlers: Arc<ConnectionLimit>,
    slow_senders: Arc<ConnectionLimit>,
    slow_receivers: Arc<ConnectionLimit>,
    keep_alives: KeepAlives,
    refusals: Refusals,
    tasks: TaskTracker,
    leaving: AtomicBool,
    stopping: CancellationToken,
}

impl Proxy {
    pub fn new(settings: Settings, telemetry: &Telemetry, recorder: Recorder) -> Result<Arc<Self>> {
        let limits = settings.limits;
        // Whatever waits may take only a share of the descriptors and the memory, so that calls still pass.
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile)
            .current
            .unwrap_or(u64::MAX);
        let fit_in_memory = POOL.limit() / call_memory::CONNECTION;
        let waiting = MAX_WAITING.min(descriptors.min(fit_in_memory) / 8) as usize;
        let capture_memory = if settings.capture.is_some() {
            CAPTURE_MEMORY
        } else {
            0
        };
        let proxy = Self {
            server_tls: tls::server_config(
                settings.identity.clone(),
                settings.self_test_identity.clone(),
                settings.client_ca.clone(),
            )?,
            upstream: Upstream::new(
                settings.target.clone(),
                settings.upstream_tls.clone(),
                MAX_IDLE,
            ),
            peer: Arc::new(Peer {
                host: settings.target.host.clone(),
                port: settings.target.port,
                origin: settings.target.to_string(),
            }),
            recorder,
            metrics: telemetry.metrics.clone(),
            sampler: telemetry.sampler,
            in_flight: AtomicUsize::new(0),
            late_listeners: Arc::new(Semaphore::new(MAX_LATE_LISTENERS)),
            attempts: retried_calls::Attempts::default(),
            request_memory: MemoryBudget::of(limits.check_memory.max(capture_memory)),
            answer_memory: MemoryBudget::of(limits.max_body.max(ANSWER_MEMORY)),
            read_ahead_memory: MemoryBudget::of(READ_AHEAD_MEMORY),
            newcomers: ConnectionLimit::new(waiting, "connections have yet to send a request"),
            idlers: ConnectionLimit::new(waiting, "connections are idle"),
            slow_senders: ConnectionLimit::new(
                (limits.max_in_flight / 4).min(waiting),
                "callers are slow to send their requests",
            ),
            slow_receivers: ConnectionLimit::new(
                limits.max_in_flight.min(waiting) / 4,
                "callers are slow to take their answers",
            ),
            keep_alives: KeepAlives::default(),
            refusals: Refusals::default(),
            tasks: TaskTracker::new(),
            leaving: AtomicBool::new(false),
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
        // Closing the socket would reset the connections that the kernel has already accepted.
        if let Ok(listener) = listener.into_std() {
            while let Ok((socket, peer)) = listener.accept() {
                if let Ok(socket) = socket
                    .set_nonblocking(true)
                    .and_then(|()| tokio::net::TcpStream::from_std(socket))
                {
                    connection::spawn(&self, socket, peer);
                }
            }
        }
        self.keep_alives.shed_for(DRAIN_TIMEOUT);
        self.stopping.cancel();
        self.tasks.close();
        if tokio::time::timeout(DRAIN_TIMEOUT, self.tasks.wait())
            .await
            .is_err()
        {
            tracing::warn!("giving up on the connections that are still open");
        }
        self.refusals.summarise(&self.recorder);
    }

    async fn accept(self: &Arc<Self>, listener: &TcpListener) {
        let mut failing = false;
        loop {
            self.newcomers.has_space().await;
            if POOL.is_overdrawn() {
                tokio::time::sleep(OVERDRAWN_PAUSE).await;
            }
            match listener.accept().await {
                Ok((socket, peer)) => {
                    failing = false;
                    connection::spawn(self, socket, peer);
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::warn!("cannot accept a connection, and will keep trying: {error}");
                    }
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            }
        }
    }

    /// Reports when certificates expire, and redials the webhook when they change.
    fn watch_certificates(&self) {
        let identity = |which, current: &Current<Identity>| {
            let current = current.clone();
            self.redial_on_change(&current);
            self.metrics.watch_certificate(which, move || {
                current.get().ok().map(|identity| identity.expires)
            });
        };
        let bundle = |which, current: &Current<Bundle>| {
            let current = current.clone();
            self.redial_on_change(&current);
            self.metrics
                .watch_certificate(which, move || current.get().ok()?.expires());
        };
        identity("serving", &self.settings.identity);
        self.settings
            .client_ca
            .iter()
            .for_each(|ca| bundle("client_ca", ca));
        let Some(tls) = &self.settings.upstream_tls else {
            return;
        };
        tls.identity
            .iter()
            .for_each(|ours| identity("upstream_client", ours));
        if let Verification::Enforce(ca) | Verification::Report(ca) = &tls.verification {
            bundle("upstream_ca", ca);
        }
        let upstream = self.upstream.clone();
        self.metrics
            .watch_certificate("upstream", move || upstream.certificate_expires());
    }

    fn redial_on_change<T: Send + Sync + 'static>(&self, current: &Current<T>) {
        let (mut changes, upstream) = (current.changes(), self.upstream.clone());
        tokio::spawn(async move {
            while changes.changed().await.is_ok() {
                upstream.retire_connections();
            }
        });
    }
}
