//! A kubelet that only forwards ports, so that a hand-written pod can lead to a server on loopback.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ServerConnection, StreamOwned};
use serde_json::json;

use super::apiserver::Apiserver;
use super::http::Message;
use super::loopback;
use super::pki::SERVING;

/// The name of the Node that pods must be bound to.
pub const NODE: &str = "fargate-1";
/// What RFC 6455 appends to the key of a WebSocket handshake.
const WEBSOCKET_GUID: &str = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
/// One thread serves both directions, in turns of this length.
const TURN: Option<Duration> = Some(Duration::from_millis(5));
const CLOSE_FRAME: [u8; 2] = [0x88, 0];
/// The channels of a port-forward.
const DATA: u8 = 0;
const ERRORS: u8 = 1;

/// From `NAMESPACE/POD` to a port on loopback. Any other pod refuses the connection.
type Routes = Mutex<HashMap<String, u16>>;

/// A server that answers port-forwards as a kubelet does.
pub struct Kubelet(Arc<Routes>);

impl Kubelet {
    /// Registers the Node `NODE`.
    pub fn start(apiserver: &Apiserver) -> Self {
        let listener = TcpListener::bind(loopback(0)).unwrap();
        let routes = Arc::<Routes>::default();
        let status = json!({
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.local_addr().unwrap().port()}},
        });
        apiserver.create(
            "/api/v1/nodes",
            &json!({"metadata": {"name": NODE}, "status": status}),
        );
        let shared = routes.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let routes = shared.clone();
                std::thread::spawn(move || forward(&socket, &routes));
            }
        });
        Self(routes)
    }

    pub fn route(&self, pod: &str, port: u16) {
        self.0.lock().unwrap().insert(pod.into(), port);
    }
}

fn send(stream: &mut impl Write, channel: u8, data: &[u8]) -> io::Result<()> {
    let length = u16::try_from(data.len() + 1).unwrap();
    let head = match length {
        ..126 => vec![0x82, length as u8],
        _ => [[0x82, 126], length.to_be_bytes()].concat(),
    };
    stream.write_all(&[&head[..], &[channel], data].concat())?;
    stream.flush()
}

/// A client's frame without its channel, or `None` at the end.
fn receive(stream: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut take = |count: usize| {
        let mut bytes = vec![0; count];
        stream.read_exact(&mut bytes).map(|()| bytes)
    };
    let head = take(2)?;
    let length = match head[1] & 0x7f {
        126 => u16::from_be_bytes(take(2)?.try_into().unwrap()),
        short => short.into(),
    };
    let (mask, masked) = (take(4)?, take(length.into())?);
    let data = masked
        .iter()
        .zip(mask.iter().cycle())
        .map(|(byte, mask)| byte ^ mask);
    Ok((head[0] == 0x82).then(|| data.skip(1).collect()))
}

fn unless_idle(read: io::Result<usize>) -> io::Result<Option<usize>> {
    match read {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        other => other.map(Some),
    }
}

fn forward(socket: &TcpStream, routes: &Routes) -> io::Result<()> {
    let tls = ServerConnection::new(SERVING.server()).unwrap();
    let mut stream = BufReader::new(StreamOwned::new(tls, socket.try_clone()?));
    let request = Message::read_head(&mut stream)?;
    let target = request.second_word().strip_prefix("/portForward/");
    let Some((pod, port)) = target.and_then(|target| target.split_once("?port=")) else {
        return stream
            .get_mut()
            .write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n");
    };
    let key = format!(
        "{}{WEBSOCKET_GUID}",
        request.header("sec-websocket-key").unwrap()
    );
    let accept = BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, key.as_bytes()));
    let head = format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Protocol: v4.channel.k8s.io\r\nSec-WebSocket-Accept: {accept}\r\n\r\n"
    );
    stream.get_mut().write_all(head.as_bytes())?;
    for channel in [DATA, ERRORS] {
        send(
            stream.get_mut(),
            channel,
            &port.parse::<u16>().unwrap().to_le_bytes(),
        )?;
    }
    let Some(route) = routes.lock().unwrap().get(pod).copied() else {
        send(stream.get_mut(), ERRORS, b"connect: connection refused")?;
        stream.get_mut().write_all(&CLOSE_FRAME)?;
        return io::copy(&mut stream, &mut io::sink()).map(drop);
    };
    let mut server = TcpStream::connect(loopback(route))?;
    let mut buffer = [0; 8192];
    server.set_read_timeout(TURN)?;
    loop {
        socket.set_read_timeout(TURN)?;
        if unless_idle(stream.fill_buf().map(<[u8]>::len))?.is_some() {
            socket.set_read_timeout(None)?;
            let Some(data) = receive(&mut stream)? else {
                return Ok(());
            };
            server.write_all(&data)?;
        }
        match unless_idle(server.read(&mut buffer)) {
            Ok(Some(count)) => send(stream.get_mut(), DATA, &buffer[..count])?,
            Ok(None) => {}
            // Without a close frame, the client may drop the last bytes.
            Err(_) => {
                stream.get_mut().write_all(&CLOSE_FRAME)?;
                socket.set_read_timeout(Some(super::PATIENCE))?;
                return receive(&mut stream).map(drop);
            }
        }
    }
}
