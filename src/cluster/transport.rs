//! kube's client, assembled by hand so that it reaches every apiserver that kubectl does: both
//! sides' certificates, and the choice of a proxy, follow Go's rules.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::BoxFuture;
use hyper_rustls::{
    FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream,
};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::Config;
use kube::client::ConfigExt;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::util::Either;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::kubeconfig::proxy_for;
use super::request_log::RequestLog;
use super::retry::{self, NotSent};
use super::single_connection::SingleConnection;
use crate::net::Origin;
use crate::tls::{ClientTls, PemFile, Reloadable, TlsIdentity, TrustRoots, Verification};

/// A connection to the apiserver. The inner TLS is that of an HTTPS proxy.
pub type Stream = MaybeHttpsStream<MaybeHttpsStream<TokioIo<TcpStream>>>;

/// How a client's requests share connections.
#[derive(Clone)]
pub enum Pooling {
    /// Each request takes an idle connection, or opens one.
    Pooled,
    /// Requests take turns on one connection. This counts how often it has been opened.
    Single(Arc<AtomicU64>),
}

/// A client with connections of its own. `identity` is the client certificate.
pub fn client(
    mut config: Config,
    identity: Option<TlsIdentity>,
    pooling: Pooling,
) -> Result<kube::Client> {
    let (target, _) = Origin::parse_url(&config.cluster_url.to_string())
        .map_err(|why| anyhow!("the server's URL: {why}"))?;
    let proxy = proxy_for(&config, &target)?;
    let through = proxy.as_ref().and_then(|proxy| proxy.uri().host());
    tracing::debug!(through, "the apiserver is at {}", target.authority());
    let server_name = config
        .tls_server_name
        .clone()
        .unwrap_or(target.host)
        .try_into()?;
    let bundle = match (config.root_cert_file.take(), config.root_cert.take()) {
        (Some(path), _) => PemFile::new("the cluster's CA", &path).follow_bundle()?,
        (None, Some(roots)) => Reloadable::fixed(TrustRoots::from_der(roots)),
        (None, None) => Reloadable::fixed(TrustRoots::system()),
    };
    let verifying = ClientTls {
        server_name,
        verification: if config.accept_invalid_certs {
            Verification::Report(bundle)
        } else {
            Verification::Enforce(bundle)
        },
        identity: identity.map(Reloadable::fixed),
    };
    let mut tls = Arc::unwrap_or_clone(verifying.begin()?.0);
    // The connector sets the ALPN protocols itself, and panics if there are any already.
    tls.alpn_protocols.clear();

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // It is shared among the addresses of a name, so that a silent one leaves time for the next.
    tcp.set_connect_timeout(Some(retry::CONNECT_TIMEOUT));
    // A followed log may be silent for hours, so only probes can tell that its peer has gone.
    tcp.set_keepalive(Some(Duration::from_secs(15)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
    let to_proxy = Arc::new(tls.clone());
    let dial = tower::service_fn(move |uri| {
        Box::pin(dial(tcp.clone(), to_proxy.clone(), proxy.clone(), uri))
    });
    let names = FixedServerNameResolver::new(verifying.server_name);
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(names)
        .enable_http1()
        .wrap_connector(dial);
    let connect = move |uri: http::Uri| -> BoxFuture<'static, Result<Stream, NotSent>> {
        let connector = connector.clone();
        let dial = move || -> BoxFuture<'static, Result<Stream, BoxError>> {
            Box::pin(connector.clone().oneshot(uri.clone()))
        };
        Box::pin(async move { retry::connect(dial).await.map_err(NotSent) })
    };
    let http = match pooling {
        Pooling::Pooled => {
            let pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .build(tower::service_fn(connect));
            Either::Left(pool.map_err(BoxError::from))
        }
        Pooling::Single(opened) => {
            let connection = Arc::new(SingleConnection::new(Box::new(connect), opened));
            Either::Right(tower::service_fn(move |request| {
                connection.clone().send(request)
            }))
        }
    };
    let layers = ServiceBuilder::new()
        .layer_fn(RequestLog)
        .layer(config.base_uri_layer())
        .layer(config.extra_headers_layer()?);
    Ok(kube::Client::new(
        layers.service(http),
        config.default_namespace,
    ))
}

/// Connects to the apiserver, directly or through a proxy. As in Go, an HTTPS proxy is verified
/// against the cluster's CA.
async fn dial(
    tcp: HttpConnector,
    tls: Arc<ClientConfig>,
    proxy: Option<Intercept>,
    uri: http::Uri,
) -> Result<MaybeHttpsStream<TokioIo<TcpStream>>, BoxError> {
    let Some(proxy) = proxy else {
        return Ok(MaybeHttpsStream::Http(tcp.oneshot(uri).await?));
    };
    if matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
        let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpsConnector::from((tcp, tls)));
        if let Some(authorization) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(authorization.clone());
        }
        return Ok(tunnel.oneshot(uri).await?);
    }
    let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
    if let Some((user, password)) = proxy.raw_auth() {
        socks = socks.with_auth(user.into(), password.into());
    }
    Ok(MaybeHttpsStream::Http(socks.oneshot(uri).await?))
}
