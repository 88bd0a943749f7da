//! HTTP/1.1 by hand, so that tests control and see every byte.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::Value;

use super::{PATIENCE, SERVICE, loopback, pki};

/// An HTTP request or response, as it was read.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub first_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

fn line(stream: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    if stream.read_until(b'\n', &mut line)? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(String::from_utf8_lossy(&line).trim_end().to_owned())
}

impl Message {
    pub fn read_head(stream: &mut impl BufRead) -> io::Result<Self> {
        let mut message = Self {
            first_line: line(stream)?,
            ..Self::default()
        };
        while let Some((name, value)) = line(stream)?.split_once(':') {
            message
                .headers
                .push((name.to_owned(), value.trim().to_owned()));
        }
        Ok(message)
    }

    pub fn read_body(mut self, stream: &mut impl BufRead) -> io::Result<Self> {
        let chunked = self.header("transfer-encoding").is_some();
        loop {
            let length = if chunked {
                usize::from_str_radix(&line(stream)?, 16).map_err(io::Error::other)?
            } else {
                self.header("content-length")
                    .map_or(0, |length| length.parse().unwrap())
            };
            if stream.take(length as u64).read_to_end(&mut self.body)? < length {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if !chunked || (line(stream)?.is_empty() && length == 0) {
                return Ok(self);
            }
        }
    }

    pub fn read(stream: &mut impl BufRead) -> io::Result<Self> {
        Self::read_head(stream)?.read_body(stream)
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers
            .iter()
            .filter(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
            .collect()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    /// A request's target, or a response's status.
    pub fn second_word(&self) -> &str {
        self.first_line.split(' ').nth(1).unwrap_or_default()
    }

    pub fn status(&self) -> u16 {
        self.second_word().parse().unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

/// A message with this head and body, and their Content-Length.
pub fn with_length(head: &str, body: &[u8]) -> Vec<u8> {
    [
        format!("{head}\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(),
        body,
    ]
    .concat()
}

/// A request as the apiserver sends it. `extra` is more header lines, each after a CRLF.
pub fn post(target: &str, extra: &str, body: &[u8]) -> Vec<u8> {
    let headers = "User-Agent: kube-apiserver-admission\r\nContent-Type: application/json\r\nAccept-Encoding: gzip";
    with_length(
        &format!("POST {target} HTTP/1.1\r\nHost: {SERVICE}:443\r\n{headers}{extra}"),
        body,
    )
}

pub fn connect(port: u16) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(loopback(port))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

pub fn get_plain(port: u16, path: &str) -> Message {
    let mut socket = connect(port).unwrap();
    socket
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\n\r\n").as_bytes())
        .unwrap();
    Message::read(&mut BufReader::new(socket)).unwrap()
}

/// A TLS connection to the proxy, on which a test plays the apiserver.
pub struct Client(pub BufReader<StreamOwned<ClientConnection, TcpStream>>);

impl Client {
    pub fn to(port: u16) -> Self {
        Self::open(port, SERVICE, pki::client(&pki::CA.chain, None)).unwrap()
    }

    pub fn open(port: u16, name: &str, config: ClientConfig) -> io::Result<Self> {
        let mut session =
            ClientConnection::new(config.into(), name.to_owned().try_into().unwrap()).unwrap();
        let mut socket = connect(port)?;
        while session.is_handshaking() {
            session.complete_io(&mut socket)?;
        }
        Ok(Self(BufReader::new(StreamOwned::new(session, socket))))
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)?;
        self.0.get_mut().flush()
    }

    pub fn answer(&mut self) -> io::Result<Message> {
        Message::read(&mut self.0)
    }

    #[track_caller]
    pub fn exchange(&mut self, request: &[u8]) -> Message {
        self.send(request).unwrap();
        self.answer().unwrap()
    }

    #[track_caller]
    pub fn review(&mut self, body: &[u8]) -> Message {
        self.exchange(&post("/hook?timeout=30s", "", body))
    }

    /// Waits for the other side to close. False if it sends something, or never does.
    pub fn is_closed(&mut self) -> bool {
        self.0.read(&mut [0]).map_or_else(
            |error| error.kind() != io::ErrorKind::WouldBlock,
            |count| count == 0,
        )
    }
}
