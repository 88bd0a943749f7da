//! Webhooks set to Ignore for as long as a command runs.

use std::time::Duration;

use anyhow::{Result, bail};

use super::guard::Guard;
use super::owners::{Rewrites, owners_of};
use super::{monitor, permissions};
use crate::k8s::WebhookId;
use crate::k8s::undo_record::Change;
use crate::k8s::undo_record::{self, Entry, Kind, Undo};
use crate::k8s::{Access, Cluster, Object, Registration, Selector};
use crate::record::{FailurePolicy, WebhookType};

/// For every apiserver to see the change before the command starts.
const PROPAGATION: Duration = Duration::from_millis(500);

/// Holds nothing if every webhook was at Ignore already.
pub struct Bypass(Option<Guard>);

impl Bypass {
    #[tracing::instrument(name = "bypass", skip_all)]
    pub async fn begin(
        cluster: &Cluster,
        access: &Access,
        selectors: &[Selector],
        ttl: Duration,
    ) -> Result<Self> {
        if let Some(selector) = selectors
            .iter()
            .find(|selector| selector.webhook_type() == Some(WebhookType::Conversion))
        {
            bail!("{selector} is a conversion webhook, which has no failurePolicy to change");
        }
        let configurations = cluster.configurations(None).await?;
        let all = Registration::all_in(&configurations);
        let chosen: Vec<Vec<Registration>> = selectors
            .iter()
            .map(|selector| selector.choose_in_one_place(&all))
            .collect::<Result<_>>()?;
        let chosen: Vec<WebhookId> = chosen.iter().flatten().map(WebhookId::from).collect();
        let active: Vec<Entry> = configurations
            .iter()
            .filter_map(Entry::read)
            .collect::<Result<_>>()?;
        undo_record::refuse_overlap(&active, Kind::Bypass, &chosen, None)?;

        let (mut hooks, mut changes) = (Vec::new(), Vec::new());
        for configuration in &configurations {
            for webhook in configuration
                .webhooks
                .iter()
                .filter(|webhook| chosen.contains(&(*webhook).into()))
            {
                if webhook.policy == FailurePolicy::Ignore {
                    tracing::info!("{webhook} is at Ignore already, and stays so");
                    continue;
                }
                for owner in owners_of(configuration)
                    .iter()
                    .filter(|owner| owner.rewrites != Rewrites::CaBundle)
                {
                    tracing::warn!(
                        "{} manages {webhook}, and may set it back to Fail before the command ends",
                        owner.name
                    );
                }
                hooks.push(WebhookId::from(webhook));
                changes.push(Change::FailurePolicy {
                    webhook: webhook.into(),
                    uid: configuration.uid().into(),
                });
            }
        }
        if changes.is_empty() {
            return Ok(Self(None));
        }
        let undo = Undo::new(
            Kind::Bypass,
            undo_record::new_session(),
            cluster.whoami().await,
            hooks,
            changes,
        );
        permissions::require(
            cluster,
            permissions::for_changes(&undo.changes, &undo.record_name()),
        )
        .await?
        .into_iter()
        .for_each(|warning| tracing::warn!("{warning}"));
        let guard = Guard::open(cluster, access, &undo).await?;
        if let Err(error) = guard.switch(ttl).await {
            guard.restore().await?;
            return guard.close().await.and(Err(error));
        }
        let names: Vec<&str> = undo
            .webhooks
            .iter()
            .map(|webhook| webhook.name.as_str())
            .collect();
        tracing::warn!(
            "{}: failurePolicy is Ignore until the command ends, for at most {}. Meanwhile ANYONE'S OBJECTS GO UNCHECKED whenever a call fails; a denial still holds",
            names.join(", "),
            humantime::format_duration(ttl),
        );
        tracing::warn!(
            "if this whole machine vanishes, nothing can restore it until someone runs `webhook-tap detach`"
        );
        tokio::time::sleep(PROPAGATION).await;
        Ok(Self(Some(guard)))
    }

    pub async fn end(self) -> Result<()> {
        let Some(guard) = self.0 else { return Ok(()) };
        if monitor::is_ended(&guard).await {
            tracing::info!("the bypass had been ended already");
        } else {
            for change in &guard.entry.undo.changes {
                let (kind, namespace, name) = change.object();
                let Ok(object) = guard.cluster.get_json(kind, namespace, name).await else {
                    continue;
                };
                if let Some(deed) = change.damage(&object) {
                    tracing::warn!(
                        "{} meanwhile, so its value is left as it is",
                        monitor::blame(change, &object, deed)
                    );
                }
            }
        }
        guard.restore().await?;
        tracing::info!("the bypass is over, and what it changed is restored");
        guard.close().await
    }
}
