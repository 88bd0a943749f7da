//! TRANSITIONAL: old names. Each forwards to the one to use.

use k8s_openapi::api::core::v1::Pod;

use super::handshake::HandshakeResult;
pub use super::handshake::WebhookEndpoint as Server;
pub use super::{
    CallCounts as Activity, MetricsSnapshot as Counters, MetricsWindow as Window,
    ObjectWrite as Write, RequestAttributes as Attributes, ResourcesAndNamespaces as Catalog,
    ServiceBackend as Backend, WebhookConfiguration as Configuration, WebhookSelector as Selector,
};
use super::{ClientConfig, PortForward, Registration};
use crate::cluster::{ApiError, Cluster};
use crate::record::{Failure, KubeVersion};
use crate::tls::ServedChain;

pub enum Seen {
    Served(ServedChain),
    BeyondUs(Failure, Option<ServedChain>),
    Failed(Failure),
    NotTried(String, bool),
}

impl Server<'_> {
    pub fn place(self) -> String {
        self.to_string()
    }
}

impl Failure {
    pub fn is_only_ours(&self, minor: Option<u32>) -> bool {
        self.apiserver_may_accept(minor.map(|minor| KubeVersion(1, minor)))
    }
}

impl ClientConfig {
    pub fn bundle(&self) -> Vec<u8> {
        self.ca_bundle_bytes()
    }
}

impl Selector {
    pub fn choose_in_one_place(&self, all: &[Registration]) -> anyhow::Result<Vec<Registration>> {
        self.choose_in_one_configuration(all)
    }
}

impl Cluster {
    pub async fn counters(&self) -> Result<Counters, ApiError> {
        self.metrics_snapshot().await
    }

    pub async fn tunnel(&self, pod: &Pod, port: u16) -> Result<PortForward, ApiError> {
        self.port_forward(pod, port).await
    }

    pub async fn minor_version(&self) -> Option<u32> {
        self.version().await.ok().map(|version| version.1)
    }

    pub async fn handshake(&self, server: Server<'_>, name: &str, minor: Option<u32>) -> Seen {
        let version = minor.map(|minor| KubeVersion(1, minor));
        match self.tls_handshake(server, name, version).await {
            HandshakeResult::Completed(chain) => Seen::Served(chain),
            HandshakeResult::UnsupportedByUs(limit, chain) => Seen::BeyondUs(limit, chain),
            HandshakeResult::Failed(failure) => Seen::Failed(failure),
            HandshakeResult::NotTried {
                reason,
                is_forbidden,
            } => Seen::NotTried(reason, is_forbidden),
        }
    }
}
