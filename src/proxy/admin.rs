//! `/healthz`, `/readyz`, `/metrics` and `/drain`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tokio::net::TcpListener;

use super::Proxy;

/// The start of what `/readyz` says while there is no certificate. `check` reads it, also from the
/// sidecars of earlier releases, so it must not change.
pub const WAITING_FOR_CERTIFICATE: &str = "waiting for the serving certificate: ";

/// The most connections that the admin port serves at a time.
const MAX_CONNECTIONS: usize = 64;
/// How long one of them may last.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long `/drain` closes each connection after its next answer. It is a pod's default grace
/// period, and ends by itself so that a stray request does no lasting harm.
const DRAIN_FOR: Duration = Duration::from_secs(30);

impl Proxy {
    pub async fn serve_admin(self: Arc<Self>, listener: TcpListener) {
        let answer = move |request| std::future::ready(self.admin_page(&request));
        crate::net::http_server::serve(listener, MAX_CONNECTIONS, REQUEST_TIMEOUT, answer).await;
    }

    fn admin_page(&self, request: &Request<Incoming>) -> Response<String> {
        let (status, body) = match request.uri().path() {
            "/healthz" => (StatusCode::OK, "ok\n".into()),
            // Once it has a certificate, this never depends on the webhook being up, or on the
            // collector, so that a proxy stays in the path and can name their faults.
            "/readyz" => match self.missing_certificate() {
                _ if self.is_shutting_down.load(Relaxed) => {
                    (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n".into())
                }
                None => (StatusCode::OK, "ready\n".into()),
                Some(missing) => (
                    StatusCode::SERVICE_UNAVAILABLE,
                    format!("{WAITING_FOR_CERTIFICATE}{missing}\n"),
                ),
            },
            "/metrics" => (StatusCode::OK, self.metrics.render()),
            "/drain" => {
                self.keep_alive.retire_for(DRAIN_FOR);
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

    /// Why the proxy has no certificate to serve, or none that passes where the webhook's does.
    pub(super) fn missing_certificate(&self) -> Option<String> {
        let mirror = self.settings.mirror.as_ref();
        let missing = self.settings.identity.get().err();
        missing.or_else(|| mirror?.fault())
    }

    /// Fails `/readyz` and keeps serving for `delay`, while endpoints update and callers move to
    /// other replicas.
    pub async fn announce_shutdown(&self, delay: Duration) {
        self.is_shutting_down.store(true, Relaxed);
        self.keep_alive.retire_for(delay);
        tokio::time::sleep(delay).await;
    }
}
