//! kube's client, assembled by hand so that it reaches every apiserver that kubectl does: the
//! certificate is verified by Go's rules, and proxies follow `NO_PROXY`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::Config;
use kube::client::{ClientBuilder, ConfigExt};
use tower::layer::layer_fn;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::request_log::RequestLog;
use crate::net::target::Target;
use crate::tls::{Bundle, ClientTls, Current, FileSource, Verification};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub fn client(mut config: Config) -> Result<kube::Client> {
    let (target, _) = Target::parse_url(&config.cluster_url.to_string())
        .map_err(|why| anyhow!("the server's URL: {why}"))?;
    let proxy = proxy_for(&config, &target);
    let through = proxy.as_ref().and_then(|proxy| proxy.uri().host());
    tracing::debug!(through, "the apiserver is at {}", target.authority());
    if proxy
        .as_ref()
        .is_some_and(|proxy| proxy.uri().scheme_str() == Some("https"))
    {
        config.read_timeout = None;
        config.default_retry = false;
        let builder = ClientBuilder::try_from(config)?;
        return Ok(builder.with_layer(&layer_fn(RequestLog)).build());
    }

    let server_name = config
        .tls_server_name
        .clone()
        .unwrap_or(target.host)
        .try_into()?;
    let bundle = match (
        config.root_cert_file.take(),
        config.root_cert.replace(Vec::new()),
    ) {
        (Some(path), _) => FileSource::new("the cluster's CA", &path).follow_bundle()?,
        (None, Some(roots)) => Current::fixed(Bundle::from_der(roots)),
        (None, None) => Current::fixed(Bundle::system()),
    };
    let mut tls = config.rustls_client_config()?;
    let verifying = ClientTls {
        server_name,
        verification: Verification::Enforce(bundle),
        identity: None,
    };
    if !config.accept_invalid_certs {
        tls.dangerous()
            .set_certificate_verifier(verifying.begin()?.1);
    }

    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // A followed log may be silent for hours, so only probes can tell that its peer has gone.
    tcp.set_keepalive(Some(Duration::from_secs(15)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
    let dial = tower::service_fn(move |uri| Box::pin(dial(tcp.clone(), proxy.clone(), uri)));
    let names = FixedServerNameResolver::new(verifying.server_name);
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http()
        .with_server_name_resolver(names)
        .enable_http1()
        .wrap_connector(dial);
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(connector);
    let layers = ServiceBuilder::new()
        .layer_fn(RequestLog)
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?);
    Ok(kube::Client::new(
        layers.map_err(BoxError::from).service(http),
        config.default_namespace,
    ))
}

/// The kubeconfig's `proxy-url`, or else the environment's, which Go never uses for loopback.
fn proxy_for(config: &Config, target: &Target) -> Option<Intercept> {
    let from_environment = |url: &&http::Uri| {
        ["HTTPS_PROXY", "https_proxy"]
            .iter()
            .filter_map(|name| std::env::var(name).ok())
            .any(|value| value.parse::<http::Uri>().is_ok_and(|value| value == **url))
    };
    match config
        .proxy_url
        .as_ref()
        .filter(|url| !from_environment(url))
    {
        Some(url) => Matcher::builder()
            .all(url.to_string())
            .build()
            .intercept(&config.cluster_url),
        None => Matcher::from_env()
            .intercept(&config.cluster_url)
            .filter(|_| !target.is_loopback()),
    }
}

async fn dial(
    tcp: HttpConnector,
    proxy: Option<Intercept>,
    uri: http::Uri,
) -> Result<hyper_util::rt::TokioIo<tokio::net::TcpStream>, BoxError> {
    let Some(proxy) = proxy else {
        return Ok(tcp.oneshot(uri).await?);
    };
    if proxy.uri().scheme_str() == Some("http") {
        let tunnel = proxy
            .basic_auth()
            .into_iter()
            .cloned()
            .fold(Tunnel::new(proxy.uri().clone(), tcp), Tunnel::with_auth);
        return Ok(tunnel.oneshot(uri).await?);
    }
    let socks = proxy.raw_auth().into_iter().fold(
        SocksV5::new(proxy.uri().clone(), tcp),
        |socks, (user, password)| socks.with_auth(user.into(), password.into()),
    );
    Ok(socks.oneshot(uri).await?)
}
