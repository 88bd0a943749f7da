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

use super::call::Call;
use super::connection_limit::Slot;
use super::read_size::Capped;
use super::stalled_answers::{StreamExecutor, unless_stalled};
use super::{Proxy, call_memory, handshake};
use crate::tls;
use crate::util::memory_budget::Share;
use crate::util::sync::lock;

/// The apiserver closes an idle connection after 90 s. Closing first would race with its next call.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const IDLE_CHECK: Duration = Duration::from_secs(4);
/// For sending a request's head, and for taking an answer. No apiserver waits longer.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// At shutdown, a request that is already on its way gets this long to arrive.
const LAST_CALL: Duration = Duration::from_millis(250);
/// And a connection with no call gets this long to flush its last answer and close.
const LINGER: Duration = Duration::from_secs(2);
const FIRST_REQUEST: Duration = Duration::from_secs(2);
const MAX_HEAD: usize = 128 << 10;
const H2_STREAMS: u32 = 1000;
pub const H2_STREAM_WINDOW: u32 = 256 << 10;
const H2_SEND_BUFFER: usize = 64 << 10;

pub struct Caller {
    pub id: u64,
    pub peer: SocketAddr,
    pub tls_version: Option<&'static str>,
    handshake: Duration,
    pub is_h2: bool,
    go_away: Notify,
    evicted: Arc<Notify>,
    /// Whether bytes have come since the last request ended.
    has_spoken: Arc<AtomicBool>,
    activity: Mutex<Activity>,
}

struct Activity {
    calls: u64,
    open_calls: usize,
    /// Of those, the ones whose answer only the caller still holds up.
    answering: usize,
    last: Instant,
    /// Held before the first call, and while the connection idles.
    slot: Option<Slot>,
}

#[derive(Debug)]
enum Close {
    Gracefully,
    UnlessBusy,
    Now,
}

impl Caller {
    /// Returns the time that this call spent on the handshake.
    pub fn begin_call(&self) -> Duration {
        let mut activity = lock(&self.activity);
        activity.calls += 1;
        activity.open_calls += 1;
        activity.slot = None;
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
    }

    /// Whatever arrives from now on is the head of the next request.
    pub fn end_request(&self) {
        self.has_spoken.store(false, Relaxed);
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

    /// A new connection has its first request on the way, which must get an answer and a record. One that stays
    /// unused is a spare, which Go keeps when another connection came free while it dialled.
    async fn told_to_close(&self, mut close: watch::Receiver<()>) {
        let is_unused = || lock(&self.activity).calls == 0;
        while close.changed().await.is_ok() && is_unused() {
            let opened = lock(&self.activity).last;
            tokio::time::sleep_until((opened + FIRST_REQUEST).into()).await;
            if is_unused() {
                return;
            }
        }
    }

    fn idle_time(&self) -> Option<Duration> {
        let activity = lock(&self.activity);
        (activity.open_calls == 0).then(|| activity.last.elapsed())
    }

    fn takes_no_answer(&self) -> bool {
        let activity = lock(&self.activity);
        activity.answering > 0 && activity.last.elapsed() >= STALL_TIMEOUT
    }

    async fn outstays_welcome(&self, proxy: &Proxy) -> Close {
        let mut head_began = None;
        loop {
            sleep(IDLE_CHECK).await;
            let idle = self.idle_time().unwrap_or_default();
            // HTTP/2 speaks between requests as well.
            let is_in_head = idle >= IDLE_CHECK && !self.is_h2 && self.has_spoken.load(Relaxed);
            head_began = is_in_head.then(|| head_began.unwrap_or_else(Instant::now));
            if self.takes_no_answer() {
                return Close::Now;
            } else if head_began.is_some_and(|began| began.elapsed() >= STALL_TIMEOUT) {
                return Close::UnlessBusy;
            } else if idle >= IDLE_TIMEOUT {
                return Close::Gracefully;
            } else if idle >= IDLE_CHECK {
                let enter = || proxy.idlers.enter(Duration::ZERO, self.evicted.clone());
                lock(&self.activity).slot.get_or_insert_with(enter);
            }
        }
    }

    async fn must_close(self: Arc<Self>, proxy: Arc<Proxy>, close: watch::Receiver<()>) -> Close {
        tokio::select! {
            () = self.evicted.notified() => Close::UnlessBusy,
            how = self.outstays_welcome(&proxy) => how,
            () = self.go_away.notified() => Close::Gracefully,
            () = self.told_to_close(close) => Close::Gracefully,
            () = proxy.stopping.cancelled().then(|()| sleep(LAST_CALL)) => Close::Gracefully,
        }
    }
}

/// Takes a slot at once, so that the next connection finds it taken.
pub fn spawn(proxy: &Arc<Proxy>, socket: TcpStream, peer: SocketAddr) {
    let evicted = Arc::<Notify>::default();
    let slot = proxy
        .newcomers
        .enter(handshake::HELLO_GRACE, evicted.clone());
    proxy
        .tasks
        .spawn(serve(proxy.clone(), socket, peer, slot, evicted));
}

async fn serve(
    proxy: Arc<Proxy>,
    socket: TcpStream,
    peer: SocketAddr,
    mut slot: Slot,
    evicted: Arc<Notify>,
) {
    let _memory = Share::regardless(call_memory::CONNECTION);
    let start = Instant::now();
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    tracing::trace!(%peer, "accepted a connection");
    let stream = match Box::pin(handshake::accept(&proxy, socket, &mut slot, &evicted)).await {
        Ok(stream) => stream,
        Err(Some(refusal)) => {
            let cause = refusal.failure.cause.as_str();
            tracing::debug!(%peer, cause, "a caller's handshake failed");
            return proxy.refusals.add(&proxy, peer, start, refusal);
        }
        Err(None) => {
            tracing::debug!(%peer, "a connection ended with no handshake");
            return proxy.metrics.count_empty_connection();
        }
    };
    let (id, close) = proxy.keep_alives.register();
    let session = stream.get_ref().1;
    let caller = Arc::new(Caller {
        id,
        peer,
        tls_version: tls::version_name(session.protocol_version()),
        handshake: start.elapsed(),
        is_h2: session.alpn_protocol() == Some(b"h2"),
        go_away: Notify::new(),
        evicted,
        has_spoken: Arc::default(),
        activity: Mutex::new(Activity {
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
    // A task of its own, so that its timers and signals are not polled with every call.
    let close = AbortOnDropHandle::new(tokio::spawn(
        caller.clone().must_close(proxy.clone(), close),
    ));
    let service = service_fn(|request| {
        Call::begin(proxy.clone(), caller.clone(), request)
            .respond()
            .map(Ok::<_, Infallible>)
    });
    let stream = TokioIo::new(Capped::new(stream, caller.has_spoken.clone()));
    if caller.is_h2 {
        let mut builder = http2::Builder::new(StreamExecutor(proxy.slow_receivers.clone()));
        builder
            .auto_date_header(false)
            .max_concurrent_streams(H2_STREAMS)
            // Past this many streams that are cancelled before we get to them, the connection
            // ends with all its calls. A caller may rightly cancel all that it has open, and more.
            .max_pending_accept_reset_streams(2 * H2_STREAMS as usize)
            .max_send_buf_size(H2_SEND_BUFFER)
            .max_header_list_size(MAX_HEAD as u32);
        // Calls that the webhook does not read must not stall the others on the connection.
        // Each has reserved the memory for its window.
        builder
            .initial_stream_window_size(H2_STREAM_WINDOW)
            .initial_connection_window_size(H2_STREAMS * H2_STREAM_WINDOW);
        Box::pin(drive(
            builder.serve_connection(stream, service),
            http2::Connection::graceful_shutdown,
            &caller,
            close,
        ))
        .await;
    } else {
        let mut builder = http1::Builder::new();
        builder
            .auto_date_header(false)
            .title_case_headers(true)
            .header_read_timeout(None)
            .max_buf_size(MAX_HEAD);
        let serving = Box::pin(drive(
            builder.serve_connection(stream, service),
            http1::Connection::graceful_shutdown,
            &caller,
            close,
        ));
        unless_stalled(serving, &proxy.slow_receivers).await;
    }
    let calls = lock(&caller.activity).calls;
    tracing::debug!(%peer, calls, lasted = ?start.elapsed(), "a caller's connection closed");
    if calls == 0 {
        proxy.metrics.count_empty_connection();
    }
}

async fn drive<C: Future>(
    connection: C,
    shut_down: fn(Pin<&mut C>),
    caller: &Caller,
    close: AbortOnDropHandle<Close>,
) {
    let mut connection = pin!(connection);
    let how = tokio::select! {
        biased;
        _ = &mut connection => return,
        how = close => how,
    };
    if let Ok(how) = &how {
        tracing::trace!(peer = %caller.peer, ?how, "closing a caller's connection");
    }
    match how {
        Ok(Close::Now) => return,
        Ok(Close::UnlessBusy) if caller.idle_time().is_some() => return,
        _ => shut_down(connection.as_mut()),
    }
    while tokio::time::timeout(LINGER, &mut connection).await.is_err() {
        if caller.takes_no_answer() || caller.idle_time().is_some_and(|idle| idle >= LINGER) {
            return;
        }
    }
}
