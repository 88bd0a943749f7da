//! The way from the control plane to each Service. The apiserver takes it as its HTTPS_PROXY, so it
//! dials no address itself, and our own direct calls go round it.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::support::apiserver::Apiserver;
use crate::support::http::Message;
use crate::support::loopback;

#[derive(Clone, Default)]
pub struct Ways(Arc<Mutex<HashMap<String, Way>>>);

impl Ways {
    pub fn with_apiserver() -> (Self, Apiserver) {
        let (ways, listener) = (Self::default(), TcpListener::bind(loopback(0)).unwrap());
        let (shared, proxy) = (
            ways.clone(),
            format!("http://{}", listener.local_addr().unwrap()),
        );
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let ways = shared.clone();
                std::thread::spawn(move || serve(socket, &ways));
            }
        });
        (
            ways,
            Apiserver::start_with(&[], &[("HTTPS_PROXY", &proxy), ("NO_PROXY", "")]),
        )
    }

    pub fn set(&self, authority: String, way: Way) {
        self.0.lock().unwrap().insert(authority, way);
    }
}

#[derive(Clone, Copy)]
pub enum Way {
    /// With this status line.
    Refuses(&'static str),
    Drops,
    /// Takes the TLS hello, answers with these bytes, and closes.
    Cuts(&'static str),
    /// Takes the TLS hello, and says nothing.
    Stalls,
    LeadsTo(u16),
}

fn serve(mut socket: TcpStream, ways: &Ways) -> io::Result<()> {
    let request = Message::read_head(&mut BufReader::new(&socket))?;
    let way = ways.0.lock().unwrap().get(request.second_word()).copied();
    let way = way.unwrap_or(Way::Refuses("503 Service Unavailable"));
    match way {
        Way::Refuses(status) => return write!(socket, "HTTP/1.1 {status}\r\n\r\n"),
        Way::Drops => {}
        _ => socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?,
    }
    match way {
        Way::Cuts(bytes) => socket
            .read(&mut [0; 8192])
            .and_then(|_| socket.write_all(bytes.as_bytes())),
        Way::LeadsTo(port) => {
            let mut other = TcpStream::connect(loopback(port))?;
            let mut back = (other.try_clone()?, socket.try_clone()?);
            std::thread::spawn(move || {
                let _ = io::copy(&mut back.0, &mut back.1);
                back.1.shutdown(std::net::Shutdown::Write)
            });
            io::copy(&mut socket, &mut other).map(drop)
        }
        _ => io::copy(&mut socket, &mut io::sink()).map(drop),
    }
}
