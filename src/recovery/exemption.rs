//! The narrowest change to a webhook that lets a part of the cluster past it.

use std::collections::BTreeMap;

use k8s_openapi::api::admissionregistration::v1::MatchCondition;
use serde_json::json;

use super::writes::RecoveryWrite;
use crate::cluster::suggest;
use crate::util::text::{shell_word, some_of};
use crate::webhooks::WebhookId;

/// A `matchCondition` that keeps a few writes from a webhook. Unlike a selector it can be added
/// without knowing the others, reaches objects that have no namespace, and exempts no more than one
/// workload.
#[derive(Clone, Debug, PartialEq)]
pub struct Exemption {
    pub webhook: WebhookId,
    pub condition: MatchCondition,
    /// The writes that the webhook no longer sees, in words.
    pub covered: Vec<String>,
}

impl Exemption {
    pub(super) fn of<'w>(
        webhook: WebhookId,
        writes: impl Iterator<Item = &'w RecoveryWrite>,
    ) -> Self {
        let distinct: BTreeMap<_, _> = writes
            .map(|write| (write.expression(), write.covered.clone()))
            .collect();
        let (terms, covered): (Vec<_>, _) = distinct.into_iter().unzip();
        let expression = format!("!({})", terms.join(" || "));
        // The name follows from the expression, so a patch adds to earlier ones and can be repeated.
        let mut checksum = flate2::Crc::new();
        checksum.update(expression.as_bytes());
        let name = format!("lets-recover-{:08x}", checksum.sum());
        Self {
            webhook,
            condition: MatchCondition { name, expression },
            covered,
        }
    }

    /// One command that makes all these exemptions.
    pub fn command<'e>(exemptions: impl IntoIterator<Item = &'e Self>) -> String {
        let mut by_webhook = BTreeMap::<_, (&WebhookId, Vec<_>)>::new();
        for Self {
            webhook, condition, ..
        } in exemptions
        {
            let key = (webhook.webhook_type, &webhook.configuration, &webhook.name);
            by_webhook
                .entry(key)
                .or_insert((webhook, Vec::new()))
                .1
                .push(condition);
        }
        let patch = |(webhook, conditions): (&WebhookId, Vec<_>)| {
            webhook.patch_command(json!({"matchConditions": conditions}))
        };
        by_webhook
            .into_values()
            .map(patch)
            .collect::<Vec<_>>()
            .join(" && ")
    }

    /// What these exemptions give up, as a clause.
    pub fn cost<'e>(exemptions: impl IntoIterator<Item = &'e Self>) -> String {
        let mut by_webhook = BTreeMap::<_, Vec<_>>::new();
        for exemption in exemptions {
            by_webhook
                .entry(&exemption.webhook.name)
                .or_default()
                .extend(&exemption.covered);
        }
        let clause = |(name, covered): (_, Vec<_>)| {
            format!("{name} then no longer sees {}", some_of(&covered, 12))
        };
        let clauses: Vec<_> = by_webhook.into_iter().map(clause).collect();
        format!("{}, whoever writes them", some_of(&clauses, 5))
    }

    /// The command that lets everything past the webhook for a while.
    pub fn bypass(&self) -> String {
        let WebhookId {
            webhook_type,
            configuration,
            name,
        } = &self.webhook;
        suggest(&format!(
            "bypass {}",
            shell_word(&format!("{webhook_type}/{configuration}/{name}"))
        ))
    }
}
