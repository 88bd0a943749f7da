//! Addresses, listeners and the small HTTP server.

pub mod http_server;
pub mod listen;
pub mod target;
mod write;

pub use write::write_pieces;
