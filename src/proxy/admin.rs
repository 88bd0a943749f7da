//! `/healthz`, `/readyz`, `/metrics` and `/drain`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tokio::net::TcpListener;

use super::Proxy;

const MAX_CONNECTIONS: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A pod's default grace period. It ends by itself, so a stray request does no lasting harm.
const DRAIN_FOR: Duration = Duration::from_secs(30);

impl Proxy {
    pub async fn serve_admin(self: Arc<Self>, listener: TcpListener) {
        let answer = move |request| std::future::ready(self.admin_page(&request));
        crate::net::http_server::serve(listener, MAX_CONNECTIONS, REQUEST_TIMEOUT, answer).await;
    }

    fn admin_page(&self, request: &Request<Incoming>) -> Response<String> {
        let (status, body) = match request.uri().path() {
            "/healthz" => (StatusCode::OK, "ok\n".into()),
            // Never the webhook or the collector: a proxy that is ready can still name their faults.
            "/readyz" => match self.settings.identity.get() {
                _ if self.leaving.load(Relaxed) => {
                    (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n".into())
                }
                Ok(_) => (StatusCode::OK, "ready\n".into()),
                Err(missing) => (
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("waiting for the serving certificate: {missing}\n"),
                ),
            },
            "/metrics" => (StatusCode::OK, self.metrics.render()),
            "/drain" => {
                self.keep_alives.shed_for(DRAIN_FOR);
                (StatusCode::OK, "draining\n".into())
            }
            _ => (
                StatusCode::NOT_FOUND,
                "try /healthz, /readyz or /metrics\n".into(),
            ),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(
            header::CONTENT_TYPE,
            http::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
        );
        response
    }

    /// Keeps serving for `delay`, while endpoints update and callers move to other replicas.
    pub async fn leave(&self, delay: Duration) {
        self.leaving.store(true, Relaxed);
        self.keep_alives.shed_for(delay);
        tokio::time::sleep(delay).await;
    }
}
