//! The parts of an object's metadata that are always read, without their `Option`s.

use std::collections::BTreeMap;

use k8s_openapi::Metadata;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta};

use super::MANAGER;

pub type Labels = BTreeMap<String, String>;

pub static NO_LABELS: Labels = Labels::new();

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

    /// `Deployment shop/web`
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

/// Everyone but us who has written the object itself, and not only its status, with their names.
pub fn other_writers(metadata: &ObjectMeta) -> impl Iterator<Item = (&str, &ManagedFieldsEntry)> {
    let entries = metadata.managed_fields.iter().flatten();
    entries
        .filter(|entry| entry.subresource.is_none())
        .map(|entry| (entry.manager.as_deref().unwrap_or_default(), entry))
        .filter(|(manager, _)| *manager != MANAGER)
}
