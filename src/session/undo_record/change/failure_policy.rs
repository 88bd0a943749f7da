//! `failurePolicy` set from Fail to Ignore. Records of version 1 hold this change, so it can be
//! undone, but nothing makes it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ObjectField, Reversible, Reversion};
use crate::cluster::MANAGER;
use crate::util::json::Fields;
use crate::webhooks::WebhookId;

/// A webhook that was set from Fail to Ignore, in the configuration that has this uid.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailurePolicyChange {
    webhook: WebhookId,
    uid: String,
}

impl FailurePolicyChange {
    /// Whether the webhook is at Ignore because of us, and not because its owner wants it so.
    fn is_still_ours(&self, object: &Value) -> bool {
        let key = format!("k:{}", json!({"name": self.webhook.name}));
        let is_claimed_by_others = object.list("/metadata/managedFields").iter().any(|writer| {
            writer["manager"] != MANAGER
                && writer["fieldsV1"]["f:webhooks"][&key]["f:failurePolicy"].is_object()
        });
        let entry = self.webhook.entry(object);
        let is_ignore = entry.is_some_and(|entry| entry["failurePolicy"] == "Ignore");
        is_ignore && *object.at("/metadata/uid") == self.uid && !is_claimed_by_others
    }
}

impl Reversible for FailurePolicyChange {
    fn target(&self) -> ObjectField<'_> {
        ObjectField::of_webhook(&self.webhook)
    }

    fn managed_field(&self) -> &str {
        "failurePolicy"
    }

    fn make(&self, _: &mut Value) -> bool {
        false
    }

    fn reverted_by_others(&self, object: &Value) -> Option<Reversion> {
        (!self.is_still_ours(object)).then_some(Reversion::FailurePolicySet)
    }

    fn undo(&self, object: &mut Value) {
        if self.is_still_ours(object)
            && let Some(entry) = self.webhook.entry_mut(object)
        {
            entry["failurePolicy"] = "Fail".into();
        }
    }

    fn undo_by_hand(&self) -> String {
        self.webhook.patch_command(json!({"failurePolicy": "Fail"}))
    }
}
