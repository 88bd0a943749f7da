//! Addresses to listen on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use anyhow::{Result, anyhow};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// An address to listen on, as a flag gives it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ListenAddress {
    /// `:8443` or `8443`: IPv4 and IPv6, as far as this host has them.
    Everywhere(u16),
    /// `HOST:PORT`, with the host resolved.
    At(SocketAddr),
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse() {
            return Ok(Self::Everywhere(port));
        }
        let found = text
            .to_socket_addrs()
            .ok()
            .and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        found.map(Self::At).ok_or_else(|| {
            "give HOST:PORT, such as 127.0.0.1:8443, or :8443 for every address".into()
        })
    }
}

/// A port that is ours, but takes no connections yet.
pub struct ReservedPort(Socket);

impl ListenAddress {
    /// Any free port on loopback.
    pub const LOOPBACK: Self = Self::At(SocketAddr::new(
        std::net::IpAddr::V4(Ipv4Addr::LOCALHOST),
        0,
    ));

    /// Binds the port without listening yet. An error names `flag`.
    pub fn reserve(self, flag: &str) -> Result<ReservedPort> {
        let (shown, socket) = match self {
            Self::At(address) => (address.to_string(), bind(address)),
            Self::Everywhere(port) => {
                let ipv4_only = |_| bind((Ipv4Addr::UNSPECIFIED, port).into());
                let socket = bind((Ipv6Addr::UNSPECIFIED, port).into()).or_else(ipv4_only);
                (format!(":{port}"), socket)
            }
        };
        socket.map(ReservedPort).map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrInUse => "stop whatever listens there, or choose another port",
                io::ErrorKind::PermissionDenied => "choose a port above 1023",
                _ => "choose an address that this host has",
            };
            anyhow!("{flag} {shown}: cannot listen there: {error}; {advice}")
        })
    }
}

impl ReservedPort {
    pub fn address(&self) -> Result<SocketAddr> {
        self.0
            .local_addr()?
            .as_socket()
            .ok_or_else(|| anyhow!("the socket has no IP address"))
    }

    pub fn listen(self) -> Result<TcpListener> {
        self.0.listen(4096)?;
        Ok(TcpListener::from_std(self.0.into())?)
    }
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}
