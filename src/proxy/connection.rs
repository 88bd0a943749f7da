//! One connection from a caller: its calls, and its end.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use http::{HeaderValue, header, response};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Proxy;
use super::call::ProxiedCall;
use super::handshake::{self, HandshakeError};
use super::limits::bytes::{self, H2_STREAM_WINDOW};
use super::limits::eviction::EvictionSlot;
use super::limits::frames::{FrameBacklog, PacedFrames};
use super::limits::stalled_answers::{StreamExecutor, unless_stalled};
use super::limits::timeouts;
use super::read_size::CappedReads;
use crate::tls;
use crate::util::memory_budget::MemoryReservation;
use crate::util::sync::lock;

/// How often a connection's timeouts are checked. It counts as idle after this long with no call.
const CHECK_INTERVAL: Duration = Duration::from_secs(4);
/// At shutdown, how long a request that is already on its way gets to arrive.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(250);
/// How long a connection that is closing, and has no call, gets to flush its last answer.
const LINGER: Duration = Duration::from_secs(2);
/// How long a new connection may stay unused before it counts as a spare.
const SPARE_AFTER: Duration = Duration::from_secs(2);
/// The largest head of a request.
const MAX_HEAD: usize = 128 << 10;
/// The most open streams on one HTTP/2 connection.
const H2_STREAMS: u32 = 1000;
/// How much of an answer hyper may hold for one HTTP/2 stream.
const H2_SEND_BUFFER: usize = 64 << 10;

/// One connection from a caller, after its handshake.
pub struct CallerConnection {
    /// Its number, by which `KeepAlivePolicy` retires it.
    pub id: u64,
    pub peer: SocketAddr,
    pub tls_version: Option<&'static str>,
    /// How long its TLS handshake took.
    handshake: Duration,
    pub is_h2: bool,
    /// The frames that wait to be read, if it is HTTP/2.
    pub frames: Option<FrameBacklog>,
    /// The signal to send GOAWAY, with which HTTP/2 closes a connection.
    go_away: Notify,
    /// The signal that it has to make room for other connections.
    evicted: Arc<Notify>,
    /// Whether bytes have come since the last request ended. It is never set for HTTP/2, which
    /// sends frames between requests as well.
    has_sent_bytes: Arc<AtomicBool>,
    activity: Mutex<ConnectionActivity>,
}

/// The calls on one connection, from which its timeouts are told.
struct ConnectionActivity {
    /// The calls that it has begun so far.
    calls: u64,
    open_calls: usize,
    /// Of the open calls, those whose answer only the caller still holds up.
    answering: usize,
    /// When it opened, or last began an answer or ended a call.
    last: Instant,
    /// Its place among the connections with no call, before the first and while it idles.
    slot: Option<EvictionSlot>,
}

/// How the proxy ends a caller's connection.
#[derive(Debug)]
enum CloseMode {
    /// Once its calls have been answered.
    Gracefully,
    /// At once if it has no call, and otherwise gracefully.
    UnlessBusy,
    /// At once, with its calls.
    Now,
}

impl CallerConnection {
    /// Counts a call. Returns the time that it spent waiting for the handshake.
    pub fn begin_call(&self) -> Duration {
        let mut activity = lock(&self.activity);
        activity.calls += 1;
        activity.open_calls += 1;
        activity.slot = None;
        if let Some(frames) = &self.frames {
            frames.count_entries(activity.open_calls);
        }
        if activity.calls == 1 {
            self.handshake
        } else {
            Duration::ZERO
        }
    }

    pub fn begin_answer(&self) {
        let mut activity = lock(&self.activity);
        activity.answering += 1;
        activity.last = Instant::now();
    }

    pub fn end_call(&self, was_answering: bool) {
        let mut activity = lock(&self.activity);
        activity.answering -= usize::from(was_answering);
        activity.open_calls -= 1;
        activity.last = Instant::now();
        self.end_request();
        if activity.open_calls == 0 && self.holds_needed_memory() {
            self.go_away.notify_one();
        }
    }

    fn holds_needed_memory(&self) -> bool {
        self.frames
            .as_ref()
            .is_some_and(FrameBacklog::holds_needed_memory)
    }

    /// Whatever arrives from now on is the head of the next request.
    pub fn end_request(&self) {
        self.has_sent_bytes.store(false, Relaxed);
    }

    /// Tells the caller, with this answer, not to use the connection again.
    pub fn close_after(&self, head: &mut response::Parts) {
        if self.is_h2 {
            self.go_away.notify_one();
        } else {
            head.headers
                .insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
    }

    /// Ends when the webhook is found dead. A new connection is spared, since it has a request on
    /// the way that must get an answer and a record. One that stays unused is not: Go keeps such a
    /// spare when another connection came free while it dialled.
    async fn webhook_died(&self, mut died: watch::Receiver<()>) {
        let is_unused = || lock(&self.activity).calls == 0;
        while died.changed().await.is_ok() && is_unused() {
            let opened = lock(&self.activity).last;
            tokio::time::sleep_until((opened + SPARE_AFTER).into()).await;
            if is_unused() {
                return;
            }
        }
    }

    /// How long the connection has had no call, or `None` while it has one.
    fn idle_time(&self) -> Option<Duration> {
        let activity = lock(&self.activity);
        (activity.open_calls == 0).then(|| activity.last.elapsed())
    }

    fn has_stalled_answer(&self) -> bool {
        let activity = lock(&self.activity);
        activity.answering > 0 && activity.last.elapsed() >= timeouts::STALL
    }

    /// Ends when the caller has idled, or stalled in a head or an answer, for too long. Meanwhile
    /// it counts an idle connection against the limit.
    async fn timed_out(&self, proxy: &Proxy) -> CloseMode {
        let mut head_began = None;
        loop {
            sleep(CHECK_INTERVAL).await;
            if self.has_stalled_answer() {
                return CloseMode::Now;
            }
            let idle_time = self.idle_time().unwrap_or_default();
            let is_idle = idle_time >= CHECK_INTERVAL;
            let is_in_head = is_idle && self.has_sent_bytes.load(Relaxed);
            if !is_in_head {
                head_began = None;
            } else if head_began.get_or_insert_with(Instant::now).elapsed() >= timeouts::STALL {
                return CloseMode::UnlessBusy;
            }
            if idle_time >= timeouts::IDLE || (is_idle && self.holds_needed_memory()) {
                return CloseMode::Gracefully;
            }
            if is_idle {
                let add = || proxy.limits.connections.add_idle(self.evicted.clone());
                lock(&self.activity).slot.get_or_insert_with(add);
            }
        }
    }

    /// Ends when there is any reason to close the connection.
    async fn must_close(
        self: Arc<Self>,
        proxy: Arc<Proxy>,
        webhook_died: watch::Receiver<()>,
    ) -> CloseMode {
        tokio::select! {
            () = self.evicted.notified() => CloseMode::UnlessBusy,
            mode = self.timed_out(&proxy) => mode,
            () = self.go_away.notified() => CloseMode::Gracefully,
            () = self.webhook_died(webhook_died) => CloseMode::Gracefully,
            () = proxy.stopping.cancelled().then(|()| sleep(SHUTDOWN_GRACE)) => {
                CloseMode::Gracefully
            }
        }
    }
}

/// Serves a connection on a task of its own. It is counted at once, so that the accept loop sees it
/// before it takes the next.
pub fn spawn(proxy: &Arc<Proxy>, socket: TcpStream, peer: SocketAddr) {
    let evicted = Arc::<Notify>::default();
    let slot = proxy.limits.connections.add_new(evicted.clone());
    proxy
        .tasks
        .spawn(serve(proxy.clone(), socket, peer, slot, evicted));
}

async fn serve(
    proxy: Arc<Proxy>,
    socket: TcpStream,
    peer: SocketAddr,
    mut slot: EvictionSlot,
    evicted: Arc<Notify>,
) {
    let _memory = MemoryReservation::overdraw(bytes::CONNECTION);
    let start = Instant::now();
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    tracing::trace!(%peer, "accepted a connection");
    let stream = match Box::pin(handshake::accept(&proxy, socket, &mut slot, &evicted)).await {
        Ok(stream) => stream,
        Err(HandshakeError::Failed(failed)) => {
            let cause = failed.failure.cause.as_str();
            tracing::debug!(%peer, cause, "a caller's handshake failed");
            return proxy.failed_handshakes.add(&proxy, peer, start, failed);
        }
        Err(HandshakeError::Abandoned) => {
            tracing::debug!(%peer, "a connection ended with no handshake");
            return proxy.metrics.count_empty_connection();
        }
    };
    let (id, webhook_died) = proxy.keep_alive.register();
    let session = stream.get_ref().1;
    let is_h2 = session.alpn_protocol() == Some(b"h2");
    let caller = Arc::new(CallerConnection {
        id,
        peer,
        tls_version: tls::version_name(session.protocol_version()),
        handshake: start.elapsed(),
        is_h2,
        frames: is_h2.then(|| FrameBacklog::new(proxy.limits.bytes.h2_frames.clone())),
        go_away: Notify::new(),
        evicted,
        has_sent_bytes: Arc::default(),
        activity: Mutex::new(ConnectionActivity {
            calls: 0,
            open_calls: 0,
            answering: 0,
            last: Instant::now(),
            slot: Some(slot),
        }),
    });
    tracing::debug!(
        %peer,
        tls = caller.tls_version,
        http2 = caller.is_h2,
        took = ?caller.handshake,
        "a caller finished its handshake"
    );
    // This has a task of its own, so that its timers and signals are not polled with every call.
    let must_close = caller.clone().must_close(proxy.clone(), webhook_died);
    let close = AbortOnDropHandle::new(tokio::spawn(must_close));
    let service = service_fn(|request| {
        ProxiedCall::begin(proxy.clone(), caller.clone(), request)
            .respond()
            .map(Ok::<_, Infallible>)
    });
    if let Some(frames) = &caller.frames {
        let stream = TokioIo::new(PacedFrames::new(stream, frames.clone()));
        let connection = http2_server(&proxy).serve_connection(stream, service);
        let shut_down = http2::Connection::graceful_shutdown;
        Box::pin(drive(connection, shut_down, &caller, close)).await;
    } else {
        let stream = TokioIo::new(CappedReads::new(stream, caller.has_sent_bytes.clone()));
        let connection = http1_server().serve_connection(stream, service);
        let shut_down = http1::Connection::graceful_shutdown;
        let serving = Box::pin(drive(connection, shut_down, &caller, close));
        unless_stalled(serving, &proxy.limits.calls.slow_receivers).await;
    }
    let calls = lock(&caller.activity).calls;
    tracing::debug!(%peer, calls, lasted = ?start.elapsed(), "a caller's connection closed");
    if calls == 0 {
        proxy.metrics.count_empty_connection();
    }
}

fn http1_server() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .auto_date_header(false)
        .title_case_headers(true)
        .header_read_timeout(None)
        .max_buf_size(MAX_HEAD);
    builder
}

fn http2_server(proxy: &Proxy) -> http2::Builder<StreamExecutor> {
    let executor = StreamExecutor(proxy.limits.calls.slow_receivers.clone());
    let mut builder = http2::Builder::new(executor);
    builder
        .auto_date_header(false)
        .max_concurrent_streams(H2_STREAMS)
        // Past this many streams that are cancelled before we get to them, the connection ends
        // with all its calls. A caller may rightly cancel all that it has open, and more.
        .max_pending_accept_reset_streams(2 * H2_STREAMS as usize)
        .max_send_buf_size(H2_SEND_BUFFER)
        .max_header_list_size(MAX_HEAD as u32)
        // Calls that the webhook does not read must not stall the others on the connection. Each
        // has reserved the memory for its window.
        .initial_stream_window_size(H2_STREAM_WINDOW)
        .initial_connection_window_size(H2_STREAMS * H2_STREAM_WINDOW);
    builder
}

/// Runs a connection until it ends, or until `close` says that it must.
async fn drive<C: Future>(
    connection: C,
    shut_down: fn(Pin<&mut C>),
    caller: &CallerConnection,
    close: AbortOnDropHandle<CloseMode>,
) {
    let mut connection = pin!(connection);
    let mode = tokio::select! {
        biased;
        _ = &mut connection => return,
        mode = close => mode,
    };
    if let Ok(mode) = &mode {
        tracing::trace!(peer = %caller.peer, ?mode, "closing a caller's connection");
    }
    match mode {
        Ok(CloseMode::Now) => return,
        Ok(CloseMode::UnlessBusy) if caller.idle_time().is_some() => return,
        _ => shut_down(connection.as_mut()),
    }
    while tokio::time::timeout(LINGER, &mut connection).await.is_err() {
        if caller.has_stalled_answer() || caller.idle_time().is_some_and(|idle| idle >= LINGER) {
            return;
        }
    }
}
