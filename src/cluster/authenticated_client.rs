//! Sending a request with the current credential, over connections that were made with it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::header::{AUTHORIZATION, HeaderValue};
use http::{Request, Response};
use kube::client::Body;
use kube::config::Config;
use serde_json::json;

use super::credentials::{ConnectionCredential, Credential, CredentialStore, client_identity};
use super::retry::Reachability;
use super::transport;
use crate::util::sync::lock;

/// The layer between the retries and the transport. It adds the `Authorization` header, and
/// replaces the connection pool when the client certificate changes.
pub struct AuthenticatedClient {
    pub credentials: Arc<CredentialStore>,
    pub reachability: Reachability,
    /// The transport's settings, with no credential in them.
    config: Config,
    /// The current connection pool, and the credential that it was made with.
    connections: Mutex<(ConnectionCredential, kube::Client)>,
}

impl AuthenticatedClient {
    pub fn new(
        config: Config,
        credentials: Arc<CredentialStore>,
        reachability: Reachability,
    ) -> Result<Self> {
        let credential = credentials.current().credential.connection.clone();
        let connections = connections_with(&config, &credential)?;
        Ok(Self {
            credentials,
            reachability,
            config,
            connections: Mutex::new((credential, connections)),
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
        let connections = self.connections(&credential.connection);
        let connections = connections.map_err(|error| kube::Error::Service(error.into()))?;
        connections
            .send(request)
            .await
            .map_err(without_command_output)
    }

    /// The pool for this credential. Watches and logs that are open keep their old connections,
    /// which the apiserver allows.
    fn connections(&self, credential: &ConnectionCredential) -> Result<kube::Client> {
        let mut held = lock(&self.connections);
        if held.0 != *credential {
            *held = (
                credential.clone(),
                connections_with(&self.config, credential)?,
            );
        }
        Ok(held.1.clone())
    }
}

fn connections_with(config: &Config, credential: &ConnectionCredential) -> Result<kube::Client> {
    let mut config = config.clone();
    config.auth_info.auth_provider = serde_json::from_value(json!(credential.provider))?;
    let identity =
        (credential.certificate.as_ref()).map(|(chain, key)| client_identity(chain, key));
    transport::client(config, identity.transpose()?).map_err(|error| {
        let error = match error.downcast::<kube::Error>() {
            Ok(of_kube) => without_command_output(of_kube).into(),
            Err(other) => other,
        };
        anyhow::anyhow!("cannot use the kubeconfig's settings: {error:#}")
    })
}

/// Takes the output of an `auth-provider`'s command out of the error. kube quotes all of it, and it
/// may hold a token.
fn without_command_output(error: kube::Error) -> kube::Error {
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
