//! The identity of a webhook, and its entry in the object that registers it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Registration;
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::record::WebhookType;
use crate::util::text::shell_word;

/// The type, configuration and name that identify one webhook. Undo records store it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WebhookId {
    #[serde(rename = "type")]
    pub webhook_type: WebhookType,
    pub configuration: String,
    pub name: String,
}

impl From<&Registration> for WebhookId {
    fn from(webhook: &Registration) -> Self {
        Self {
            webhook_type: webhook.webhook_type,
            configuration: webhook.configuration.clone(),
            name: webhook.name.clone(),
        }
    }
}

impl WebhookId {
    /// The kind of the object that registers it.
    pub fn kind(&self) -> Kind {
        match self.webhook_type {
            WebhookType::Mutating => kinds::MUTATING,
            WebhookType::Validating => kinds::VALIDATING,
            WebhookType::Conversion => kinds::CRDS,
        }
    }

    /// The webhook's entry in its configuration or CRD.
    pub fn entry<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        match self.webhook_type {
            WebhookType::Conversion => object.pointer("/spec/conversion/webhook"),
            _ => object["webhooks"]
                .as_array()?
                .iter()
                .find(|entry| entry["name"] == self.name),
        }
    }

    pub fn entry_mut<'a>(&self, object: &'a mut Value) -> Option<&'a mut Value> {
        match self.webhook_type {
            WebhookType::Conversion => object.pointer_mut("/spec/conversion/webhook"),
            _ => object
                .get_mut("webhooks")?
                .as_array_mut()?
                .iter_mut()
                .find(|entry| entry["name"] == self.name),
        }
    }

    /// A kubectl command that sets these fields of the entry.
    pub fn patch_command(&self, mut fields: Value) -> String {
        let (patch_type, patch) = if self.webhook_type == WebhookType::Conversion {
            (
                "merge",
                json!({"spec": {"conversion": {"webhook": fields}}}),
            )
        } else {
            fields["name"] = self.name.as_str().into();
            ("strategic", json!({"webhooks": [fields]}))
        };
        let kind = self.kind().kind.to_lowercase();
        format!(
            "kubectl patch {kind} {} --type {patch_type} -p {}",
            shell_word(&self.configuration),
            shell_word(&patch.to_string())
        )
    }
}
