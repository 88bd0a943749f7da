//! Sending a request with the current credential, over connections that were made with it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::header::{AUTHORIZATION, HeaderValue};
use http::{Request, Response};
use kube::client::Body;
use kube::config::Config;

use super::credentials::{ClientCertificate, Credential, CredentialStore, client_identity};
use super::retry::Reachability;
use super::transport::{self, Pooling};
use crate::util::sync::lock;

/// The layer between the retries and the transport. It adds the `Authorization` header, and
/// replaces the connection pool when the client certificate changes.
pub struct AuthenticatedClient {
    pub credentials: Arc<CredentialStore>,
    pub reachability: Reachability,
    pub pooling: Pooling,
    /// The transport's settings, with no credential in them.
    config: Config,
    /// The current connection pool, and the certificate that it was made with.
    connections: Mutex<(ClientCertificate, kube::Client)>,
}

impl AuthenticatedClient {
    pub fn new(
        config: Config,
        credentials: Arc<CredentialStore>,
        reachability: Reachability,
        pooling: Pooling,
    ) -> Result<Self> {
        let certificate = credentials.current().credential.certificate.clone();
        let connections = connections_with(&config, &certificate, &pooling)?;
        Ok(Self {
            credentials,
            reachability,
            pooling,
            config,
            connections: Mutex::new((certificate, connections)),
        })
    }

    /// The value of `--request-timeout`, if it was given.
    pub fn request_timeout(&self) -> Option<Duration> {
        self.credentials.selected.options.request_timeout
    }

    pub async fn send(
        &self,
        request: Request<Bytes>,
        credential: &Credential,
    ) -> kube::Result<Response<Body>> {
        let mut request = request.map(Body::from);
        if let Some(value) = &credential.authorization {
            let mut value = HeaderValue::from_str(value)
                .map_err(|error| kube::Error::HttpError(error.into()))?;
            value.set_sensitive(true);
            request.headers_mut().insert(AUTHORIZATION, value);
        }
        let connections = self.connections(&credential.certificate);
        let connections = connections.map_err(|error| kube::Error::Service(error.into()))?;
        connections.send(request).await
    }

    /// The pool for this certificate. Watches and logs that are open keep their old connections,
    /// which the apiserver allows.
    fn connections(&self, certificate: &ClientCertificate) -> Result<kube::Client> {
        let mut held = lock(&self.connections);
        if held.0 != *certificate {
            *held = (
                certificate.clone(),
                connections_with(&self.config, certificate, &self.pooling)?,
            );
        }
        Ok(held.1.clone())
    }
}

fn connections_with(
    config: &Config,
    certificate: &ClientCertificate,
    pooling: &Pooling,
) -> Result<kube::Client> {
    let identity = (certificate.as_ref()).map(|(chain, key)| client_identity(chain, key));
    transport::client(config.clone(), identity.transpose()?, pooling.clone())
        .map_err(|error| anyhow::anyhow!("cannot use the kubeconfig's settings: {error:#}"))
}
