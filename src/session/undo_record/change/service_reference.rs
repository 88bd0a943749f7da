//! One field of a webhook's `clientConfig.service`. The apiserver keeps a pool of connections for
//! each distinct `clientConfig`, so a new value makes every apiserver dial anew.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{ObjectField, Reversible, Reversion};
use crate::util::json::Fields;
use crate::webhooks::WebhookId;

/// Where the Service reference is in a webhook's entry.
const REFERENCE: &str = "/clientConfig/service";

/// A new `port` or `path` in a webhook's `clientConfig.service`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceReferenceChange {
    pub webhook: WebhookId,
    pub field: String,
    /// Null where the field is absent.
    pub original: Value,
    pub ours: Value,
}

impl ServiceReferenceChange {
    fn current<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        Some(&self.webhook.entry(object)?.at(REFERENCE)[&self.field])
    }

    fn reference<'a>(&self, object: &'a mut Value) -> Option<&'a mut Map<String, Value>> {
        self.webhook
            .entry_mut(object)?
            .pointer_mut(REFERENCE)?
            .as_object_mut()
    }

    /// Sets the field to `new` if it is `old`. Null stands for an absent field.
    fn replace(&self, object: &mut Value, old: &Value, new: &Value) {
        if self.current(object) != Some(old) {
            return;
        }
        let Some(reference) = self.reference(object) else {
            return;
        };
        if new.is_null() {
            reference.shift_remove(&self.field);
        } else {
            reference.insert(self.field.clone(), new.clone());
        }
    }
}

impl Reversible for ServiceReferenceChange {
    fn target(&self) -> ObjectField<'_> {
        ObjectField::of_webhook(&self.webhook)
    }

    fn managed_field(&self) -> &str {
        &self.field
    }

    fn make(&self, object: &mut Value) -> bool {
        self.replace(object, &self.original, &self.ours);
        self.reverted_by_others(object).is_none()
    }

    fn reverted_by_others(&self, object: &Value) -> Option<Reversion> {
        match self.current(object) {
            None => Some(Reversion::WebhookRemoved),
            Some(current) => (*current != self.ours).then_some(Reversion::ClientConfigChanged),
        }
    }

    fn undo(&self, object: &mut Value) {
        self.replace(object, &self.ours, &self.original);
    }

    fn undo_by_hand(&self) -> String {
        let fields = json!({"clientConfig": {"service": {&self.field: self.original}}});
        self.webhook.patch_command(fields)
    }
}
