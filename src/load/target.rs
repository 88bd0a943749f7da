//! What load is sent to, and how that is reached and trusted.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::LoadOptions;
use crate::cluster::Cluster;
use crate::net::Origin;
use crate::record::{TextPolicy, WebhookType};
use crate::tls::{ClientTls, PemFile, Reloadable, TrustRoots, Verification};
use crate::upstream::ReviewClient;
use crate::webhooks::{Registration, WebhookSelector};

/// The argument that says what to send load to.
#[derive(Clone)]
pub enum UrlOrWebhook {
    /// A URL's scheme, host and port, and its path.
    Url(Origin, String),
    Webhook(WebhookSelector),
}

impl FromStr for UrlOrWebhook {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            Origin::parse_url(text).map(|(target, path)| Self::Url(target, path))
        } else if text.contains(['@', '?']) {
            Err("a URL must start with https:// or http://".into())
        } else {
            text.parse().map(Self::Webhook)
        }
    }
}

/// A webhook server that reviews can be sent to.
pub struct LoadTarget {
    /// Its webhook's name or its URL, for messages. The query may hold a token, and is left out.
    pub name: String,
    /// The path and the query.
    pub path: String,
    pub timeout: Duration,
    /// Its registration, if it is live in a cluster.
    pub webhook: Option<Registration>,
    pub webhook_type: Option<WebhookType>,
    pub text_policy: TextPolicy,
    dial: DialledAddress,
    /// The value of the Host header.
    host: String,
    tls: Option<ClientTls>,
}

/// The address that this machine connects to.
enum DialledAddress {
    /// The server's own.
    Direct(Origin),
    /// The local end of a port-forward to one of the server's pods.
    PortForward(Origin),
}

impl LoadOptions {
    /// The server at a URL.
    pub fn at_url(&self, target: &Origin, path: &str) -> Result<LoadTarget> {
        let roots = match &self.ca {
            Some(file) => PemFile::new("--ca", file).bundle()?,
            None => TrustRoots::system(),
        };
        let mut named = target.clone();
        if let Some(name) = &self.server_name {
            named.host.clone_from(name);
        }
        Ok(LoadTarget {
            name: format!("{target}{}", without_query(path)),
            path: path.into(),
            timeout: self.timeout(None),
            webhook: None,
            webhook_type: self.webhook_type,
            text_policy: self.text_policy,
            dial: DialledAddress::Direct(target.clone()),
            host: named.authority(),
            tls: client_tls(&named, roots)?,
        })
    }

    /// The server of a live webhook, trusted as its apiserver trusts it.
    pub async fn at_webhook(
        &self,
        cluster: &Cluster,
        webhook: &Registration,
    ) -> Result<LoadTarget> {
        let named = webhook.destination()?;
        let roots = webhook
            .trust_roots()
            .with_context(|| unusable_ca_bundle(webhook))?;
        Ok(LoadTarget {
            name: webhook.to_string(),
            path: webhook.path(),
            timeout: self.timeout(Some(webhook)),
            webhook: Some(webhook.clone()),
            webhook_type: Some(webhook.webhook_type),
            text_policy: self.text_policy,
            dial: address_from_here(cluster, webhook).await?,
            host: named.authority(),
            tls: client_tls(&named, roots)?,
        })
    }
}

/// What comes before the error of a `caBundle` from which the apiserver takes no roots.
pub fn unusable_ca_bundle(webhook: &Registration) -> String {
    format!(
        "the apiserver cannot call {webhook}, so it is sent no load. Its caBundle is not usable"
    )
}

/// The address at which this machine reaches a live webhook. A Service needs a port-forward.
async fn address_from_here(cluster: &Cluster, webhook: &Registration) -> Result<DialledAddress> {
    let mut target = webhook.destination()?;
    if let Some(reference) = webhook.service() {
        let backend = cluster.backend(&reference).await?;
        let Some(host) = backend.external_name() else {
            tracing::warn!("this goes through a port-forward, so it reaches only one replica");
            return cluster.forward(&reference).map(DialledAddress::PortForward);
        };
        target.host = host.into();
        if target.is_loopback() {
            return Ok(DialledAddress::Direct(target));
        }
    }
    if let Some(why) = cluster.why_not_dial(&target).await {
        bail!("{why}; use --in-cluster or --through-apiserver");
    }
    Ok(DialledAddress::Direct(target))
}

/// How a server of this name is verified, unless it is called over plain HTTP.
fn client_tls(named: &Origin, roots: TrustRoots) -> Result<Option<ClientTls>> {
    let server_name = named.host.clone().try_into();
    let server_name = server_name
        .map_err(|_| anyhow!("{:?} is not a host name; check --server-name", named.host))?;
    if !named.tls {
        return Ok(None);
    }
    Ok(Some(ClientTls {
        server_name,
        verification: Verification::Enforce(Reloadable::fixed(roots)),
        identity: None,
    }))
}

fn without_query(path: &str) -> &str {
    path.split_once('?').map_or(path, |(path, _)| path)
}

impl LoadTarget {
    pub fn shown_path(&self) -> &str {
        without_query(&self.path)
    }

    pub fn uses_port_forward(&self) -> bool {
        matches!(self.dial, DialledAddress::PortForward(_))
    }

    /// A client for this path. `webhook_type` counts only if the target's own is not known.
    pub fn client(&self, path: &str, webhook_type: Option<WebhookType>) -> ReviewClient {
        let (DialledAddress::Direct(address) | DialledAddress::PortForward(address)) = &self.dial;
        ReviewClient::new(
            address.clone(),
            self.tls.clone(),
            &self.host,
            path,
            self.timeout,
            self.webhook_type.or(webhook_type),
        )
        .with_text_policy(self.text_policy)
    }
}
