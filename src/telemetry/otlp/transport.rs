//! The connection to the collector. Both protocols share one connector, and so one way of
//! reading and verifying certificates.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use opentelemetry_http::{HttpClient, HttpError};
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

use super::settings::Settings;
use crate::tls::{self, root_cause};
use crate::util::sync::lock;

const MAX_RESPONSE: usize = 1 << 20;

pub enum Transport {
    Grpc(Channel),
    Http(Box<Http>),
}

#[derive(Debug)]
pub struct Http {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    last_error: Arc<Mutex<Option<String>>>,
}

impl Transport {
    pub fn to(settings: &Settings) -> Result<Self> {
        let mut config = match &settings.tls {
            Some(tls) => Arc::unwrap_or_clone(tls.begin()?.0),
            None => rustls::ClientConfig::builder_with_provider(tls::provider())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(rustls::RootCertStore::empty())
                .with_no_client_auth(),
        };
        config.alpn_protocols = vec![if settings.grpc {
            b"h2".to_vec()
        } else {
            b"http/1.1".to_vec()
        }];
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(settings.timeout));
        let connector = HttpsConnector::from((tcp, config));
        let last_error = settings.last_error.clone();
        if !settings.grpc {
            let client = Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .build(connector);
            return Ok(Self::Http(Box::new(Http { client, last_error })));
        }
        // tonic is told `http`, so that it leaves TLS to the connector.
        let url = settings.url.clone();
        let plain = Uri::try_from(format!(
            "http://{}",
            url.authority().map_or("", |found| found.as_str())
        ))?;
        let endpoint = Endpoint::from(plain)
            .origin(url.clone())
            .connect_timeout(settings.timeout);
        // Without pings, a collector that vanished would hold its connection for good.
        let endpoint = endpoint
            .http2_keep_alive_interval(settings.timeout * 30)
            .keep_alive_timeout(settings.timeout);
        Ok(Self::Grpc(endpoint.connect_with_connector_lazy(
            tower::service_fn(move |_: Uri| {
                let (connecting, last_error) =
                    (connector.clone().oneshot(url.clone()), last_error.clone());
                async move {
                    connecting
                        .await
                        .inspect_err(|error| *lock(&last_error) = Some(root_cause(error.as_ref())))
                }
            }),
        )))
    }
}

#[async_trait::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let response = self.client.request(request.map(Full::new)).await;
        *lock(&self.last_error) = response.as_ref().err().map(|error| root_cause(error));
        let (head, body) = response?.into_parts();
        Ok(Response::from_parts(
            head,
            Limited::new(body, MAX_RESPONSE).collect().await?.to_bytes(),
        ))
    }
}
