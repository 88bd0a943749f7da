//! The connection that an exporter is given. Both protocols share one connector, and so one way
//! of reading and verifying certificates.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{
    Compression, Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use tonic::metadata::MetadataMap;
use tonic::transport::Endpoint;
use tower::ServiceExt;

use super::feedback::ExportFeedback;
use super::settings::ExportSettings;
use crate::tls::{self, root_cause};
use crate::util::sync::lock;

/// The largest answer that is read from a collector.
const MAX_RESPONSE: usize = 1 << 20;
/// The User-Agent of exports over HTTP, unless the user's headers give one.
const USER_AGENT: &str = concat!("webhook-tap/", env!("CARGO_PKG_VERSION"));

/// Sets an exporter up for gRPC.
pub fn over_grpc<B: WithExportConfig + WithTonicConfig>(
    builder: B,
    settings: &ExportSettings,
) -> Result<B> {
    let (connector, url) = (connector(settings, b"h2")?, settings.url.clone());
    // tonic is told `http`, so that it leaves TLS to the connector.
    let authority = url.authority().map_or("", |found| found.as_str());
    let endpoint = Endpoint::from(Uri::try_from(format!("http://{authority}"))?)
        .origin(url.clone())
        .connect_timeout(settings.timeout)
        // Without pings, a collector that vanished would hold its connection for good.
        .http2_keep_alive_interval(settings.timeout * 30)
        .keep_alive_timeout(settings.timeout);
    let feedback = settings.feedback.clone();
    let connect = tower::service_fn(move |_: Uri| {
        let (connecting, feedback) = (connector.clone().oneshot(url.clone()), feedback.clone());
        async move {
            let result = connecting.await;
            let error = result.as_ref().err();
            lock(&feedback).problem = error.map(|error| root_cause(error.as_ref()));
            result
        }
    });
    let builder = builder
        .with_protocol(Protocol::Grpc)
        .with_timeout(settings.timeout)
        .with_metadata(MetadataMap::from_headers(settings.headers.clone()))
        .with_channel(endpoint.connect_with_connector_lazy(connect));
    Ok(if settings.gzip {
        builder.with_compression(Compression::Gzip)
    } else {
        builder
    })
}

/// Sets an exporter up for protobuf over HTTP.
pub fn over_http<B: WithExportConfig + WithHttpConfig>(
    builder: B,
    settings: &ExportSettings,
) -> Result<B> {
    let client = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(connector(settings, b"http/1.1")?);
    let mut headers = settings.headers.clone();
    let user_agent = headers.entry(header::USER_AGENT);
    user_agent.or_insert(HeaderValue::from_static(USER_AGENT));
    let builder = builder
        .with_protocol(Protocol::HttpBinary)
        .with_timeout(settings.timeout)
        .with_endpoint(settings.url.to_string())
        .with_http_client(OtlpHttpClient {
            client,
            headers,
            feedback: settings.feedback.clone(),
        });
    Ok(if settings.gzip {
        builder.with_compression(Compression::Gzip)
    } else {
        builder
    })
}

fn connector(settings: &ExportSettings, alpn: &[u8]) -> Result<HttpsConnector<HttpConnector>> {
    let mut config = match &settings.tls {
        Some(tls) => Arc::unwrap_or_clone(tls.begin()?.0),
        None => rustls::ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth(),
    };
    config.alpn_protocols = vec![alpn.to_vec()];
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(settings.timeout));
    Ok(HttpsConnector::from((tcp, config)))
}

/// The exporter's HTTP client, which adds the user's headers and notes how each request went.
#[derive(Debug)]
struct OtlpHttpClient {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    headers: HeaderMap,
    feedback: Arc<Mutex<ExportFeedback>>,
}

#[async_trait::async_trait]
impl HttpClient for OtlpHttpClient {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        request.headers_mut().extend(self.headers.clone());
        let response = self.client.request(request.map(Full::new)).await;
        *lock(&self.feedback) = match &response {
            Ok(response) => feedback_in(response),
            Err(error) => ExportFeedback {
                problem: Some(root_cause(error)),
                ..ExportFeedback::default()
            },
        };
        let (head, body) = response?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE).collect().await?;
        Ok(Response::from_parts(head, body.to_bytes()))
    }
}

fn feedback_in<B>(response: &Response<B>) -> ExportFeedback {
    let status = response.status();
    let mut feedback = ExportFeedback::default();
    if !status.is_success() {
        feedback.problem = Some(format!("it answered HTTP {status}"));
    }
    let is_retryable = matches!(status.as_u16(), 429 | 502..=504);
    if is_retryable && let Some(value) = response.headers().get(header::RETRY_AFTER) {
        feedback.pause = value.to_str().ok().and_then(pause_in).unwrap_or_default();
    }
    feedback
}

/// The pause that a `Retry-After` asks for, in seconds or as a date.
fn pause_in(retry_after: &str) -> Option<Duration> {
    if let Ok(seconds) = retry_after.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let parser = jiff::fmt::rfc2822::DateTimeParser::new();
    let time = parser.parse_timestamp(retry_after).ok()?;
    time.duration_since(jiff::Timestamp::now()).try_into().ok()
}
