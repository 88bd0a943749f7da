//! The client of an apiserver: kubeconfig, credentials, retries, reads and writes.
//!
//! Known kinds are addressed without discovery, which a failing aggregated API breaks.

mod authenticated_client;
mod credentials;
mod discovery;
mod handover;
pub mod kinds;
mod kubeconfig;
pub mod labels;
mod metadata;
mod options;
pub mod permissions;
mod polling;
pub mod ports;
mod read;
mod request_log;
mod retry;
mod self_reviews;
mod single_connection;
mod suggestion;
mod transport;
mod version;
mod warnings;
mod watch;
mod write;

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use http::{Method, header};
use serde_json::Value;
use tracing::Instrument;

use authenticated_client::AuthenticatedClient;
use credentials::CredentialStore;
use retry::Reachability;
use transport::Pooling;

use crate::output::NotChecked;
pub use credentials::finish_token_refresh;
#[cfg(any(test, fuzzing))]
pub use credentials::{kuberc_policy, plugin_answer};
pub use discovery::{Discovery, ServedResource};
#[cfg(any(test, fuzzing))]
pub use kubeconfig::{parse_kubeconfig, server_config};
pub use metadata::{HasMetadata, Labels, NO_LABELS, other_writers};
pub use options::ClusterOptions;
pub use polling::Polling;
pub use ports::ServiceFields;
pub use self_reviews::IMPERSONATE;
pub use suggestion::suggest;
pub use watch::WatchEvents;
pub use write::MANAGER;

/// The default limit on one request. It is longer than the 34 s that the apiserver allows a write.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);
/// What an error says of a request that ran out of time.
const NO_ANSWER: &str = "it did not answer in time";

/// The namespace and name of an object, written `NS/NAME`, or `NAME` if the namespace is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

impl FromStr for ObjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (namespace, name) = text.trim().split_once('/').unwrap_or(("", text.trim()));
        let is_name = |part: &str| {
            part.chars()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.')
        };
        if name.is_empty() || !is_name(namespace) || !is_name(name) {
            return Err("give NAMESPACE/NAME, in lower case".into());
        }
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
        })
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() {
            f.write_str(&self.name)
        } else {
            write!(f, "{}/{}", self.namespace, self.name)
        }
    }
}

/// A request that the apiserver refused, or that never got its answer.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status, if there was an answer.
    pub code: Option<u16>,
    pub message: String,
}

impl ApiError {
    /// The error of a request that got no answer.
    pub fn unanswered(message: impl Into<String>) -> Self {
        Self {
            code: None,
            message: message.into(),
        }
    }

    /// Whether the error leaves the question open. A 403 or a 404 is an answer, but a timeout or an
    /// expired credential is none.
    pub fn is_inconclusive(&self) -> bool {
        matches!(self.code, None | Some(401 | 408 | 410 | 429 | 500..))
    }

    /// Says that `what` could not be checked because of this error.
    pub fn left_unchecked(&self, what: impl Into<String>) -> NotChecked {
        if self.code == Some(403) {
            NotChecked::refused(what, &self.message)
        } else if self.is_inconclusive() {
            NotChecked::failed(what, &self.message)
        } else {
            NotChecked::new(what, &self.message)
        }
    }
}

/// Turns a refused read into the default value, for what a user without the permission can do
/// without. A read that did not get through is still an error.
pub fn if_permitted<T: Default>(read: Result<T, ApiError>) -> Result<T, ApiError> {
    match read {
        Err(error) if !error.is_inconclusive() => Ok(T::default()),
        other => other,
    }
}

/// A client of one cluster, as one user. Clones share their connections and credentials.
#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    server: String,
    authenticated: Arc<AuthenticatedClient>,
    /// Whether requests are sent without retries.
    sends_once: bool,
    /// The OpenAPI documents that have been read, by group and version.
    openapi_documents: Arc<tokio::sync::Mutex<HashMap<String, Arc<serde_json::Value>>>>,
}

impl Cluster {
    /// A client with new connections. Nothing is sent until the first request.
    fn open(
        credentials: Arc<CredentialStore>,
        reachability: Reachability,
        pooling: Pooling,
    ) -> anyhow::Result<Self> {
        let config = credentials.selected.config()?;
        let server = config.cluster_url.to_string();
        let default_namespace = config.default_namespace.clone();
        let authenticated = Arc::new(AuthenticatedClient::new(
            config,
            credentials,
            reachability,
            pooling,
        )?);
        let shared = authenticated.clone();
        let service = tower::service_fn(move |request| retry::send(shared.clone(), request));
        Ok(Self {
            client: kube::Client::new(service, default_namespace),
            server,
            authenticated,
            sends_once: false,
            openapi_documents: Arc::default(),
        })
    }

    /// The apiserver's URL.
    pub fn server(&self) -> &str {
        &self.server
    }

    /// The namespace of objects that name none, from `--namespace` or the context.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// kube's typed client for one namespace, for watches, logs, exec and port-forwards.
    pub fn api<K>(&self, namespace: &str) -> kube::Api<K>
    where
        K: kube::Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        kube::Api::namespaced(self.client.clone(), namespace)
    }

    /// Sends a request with no body, and returns the whole answer, whatever its status.
    pub async fn fetch(
        &self,
        request: http::request::Builder,
    ) -> Result<http::Response<bytes::Bytes>, ApiError> {
        let send = |request: http::Request<Vec<u8>>| async move {
            let (head, body) = self
                .client
                .send(request.map(Into::into))
                .await?
                .into_parts();
            Ok(http::Response::from_parts(
                head,
                body.collect_bytes().await?,
            ))
        };
        self.exchange_by(request, Vec::new(), send).await
    }

    /// A client that sends each request once, for requests that are timed or counted.
    pub fn without_retries(&self) -> Self {
        Self {
            sends_once: true,
            ..self.clone()
        }
    }

    /// A client whose requests take turns on one connection that nothing else uses. Behind a TCP
    /// balancer they stay with one apiserver while it lasts. It is not for watches.
    pub fn with_own_connection(&self) -> anyhow::Result<Self> {
        Self::open(
            self.authenticated.credentials.clone(),
            Reachability::known(),
            Pooling::Single(Arc::default()),
        )
    }

    /// How often a client from [`Self::with_own_connection`] has connected. While that stays the
    /// same, so does the apiserver.
    pub fn times_connected(&self) -> u64 {
        match &self.authenticated.pooling {
            Pooling::Single(opened) => opened.load(Ordering::SeqCst),
            Pooling::Pooled => 0,
        }
    }

    /// Makes `lost_request` speak only of the requests from now on.
    pub fn forget_lost_request(&self) {
        self.authenticated.reachability.forget_lost();
    }

    /// The first request that was given up because the apiserver was unreachable, throttled it or
    /// refused the credentials.
    pub fn lost_request(&self) -> Option<String> {
        self.authenticated.reachability.first_lost()
    }

    /// Sends a request, whose body is a content type and JSON, and returns the text of the answer.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<String, ApiError> {
        let mut request = http::Request::builder().method(method).uri(path);
        let mut bytes = Vec::new();
        if let Some((content_type, json)) = body {
            request = request.header(header::CONTENT_TYPE, content_type);
            bytes = json.to_string().into_bytes();
        }
        self.exchange(request, bytes).await
    }

    /// Sends a request. An answer that is not a success is an error.
    async fn exchange(
        &self,
        request: http::request::Builder,
        body: Vec<u8>,
    ) -> Result<String, ApiError> {
        self.exchange_by(request, body, |request| self.client.request_text(request))
            .await
    }

    /// Runs `send` within the request timeout and a span, and converts its error.
    async fn exchange_by<T, Answer: Future<Output = kube::Result<T>>>(
        &self,
        request: http::request::Builder,
        body: Vec<u8>,
        send: impl FnOnce(http::Request<Vec<u8>>) -> Answer,
    ) -> Result<T, ApiError> {
        let unanswered = |why: String| {
            ApiError::unanswered(format!(
                "cannot reach the apiserver at {}: {why}",
                self.server
            ))
        };
        let mut request = request
            .body(body)
            .map_err(|error| unanswered(error.to_string()))?;
        if self.sends_once {
            request.extensions_mut().insert(retry::SendOnce);
        }
        let limit = self
            .authenticated
            .request_timeout()
            .unwrap_or(REQUEST_TIMEOUT);
        let span = tracing::info_span!(
            "cluster request",
            http.request.method = %request.method(),
            url.path = request.uri().path(),
        );
        match tokio::time::timeout(limit, send(request))
            .instrument(span)
            .await
        {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(ApiError {
                code: Some(status.code),
                message: status.message,
            }),
            Ok(Err(error)) => Err(unanswered(crate::tls::root_cause(&error))),
            Err(_) => Err(unanswered(NO_ANSWER.into())),
        }
    }
}

/// The `message` of the `Status` in a refusal's body, or else the body itself.
fn status_message(body: &[u8]) -> String {
    let status: Value = serde_json::from_slice(body).unwrap_or_default();
    match status["message"].as_str() {
        Some(message) => message.into(),
        None => crate::util::text::lossy(body).into_owned(),
    }
}
