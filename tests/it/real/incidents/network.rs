//! A stand-in for the network between the control plane and each Service. The apiserver takes it as
//! its HTTPS_PROXY, so it dials no address itself, and our own direct calls go round it.

use std::collections::HashMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::support::apiserver::Apiserver;
use crate::support::http::Message;
use crate::support::loopback;

/// An HTTP proxy that treats each `HOST:PORT` as it is told to.
#[derive(Clone, Default)]
pub struct StandInNetwork(Arc<Mutex<HashMap<String, RouteBehaviour>>>);

impl StandInNetwork {
    pub fn with_apiserver() -> (Self, Apiserver) {
        let (network, listener) = (Self::default(), TcpListener::bind(loopback(0)).unwrap());
        let (shared, proxy) = (
            network.clone(),
            format!("http://{}", listener.local_addr().unwrap()),
        );
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let network = shared.clone();
                std::thread::spawn(move || serve(socket, &network));
            }
        });
        (
            network,
            Apiserver::start_with(&[], &[("HTTPS_PROXY", &proxy), ("NO_PROXY", "")]),
        )
    }

    pub fn set(&self, authority: String, route: RouteBehaviour) {
        self.0.lock().unwrap().insert(authority, route);
    }
}

/// What the network does with the apiserver's connection to one Service.
#[derive(Clone, Copy)]
pub enum RouteBehaviour {
    /// With this status line.
    Refuses(&'static str),
    /// Never answers.
    Drops,
    /// Takes the TLS hello, answers with these bytes, and closes.
    Cuts(&'static str),
    /// Takes the TLS hello, and says nothing.
    Stalls,
    /// Connects it to this port on loopback.
    LeadsTo(u16),
}

fn serve(mut socket: TcpStream, network: &StandInNetwork) -> io::Result<()> {
    let request = Message::read_head(&mut BufReader::new(&socket))?;
    let route = network
        .0
        .lock()
        .unwrap()
        .get(request.second_word())
        .copied();
    let route = route.unwrap_or(RouteBehaviour::Refuses("503 Service Unavailable"));
    match route {
        RouteBehaviour::Refuses(status) => return write!(socket, "HTTP/1.1 {status}\r\n\r\n"),
        RouteBehaviour::Drops => {}
        _ => socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?,
    }
    match route {
        RouteBehaviour::Cuts(bytes) => socket
            .read(&mut [0; 8192])
            .and_then(|_| socket.write_all(bytes.as_bytes())),
        RouteBehaviour::LeadsTo(port) => {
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
