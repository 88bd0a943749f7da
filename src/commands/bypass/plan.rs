//! From the configurations to the changes that bypass some of their webhooks. It does no I/O.
//!
//! Helm writes `failurePolicy` back, or conflicts on it. So the webhook is skipped by a condition
//! of ours, and a copy of it at Ignore takes its calls, which keeps its denials in force.

use anyhow::{Result, bail};

use crate::record::FailurePolicy;
use crate::session::copies;
use crate::session::owners::{RewriteScope, owners_of};
use crate::session::undo_record::{self, SessionKind, UndoPlan};
use crate::webhooks::{Registration, WebhookConfiguration, WebhookId, WebhookSelector};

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
                if owner.rewrites != RewriteScope::CaBundle {
                    plan.warnings.push(format!(
                        "{} manages {first}, and may undo the bypass before the command ends",
                        owner.name
                    ));
                }
            }
            plan.undo
                .webhooks
                .extend(failing_closed.into_iter().map(WebhookId::from));
            copies::plan(&mut plan.undo, configuration, &plan.users)?;
        }
        Ok(plan)
    }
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
    use crate::session::undo_record::Change;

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
    fn only_a_webhook_that_fails_closed_is_changed_and_only_by_a_condition() {
        let both = plan("policy", "team").unwrap();
        let [Change::MatchCondition(skip)] = &both.undo.changes[..] else {
            panic!("{:?}", both.undo)
        };
        assert_eq!(skip.webhook.name, "closed.example.com");
        assert_eq!(both.already_ignored[0].name, "open.example.com");
        assert_eq!(both.undo.copies.len(), 1);

        let open = plan("open.example.com", "team").unwrap();
        assert!(open.undo.changes.is_empty() && open.undo.copies.is_empty());
        assert!(plan("conversion/widgets.example.com", "team").is_err());
    }

    #[test]
    fn an_owner_is_warned_of_unless_it_writes_only_ca_bundle() {
        for (label, warnings) in [("kyverno", 1), ("argocd", 1), ("gatekeeper", 0)] {
            assert_eq!(
                plan("policy", label).unwrap().warnings.len(),
                warnings,
                "{label}"
            );
        }
    }
}
