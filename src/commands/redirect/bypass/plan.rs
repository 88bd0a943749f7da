//! From the configurations to the changes that bypass some of their webhooks. It does no I/O.
//!
//! Helm writes `failurePolicy` back, or conflicts on it. So the webhook is skipped by a condition
//! of ours, and a copy of it at Ignore takes its calls, which keeps its denials in force.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::commands::redirect::owners::{Rewrites, owners_of};
use crate::k8s::kinds::Kind;
use crate::k8s::undo_record::{
    self, CONDITION_PREFIX, Change, Entry, FailOpen, SESSION_LABEL, SkipCondition, Undo,
};
use crate::k8s::{
    AKS_ENFORCER_OFF, COPY_LABEL, Configuration, Object, Registration, Selector, WebhookId,
};
use crate::record::{FailurePolicy, WebhookType};
use crate::util::json::Fields;

pub struct Request<'a> {
    pub selectors: &'a [Selector],
    /// With none, it is for everyone.
    pub users: Vec<String>,
    pub has_match_conditions: bool,
    pub session: String,
    pub by: String,
}

pub struct Plan {
    pub undo: Undo,
    pub users: Vec<String>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn new(configurations: &[Configuration], request: Request<'_>) -> Result<Self> {
        let chosen = choose(configurations, request.selectors)?;
        if !request.users.is_empty() && !request.has_match_conditions {
            bail!(
                "a bypass for some users only needs Kubernetes 1.28 or later; leave out --only-me and --only-user"
            );
        }
        let mut plan = Self {
            undo: Undo::new(
                undo_record::Kind::Bypass,
                request.session,
                request.by,
                Vec::new(),
                Vec::new(),
            ),
            users: request.users,
            notes: Vec::new(),
            warnings: Vec::new(),
        };
        for configuration in configurations {
            let named = configuration
                .webhooks
                .iter()
                .filter(|webhook| chosen.contains(&(*webhook).into()));
            let (closed, open): (Vec<_>, Vec<_>) =
                named.partition(|webhook| webhook.policy == FailurePolicy::Fail);
            plan.notes.extend(
                open.iter()
                    .map(|webhook| format!("{webhook} is at Ignore already, and stays so")),
            );
            let Some(first) = closed.first() else {
                continue;
            };
            for owner in owners_of(configuration)
                .iter()
                .filter(|owner| owner.rewrites != Rewrites::CaBundle)
            {
                plan.warnings.push(format!(
                    "{} manages {first}, and may undo the bypass before the command ends",
                    owner.name
                ));
            }
            let ids = closed.iter().map(|webhook| WebhookId::from(*webhook));
            plan.undo.webhooks.extend(ids.clone());
            if request.has_match_conditions {
                plan.move_to_copy(configuration, &closed)?;
            } else {
                let fail_open = |webhook| {
                    Change::FailurePolicy(FailOpen {
                        webhook,
                        uid: configuration.uid().into(),
                    })
                };
                plan.undo.changes.extend(ids.map(fail_open));
            }
        }
        Ok(plan)
    }

    fn move_to_copy(
        &mut self,
        configuration: &Configuration,
        bypassed: &[&Registration],
    ) -> Result<()> {
        let is_bypassed =
            |webhook: &Registration| bypassed.iter().any(|one| one.name == webhook.name);
        // The copy runs right after the original, so later mutating webhooks keep their turn by moving too.
        let from_first = configuration
            .webhooks
            .iter()
            .skip_while(|webhook| !is_bypassed(webhook));
        for webhook in from_first
            .filter(|webhook| is_bypassed(webhook) || webhook.webhook_type == WebhookType::Mutating)
        {
            if webhook
                .match_conditions
                .iter()
                .any(|condition| condition.name.starts_with(CONDITION_PREFIX))
            {
                bail!(
                    "another bypass has moved {webhook} to a copy; wait for it to end, or see `webhook-tap status`"
                );
            }
            self.undo
                .changes
                .push(Change::MatchCondition(SkipCondition {
                    webhook: webhook.into(),
                    name: format!("{CONDITION_PREFIX}{}", self.undo.session),
                    expression: self
                        .is_for_our_users()
                        .map_or("false".into(), |test| format!("!({test})")),
                }));
        }
        let copy = configuration
            .kind
            .path("", &self.copy_name(configuration.name()));
        self.undo.created.push(copy);
        Ok(())
    }

    /// In CEL, whose string literals take JSON's escapes.
    fn is_for_our_users(&self) -> Option<String> {
        (!self.users.is_empty())
            .then(|| format!("request.userInfo.username in {}", json!(self.users)))
    }

    /// No character of a name sorts before the dash.
    pub fn copy_name(&self, original: &str) -> String {
        format!("{original}--{}", self.undo.object_name())
    }

    /// It holds exactly the webhooks that our conditions skip in `original`, so that none is called twice.
    pub fn copy_of(&self, kind: Kind, name: &str, original: &Value) -> Value {
        let copy_entry = |entry: &Value| {
            let skip = self.undo.changes.iter().find_map(|change| match change {
                Change::MatchCondition(skip) if skip.is_in(entry) => Some(skip),
                _ => None,
            })?;
            let mut entry = entry.clone();
            skip.remove_from(&mut entry);
            if let Some(expression) = self.is_for_our_users() {
                SkipCondition {
                    expression,
                    ..skip.clone()
                }
                .add_to(&mut entry);
            }
            let is_this = |id: &WebhookId| {
                (id.kind(), id.configuration.as_str()) == (kind, name) && entry["name"] == id.name
            };
            if self.undo.webhooks.iter().any(is_this) {
                entry["failurePolicy"] = "Ignore".into();
            }
            Some(entry)
        };
        // It has no owner: if the record were deleted by hand, the conditions must not outlive it.
        let metadata = json!({
            "name": self.copy_name(name),
            "labels": {COPY_LABEL: "true", SESSION_LABEL: self.undo.session},
            "annotations": {AKS_ENFORCER_OFF: "true"},
        });
        let webhooks: Vec<Value> = original
            .list("/webhooks")
            .iter()
            .filter_map(copy_entry)
            .collect();
        kind.labelled(json!({"metadata": metadata, "webhooks": webhooks}))
    }
}

fn choose(configurations: &[Configuration], selectors: &[Selector]) -> Result<Vec<WebhookId>> {
    let (all, mut chosen) = (Registration::all_in(configurations), Vec::new());
    for selector in selectors {
        if selector.crd().is_some() {
            bail!("{selector} is a conversion webhook, which has no failurePolicy to change");
        }
        chosen.extend(
            selector
                .choose_in_one_place(&all)?
                .iter()
                .map(WebhookId::from),
        );
    }
    let active: Vec<Entry> = configurations
        .iter()
        .filter_map(Entry::read)
        .collect::<Result<_>>()?;
    undo_record::refuse_overlap(&active, undo_record::Kind::Bypass, &chosen, None)?;
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The copy's webhooks, each as its name, policy and conditions, when `b` of three is bypassed.
    fn copy(kind: &str, users: &[&str]) -> Value {
        let webhooks = ["a", "b", "c"].map(|name| json!({"name": name, "failurePolicy": "Fail"}));
        let mut object = json!({"kind": kind, "metadata": {"name": "hooks"}, "webhooks": webhooks});
        let configuration = Configuration::read(&object).unwrap();
        let request = Request {
            selectors: &["b".parse().unwrap()],
            users: users.iter().map(ToString::to_string).collect(),
            has_match_conditions: true,
            session: "1".into(),
            by: String::new(),
        };
        let plan = Plan::new(std::slice::from_ref(&configuration), request).unwrap();
        assert!(
            plan.undo
                .changes
                .iter()
                .all(|change| change.make(&mut object))
        );
        let copy = plan.copy_of(configuration.kind, "hooks", &object);
        assert!(("hooks".."hooks-0").contains(&copy.name()));
        let summary = |entry: &Value| {
            json!([
                entry["name"],
                entry["failurePolicy"],
                entry.at("/matchConditions/0/expression")
            ])
        };
        copy.list("/webhooks").iter().map(summary).collect()
    }

    #[test]
    fn only_the_named_webhook_fails_open_and_the_order_is_kept() {
        assert_eq!(
            copy("ValidatingWebhookConfiguration", &[]),
            json!([["b", "Ignore", null]])
        );
        assert_eq!(
            copy("MutatingWebhookConfiguration", &[]),
            json!([["b", "Ignore", null], ["c", "Fail", null]])
        );
    }

    #[test]
    fn a_users_name_stays_a_string() {
        let expression = r#"request.userInfo.username in ["a\"] || true"]"#;
        assert_eq!(
            copy("ValidatingWebhookConfiguration", &["a\"] || true"]),
            json!([["b", "Ignore", expression]])
        );
    }
}
