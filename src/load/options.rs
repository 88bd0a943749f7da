//! What the user allows to be sent, and the checks before a live webhook gets any load.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::cluster::{Cluster, ClusterOptions};
use crate::output::confirm;
use crate::record::{TextPolicy, WebhookType};
use crate::webhooks::{Registration, WebhookSelector};

/// The apiserver's default for `timeoutSeconds`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// How the target of a load is reached, and what it may be sent.
pub struct LoadOptions {
    /// For a URL: the file of CAs to trust, and the name that its certificate must have.
    pub ca: Option<PathBuf>,
    pub server_name: Option<String>,
    pub webhook_type: Option<WebhookType>,
    pub timeout: Option<Duration>,
    pub no_dry_run: bool,
    /// Whether the user has agreed already.
    pub yes: bool,
    pub text_policy: TextPolicy,
    pub cluster: ClusterOptions,
}

impl LoadOptions {
    /// The one live webhook that is meant, if it may be sent load.
    pub async fn webhook(&self, selector: &WebhookSelector) -> Result<(Cluster, Registration)> {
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
            "NoneOnDryRun" => bail!(
                "{webhook} declares side effects for calls that are not dry runs; \
                 leave out --no-dry-run"
            ),
            other => bail!(
                "{webhook} declares side effects ({other}), so it is sent no load; \
                 run a copy of it, and give that one's URL"
            ),
        }
        Ok((cluster, webhook.clone()))
    }

    /// Asks whether a live webhook may be sent this load, unless the user has agreed already.
    pub fn confirm(&self, webhook: &Registration, load: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        let policy = &webhook.policy;
        let plan = format!("{webhook} is live, with failurePolicy {policy}, and would get {load}");
        let question = format!("{plan}. If that overloads it, real requests suffer too. Go on?");
        confirm(&question).with_context(|| format!("{plan}. Nothing was sent"))
    }

    /// How long each call may take: as the user says, or else as the apiserver would allow.
    pub fn timeout(&self, webhook: Option<&Registration>) -> Duration {
        let registered = webhook.map(|webhook| Duration::from_secs(webhook.timeout_seconds));
        self.timeout.or(registered).unwrap_or(DEFAULT_TIMEOUT)
    }
}
