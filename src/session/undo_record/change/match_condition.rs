//! The changes that let requests past a webhook which is down.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Edit, Place};
use crate::cluster::MANAGER;
use crate::util::json::Fields;
use crate::webhooks::WebhookId;

pub const CONDITION_PREFIX: &str = "webhook-tap/copied-";

/// A `matchCondition` that keeps requests from a webhook while a copy of it takes them. Helm and
/// `kubectl apply` merge that list by name, so they neither remove it nor conflict with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SkipCondition {
    pub webhook: WebhookId,
    pub name: String,
    pub expression: String,
}

/// From Fail to Ignore, in the configuration that has this uid.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailOpen {
    pub webhook: WebhookId,
    pub uid: String,
}

impl SkipCondition {
    pub fn is_in(&self, entry: &Value) -> bool {
        entry
            .list("/matchConditions")
            .iter()
            .any(|condition| condition["name"] == self.name)
    }

    pub fn remove_from(&self, entry: &mut Value) {
        let mut others = entry.list("/matchConditions").to_vec();
        others.retain(|condition| condition["name"] != self.name);
        match entry.as_object_mut() {
            Some(entry) if others.is_empty() => drop(entry.shift_remove("matchConditions")),
            Some(entry) => entry["matchConditions"] = others.into(),
            None => {}
        }
    }

    pub fn add_to(&self, entry: &mut Value) {
        let mut conditions = entry.list("/matchConditions").to_vec();
        conditions.push(json!({"name": self.name, "expression": self.expression}));
        entry["matchConditions"] = conditions.into();
    }
}

impl Edit for SkipCondition {
    fn place(&self) -> Place<'_> {
        Place::of_webhook(&self.webhook)
    }

    fn key(&self) -> &str {
        "matchConditions"
    }

    fn make(&self, object: &mut Value) -> bool {
        let Some(entry) = self.webhook.entry_mut(object) else {
            return false;
        };
        if self.is_in(entry) {
            return true;
        }
        // Under two sessions' conditions the webhook and both its copies would be skipped.
        let mut conditions = entry.list("/matchConditions").iter();
        let is_free =
            !conditions.any(|condition| condition.text("/name").starts_with(CONDITION_PREFIX));
        if is_free {
            self.add_to(entry);
        }
        is_free
    }

    fn damage(&self, object: &Value) -> Option<&'static str> {
        match self.webhook.entry(object) {
            None => Some("removed the webhook"),
            Some(entry) => (!self.is_in(entry)).then_some("removed our matchCondition"),
        }
    }

    /// From every entry, since a renamed or copied one would otherwise be skipped for good.
    fn undo(&self, object: &mut Value) {
        let entries = object.get_mut("webhooks").and_then(Value::as_array_mut);
        for entry in entries
            .into_iter()
            .flatten()
            .filter(|entry| self.is_in(entry))
        {
            self.remove_from(entry);
        }
    }

    fn undo_by_hand(&self) -> String {
        let fields = json!({"matchConditions": [{"name": self.name, "$patch": "delete"}]});
        self.webhook.patch_command(fields)
    }
}

impl Edit for FailOpen {
    fn place(&self) -> Place<'_> {
        Place::of_webhook(&self.webhook)
    }

    fn key(&self) -> &str {
        "failurePolicy"
    }

    fn make(&self, object: &mut Value) -> bool {
        let entry = self.webhook.entry_mut(object);
        entry
            .map(|entry| entry["failurePolicy"] = "Ignore".into())
            .is_some()
    }

    fn damage(&self, object: &Value) -> Option<&'static str> {
        let key = format!("k:{}", json!({"name": self.webhook.name}));
        let claims = |writer: &Value| {
            writer["manager"] != MANAGER
                && writer["fieldsV1"]["f:webhooks"][&key]["f:failurePolicy"].is_object()
        };
        let is_claimed = object.list("/metadata/managedFields").iter().any(claims);
        match self.webhook.entry(object) {
            None => Some("removed the webhook"),
            _ if *object.at("/metadata/uid") != self.uid => Some("made the configuration anew"),
            Some(entry) if entry["failurePolicy"] != "Ignore" || is_claimed => {
                Some("set failurePolicy itself")
            }
            Some(_) => None,
        }
    }

    fn undo(&self, object: &mut Value) {
        if self.damage(object).is_none()
            && let Some(entry) = self.webhook.entry_mut(object)
        {
            entry["failurePolicy"] = "Fail".into();
        }
    }

    fn undo_by_hand(&self) -> String {
        self.webhook.patch_command(json!({"failurePolicy": "Fail"}))
    }
}
