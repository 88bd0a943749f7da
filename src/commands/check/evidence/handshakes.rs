//! What connections to a webhook's servers showed: ours, and the apiserver's.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Pod;

use super::{Evidence, ReadyEndpoint};
use crate::cluster::{HasMetadata, ObjectName};
use crate::net::Origin;
use crate::record::{Cause, Failure};
use crate::tls::{TlsIdentity, TrustRoots};
use crate::webhooks::Registration;
use crate::webhooks::handshake::HandshakeResult;

/// The result of each TLS handshake that was made.
pub type Handshakes = HashMap<HandshakeKey, HandshakeResult>;

/// What tells one handshake from another. Webhooks that agree in all of it share one.
#[derive(PartialEq, Eq, Hash)]
pub struct HandshakeKey {
    /// A pod's title, or a host.
    pub server: String,
    pub port: u16,
    /// The name that is asked for.
    pub server_name: String,
}

impl HandshakeKey {
    pub fn of_pod(pod: &Pod, port: u16, server_name: &str) -> Self {
        Self {
            server: pod.title(),
            port,
            server_name: server_name.into(),
        }
    }

    pub fn of_address(address: &Origin, server_name: &str) -> Self {
        Self {
            server: address.host.clone(),
            port: address.port,
            server_name: server_name.into(),
        }
    }
}

/// One server of a webhook, with our handshake with it.
pub struct ServerHandshake<'a> {
    /// `pod web-0`, or an address.
    pub name: String,
    /// `None` for a server outside the cluster.
    pub endpoint: Option<ReadyEndpoint<'a>>,
    /// `None` if it is no pod that was read, or is one too many.
    pub result: Option<&'a HandshakeResult>,
}

/// The certificate in the Secret that a webhook's pods mount.
pub struct SecretCertificate {
    pub secret: ObjectName,
    pub identity: TlsIdentity,
}

/// Whether the apiserver could connect to a webhook's pods, for a GET through `services/proxy`.
#[derive(Debug, PartialEq)]
pub enum ServiceProxyResult {
    Reached,
    /// With the apiserver's error, unless it was still trying when we gave up.
    Failed(Option<String>),
    /// With why the GET shows nothing of the route.
    Unknown(String),
}

impl Evidence {
    pub fn handshake(
        &self,
        webhook: &Registration,
        endpoint: &ReadyEndpoint<'_>,
    ) -> Option<&HandshakeResult> {
        let server_name = webhook.destination().ok()?.host;
        self.handshakes.get(&HandshakeKey::of_pod(
            endpoint.pod?,
            endpoint.port,
            &server_name,
        ))
    }

    /// Each server of a webhook: its address outside the cluster, or its ready endpoints.
    pub fn handshakes(&self, webhook: &Registration) -> Vec<ServerHandshake<'_>> {
        let mut servers = Vec::new();
        if let Some(address) = self.external_address(webhook)
            && let Ok(destination) = webhook.destination()
        {
            servers.push(ServerHandshake {
                name: address.authority(),
                endpoint: None,
                result: self
                    .handshakes
                    .get(&HandshakeKey::of_address(&address, &destination.host)),
            });
        }
        for endpoint in self.endpoints(webhook).unwrap_or_default() {
            let name = match endpoint.pod {
                Some(pod) => format!("pod {}", pod.name()),
                None => endpoint.address.into(),
            };
            servers.push(ServerHandshake {
                name,
                endpoint: Some(endpoint),
                result: self.handshake(webhook, &endpoint),
            });
        }
        servers
    }

    pub fn secret_certificate(&self, webhook: &Registration) -> Option<&SecretCertificate> {
        self.secret_certificates.get(&webhook.service()?)
    }

    pub fn service_proxy(&self, webhook: &Registration) -> Option<&ServiceProxyResult> {
        self.service_proxy_results.get(&webhook.service()?)
    }

    /// What the apiserver trusts for this webhook, unless its `caBundle` is corrupt or has expired.
    pub fn usable_trust_roots(&self, webhook: &Registration) -> Option<TrustRoots> {
        let roots = webhook.trust_roots().ok()?;
        let has_expired = !roots.is_system() && roots.expires().is_some_and(|end| end < self.now);
        if has_expired { None } else { Some(roots) }
    }

    /// Whether TLS that fails for us in this way may work for this apiserver.
    pub fn is_only_our_limit(&self, failure: &Failure) -> bool {
        failure.apiserver_may_accept(self.apiserver_version)
    }

    /// Whether a server needs TLS that we lack. Our direct calls then fail, and show nothing new.
    pub fn needs_tls_that_we_lack(&self, webhook: &Registration) -> bool {
        let Ok(destination) = webhook.destination() else {
            return false;
        };
        let roots = self.usable_trust_roots(webhook);
        self.handshakes(webhook)
            .iter()
            .any(|server| match (server.result, &roots) {
                (Some(HandshakeResult::UnsupportedByUs(..)), _) => true,
                (Some(HandshakeResult::Failed(failure)), _) => {
                    failure.cause == Cause::TlsIncompatible
                }
                (Some(HandshakeResult::Completed(served)), Some(roots)) => {
                    let verdict = roots.verify_server(&served.chain(), &destination.host, self.now);
                    verdict.is_err_and(|failure| self.is_only_our_limit(&failure))
                }
                _ => false,
            })
    }
}
