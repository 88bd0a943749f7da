//! One user's requests to one apiserver: each carries the credential of the moment, and goes
//! through connections that were made with it.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{AUTHORIZATION, HeaderValue};
use http::{Request, Response};
use kube::client::Body;
use kube::config::{AuthInfo, Config};
use serde_json::json;

use super::credentials::{ConnectionProof, Credential, Credentials};
use super::retry::{self, Presence};
use super::{Cluster, transport};
use crate::util::sync::lock;

pub struct Session {
    pub credentials: Arc<Credentials>,
    pub presence: Presence,
    /// With no credential in it.
    config: Config,
    connections: Mutex<(ConnectionProof, kube::Client)>,
}

impl Session {
    pub fn open(credentials: Credentials, presence: Presence) -> Result<Cluster> {
        let credentials = Arc::new(credentials);
        let config = credentials.login.config()?;
        let proof = credentials.current().credential.connection.clone();
        let connections = connections_with(&config, &proof)?;
        let session = Arc::new(Self {
            credentials,
            presence,
            config,
            connections: Mutex::new((proof, connections)),
        });
        let shared = session.clone();
        let service = tower::service_fn(move |request| retry::send(shared.clone(), request));
        Ok(Cluster {
            client: kube::Client::new(service, &session.config.default_namespace),
            server: session.config.cluster_url.to_string(),
            sends_once: false,
            session,
        })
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
    let mut user = json!(config.auth_info);
    user["auth-provider"] = json!(proof.provider);
    if let Some((chain, key)) = &proof.certificate {
        user["client-certificate-data"] = BASE64_STANDARD.encode(chain).into();
        user["client-key-data"] = BASE64_STANDARD.encode(key).into();
    }
    let mut config = config.clone();
    config.auth_info = serde_json::from_value::<AuthInfo>(user)?;
    transport::client(config).map_err(|error| {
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
