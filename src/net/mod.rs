//! Addresses, listeners, sockets and the small HTTP server.

pub mod http_server;
pub mod listen;
mod origin;
mod socket;

pub use origin::Origin;
pub use socket::{ACCEPT_RETRY_PAUSE, set_socket_options, write_pieces};
