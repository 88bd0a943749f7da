//! One user's requests to one apiserver: each carries the credential of the moment, and goes
//! through connections that were made with it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::header::{AUTHORIZATION, HeaderValue};
use http::{Request, Response};
use kube::client::Body;
use kube::config::Config;
use serde_json::json;

use super::credentials::{ConnectionProof, Credential, Credentials, client_identity};
use super::retry::{self, Reachability};
use super::{Cluster, transport};
use crate::util::sync::lock;

pub struct AuthenticatedClient {
    pub credentials: Arc<Credentials>,
    pub reachability: Reachability,
    /// With no credential in it.
    config: Config,
    connections: Mutex<(ConnectionProof, kube::Client)>,
}

impl AuthenticatedClient {
    pub fn open(credentials: Credentials, reachability: Reachability) -> Result<Cluster> {
        Self::sharing(Arc::new(credentials), reachability)
    }

    pub fn sharing(credentials: Arc<Credentials>, reachability: Reachability) -> Result<Cluster> {
        let config = credentials.login.config()?;
        let proof = credentials.current().credential.connection.clone();
        let connections = connections_with(&config, &proof)?;
        let authenticated = Arc::new(Self {
            credentials,
            reachability,
            config,
            connections: Mutex::new((proof, connections)),
        });
        let shared = authenticated.clone();
        let service = tower::service_fn(move |request| retry::send(shared.clone(), request));
        Ok(Cluster {
            client: kube::Client::new(service, &authenticated.config.default_namespace),
            server: authenticated.config.cluster_url.to_string(),
            sends_once: false,
            authenticated,
        })
    }

    /// As `--request-timeout` gave it.
    pub fn request_timeout(&self) -> Option<Duration> {
        self.credentials.login.access.request_timeout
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
        let connections = self.connections(&credential.connection);
        let connections = connections.map_err(|error| kube::Error::Service(error.into()))?;
        connections.send(request).await.map_err(without_output)
    }

    /// Watches and logs that are open keep their old connections, as the apiserver lets them.
    fn connections(&self, proof: &ConnectionProof) -> Result<kube::Client> {
        let mut held = lock(&self.connections);
        if held.0 != *proof {
            *held = (proof.clone(), connections_with(&self.config, proof)?);
        }
        Ok(held.1.clone())
    }
}

fn connections_with(config: &Config, proof: &ConnectionProof) -> Result<kube::Client> {
    let mut config = config.clone();
    config.auth_info.auth_provider = serde_json::from_value(json!(proof.provider))?;
    let identity = (proof.certificate.as_ref()).map(|(chain, key)| client_identity(chain, key));
    transport::client(config, identity.transpose()?).map_err(|error| {
        let error = error
            .downcast()
            .map_or_else(|other| other, |own| without_output(own).into());
        anyhow::anyhow!("cannot use the kubeconfig's settings: {error:#}")
    })
}

/// kube quotes all that an `auth-provider`'s command printed.
fn without_output(error: kube::Error) -> kube::Error {
    use kube::client::AuthError;
    let cause = match &error {
        kube::Error::Auth(cause) => Some(cause),
        kube::Error::Service(cause) => cause.downcast_ref(),
        _ => None,
    };
    match cause {
        Some(AuthError::AuthExecRun { cmd, .. }) => {
            kube::Error::Service(format!("the auth-provider's command {cmd} failed").into())
        }
        _ => error,
    }
}
