//! The other ports of a Service that `attach` has pointed at this pod. Their bytes pass unread.

use std::io;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::time::sleep;

use super::Proxy;
use super::limits::connections::FIRST_REQUEST_GRACE;
use super::limits::eviction::EvictionSlot;
use super::limits::{bytes, timeouts};
use crate::net::{ACCEPT_RETRY_PAUSE, set_socket_options};
use crate::util::memory_budget::MemoryReservation;
use crate::util::sync::lock;

/// The size of the buffer for each direction.
const BUFFER: usize = 8 << 10;

/// A port whose connections are copied to another address, written as `PORT=HOST:PORT`.
#[derive(Clone)]
pub struct PassthroughPort {
    pub port: u16,
    destination: String,
}

impl FromStr for PassthroughPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(port, destination): (&str, &str)| {
            Some(Self {
                port: port.parse().ok()?,
                destination: destination.into(),
            })
        };
        text.split_once('=')
            .and_then(parse)
            .ok_or("give PORT=HOST:PORT")
    }
}

impl PassthroughPort {
    /// Copies the listener's connections, within the proxy's limit on connections.
    pub async fn serve(self, listener: TcpListener, proxy: Arc<Proxy>) {
        let limit = &proxy.limits.connections.passed_through;
        loop {
            limit.wait_for_room().await;
            let Ok((caller, _)) = listener.accept().await else {
                sleep(ACCEPT_RETRY_PAUSE).await;
                continue;
            };
            let evicted = Arc::<Notify>::default();
            let connection = PassedConnection {
                slot: Mutex::new(limit.add(FIRST_REQUEST_GRACE, evicted.clone())),
                has_bytes: AtomicBool::new(false),
                is_answered: AtomicBool::new(false),
            };
            let destination = self.destination.clone();
            tokio::spawn(async move {
                let _memory = MemoryReservation::overdraw(bytes::CONNECTION);
                tokio::select! {
                    _ = connection.copy_both_ways(caller, &destination) => {}
                    () = connection.stayed_silent() => {}
                    () = evicted.notified() => {}
                }
            });
        }
    }
}

/// One connection that is passed through. Once it has carried a byte it has no timeout, since a
/// stream such as xDS may rightly be quiet for hours. Keep-alive probes find a peer that vanished.
struct PassedConnection {
    slot: Mutex<EvictionSlot>,
    /// Whether either side has sent anything.
    has_bytes: AtomicBool,
    /// Whether the destination has.
    is_answered: AtomicBool,
}

impl PassedConnection {
    async fn copy_both_ways(&self, mut caller: TcpStream, destination: &str) -> io::Result<()> {
        let mut server = TcpStream::connect(destination).await?;
        set_socket_options(&caller);
        set_socket_options(&server);
        let (from_caller, to_caller) = caller.split();
        let (from_server, to_server) = server.split();
        tokio::try_join!(
            self.copy(from_caller, to_server, false),
            self.copy(from_server, to_caller, true),
        )?;
        Ok(())
    }

    async fn copy(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        is_answer: bool,
    ) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER];
        while let count @ 1.. = from.read(&mut buffer).await? {
            self.has_bytes.store(true, Relaxed);
            self.is_answered.fetch_or(is_answer, Relaxed);
            // Those that were never answered give way first.
            let grace = if self.is_answered.load(Relaxed) {
                timeouts::IDLE
            } else {
                FIRST_REQUEST_GRACE
            };
            lock(&self.slot).extend(grace);
            to.write_all(&buffer[..count]).await?;
        }
        to.shutdown().await
    }

    /// Ends if no byte has passed in time.
    async fn stayed_silent(&self) {
        sleep(timeouts::FIRST_BYTE).await;
        if self.has_bytes.load(Relaxed) {
            std::future::pending().await
        }
    }
}
