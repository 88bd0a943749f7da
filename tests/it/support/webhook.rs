//! A webhook that does exactly what a test scripts.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::http::{Message, with_length};
use super::{PATIENCE, loopback, pki, poll};

/// One step of what the webhook does about a request.
#[derive(Clone)]
pub enum Act {
    Send(Vec<u8>),
    /// A FIN, with no close_notify.
    Close,
    Reset,
    /// Say nothing more until the peer hangs up.
    Hang,
    WaitFor(Gate),
}

/// A signal with which a test lets a waiting webhook go on.
#[derive(Clone, Default)]
pub struct Gate(Arc<AtomicBool>);

impl Gate {
    pub fn open(&self) {
        self.0.store(true, SeqCst);
    }
}

/// The head of a good answer, without its length.
pub const OK_JSON: &str = "HTTP/1.1 200 OK\r\nContent-Type: application/json";

pub fn review_with(request: &Message, mut response: Value) -> Vec<u8> {
    let review = request.json();
    response["uid"] = review["request"]["uid"].clone();
    json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})
        .to_string()
        .into()
}

pub fn respond(request: &Message, response: Value) -> Act {
    Act::Send(with_length(OK_JSON, &review_with(request, response)))
}

pub fn allow(request: &Message) -> Vec<Act> {
    vec![respond(request, json!({"allowed": true}))]
}

/// What the webhook has received, and the connections that it has open.
#[derive(Default)]
pub struct WebhookState {
    requests: Mutex<Vec<Message>>,
    pub heads: AtomicUsize,
    pub connections: AtomicUsize,
    pub hang_ups: AtomicUsize,
    sockets: Mutex<Vec<Weak<TcpStream>>>,
    stopped: AtomicBool,
    is_forgetful: AtomicBool,
}

/// A scripted webhook on loopback.
pub struct Webhook {
    pub port: u16,
    pub seen: Arc<WebhookState>,
    acceptor: Option<JoinHandle<()>>,
}

/// A function that says what to do about each request.
type Script = dyn Fn(&Message) -> Vec<Act> + Send + Sync;

impl Webhook {
    pub fn start(script: impl Fn(&Message) -> Vec<Act> + Send + Sync + 'static) -> Self {
        Self::on(0, Some(pki::SERVING.server()), script)
    }

    pub fn on(
        port: u16,
        tls: Option<Arc<ServerConfig>>,
        script: impl Fn(&Message) -> Vec<Act> + Send + Sync + 'static,
    ) -> Self {
        Self::accept(port, move |socket, seen| match &tls {
            Some(config) => serve(
                StreamOwned::new(
                    ServerConnection::new(config.clone()).unwrap(),
                    &mut &*socket,
                ),
                socket,
                seen,
                &script,
            ),
            None => serve(socket, socket, seen, &script),
        })
    }

    /// Reads whatever comes first, such as a TLS hello, and acts without speaking any protocol.
    pub fn raw(acts: Vec<Act>) -> Self {
        Self::accept(0, move |mut socket, seen| {
            let _hello = socket.read(&mut [0; 8192])?;
            perform(&acts, &mut socket, seen).inspect_err(|_| reset_if_told(&acts, socket))
        })
    }

    fn accept(
        port: u16,
        handle: impl Fn(&TcpStream, &WebhookState) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(loopback(port)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let seen = Arc::<WebhookState>::default();
        let handle = Arc::new(handle);
        let shared = seen.clone();
        let acceptor = std::thread::spawn(move || {
            for socket in listener
                .incoming()
                .flatten()
                .take_while(|_| !shared.stopped.load(SeqCst))
            {
                let (socket, seen, handle) = (Arc::new(socket), shared.clone(), handle.clone());
                let _ = socket.set_nodelay(true);
                seen.connections.fetch_add(1, SeqCst);
                seen.sockets.lock().unwrap().push(Arc::downgrade(&socket));
                std::thread::spawn(move || handle(&socket, &seen));
            }
        });
        Self {
            port,
            seen,
            acceptor: Some(acceptor),
        }
    }

    /// Keeps no request, for tests that send more than memory holds.
    pub fn forgetful(self) -> Self {
        self.seen.is_forgetful.store(true, SeqCst);
        self
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    pub fn requests(&self) -> Vec<Message> {
        self.seen.requests.lock().unwrap().clone()
    }

    pub fn wait_for_requests(&self, count: usize) {
        super::wait_until("the webhook has the requests", || {
            self.seen.requests.lock().unwrap().len() >= count
        });
    }

    pub fn close_connections(&self) {
        for socket in self
            .seen
            .sockets
            .lock()
            .unwrap()
            .drain(..)
            .filter_map(|socket| socket.upgrade())
        {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

/// Ends like a killed process: the port and every connection close.
impl Drop for Webhook {
    fn drop(&mut self) {
        self.seen.stopped.store(true, SeqCst);
        let _ = TcpStream::connect(loopback(self.port));
        let _ = self.acceptor.take().map(JoinHandle::join);
        self.close_connections();
    }
}

fn serve(
    stream: impl Read + Write,
    socket: &TcpStream,
    seen: &WebhookState,
    script: &Script,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let head = Message::read_head(&mut stream)?;
        seen.heads.fetch_add(1, SeqCst);
        let request = head.read_body(&mut stream)?;
        let acts = script(&request);
        if !seen.is_forgetful.load(SeqCst) {
            seen.requests.lock().unwrap().push(request);
        }
        perform(&acts, stream.get_mut(), seen).inspect_err(|_| reset_if_told(&acts, socket))?;
    }
}

fn reset_if_told(acts: &[Act], socket: &TcpStream) {
    if matches!(acts.last(), Some(Act::Reset)) {
        let _ = socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO));
    }
}

/// Takes the steps in order. An error ends the connection.
fn perform(acts: &[Act], stream: &mut (impl Read + Write), seen: &WebhookState) -> io::Result<()> {
    for act in acts {
        match act {
            Act::Send(bytes) => stream.write_all(bytes).and_then(|()| stream.flush())?,
            Act::WaitFor(gate) => {
                poll(PATIENCE, || gate.0.load(SeqCst).then_some(()));
            }
            Act::Close | Act::Reset => return Err(io::ErrorKind::ConnectionAborted.into()),
            Act::Hang => {
                let _ = io::copy(stream, &mut io::sink());
                seen.hang_ups.fetch_add(1, SeqCst);
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
        }
    }
    Ok(())
}

/// A port that is taken, and refuses connections.
pub fn refusing_port() -> (socket2::Socket, u16) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&loopback(0).into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

/// A port whose backlog is full, so that it drops connection attempts as a firewall does.
pub fn silent_port() -> (impl Send + Sync, u16) {
    let (socket, port) = refusing_port();
    socket.listen(1).unwrap();
    let fill = |_| TcpStream::connect_timeout(&loopback(port), Duration::from_millis(300)).ok();
    ((socket, (0..200).map_while(fill).collect::<Vec<_>>()), port)
}
