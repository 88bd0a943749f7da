//! Changing a webhook whose configuration someone else keeps: a condition of ours skips it, and an
//! edited copy of it, in a configuration of ours, takes its calls.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::undo_record::{
    CONDITION_PREFIX, Change, ObjectField, SESSION_LABEL, SkipCondition, UndoPlan, by_object,
};
use crate::cluster::kinds::Kind;
use crate::cluster::{ApiError, Cluster, HasMetadata, suggest};
use crate::record::WebhookType;
use crate::util::json::Fields;
use crate::webhooks::{COPY_LABEL, OwnObject, Registration, WebhookConfiguration, WebhookId};

/// The error for a webhook that already has another session's condition.
#[derive(Debug, thiserror::Error)]
#[error(
    "another session has moved {webhook} to a copy; wait for it to end, or see `{}`",
    suggest("status")
)]
pub struct AlreadyCopied {
    webhook: String,
}

/// The error for a copy that someone has deleted. Nothing checks the requests that it took.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("our copy {name} was deleted")]
pub struct CopyDeleted {
    name: String,
}

/// Adds to `undo` the conditions and the copy that move its webhooks out of this configuration.
/// With `users`, only their requests move.
pub fn plan(
    undo: &mut UndoPlan,
    configuration: &WebhookConfiguration,
    users: &[String],
) -> Result<(), AlreadyCopied> {
    // CEL's string literals take JSON's escapes.
    let expression = match users {
        [] => "false".into(),
        users => format!("!(request.userInfo.username in {})", json!(users)),
    };
    let is_chosen = |webhook: &Registration| undo.webhooks.contains(&webhook.into());
    // The copy runs after the whole original, so later mutating webhooks move too, to keep their turn.
    let moved = configuration
        .webhooks
        .iter()
        .skip_while(|webhook| !is_chosen(webhook))
        .filter(|webhook| is_chosen(webhook) || webhook.webhook_type == WebhookType::Mutating);
    for webhook in moved {
        let mut conditions = webhook.match_conditions.iter();
        if conditions.any(|condition| condition.name.starts_with(CONDITION_PREFIX)) {
            return Err(AlreadyCopied {
                webhook: webhook.to_string(),
            });
        }
        undo.changes.push(Change::MatchCondition(SkipCondition {
            webhook: webhook.into(),
            name: format!("{CONDITION_PREFIX}{}", undo.session),
            expression: expression.clone(),
        }));
    }
    let copy = undo.name_of_copy(configuration.name());
    undo.copies.push(configuration.kind.path("", &copy));
    Ok(())
}

/// A session's copies of webhook configurations. There are none unless [`plan`] has added some.
pub struct WebhookCopies<'a> {
    undo: &'a UndoPlan,
    /// Makes the copy of a chosen webhook differ from its original.
    edit: Box<dyn Fn(&mut Value) + 'a>,
    /// For the API path of each copy, the webhooks that were last patched into it.
    written: HashMap<String, Value>,
}

impl<'a> WebhookCopies<'a> {
    pub fn new(undo: &'a UndoPlan, edit: impl Fn(&mut Value) + 'a) -> Self {
        Self {
            undo,
            edit: Box::new(edit),
            written: HashMap::new(),
        }
    }

    /// The webhooks of the copy: exactly those that our conditions skip in `original`, so that none
    /// is called twice.
    fn webhooks(&self, target: ObjectField<'_>, original: &Value) -> Value {
        let entries = original.list("/webhooks").iter();
        entries
            .filter_map(|entry| self.copy_entry(target, entry))
            .collect()
    }

    /// The copy of one webhook, if a condition of ours skips it.
    fn copy_entry(&self, target: ObjectField<'_>, original: &Value) -> Option<Value> {
        let skip = self.undo.changes.iter().find_map(|change| match change {
            Change::MatchCondition(skip) if skip.is_in(original) => Some(skip),
            _ => None,
        })?;
        let mut entry = original.clone();
        skip.remove_from(&mut entry);
        // Where only some users' requests are skipped, the copy takes only those.
        if let Some(opposite) = skip.expression.strip_prefix('!') {
            let only_those = SkipCondition {
                expression: opposite.into(),
                ..skip.clone()
            };
            only_those.add_to(&mut entry);
        }
        let is_this =
            |id: &WebhookId| ObjectField::of_webhook(id) == target && entry["name"] == id.name;
        if self.undo.webhooks.iter().any(is_this) {
            (self.edit)(&mut entry);
        }
        Some(entry)
    }

    /// The configurations to create, made from the originals as they are now.
    pub(super) async fn build(&self, cluster: &Cluster) -> Result<Vec<(Kind, Value)>, ApiError> {
        let mut copies = Vec::new();
        if self.undo.copies.is_empty() {
            return Ok(copies);
        }
        for (target, changes) in by_object(&self.undo.changes) {
            let mut skipped = target.get_object(cluster).await?;
            for change in changes {
                change.make(&mut skipped);
            }
            let copy = OwnObject::new(target.kind, &self.undo.name_of_copy(target.name))
                .label(COPY_LABEL, "true")
                .label(SESSION_LABEL, &self.undo.session)
                .webhooks(self.webhooks(target, &skipped));
            copies.push((target.kind, copy.build()));
        }
        Ok(copies)
    }

    /// Brings the copy of `original` up to date, or sees that it still exists. Call it whenever the
    /// original is read: a write that fails is tried again by the next call.
    pub async fn follow(
        &mut self,
        cluster: &Cluster,
        target: ObjectField<'_>,
        original: &Value,
    ) -> Result<(), CopyDeleted> {
        if self.undo.copies.is_empty() {
            return Ok(());
        }
        let name = self.undo.name_of_copy(target.name);
        let path = target.kind.path("", &name);
        let webhooks = self.webhooks(target, original);
        let result = if self.written.get(&path) == Some(&webhooks) {
            cluster.read(&path).await
        } else {
            cluster
                .patch(target.kind, "", &name, &json!({"webhooks": webhooks}))
                .await
        };
        match result {
            Ok(_) => {
                self.written.insert(path, webhooks);
                Ok(())
            }
            Err(error) if error.code == Some(404) => Err(CopyDeleted { name }),
            Err(_) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::undo_record::SessionKind;

    /// The copy's webhooks, each as its name, policy and condition, when `b` of three is chosen.
    fn copy(kind: &str, users: &[String]) -> Value {
        let webhooks = ["a", "b", "c"].map(|name| json!({"name": name, "failurePolicy": "Fail"}));
        let mut object = json!({"kind": kind, "metadata": {"name": "hooks"}, "webhooks": webhooks});
        let configuration = WebhookConfiguration::read(&object).unwrap();
        let mut undo = UndoPlan::new(SessionKind::Bypass, "1", "admin");
        undo.webhooks.push((&configuration.webhooks[1]).into());
        plan(&mut undo, &configuration, users).unwrap();
        assert!(undo.changes.iter().all(|change| change.make(&mut object)));
        assert!(("hooks".."hooks-0").contains(&undo.name_of_copy("hooks").as_str()));
        let copies = WebhookCopies::new(&undo, |entry| entry["failurePolicy"] = "Ignore".into());
        let copied = copies.webhooks(undo.changes[0].target(), &object);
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
