//! The live view's server: one page, and the calls that it polls for.

use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http::uri::Authority;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use tokio::net::TcpListener;

use super::page;
use super::recent::RecentCalls;
use crate::net::listen::ListenAddress;
use crate::output::page::Page;
use crate::record::Record;
use crate::telemetry::RecordListener;

/// How many browsers' connections are served at once.
const MAX_CONNECTIONS: usize = 16;
/// How long a connection may take over a request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the view listens, and the host name that the user gave for it.
#[derive(Clone)]
pub struct LiveAddress {
    address: ListenAddress,
    host: String,
}

impl FromStr for LiveAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match text
            .parse()
            .map_err(|_| "give PORT for loopback, or HOST:PORT")?
        {
            ListenAddress::Everywhere(port) => {
                ListenAddress::At((Ipv4Addr::LOCALHOST, port).into())
            }
            address => address,
        };
        let (host, _port) = text.trim().rsplit_once(':').unwrap_or_default();
        let host = host.to_owned();
        Ok(Self { address, host })
    }
}

/// The live view, which takes the calls to show. If none was asked for, it drops them.
pub struct LiveView(Option<Arc<RecentCalls>>);

impl LiveView {
    /// Starts serving at this address, if one is given.
    pub fn at(given: Option<LiveAddress>) -> Result<Self> {
        given.map_or(Ok(Self(None)), Self::start)
    }

    pub fn on_free_port() -> Result<Self> {
        Self::start(LiveAddress {
            address: ListenAddress::LOOPBACK,
            host: String::new(),
        })
    }

    fn start(given: LiveAddress) -> Result<Self> {
        let listener = given.address.reserve("--ui-listen")?.listen()?;
        let address = listener.local_addr()?;
        tracing::info!("live view at http://{address}/");
        if !address.ip().is_loopback() {
            tracing::warn!(
                "the live view has no login: whoever reaches {address} can read names and messages"
            );
        }
        let recent = Arc::new(RecentCalls::new());
        tokio::spawn(
            Arc::new(LiveServer {
                recent: recent.clone(),
                host: given.host,
                page: page::live(),
            })
            .serve(listener),
        );
        Ok(Self(Some(recent)))
    }

    /// Shows the records, and hands them back.
    pub fn show<'a>(&self, records: &'a [Record]) -> &'a [Record] {
        if let Some(recent) = &self.0 {
            records.iter().for_each(|record| recent.add(record));
        }
        records
    }

    /// What the recorder calls to show each record.
    pub fn listeners(self) -> Vec<RecordListener> {
        match self.0 {
            Some(recent) => vec![Box::new(move |record: &Record| recent.add(record))],
            None => Vec::new(),
        }
    }
}

/// The HTTP server of the live view.
struct LiveServer {
    recent: Arc<RecentCalls>,
    host: String,
    page: Page,
}

impl LiveServer {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let answer = move |request| {
            let server = self.clone();
            async move { server.answer(request).await }
        };
        crate::net::http_server::serve(listener, MAX_CONNECTIONS, REQUEST_TIMEOUT, answer).await;
    }

    /// Whether a request with this Host header may be answered. DNS rebinding needs a name that a
    /// stranger controls, so any address is safe. So is any port, which a port-forward changes.
    fn allows_host(&self, host: Option<&HeaderValue>) -> bool {
        let Some(authority) = host.and_then(|host| Authority::try_from(host.as_bytes()).ok())
        else {
            return false;
        };
        let host = authority.host();
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || ["localhost", &self.host]
                .iter()
                .any(|name| !name.is_empty() && host.eq_ignore_ascii_case(name))
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<String> {
        let refusal = |status, why: &str| (status, "text/plain; charset=utf-8", format!("{why}\n"));
        let (status, media_type, body) = match request.uri().path() {
            _ if !self.allows_host(request.headers().get(header::HOST)) => refusal(
                StatusCode::FORBIDDEN,
                "use localhost, an IP address, or the name given to --ui-listen",
            ),
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                refusal(StatusCode::METHOD_NOT_ALLOWED, "the live view is read-only")
            }
            "/" => (
                StatusCode::OK,
                "text/html; charset=utf-8",
                self.page.html.clone(),
            ),
            "/calls" => {
                let after = request
                    .uri()
                    .query()
                    .and_then(|query| query.strip_prefix("after=")?.parse().ok());
                let recent = self.recent.clone();
                // Off the thread that carries admission calls.
                match tokio::task::spawn_blocking(move || recent.since(after.unwrap_or(0))).await {
                    Ok(json) => (StatusCode::OK, "application/json", json),
                    Err(_) => refusal(StatusCode::SERVICE_UNAVAILABLE, "shutting down"),
                }
            }
            _ => refusal(StatusCode::NOT_FOUND, "the live view is at /"),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let headers = [
            ("content-type", media_type),
            (
                "content-security-policy",
                &format!("{}; frame-ancestors 'none'", self.page.policy),
            ),
            ("cross-origin-resource-policy", "same-origin"),
            ("x-content-type-options", "nosniff"),
            ("cache-control", "no-store"),
            ("allow", "GET, HEAD"),
        ];
        for (name, value) in headers {
            if let Ok(value) = HeaderValue::from_str(value) {
                response.headers_mut().insert(name, value);
            }
        }
        response
    }
}
