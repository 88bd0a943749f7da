//! Webhooks, Services and workloads, read through kube. Known kinds are addressed without
//! discovery, which an unwell aggregated API breaks.

mod apiserver_metrics;
mod backend;
mod catalog;
mod discovery;
pub mod dry_run;
pub mod kinds;
pub mod labels;
pub mod manifest;
mod matching;
mod metadata;
pub mod pod_logs;
pub mod pod_spec;
pub mod pod_status;
pub mod ports;
mod read;
mod request_log;
mod selector;
pub mod serving_certificate;
mod transport;
pub mod undo_record;
mod webhook_id;
mod webhooks;
pub mod workload;
mod write;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use http::{Method, header};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use tracing::Instrument;

pub use apiserver_metrics::{Counters, Counts};
pub use backend::{Backend, Tunnel};
pub use catalog::Catalog;
pub use discovery::{Discovery, Resource};
pub use matching::Attributes;
pub use metadata::{Labels, NO_LABELS, Object, other_writers};
pub use pod_status::PodFields;
pub use ports::ServiceFields;
pub use selector::Selector;
pub use webhook_id::WebhookId;
pub use webhooks::{
    AKS_ENFORCER_OFF, COPY_LABEL, ClientConfig, Configuration, Registration, ServiceReference,
};
pub use write::MANAGER;

/// Longer than the 34 s that the apiserver allows a write.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(40);

/// Which cluster to reach, and as whom.
#[derive(Clone, Default)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub impersonate: Option<String>,
}

impl Access {
    /// These settings as flags, which kubectl takes too.
    pub fn flags(&self) -> Vec<String> {
        let path = self
            .kubeconfig
            .as_ref()
            .map(|path| path.display().to_string());
        let given = [
            ("--kubeconfig", &path),
            ("--context", &self.context),
            ("--as", &self.impersonate),
        ];
        given
            .into_iter()
            .filter_map(|(flag, value)| Some(format!("{flag}={}", value.as_ref()?)))
            .collect()
    }

    pub fn kubectl(&self) -> String {
        self.flags().iter().fold("kubectl".into(), |command, flag| {
            format!("{command} {}", crate::util::text::shell_word(flag))
        })
    }

    pub async fn connect(&self) -> Result<Cluster> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..KubeConfigOptions::default()
        };
        let found = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            None => Kubeconfig::read(),
        };
        let is_named = self.kubeconfig.is_some()
            || self.context.is_some()
            || std::env::var_os("KUBECONFIG").is_some_and(|list| !list.is_empty());
        let mut config = match found {
            Ok(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|error| anyhow!("cannot use the kubeconfig: {error}; check --context"))?,
            Err(error) => (Config::incluster().ok().filter(|_| !is_named)).ok_or_else(|| {
                anyhow!("cannot read a kubeconfig: {error}; give --kubeconfig or set KUBECONFIG")
            })?,
        };
        if self.impersonate.is_some() {
            config.auth_info.impersonate.clone_from(&self.impersonate);
        }
        let server = config.cluster_url.to_string();
        let client = transport::client(config)
            .map_err(|error| anyhow!("cannot use the kubeconfig's settings: {error:#}"))?;
        Ok(Cluster { client, server })
    }
}

/// `NS/NAME`, or just `NAME`.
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

#[derive(Clone)]
pub struct Cluster {
    pub client: kube::Client,
    server: String,
}

impl Cluster {
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<String, ApiError> {
        let request = body.iter().fold(
            http::Request::builder().method(method).uri(path),
            |request, (content_type, _)| request.header(header::CONTENT_TYPE, *content_type),
        );
        self.exchange(
            request,
            body.map(|(_, value)| value.to_string().into_bytes())
                .unwrap_or_default(),
        )
        .await
    }

    async fn exchange(
        &self,
        request: http::request::Builder,
        body: Vec<u8>,
    ) -> Result<String, ApiError> {
        let unanswered = |why: String| ApiError {
            code: None,
            message: format!("cannot reach the apiserver at {}: {why}", self.server),
        };
        let request = request
            .body(body)
            .map_err(|error| unanswered(error.to_string()))?;
        let span = tracing::info_span!("cluster request", http.request.method = %request.method(), url.path = request.uri().path());
        match tokio::time::timeout(REQUEST_TIMEOUT, self.client.request_text(request))
            .instrument(span)
            .await
        {
            Ok(Ok(text)) => Ok(text),
            Ok(Err(kube::Error::Api(status))) => Err(ApiError {
                code: Some(status.code),
                message: status.message,
            }),
            Ok(Err(error)) => Err(unanswered(crate::tls::root_cause(&error))),
            Err(_) => Err(unanswered("it did not answer in time".into())),
        }
    }
}

/// The major and minor version of Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Version(pub u32, pub u32);

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut numbers = text
            .trim()
            .trim_start_matches('v')
            .split(['.', '-', '+'])
            .map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self(major, minor)),
            _ => Err(format!(
                "{text:?} is not a Kubernetes version; give one such as 1.34"
            )),
        }
    }
}
