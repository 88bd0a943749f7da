//! One change to one object, as pure functions: make it, see whether it holds, take it back.

mod client_config;
mod failure_policy;
mod match_condition;
mod service;
mod service_reference;
#[cfg(test)]
mod tests;
mod webhook_copy;

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::kinds::{self, Kind};
use crate::cluster::{ApiError, Cluster};
use crate::webhooks::WebhookId;
pub use client_config::ClientConfigChange;
use failure_policy::FailurePolicyChange;
pub use match_condition::{CONDITION_PREFIX, SkipCondition};
pub use service::{AddedServicePort, SelectorChange};
pub use service_reference::ServiceReferenceChange;
pub use webhook_copy::{CopyDifference, WebhookCopy};

/// A change that a session makes to an object which is not its own.
///
/// The names of the variants and of their fields are stored in undo records.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    ClientConfig(ClientConfigChange),
    Selector(SelectorChange),
    FailurePolicy(FailurePolicyChange),
    ServicePort(AddedServicePort),
    WebhookPort(ServiceReferenceChange),
    WebhookPath(ServiceReferenceChange),
    MatchCondition(SkipCondition),
    Copy(WebhookCopy),
}

/// What each kind of change implements. [`Change`]'s methods of the same names say what they do.
trait Reversible {
    fn target(&self) -> ObjectField<'_>;
    fn managed_field(&self) -> &str;
    fn make(&self, object: &mut Value) -> bool;
    fn reverted_by_others(&self, object: &Value) -> Option<Reversion>;
    fn undo(&self, object: &mut Value);
    fn undo_by_hand(&self) -> String;
}

/// The part of a session in which a change is made and taken back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangePhase {
    /// The change moves no call. It is made first, and stays until the proxies have gone.
    Preparation,
    /// The change moves calls. It is the first to be taken back.
    Switch,
    /// The change only makes the apiserver dial anew after the switch, so nothing is lost if
    /// someone reverts it.
    Redial,
}

/// What another writer did to a change of ours, so that it no longer holds in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reversion {
    WebhookRemoved,
    ClientConfigChanged,
    /// Our CA was removed from `caBundle` before any call had moved.
    CaRemovedBeforeSwitch,
    /// Our CA was removed from `caBundle` while the webhook pointed at the proxy.
    CaRemoved,
    MatchConditionRemoved,
    CopyRemoved,
    FailurePolicySet,
    SelectorChanged,
    ServicePortRemoved,
}

impl fmt::Display for Reversion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::WebhookRemoved => "removed the webhook",
            Self::ClientConfigChanged => "pointed the webhook away from the proxy",
            Self::CaRemovedBeforeSwitch => "took an appended CA out of caBundle",
            Self::CaRemoved => {
                "took our CA out of caBundle, so that the apiserver called the proxy but no longer \
                 trusted it"
            }
            Self::MatchConditionRemoved => "removed our matchCondition",
            Self::CopyRemoved => "removed our copy of the webhook",
            Self::FailurePolicySet => "set failurePolicy itself",
            Self::SelectorChanged => "changed the selector",
            Self::ServicePortRemoved => "removed our port",
        })
    }
}

/// An object in the cluster, and the one field of it that a change writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ObjectField<'a> {
    pub kind: Kind,
    /// Empty for a cluster-scoped object.
    pub namespace: &'a str,
    pub name: &'a str,
    /// A JSON Pointer.
    pub field: &'static str,
}

impl<'a> ObjectField<'a> {
    /// The field that holds this webhook, in its configuration or its CRD.
    pub fn of_webhook(webhook: &'a WebhookId) -> Self {
        let kind = webhook.kind();
        let field = if kind == kinds::CRDS {
            "/spec/conversion"
        } else {
            "/webhooks"
        };
        Self {
            kind,
            namespace: "",
            name: &webhook.configuration,
            field,
        }
    }

    /// Gets the whole object. It is null if it does not exist.
    pub async fn get_object(&self, cluster: &Cluster) -> Result<Value, ApiError> {
        cluster.get_json(self.kind, self.namespace, self.name).await
    }
}

/// Names the object, and not the field.
impl fmt::Display for ObjectField<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace {
            "" => write!(f, "{} {}", self.kind.kind, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kind.kind, self.name),
        }
    }
}

impl Change {
    fn as_reversible(&self) -> &dyn Reversible {
        match self {
            Self::ClientConfig(change) => change,
            Self::Selector(change) => change,
            Self::FailurePolicy(change) => change,
            Self::ServicePort(change) => change,
            Self::WebhookPort(change) | Self::WebhookPath(change) => change,
            Self::MatchCondition(change) => change,
            Self::Copy(change) => change,
        }
    }

    /// The object and the field that it writes.
    pub fn target(&self) -> ObjectField<'_> {
        self.as_reversible().target()
    }

    /// The name of the field by which `managedFields` tells who has written over the change.
    pub fn managed_field(&self) -> &str {
        self.as_reversible().managed_field()
    }

    /// Makes the change in `object`, unless it is there already. Returns false if the object is no
    /// longer as it was when the change was planned.
    pub fn make(&self, object: &mut Value) -> bool {
        self.as_reversible().make(object)
    }

    /// What someone else has done to the change, if it no longer holds in full.
    pub fn reverted_by_others(&self, object: &Value) -> Option<Reversion> {
        self.as_reversible().reverted_by_others(object)
    }

    /// Takes back whatever of ours is still in `object`, and nothing of anyone else's.
    pub fn undo(&self, object: &mut Value) {
        self.as_reversible().undo(object);
    }

    /// The kubectl command that takes the change back.
    pub fn undo_by_hand(&self) -> String {
        self.as_reversible().undo_by_hand()
    }

    pub fn phase(&self) -> ChangePhase {
        match self {
            Self::ServicePort(_) => ChangePhase::Preparation,
            Self::WebhookPath(_) => ChangePhase::Redial,
            _ => ChangePhase::Switch,
        }
    }

    /// Whether the change holds the session's id, so that no other session could have made it.
    pub fn names_its_session(&self) -> bool {
        matches!(
            self,
            Self::Selector(_) | Self::ServicePort(_) | Self::MatchCondition(_) | Self::Copy(_)
        )
    }

    pub fn as_copy(&self) -> Option<&WebhookCopy> {
        match self {
            Self::Copy(change) => Some(change),
            _ => None,
        }
    }

    pub fn as_client_config(&self) -> Option<&ClientConfigChange> {
        match self {
            Self::ClientConfig(change) => Some(change),
            _ => None,
        }
    }
}

/// The changes, grouped by their target, so that each object is written once.
pub fn by_object(changes: &[Change]) -> impl Iterator<Item = (ObjectField<'_>, &[Change])> {
    let groups = changes.chunk_by(|a, b| a.target() == b.target());
    groups.map(|group| (group[0].target(), group))
}

/// The targets of these changes, each once.
pub fn targets(changes: &[Change]) -> Vec<ObjectField<'_>> {
    by_object(changes).map(|(target, _)| target).collect()
}
