//! A round-robin TCP balancer, as managed clusters have in front of their apiservers.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{copy, copy_bidirectional, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use super::loopback;
use super::relay::RUNTIME;

/// What happens to a connection whose turn falls on a port where nothing listens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeadBackend {
    Close,
    Reset,
    /// It is accepted, and never answered.
    Hang,
}

struct Backends {
    ports: Vec<u16>,
    turn: usize,
    dead: DeadBackend,
}

/// Gives each connection to the next port in turn.
pub struct Balancer {
    pub port: u16,
    backends: Arc<Mutex<Backends>>,
    listener: JoinHandle<()>,
}

impl Balancer {
    pub fn start(ports: &[u16]) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind(loopback(0))).unwrap();
        let backends = Arc::new(Mutex::new(Backends {
            ports: ports.to_vec(),
            turn: 0,
            dead: DeadBackend::Close,
        }));
        Self {
            port: listener.local_addr().unwrap().port(),
            listener: RUNTIME.spawn(accept(listener, backends.clone())),
            backends,
        }
    }

    /// Gives new connections to these ports, beginning with the first. Open ones stay as they are.
    pub fn offer(&self, ports: &[u16]) {
        let mut backends = self.backends.lock().unwrap();
        backends.ports = ports.to_vec();
        backends.turn = 0;
    }

    pub fn treat_dead(&self, dead: DeadBackend) {
        self.backends.lock().unwrap().dead = dead;
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn accept(listener: TcpListener, backends: Arc<Mutex<Backends>>) {
    // Dropped with this task, which cuts them all.
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let mut backends = backends.lock().unwrap();
        let port = backends.ports[backends.turn];
        backends.turn = (backends.turn + 1) % backends.ports.len();
        connections.spawn(forward(client, port, backends.dead));
    }
}

async fn forward(mut client: TcpStream, port: u16, dead: DeadBackend) -> std::io::Result<()> {
    match (TcpStream::connect(loopback(port)).await, dead) {
        (Ok(mut server), _) => {
            client.set_nodelay(true)?;
            server.set_nodelay(true)?;
            copy_bidirectional(&mut client, &mut server).await?;
        }
        (Err(_), DeadBackend::Close) => {}
        (Err(_), DeadBackend::Reset) => {
            socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
        }
        (Err(_), DeadBackend::Hang) => {
            copy(&mut client, &mut sink()).await?;
        }
    }
    Ok(())
}
