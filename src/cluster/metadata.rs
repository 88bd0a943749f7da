//! The parts of an object's metadata that are always read, without their `Option`s.

use std::collections::BTreeMap;

use k8s_openapi::Metadata;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta};

use super::MANAGER;

/// The labels of an object.
pub type Labels = BTreeMap<String, String>;

/// An empty set of labels that can be borrowed for any lifetime.
pub static NO_LABELS: Labels = Labels::new();

/// A Kubernetes object. A name, namespace or UID that is not set reads as empty.
pub trait HasMetadata {
    fn meta(&self) -> &ObjectMeta;

    fn kind_name(&self) -> &str;

    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.meta().uid.as_deref().unwrap_or_default()
    }

    fn labels(&self) -> &Labels {
        self.meta().labels.as_ref().unwrap_or(&NO_LABELS)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.meta().annotations.as_ref()?.get(key)?)
    }

    fn is_terminating(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    /// The kind and name for a message, such as `Deployment shop/web`.
    fn title(&self) -> String {
        match self.namespace() {
            "" => format!("{} {}", self.kind_name(), self.name()),
            namespace => format!("{} {namespace}/{}", self.kind_name(), self.name()),
        }
    }
}

impl<K: Metadata<Ty = ObjectMeta>> HasMetadata for K {
    fn meta(&self) -> &ObjectMeta {
        self.metadata()
    }

    fn kind_name(&self) -> &str {
        K::KIND
    }
}

/// The field managers other than ours, each with its entry. Those that wrote only a subresource,
/// such as the status, are left out.
pub fn other_writers(metadata: &ObjectMeta) -> impl Iterator<Item = (&str, &ManagedFieldsEntry)> {
    let entries = metadata.managed_fields.iter().flatten();
    entries
        .filter(|entry| entry.subresource.is_none())
        .map(|entry| (entry.manager.as_deref().unwrap_or_default(), entry))
        .filter(|(manager, _)| *manager != MANAGER)
}
