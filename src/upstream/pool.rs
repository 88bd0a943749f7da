//! The pool of connections to one webhook.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use http::{Request, StatusCode};
use jiff::Timestamp;
use tokio::io::BufReader;
use tokio::sync::Notify;

use super::connection::UpstreamConnection;
use super::counting_socket::CountingSocket;
use super::response_reader::{BufferedStream, ResponseReader};
use super::{CallProgress, UpstreamRequestBody, UpstreamResponse, connect, failure_cause};
use crate::net::Origin;
use crate::record::{Cause, Failure, Phase};
use crate::tls::ClientTls;
use crate::util::sync::lock;

/// How long a connection may idle. It is the apiserver's limit, so a webhook that suits it suits us.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// How often idle connections are checked for their age.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// A webhook's address, and the idle connections to it.
pub struct UpstreamPool {
    pub(super) target: Origin,
    pub(super) tls: Option<ClientTls>,
    /// The idle connections. The most recently used comes last, and is taken first.
    idle: Mutex<Vec<UpstreamConnection>>,
    max_idle: usize,
    /// The waker that idle connections get, so that one which the webhook closes is dropped at
    /// once.
    idle_waker: Waker,
    /// How many connections there have been, which is the next one's ID.
    opened: AtomicU64,
    /// Connections with a lower ID are not used again.
    first_current: AtomicU64,
    /// Whether a webhook that is sent plain HTTP has been seen not to speak TLS.
    speaks_plain_http: AtomicBool,
    certificate_expires: Mutex<Option<Timestamp>>,
    /// Signalled when the webhook closes or refuses a connection.
    pub connection_lost: Notify,
}

impl UpstreamPool {
    pub fn new(target: Origin, tls: Option<ClientTls>, max_idle: usize) -> Arc<Self> {
        let idle_waker = Arc::<IdleWaker>::default();
        let pool = Arc::new(Self {
            idle_waker: idle_waker.clone().into(),
            target,
            tls,
            max_idle,
            idle: Mutex::default(),
            opened: AtomicU64::new(0),
            first_current: AtomicU64::new(0),
            speaks_plain_http: AtomicBool::new(false),
            certificate_expires: Mutex::default(),
            connection_lost: Notify::new(),
        });
        tokio::spawn(close_idle_connections(Arc::downgrade(&pool), idle_waker));
        pool
    }

    /// Sends a request and waits for the head of the answer.
    pub async fn send(
        self: &Arc<Self>,
        request: Request<UpstreamRequestBody>,
        progress: &Mutex<CallProgress>,
    ) -> Result<UpstreamResponse, Failure> {
        let result = self.exchange(request, progress).await;
        if self.tls.is_some() || self.speaks_plain_http.load(Relaxed) {
            return result;
        }
        // A TLS server that is sent plain HTTP answers 400 or hangs up, so only a hello can tell.
        let may_be_tls = match &result {
            Ok(response) => response.head.status == StatusCode::BAD_REQUEST,
            Err(failure) => match failure.cause {
                Cause::EofBeforeResponse | Cause::ConnectionReset => true,
                _ => return result,
            },
        };
        let speaks_tls = if may_be_tls {
            Box::pin(connect::speaks_tls(&self.target)).await
        } else {
            Some(false)
        };
        match speaks_tls {
            Some(true) => return Err(failure_cause::https_instead_of_http()),
            Some(false) => self.speaks_plain_http.store(true, Relaxed),
            None => {}
        }
        result
    }

    async fn exchange(
        self: &Arc<Self>,
        request: Request<UpstreamRequestBody>,
        progress: &Mutex<CallProgress>,
    ) -> Result<UpstreamResponse, Failure> {
        let mut connection = match self.take_idle() {
            Some(connection) => connection,
            None => Box::pin(self.open(progress)).await?,
        };
        connection.begin_exchange(&mut lock(progress));
        UpstreamResponse::receive(request, connection, self, progress).await
    }

    fn take_idle(&self) -> Option<UpstreamConnection> {
        let mut idle = lock(&self.idle);
        loop {
            let mut connection = idle.pop()?;
            if self.is_usable(&mut connection) {
                return Some(connection);
            }
        }
    }

    pub(super) fn put_idle(&self, mut connection: UpstreamConnection) {
        connection.idle_since = Some(Instant::now());
        let mut idle = lock(&self.idle);
        if connection.id >= self.first_current.load(Relaxed) && self.is_usable(&mut connection) {
            if idle.len() == self.max_idle {
                idle.remove(0);
            }
            idle.push(connection);
        }
    }

    fn is_usable(&self, connection: &mut UpstreamConnection) -> bool {
        let is_open_and_silent = connection.responses.is_open_and_silent(&self.idle_waker);
        if !is_open_and_silent {
            self.connection_lost.notify_one();
        }
        is_open_and_silent && connection.is_reusable()
    }

    /// Makes the next call dial again, so that it is verified with new certificates.
    pub fn retire_connections(&self) {
        self.first_current.store(self.opened.load(Relaxed), Relaxed);
        lock(&self.idle).clear();
    }

    /// When the certificate of the webhook's last handshake expires.
    pub fn certificate_expires(&self) -> Option<Timestamp> {
        *lock(&self.certificate_expires)
    }

    /// Connects and closes again. The handshake is completed, so the webhook logs no error.
    pub async fn probe(&self) -> Result<(), Failure> {
        self.open(&Mutex::default()).await.map(drop)
    }

    async fn open(&self, progress: &Mutex<CallProgress>) -> Result<UpstreamConnection, Failure> {
        let socket = connect::dial(&self.target, progress)
            .await
            .inspect_err(|_| self.speaks_plain_http.store(false, Relaxed))?;
        let (stream, handshake): (Box<dyn BufferedStream>, _) = match &self.tls {
            Some(settings) => {
                lock(progress).enter(Phase::Tls);
                let (stream, handshake) = connect::tls_handshake(socket, settings).await?;
                *lock(&self.certificate_expires) =
                    handshake.served.get().map(|served| served.expires);
                (stream, Some(handshake))
            }
            None => (Box::new(BufReader::new(CountingSocket::new(socket))), None),
        };
        Ok(UpstreamConnection {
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

/// A waker that makes [`close_idle_connections`] look at the idle connections.
#[derive(Default)]
struct IdleWaker(Notify);

impl Wake for IdleWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Lets go of idle connections as the webhook closes them, or as they expire.
async fn close_idle_connections(pool: Weak<UpstreamPool>, idle_waker: Arc<IdleWaker>) {
    loop {
        let _ = tokio::time::timeout(IDLE_CHECK_INTERVAL, idle_waker.0.notified()).await;
        let Some(pool) = pool.upgrade() else {
            return;
        };
        let is_fresh = |since: Instant| since.elapsed() + IDLE_CHECK_INTERVAL < IDLE_TIMEOUT;
        lock(&pool.idle)
            .retain_mut(|idle| idle.idle_since.is_some_and(is_fresh) && pool.is_usable(idle));
    }
}
