//! A small HTTP server for side ports, which no client can hold for long.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// Answers one request on each connection, and closes any that lasts longer than `timeout`.
pub async fn serve<A: Future<Output = Response<String>> + Send + 'static>(
    listener: TcpListener,
    max_connections: usize,
    timeout: Duration,
    answer: impl Fn(Request<Incoming>) -> A + Clone + Send + 'static,
) {
    let slots = Arc::new(Semaphore::new(max_connections));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(super::ACCEPT_RETRY_PAUSE).await;
            continue;
        };
        let answer = answer.clone();
        let service = service_fn(move |request| answer(request).map(Ok::<_, Infallible>));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(socket), service);
        tokio::spawn(async move {
            let _ = tokio::time::timeout(timeout, connection).await;
            drop(slot);
        });
    }
}
