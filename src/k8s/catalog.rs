//! The resources and namespaces of a cluster, which rules and selectors are held against.

use serde_json::{Value, json};

use super::{Cluster, Discovery, kinds, labels};
use crate::util::json::Fields;

/// A field is `None` where it could not be read.
#[derive(Default)]
pub struct Catalog {
    pub discovery: Option<Discovery>,
    pub namespaces: Option<Vec<Value>>,
}

impl Catalog {
    pub async fn read(cluster: &Cluster) -> Self {
        let (discovery, namespaces) =
            tokio::join!(cluster.discovery(), cluster.list(kinds::NAMESPACES, "", ""));
        Self {
            discovery: discovery.ok(),
            namespaces: namespaces.ok(),
        }
    }

    /// Every namespace has its name as a label, so that much is known even if it cannot be read.
    pub fn namespace(&self, name: &str) -> Value {
        let found = self
            .namespaces
            .iter()
            .flatten()
            .find(|namespace| namespace.name() == name);
        found.cloned().unwrap_or_else(
            || json!({"metadata": {"name": name, "labels": {labels::NAMESPACE_NAME: name}}}),
        )
    }
}
