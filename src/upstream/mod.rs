//! The client that calls a webhook as the apiserver does: HTTP/1.1 over a pool of connections.

#[path = "chunked_body.rs"]
pub mod chunks;
mod connect;
mod connection;
mod counting_socket;
#[path = "response_head.rs"]
pub mod head;
mod progress;
#[path = "response.rs"]
mod reply;
mod response_reader;
mod review_client;
#[path = "request_writer.rs"]
mod sending;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Request;
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::sync::Notify;

use crate::net::target::Target;
use crate::record::{Cause, Failure, Phase};
use crate::tls::ClientTls;
use crate::util::sync::lock;
pub use connect::{dial, served_by};
use connection::Connection;
use counting_socket::CountingSocket;
pub use progress::Progress;
pub use reply::Reply;
use response_reader::{Plaintext, ResponseReader};
pub use review_client::ReviewClient;

/// The apiserver's own idle limit, so a webhook that suits it suits us.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

pub type Body = http_body_util::combinators::UnsyncBoxBody<Bytes, std::io::Error>;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

pub struct Upstream {
    target: Target,
    tls: Option<ClientTls>,
    /// The most recently used comes last, and is taken first.
    idle: Mutex<Vec<Connection>>,
    max_idle: usize,
    /// Has the idle connections looked at.
    alarm: Waker,
    opened: AtomicU64,
    /// Connections with a lower ID are not used again.
    first_current: AtomicU64,
    speaks_plain_http: AtomicBool,
    certificate_expires: Mutex<Option<Timestamp>>,
    /// Signalled when the webhook closes or refuses a connection.
    pub dropped: Notify,
}

impl Upstream {
    pub fn new(target: Target, tls: Option<ClientTls>, max_idle: usize) -> Arc<Self> {
        let alarm = Arc::<Alarm>::default();
        let upstream = Arc::new(Self {
            alarm: alarm.clone().into(),
            target,
            tls,
            max_idle,
            idle: Mutex::default(),
            opened: AtomicU64::new(0),
            first_current: AtomicU64::new(0),
            speaks_plain_http: AtomicBool::new(false),
            certificate_expires: Mutex::default(),
            dropped: Notify::new(),
        });
        tokio::spawn(tend_idle(Arc::downgrade(&upstream), alarm));
        upstream
    }

    /// Sends a request and waits for the head of the answer.
    pub async fn send(
        self: &Arc<Self>,
        request: Request<Body>,
        progress: &Mutex<Progress>,
    ) -> Result<Reply, Failure> {
        let result = self.exchange(request, progress).await;
        if self.tls.is_some() || self.speaks_plain_http.load(Relaxed) {
            return result;
        }
        // A TLS server that is sent plain HTTP answers 400 or hangs up, so only a hello can tell.
        let suspect = match &result {
            Ok(reply) => reply.head.status == http::StatusCode::BAD_REQUEST,
            Err(failure)
                if matches!(
                    failure.cause,
                    Cause::EofBeforeResponse | Cause::ConnectionReset
                ) =>
            {
                true
            }
            Err(_) => return result,
        };
        match if suspect {
            Box::pin(connect::speaks_tls(&self.target)).await
        } else {
            Some(false)
        } {
            Some(true) => return Err(connection::speaks_tls()),
            Some(false) => self.speaks_plain_http.store(true, Relaxed),
            None => {}
        }
        result
    }

    async fn exchange(
        self: &Arc<Self>,
        request: Request<Body>,
        progress: &Mutex<Progress>,
    ) -> Result<Reply, Failure> {
        let mut connection = match self.take_idle() {
            Some(connection) => connection,
            None => Box::pin(self.open(progress)).await?,
        };
        connection.begin_exchange(&mut lock(progress));
        Reply::to(request, connection, self, progress).await
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        loop {
            let mut connection = idle.pop()?;
            if self.is_usable(&mut connection) {
                return Some(connection);
            }
        }
    }

    fn put_idle(&self, mut connection: Connection) {
        connection.idle_since = Some(Instant::now());
        let mut idle = lock(&self.idle);
        if connection.id >= self.first_current.load(Relaxed) && self.is_usable(&mut connection) {
            if idle.len() == self.max_idle {
                idle.remove(0);
            }
            idle.push(connection);
        }
    }

    fn is_usable(&self, connection: &mut Connection) -> bool {
        let is_quiet = connection.responses.is_quiet(&self.alarm);
        if !is_quiet {
            self.dropped.notify_one();
        }
        is_quiet && connection.is_reusable()
    }

    /// Makes the next call dial again, so that it is verified with new certificates.
    pub fn retire_connections(&self) {
        self.first_current.store(self.opened.load(Relaxed), Relaxed);
        lock(&self.idle).clear();
    }

    pub fn certificate_expires(&self) -> Option<Timestamp> {
        *lock(&self.certificate_expires)
    }

    /// Connects and closes again. The handshake is completed, so the webhook logs no error.
    pub async fn probe(&self) -> Result<(), Failure> {
        self.open(&Mutex::default()).await.map(drop)
    }

    async fn open(&self, progress: &Mutex<Progress>) -> Result<Connection, Failure> {
        let socket = connect::dial(&self.target, progress)
            .await
            .inspect_err(|_| self.speaks_plain_http.store(false, Relaxed))?;
        let (stream, handshake): (Box<dyn Plaintext>, _) = match &self.tls {
            Some(settings) => {
                lock(progress).enter(Phase::Tls);
                let (stream, handshake) = connect::secure(socket, settings).await?;
                *lock(&self.certificate_expires) =
                    handshake.served.get().map(|served| served.expires);
                (stream, Some(handshake))
            }
            None => (Box::new(BufReader::new(CountingSocket::new(socket))), None),
        };
        Ok(Connection {
            id: self.opened.fetch_add(1, Relaxed),
            responses: ResponseReader {
                stream,
                received: 0,
            },
            handshake,
            address: lock(progress).address,
            opened: Instant::now(),
            idle_since: None,
        })
    }
}

#[derive(Default)]
struct Alarm(Notify);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Lets go of idle connections as the webhook closes them, or as they expire.
async fn tend_idle(upstream: Weak<Upstream>, alarm: Arc<Alarm>) {
    const PERIOD: Duration = Duration::from_secs(2);
    loop {
        let _ = tokio::time::timeout(PERIOD, alarm.0.notified()).await;
        let Some(upstream) = upstream.upgrade() else {
            return;
        };
        let is_fresh = |since: Instant| since.elapsed() + PERIOD < IDLE_TIMEOUT;
        lock(&upstream.idle)
            .retain_mut(|idle| idle.idle_since.is_some_and(is_fresh) && upstream.is_usable(idle));
    }
}

/// Go's socket settings: no delay, and keep-alive probes that find a vanished peer.
pub fn tune(socket: &tokio::net::TcpStream) {
    let probes = socket2::TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(15));
    let _ = socket.set_nodelay(true);
    let _ = socket2::SockRef::from(socket).set_tcp_keepalive(&probes);
}
