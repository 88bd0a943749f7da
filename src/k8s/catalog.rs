//! The resources and namespaces of a cluster, which rules and selectors are held against.

use k8s_openapi::api::core::v1::Namespace;

use super::{ApiError, Cluster, Discovery, Labels, Object, Resource, if_permitted, labels};

/// A field is `None` where it could not be read.
#[derive(Default)]
pub struct Catalog {
    pub discovery: Option<Discovery>,
    pub namespaces: Option<Vec<Namespace>>,
}

impl Catalog {
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let (discovery, namespaces) = tokio::join!(cluster.discovery(), cluster.list("", ""));
        Ok(Self {
            discovery: if_permitted(discovery.map(Some))?,
            namespaces: if_permitted(namespaces.map(Some))?,
        })
    }

    pub fn resources(&self) -> impl Iterator<Item = &Resource> {
        self.discovery
            .iter()
            .flat_map(|discovery| &discovery.resources)
    }

    /// Every namespace has its name as a label, so that much is known even if it cannot be read.
    pub fn namespace_labels(&self, name: &str) -> Labels {
        let mut all = self.namespaces.iter().flatten();
        match all.find(|namespace| namespace.name() == name) {
            Some(namespace) => namespace.labels().clone(),
            None => Labels::from([(labels::NAMESPACE_NAME.into(), name.into())]),
        }
    }
}
