//! The client that calls a webhook as the apiserver does: HTTP/1.1 over a pool of connections.

mod caller;
mod chunks;
mod connect;
mod connection;
mod head;
mod link;
mod progress;
mod reply;
mod wire;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Request;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::record::{Cause, Failure, Phase};
use crate::sync::lock;
use crate::target::Target;
use crate::tls::ClientTls;
pub use caller::Caller;
pub use connect::{dial, served_by};
use connection::Connection;
use link::Link;
pub use progress::Progress;
pub use reply::Reply;
use wire::Wire;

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
        let upstream = Arc::new(Self {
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
        tokio::spawn(close_expired(Arc::downgrade(&upstream)));
        upstream
    }

    /// Sends a request and waits for the head of the answer.
    pub async fn send(self: &Arc<Self>, request: Request<Body>, progress: &Mutex<Progress>) -> Result<Reply, Failure> {
        let result = self.exchange(request, progress).await;
        if self.tls.is_some() || self.speaks_plain_http.load(Relaxed) {
            return result;
        }
        // A TLS server that is sent plain HTTP answers 400 or hangs up, so only a hello can tell.
        let suspect = match &result {
            Ok(reply) => reply.head.status == http::StatusCode::BAD_REQUEST,
            Err(failure) if matches!(failure.cause, Cause::EofBeforeResponse | Cause::ConnectionReset) => true,
            Err(_) => return result,
        };
        match if suspect { Box::pin(connect::speaks_tls(&self.target)).await } else { Some(false) } {
            Some(true) => return Err(connection::speaks_tls()),
            Some(false) => self.speaks_plain_http.store(true, Relaxed),
            None => {}
        }
        result
    }

    async fn exchange(
        self: &Arc<Self>,
        mut request: Request<Body>,
        progress: &Mutex<Progress>,
    ) -> Result<Reply, Failure> {
        loop {
            let mut connection = match self.take_idle() {
                Some(connection) => connection,
                None => Box::pin(self.open(progress)).await?,
            };
            connection.begin_exchange(&mut lock(progress));
            let mut error = match connection.sender.try_send_request(request).await {
                Ok(response) => return Ok(Reply::new(self.clone(), connection, response, progress)),
                Err(error) => error,
            };
            // hyper gives the request back only if none of it was written.
            match error.take_message().filter(|_| connection.idle_since.is_some()) {
                Some(unsent) => request = unsent,
                None => return Err(connection.diagnose(&error.into_error(), &lock(progress))),
            }
            *lock(progress) = Progress::default();
        }
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        loop {
            let ready = idle.iter().rposition(|connection| connection.sender.is_ready())?;
            let connection = idle.remove(ready);
            if connection.is_reusable() {
                return Some(connection);
            }
        }
    }

    fn put_idle(&self, mut connection: Connection) {
        connection.idle_since = Some(Instant::now());
        let mut idle = lock(&self.idle);
        if idle.len() == self.max_idle {
            idle.remove(0);
        }
        let is_current = connection.id >= self.first_current.load(Relaxed);
        idle.extend((is_current && connection.is_reusable()).then_some(connection));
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
    pub async fn probe(self: &Arc<Self>) -> Result<(), Failure> {
        self.open(&Mutex::default()).await.map(drop)
    }

    async fn open(self: &Arc<Self>, progress: &Mutex<Progress>) -> Result<Connection, Failure> {
        let socket = connect::dial(&self.target, progress)
            .await
            .inspect_err(|_| self.speaks_plain_http.store(false, Relaxed))?;
        let (stream, handshake): (Box<dyn Stream>, _) = match &self.tls {
            Some(settings) => {
                lock(progress).enter(Phase::Tls);
                let (stream, handshake) = connect::secure(socket, settings).await?;
                *lock(&self.certificate_expires) = handshake.served.get().map(|served| served.expires);
                (stream, Some(handshake))
            }
            None => (Box::new(Wire::new(socket)), None),
        };
        let traffic = Arc::<Mutex<link::Traffic>>::default();
        let (sender, driver) = hyper::client::conn::http1::Builder::new()
            // As Go writes them; some webhooks look headers up by that exact spelling.
            .title_case_headers(true)
            .max_headers(head::MAX_HEADERS)
            .max_buf_size(2 * head::MAX_BYTES)
            .handshake(TokioIo::new(Link::new(stream, traffic.clone())))
            .await
            .map_err(|error| Cause::ConnectFailed.because(error.to_string()))?;
        let (id, upstream) = (self.opened.fetch_add(1, Relaxed), Arc::downgrade(self));
        let driver = tokio::spawn(async move {
            let _ = driver.await;
            if let Some(upstream) = upstream.upgrade()
                && lock(&upstream.idle).extract_if(.., |idle| idle.id == id).count() > 0
            {
                upstream.dropped.notify_one();
            }
        });
        let address = lock(progress).address;
        Ok(Connection {
            id,
            sender,
            traffic,
            handshake,
            address,
            opened: Instant::now(),
            idle_since: None,
            _driver: AbortOnDropHandle::new(driver),
        })
    }
}

async fn close_expired(upstream: Weak<Upstream>) {
    const PERIOD: Duration = Duration::from_secs(2);
    loop {
        tokio::time::sleep(PERIOD).await;
        let Some(upstream) = upstream.upgrade() else { return };
        lock(&upstream.idle)
            .retain(|idle| idle.idle_since.is_some_and(|since| since.elapsed() + PERIOD < IDLE_TIMEOUT));
    }
}

/// Go's socket settings: no delay, and keep-alive probes that find a vanished peer.
pub fn tune(socket: &tokio::net::TcpStream) {
    let probes = socket2::TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(15));
    let _ = socket.set_nodelay(true);
    let _ = socket2::SockRef::from(socket).set_tcp_keepalive(&probes);
}
