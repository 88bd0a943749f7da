//! From the configurations to the changes that bypass some of their webhooks. It does no I/O.
//!
//! Helm writes `failurePolicy` back, or conflicts on it. So the webhook is skipped by a condition
//! of ours, and a copy of it at Ignore, beside it, takes its calls, which keeps its denials in force.

use anyhow::{Result, bail};

use crate::record::FailurePolicy;
use crate::session::copies::refuse_second_copy;
use crate::session::owners::{RewriteScope, owners_of};
use crate::session::undo_record::{
    self, Change, CopyDifference, SessionKind, UndoPlan, WebhookCopy,
};
use crate::webhooks::{AddedEntry, Registration, WebhookConfiguration, WebhookId, WebhookSelector};

/// All that one bypass will change. It has no changes if every webhook is at Ignore already.
pub struct BypassPlan {
    pub undo: UndoPlan,
    /// The users whose requests get past. With none, everyone's do.
    pub users: Vec<String>,
    /// The webhooks that the user named and that need no change.
    pub already_ignored: Vec<Registration>,
    pub warnings: Vec<String>,
}

impl BypassPlan {
    pub fn new(
        configurations: &[WebhookConfiguration],
        selectors: &[WebhookSelector],
        users: Vec<String>,
        session: &str,
        by: &str,
    ) -> Result<Self> {
        let chosen = choose(configurations, selectors)?;
        let mut plan = Self {
            undo: UndoPlan::new(SessionKind::Bypass, session, by),
            users,
            already_ignored: Vec::new(),
            warnings: Vec::new(),
        };
        for configuration in configurations {
            let (failing_closed, failing_open): (Vec<_>, Vec<_>) = configuration
                .webhooks
                .iter()
                .filter(|webhook| chosen.contains(&(*webhook).into()))
                .partition(|webhook| webhook.policy == FailurePolicy::Fail);
            plan.already_ignored
                .extend(failing_open.into_iter().cloned());
            let Some(first) = failing_closed.first() else {
                continue;
            };
            for owner in owners_of(configuration) {
                if matches!(
                    owner.rewrites,
                    RewriteScope::Everything | RewriteScope::Drift { .. }
                ) {
                    plan.warnings.push(format!(
                        "{} manages {first}, and may undo the bypass before the command ends",
                        owner.name
                    ));
                }
            }
            // One marker tells of all that is written with it.
            let mut marker = Some(AddedEntry::marker_name(plan.undo.changes.len(), session));
            for webhook in failing_closed {
                refuse_second_copy(webhook)?;
                plan.undo.webhooks.push(webhook.into());
                plan.undo.changes.push(Change::Copy(WebhookCopy {
                    webhook: webhook.into(),
                    session: session.into(),
                    users: plan.users.clone(),
                    difference: CopyDifference::FailsOpen,
                    marker: marker.take(),
                }));
            }
        }
        plan.warnings
            .extend(siblings_in_the_way(configurations, &chosen));
        Ok(plan)
    }

    /// Does without the markers, which a policy may forbid where it allows the copies.
    pub fn leave_out_markers(&mut self) {
        for change in &mut self.undo.changes {
            if let Change::Copy(copy) = change {
                copy.marker = None;
            }
        }
    }
}

/// The warning about other webhooks that fail closed, and are served by the same Service or host.
fn siblings_in_the_way(
    configurations: &[WebhookConfiguration],
    chosen: &[WebhookId],
) -> Option<String> {
    let server_of = |webhook: &Registration| match webhook.service() {
        Some(reference) => Some(reference.service.to_string()),
        None => Some(webhook.destination().ok()?.authority()),
    };
    let all = Registration::all_in(configurations);
    let (chosen, others): (Vec<_>, Vec<_>) = all
        .iter()
        .partition(|webhook| chosen.contains(&(*webhook).into()));
    let servers: Vec<String> = chosen.into_iter().filter_map(server_of).collect();
    let siblings: Vec<String> = others
        .into_iter()
        .filter(|webhook| webhook.policy == FailurePolicy::Fail)
        .filter(|webhook| server_of(webhook).is_some_and(|server| servers.contains(&server)))
        .map(Registration::to_string)
        .collect();
    if siblings.is_empty() {
        return None;
    }
    Some(format!(
        "the same server also answers for other webhooks that fail closed, so if it is down they \
         still block what they match; to get past them, name them too: {}",
        siblings.join(" ")
    ))
}

/// The webhooks that the selectors name, unless one cannot be bypassed or is bypassed already.
fn choose(
    configurations: &[WebhookConfiguration],
    selectors: &[WebhookSelector],
) -> Result<Vec<WebhookId>> {
    let all = Registration::all_in(configurations);
    let mut chosen = Vec::new();
    for selector in selectors {
        if selector.crd().is_some() {
            bail!("{selector} is a conversion webhook, which has no failurePolicy to change");
        }
        let named = selector.choose_in_one_configuration(&all)?;
        chosen.extend(named.iter().map(WebhookId::from));
    }
    let active = undo_record::stored_in(configurations)?;
    undo_record::refuse_overlap(&active, SessionKind::Bypass, &chosen, None)?;
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn plan(selector: &str, owner_label: &str) -> Result<BypassPlan> {
        let configuration = WebhookConfiguration::read(&json!({
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "policy", "labels": {owner_label: "yes"}},
            "webhooks": [
                {"name": "closed.example.com", "failurePolicy": "Fail"},
                {"name": "open.example.com", "failurePolicy": "Ignore"},
            ],
        }));
        let selectors = [selector.parse().unwrap()];
        BypassPlan::new(
            &[configuration.unwrap()],
            &selectors,
            Vec::new(),
            "1",
            "admin",
        )
    }

    #[test]
    fn only_a_webhook_that_fails_closed_is_changed_and_only_by_a_copy() {
        let both = plan("policy", "team").unwrap();
        let [Change::Copy(copy)] = &both.undo.changes[..] else {
            panic!("{:?}", both.undo)
        };
        assert_eq!(copy.webhook.name, "closed.example.com");
        assert_eq!(both.already_ignored[0].name, "open.example.com");
        assert!(both.undo.copies.is_empty() && both.undo.created.is_empty());

        let open = plan("open.example.com", "team").unwrap();
        assert!(open.undo.changes.is_empty() && open.undo.copies.is_empty());
        assert!(plan("conversion/widgets.example.com", "team").is_err());
    }

    #[test]
    fn a_sibling_that_fails_closed_behind_the_same_service_is_named() {
        let entry = |name: &str, service: &str, policy: &str| {
            let config = json!({"service": {"namespace": "hooks", "name": service}});
            json!({"name": name, "clientConfig": config, "failurePolicy": policy})
        };
        let configurations = [WebhookConfiguration::read(&json!({
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "policy"},
            "webhooks": [
                entry("a", "one", "Fail"),
                entry("b", "one", "Fail"),
                entry("c", "one", "Ignore"),
                entry("d", "other", "Fail"),
            ],
        }))
        .unwrap()];
        let ids: Vec<_> = configurations[0]
            .webhooks
            .iter()
            .map(WebhookId::from)
            .collect();
        let warning = siblings_in_the_way(&configurations, &ids[..1]).unwrap();
        assert!(warning.ends_with(": validating/policy/b"), "{warning}");
        assert_eq!(siblings_in_the_way(&configurations, &ids[..2]), None);
    }

    #[test]
    fn an_owner_is_warned_of_unless_it_writes_only_ca_bundle() {
        for (label, warnings) in [
            ("webhook.kyverno.io/managed-by", 1),
            ("argocd.argoproj.io/instance", 1),
            ("gatekeeper.sh/system", 0),
        ] {
            assert_eq!(
                plan("policy", label).unwrap().warnings.len(),
                warnings,
                "{label}"
            );
        }
    }
}
