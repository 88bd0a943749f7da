//! What load is sent to, and the guards before any is.

use std::io::{BufRead, IsTerminal, Write};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use crate::cluster::{Access, Cluster};
use crate::net::target::Target;
use crate::record::{TextPolicy, WebhookType};
use crate::tls::{Bundle, ClientTls, Current, FileSource, Verification};
use crate::upstream::ReviewClient;
use crate::webhooks::{Registration, Selector};

use crate::util::text::printable;

#[derive(Clone)]
pub enum Where {
    Url(Target, String),
    Webhook(Selector),
}

impl FromStr for Where {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            Target::parse_url(text).map(|(target, path)| Self::Url(target, path))
        } else {
            text.parse().map(Self::Webhook)
        }
    }
}

/// How the destination is reached, and what it may be sent.
pub struct Guards {
    pub ca: Option<PathBuf>,
    pub server_name: Option<String>,
    pub webhook_type: Option<WebhookType>,
    pub timeout: Option<Duration>,
    pub no_dry_run: bool,
    /// The user has agreed already.
    pub yes: bool,
    pub text_policy: TextPolicy,
    pub cluster: Access,
}

pub struct Destination {
    pub name: String,
    pub path: String,
    pub timeout: Duration,
    pub webhook: Option<Registration>,
    pub text_policy: TextPolicy,
    target: Target,
    tls: Option<ClientTls>,
    host: String,
    pub webhook_type: Option<WebhookType>,
}

impl Guards {
    /// The one live webhook that is meant, if it may be sent load.
    pub async fn webhook(&self, selector: &Selector) -> Result<(Cluster, Registration)> {
        let cluster = self.cluster.connect().await.with_context(|| {
            format!("{selector} is not a URL with https://, so it is taken for a webhook's name")
        })?;
        let chosen = selector.choose(&cluster.webhooks(Some(selector)).await?)?;
        let [webhook] = &chosen[..] else {
            return Err(selector.ambiguous(&chosen));
        };
        match webhook.side_effects.as_str() {
            "None" => {}
            "NoneOnDryRun" if !self.no_dry_run => {}
            "NoneOnDryRun" => {
                bail!(
                    "{webhook} declares side effects for calls that are not dry runs; leave out --no-dry-run"
                )
            }
            other => bail!(
                "{webhook} declares side effects ({other}), so it is sent no load; run a copy of it, and give that one's URL"
            ),
        }
        Ok((cluster, webhook.clone()))
    }

    pub fn confirm(&self, webhook: &Registration, load: &str) -> Result<()> {
        let question = format!(
            "{webhook} is live, with failurePolicy {}, and would get {load}",
            webhook.policy
        );
        if self.yes {
            return Ok(());
        }
        if !std::io::stdin().is_terminal() {
            bail!("{question}; add --yes if that is what you want");
        }
        write!(
            std::io::stderr(),
            "{}. If that overloads it, real requests suffer too. Go on? [y/N] ",
            printable(&question)
        )?;
        let answer = std::io::stdin()
            .lock()
            .lines()
            .next()
            .transpose()?
            .unwrap_or_default();
        if matches!(answer.trim(), "y" | "Y" | "yes") {
            Ok(())
        } else {
            bail!("nothing was sent")
        }
    }

    pub fn timeout(&self, webhook: Option<&Registration>) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(
            webhook.map_or(10, |webhook| webhook.timeout_seconds),
        ))
    }

    pub fn at_url(&self, target: &Target, path: &str) -> Result<Destination> {
        let bundle = self.ca.as_ref().map_or_else(
            || Ok(Bundle::system()),
            |path| FileSource::new("--ca", path).bundle(),
        )?;
        let named = Target {
            host: self.server_name.clone().unwrap_or(target.host.clone()),
            ..target.clone()
        };
        let destination = Destination::new(
            format!("{target}{path}"),
            target.clone(),
            &named,
            bundle,
            path,
            self.timeout(None),
            self.webhook_type,
        )?;
        Ok(Destination {
            text_policy: self.text_policy,
            ..destination
        })
    }

    pub async fn at_webhook(
        &self,
        cluster: &Cluster,
        webhook: &Registration,
    ) -> Result<Destination> {
        let destination = webhook.destination()?;
        let mut target = destination.clone();
        if let Some(reference) = webhook.service() {
            match cluster.backend(&reference).await?.external_name() {
                Some(host) => target.host = host.into(),
                None => {
                    tracing::warn!(
                        "this goes through a port-forward, so it measures the tunnel too, and only one replica; `bench --in-cluster` has neither limit"
                    );
                    target = cluster.forward(&reference)?;
                }
            }
        }
        if let Some(why) = cluster
            .why_not_dial(&target)
            .await
            .filter(|_| webhook.service().is_none() || !target.is_loopback())
        {
            bail!("{why}; use --in-cluster or --through-apiserver");
        }
        let bundle =
            Bundle::from_pem(&webhook.client_config.bundle()).unwrap_or_else(|_| Bundle::system());
        let subject = Destination::new(
            webhook.to_string(),
            target,
            &destination,
            bundle,
            &webhook.path(),
            self.timeout(Some(webhook)),
            Some(webhook.webhook_type),
        )?;
        Ok(Destination {
            webhook: Some(webhook.clone()),
            text_policy: self.text_policy,
            ..subject
        })
    }
}

impl Destination {
    fn new(
        name: String,
        target: Target,
        named: &Target,
        bundle: Bundle,
        path: &str,
        timeout: Duration,
        webhook_type: Option<WebhookType>,
    ) -> Result<Self> {
        let server_name = named
            .host
            .clone()
            .try_into()
            .map_err(|_| anyhow!("{:?} is not a host name; check --server-name", named.host))?;
        let tls = target.tls.then(|| ClientTls {
            server_name,
            verification: Verification::Enforce(Current::fixed(bundle)),
            identity: None,
        });
        Ok(Self {
            name,
            path: path.into(),
            timeout,
            webhook: None,
            text_policy: TextPolicy::default(),
            target,
            tls,
            host: named.authority(),
            webhook_type,
        })
    }

    pub fn caller(&self, path: &str, webhook_type: Option<WebhookType>) -> ReviewClient {
        ReviewClient::new(
            self.target.clone(),
            self.tls.clone(),
            &self.host,
            path,
            self.timeout,
            self.webhook_type.or(webhook_type),
        )
        .with_text_policy(self.text_policy)
    }
}
