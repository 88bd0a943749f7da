//! One connection from a caller: its calls, and its end.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use http::{HeaderValue, header, response};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::call::Call;
use super::{Proxy, handshake};
use crate::sync::lock;
use crate::tls;

/// The apiserver closes an idle connection after 90 s. Closing first would race with its next call.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const IDLE_CHECK: Duration = Duration::from_secs(10);
/// At shutdown, a request that is already on its way gets this long to arrive.
const LAST_CALL: Duration = Duration::from_millis(250);
/// And a connection with no call gets this long to flush its last answer and close.
const LINGER: Duration = Duration::from_secs(2);
const FIRST_REQUEST: Duration = Duration::from_secs(2);
/// Larger reads save no time, and cost this much memory for each connection.
const BUFFER: usize = 128 << 10;

pub struct Caller {
    pub id: u64,
    pub peer: SocketAddr,
    pub tls_version: Option<&'static str>,
    handshake: Duration,
    is_h2: bool,
    go_away: Notify,
    activity: Mutex<Activity>,
}

struct Activity {
    calls: u64,
    open_calls: usize,
    last: Instant,
}

impl Caller {
    /// Returns the time that this call spent on the handshake.
    pub fn begin_call(&self) -> Duration {
        let mut activity = lock(&self.activity);
        activity.calls += 1;
        activity.open_calls += 1;
        if activity.calls == 1 { self.handshake } else { Duration::ZERO }
    }

    pub fn end_call(&self) {
        let mut activity = lock(&self.activity);
        activity.open_calls -= 1;
        activity.last = Instant::now();
    }

    /// Tells the caller, with this answer, not to use the connection again.
    pub fn close_after(&self, head: &mut response::Parts) {
        if self.is_h2 {
            self.go_away.notify_one();
        } else {
            head.headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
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

    async fn idle_for(&self, limit: Duration, period: Duration) {
        loop {
            sleep(period).await;
            let activity = lock(&self.activity);
            if activity.open_calls == 0 && activity.last.elapsed() >= limit {
                return;
            }
        }
    }
}

pub async fn serve(proxy: Arc<Proxy>, socket: TcpStream, peer: SocketAddr) {
    let start = Instant::now();
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    let stream = match Box::pin(handshake::accept(&proxy, socket)).await {
        Ok(stream) => stream,
        Err(Some(refusal)) => return proxy.refusals.add(&proxy, peer, start, refusal),
        Err(None) => return proxy.metrics.count_empty_connection(),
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
        activity: Mutex::new(Activity { calls: 0, open_calls: 0, last: Instant::now() }),
    });
    let service =
        service_fn(|request| Call::begin(proxy.clone(), caller.clone(), request).respond().map(Ok::<_, Infallible>));
    let stream = TokioIo::new(stream);
    if caller.is_h2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.auto_date_header(false).max_concurrent_streams(1000).max_header_list_size(BUFFER as u32);
        // One call that the webhook does not read must not stall the others on the connection.
        builder.initial_stream_window_size(256 << 10).initial_connection_window_size(16 << 20);
        Box::pin(drive(
            builder.serve_connection(stream, service),
            http2::Connection::graceful_shutdown,
            &proxy,
            &caller,
            close,
        ))
        .await;
    } else {
        let mut builder = http1::Builder::new();
        builder.auto_date_header(false).title_case_headers(true).header_read_timeout(None).max_buf_size(BUFFER);
        Box::pin(drive(
            builder.serve_connection(stream, service),
            http1::Connection::graceful_shutdown,
            &proxy,
            &caller,
            close,
        ))
        .await;
    }
    if lock(&caller.activity).calls == 0 {
        proxy.metrics.count_empty_connection();
    }
}

async fn drive<C: Future>(
    connection: C,
    shut_down: fn(Pin<&mut C>),
    proxy: &Proxy,
    caller: &Caller,
    close: watch::Receiver<()>,
) {
    let mut connection = pin!(connection);
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = caller.go_away.notified() => {}
        () = caller.told_to_close(close) => {}
        () = caller.idle_for(IDLE_TIMEOUT, IDLE_CHECK) => {}
        () = proxy.stopping.cancelled().then(|()| sleep(LAST_CALL)) => {}
    }
    shut_down(connection.as_mut());
    tokio::select! {
        _ = connection => {}
        () = caller.idle_for(LINGER, LINGER) => {}
    }
}
