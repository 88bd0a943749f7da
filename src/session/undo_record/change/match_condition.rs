//! A `matchCondition` of ours, which keeps requests from a webhook.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ObjectField, Reversible, Reversion};

use crate::util::json::Fields;
use crate::webhooks::WebhookId;

/// The start of the name of every condition of ours. The session's id follows it.
pub const CONDITION_PREFIX: &str = "webhook-tap/copied-";

/// A `matchCondition` that keeps requests from a webhook while a copy of it takes them. Helm and
/// `kubectl apply` merge that list by name, so they neither remove it nor conflict with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SkipCondition {
    pub webhook: WebhookId,
    pub name: String,
    pub expression: String,
}

impl SkipCondition {
    /// Whether this entry of a configuration's `webhooks` has the condition.
    pub fn is_in(&self, entry: &Value) -> bool {
        entry
            .list("/matchConditions")
            .iter()
            .any(|condition| condition["name"] == self.name)
    }

    pub fn remove_from(&self, entry: &mut Value) {
        let mut others = entry.list("/matchConditions").to_vec();
        others.retain(|condition| condition["name"] != self.name);
        let Some(entry) = entry.as_object_mut() else {
            return;
        };
        if others.is_empty() {
            entry.shift_remove("matchConditions");
        } else {
            entry["matchConditions"] = others.into();
        }
    }

    pub fn add_to(&self, entry: &mut Value) {
        let mut conditions = entry.list("/matchConditions").to_vec();
        conditions.push(json!({"name": self.name, "expression": self.expression}));
        entry["matchConditions"] = conditions.into();
    }
}

impl Reversible for SkipCondition {
    fn target(&self) -> ObjectField<'_> {
        ObjectField::of_webhook(&self.webhook)
    }

    fn managed_field(&self) -> &str {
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

    fn reverted_by_others(&self, object: &Value) -> Option<Reversion> {
        match self.webhook.entry(object) {
            None => Some(Reversion::WebhookRemoved),
            Some(entry) => (!self.is_in(entry)).then_some(Reversion::MatchConditionRemoved),
        }
    }

    /// Removes it from every entry, since a renamed or copied one would stay skipped for good.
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
