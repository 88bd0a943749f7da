//! One field of a webhook's `clientConfig.service`. The apiserver keeps a pool of connections for
//! each distinct `clientConfig`, so a new value makes every apiserver dial anew.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Edit, Place};
use crate::util::json::Fields;
use crate::webhooks::WebhookId;

const REFERENCE: &str = "/clientConfig/service";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReferenceField {
    pub webhook: WebhookId,
    pub field: String,
    /// Null where the field is absent.
    pub original: Value,
    pub ours: Value,
}

impl ReferenceField {
    fn current<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        Some(&self.webhook.entry(object)?.at(REFERENCE)[&self.field])
    }

    fn reference<'a>(&self, object: &'a mut Value) -> Option<&'a mut Map<String, Value>> {
        self.webhook
            .entry_mut(object)?
            .pointer_mut(REFERENCE)?
            .as_object_mut()
    }

    fn replace(&self, object: &mut Value, old: &Value, new: &Value) {
        let is_old = self.current(object) == Some(old);
        match self.reference(object).filter(|_| is_old) {
            Some(reference) if new.is_null() => drop(reference.shift_remove(&self.field)),
            Some(reference) => drop(reference.insert(self.field.clone(), new.clone())),
            None => {}
        }
    }
}

impl Edit for ReferenceField {
    fn place(&self) -> Place<'_> {
        Place::of_webhook(&self.webhook)
    }

    fn key(&self) -> &str {
        &self.field
    }

    fn make(&self, object: &mut Value) -> bool {
        self.replace(object, &self.original, &self.ours);
        self.damage(object).is_none()
    }

    fn damage(&self, object: &Value) -> Option<&'static str> {
        match self.current(object) {
            None => Some("removed the webhook"),
            Some(current) => {
                (*current != self.ours).then_some("pointed the webhook away from the proxy")
            }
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
