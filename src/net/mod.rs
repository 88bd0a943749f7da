//! Addresses, listeners and the small HTTP server.

pub mod http_server;
pub mod listen;
#[path = "origin.rs"]
pub mod target;
mod write;

pub use write::write_pieces;
