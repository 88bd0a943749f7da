//! The client that calls a webhook as the apiserver does: HTTP/1.1 over a pool of connections.
//!
//! `failure_cause.rs` decides which cause a failed call gets.

pub mod chunked_body;
mod connect;
mod connection;
mod counting_socket;
mod failure_cause;
mod pool;
mod progress;
mod request_writer;
mod response;
pub mod response_head;
mod response_reader;
mod review_client;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use tokio::io::{AsyncRead, AsyncWrite};

pub use connect::{dial, served_by, served_with};
pub use pool::UpstreamPool;
pub use progress::CallProgress;
pub use response::UpstreamResponse;
pub use review_client::ReviewClient;

/// The body of a request to the webhook.
pub type UpstreamRequestBody = UnsyncBoxBody<Bytes, std::io::Error>;

/// A connection of any kind, such as a socket or a port-forward.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}
