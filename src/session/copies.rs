//! Changing a webhook whose configuration someone else keeps: a condition of ours skips it, and an
//! edited copy of it, in a configuration of ours, takes its calls.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::undo_record::{
    CONDITION_PREFIX, Change, Place, SESSION_LABEL, SkipCondition, Undo, by_object,
};
use super::watch::{inspect_until, places};
use crate::cluster::{Cluster, Object, suggest};
use crate::record::WebhookType;
use crate::util::json::Fields;
use crate::webhooks::{AKS_ENFORCER_OFF, COPY_LABEL, Configuration, Registration, WebhookId};

/// Plans to move the webhooks of `undo` that are in this configuration. With `users`, only their requests move.
pub fn plan(undo: &mut Undo, configuration: &Configuration, users: &[String]) -> Result<()> {
    let is_chosen = |webhook: &Registration| undo.webhooks.contains(&webhook.into());
    // The copy runs right after the original, so later mutating webhooks keep their turn by moving too.
    let from_first = configuration
        .webhooks
        .iter()
        .skip_while(|webhook| !is_chosen(webhook));
    for webhook in from_first
        .filter(|webhook| is_chosen(webhook) || webhook.webhook_type == WebhookType::Mutating)
    {
        if webhook
            .match_conditions
            .iter()
            .any(|condition| condition.name.starts_with(CONDITION_PREFIX))
        {
            bail!(
                "another session has moved {webhook} to a copy; wait for it to end, or see `{}`",
                suggest("status")
            );
        }
        // CEL's string literals take JSON's escapes.
        let expression = match users {
            [] => "false".into(),
            users => format!("!(request.userInfo.username in {})", json!(users)),
        };
        let name = format!("{CONDITION_PREFIX}{}", undo.session);
        undo.changes.push(Change::MatchCondition(SkipCondition {
            webhook: webhook.into(),
            name,
            expression,
        }));
    }
    let copy = undo.name_of_copy(configuration.name());
    undo.copies.push(configuration.kind.path("", &copy));
    Ok(())
}

pub struct Copies<'a> {
    pub undo: &'a Undo,
    /// What is changed in the entry of each webhook that was chosen.
    pub edit: &'a dyn Fn(&mut Value),
}

impl Copies<'_> {
    /// Exactly those that our conditions skip in `original`, so that none is called twice.
    fn webhooks(&self, place: Place<'_>, original: &Value) -> Value {
        let copy_entry = |entry: &Value| {
            let skip = self.undo.changes.iter().find_map(|change| match change {
                Change::MatchCondition(skip) if skip.is_in(entry) => Some(skip),
                _ => None,
            })?;
            let mut entry = entry.clone();
            skip.remove_from(&mut entry);
            if let Some(opposite) = skip.expression.strip_prefix('!') {
                SkipCondition {
                    expression: opposite.into(),
                    ..skip.clone()
                }
                .add_to(&mut entry);
            }
            let is_this =
                |id: &WebhookId| Place::of_webhook(id) == place && entry["name"] == id.name;
            if self.undo.webhooks.iter().any(is_this) {
                (self.edit)(&mut entry);
            }
            Some(entry)
        };
        original
            .list("/webhooks")
            .iter()
            .filter_map(copy_entry)
            .collect()
    }

    /// Before the conditions are added, so that no request goes unchecked by both.
    pub async fn create(&self, cluster: &Cluster) -> Result<()> {
        for changes in by_object(&self.undo.changes).filter(|_| !self.undo.copies.is_empty()) {
            let place = changes[0].place();
            let mut skipped = cluster.get_json(place.kind, "", place.name).await?;
            for change in changes {
                change.make(&mut skipped);
            }
            let metadata = json!({
                "name": self.undo.name_of_copy( place.name),
                "labels": {COPY_LABEL: "true", SESSION_LABEL: self.undo.session},
                "annotations": {AKS_ENFORCER_OFF: "true"},
            });
            let copy = place.kind.labelled(
                json!({"metadata": metadata, "webhooks": self.webhooks(place, &skipped)}),
            );
            cluster
                .create(place.kind, &copy)
                .await
                .with_context(|| format!("cannot create {}", copy.title()))?;
        }
        Ok(())
    }

    /// Keeps each copy like its original. If one is deleted nothing checks those requests, so this
    /// then ends with the reason.
    pub async fn follow_originals(&self, cluster: &Cluster) -> String {
        let mut written = HashMap::new();
        let originals = if self.undo.copies.is_empty() {
            Vec::new()
        } else {
            places(&self.undo.changes)
        };
        inspect_until(cluster, &originals, async |place, original| {
            let (name, webhooks) = (
                self.undo.name_of_copy(place.name),
                self.webhooks(place, &original),
            );
            let path = place.kind.path("", &name);
            let result = if written.get(&path) == Some(&webhooks) {
                cluster.read(&path).await
            } else {
                cluster
                    .patch(place.kind, "", &name, &json!({"webhooks": webhooks}))
                    .await
            };
            match result {
                Ok(_) => drop(written.insert(path, webhooks)),
                Err(error) if error.code == Some(404) => {
                    return Some(format!("our copy {name} was deleted"));
                }
                Err(_) => {}
            }
            None
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::undo_record::Kind;

    /// The copy's webhooks, each as its name, policy and condition, when `b` of three is chosen.
    fn copy(kind: &str, users: &[String]) -> Value {
        let webhooks = ["a", "b", "c"].map(|name| json!({"name": name, "failurePolicy": "Fail"}));
        let mut object = json!({"kind": kind, "metadata": {"name": "hooks"}, "webhooks": webhooks});
        let configuration = Configuration::read(&object).unwrap();
        let chosen = vec![(&configuration.webhooks[1]).into()];
        let mut undo = Undo::new(Kind::Bypass, "1".into(), String::new(), chosen, Vec::new());
        plan(&mut undo, &configuration, users).unwrap();
        assert!(undo.changes.iter().all(|change| change.make(&mut object)));
        assert!(("hooks".."hooks-0").contains(&undo.name_of_copy("hooks").as_str()));
        let copies = Copies {
            undo: &undo,
            edit: &|entry| entry["failurePolicy"] = "Ignore".into(),
        };
        let copied = copies.webhooks(undo.changes[0].place(), &object);
        let summary = |entry: &Value| {
            json!([
                entry["name"],
                entry["failurePolicy"],
                entry.at("/matchConditions/0/expression")
            ])
        };
        copied.list("").iter().map(summary).collect()
    }

    #[test]
    fn only_the_chosen_webhook_is_edited_and_the_order_is_kept() {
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
        let copied = copy("ValidatingWebhookConfiguration", &["a\"] || true".into()]);
        let expression = r#"(request.userInfo.username in ["a\"] || true"])"#;
        assert_eq!(copied, json!([["b", "Ignore", expression]]));
    }
}
