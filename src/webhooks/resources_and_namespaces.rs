//! The resources and namespaces of a cluster, against which a webhook's rules and selectors match.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Namespace;
use serde_json::Value;

use super::Registration;
use crate::cluster::{
    ApiError, Cluster, Discovery, HasMetadata, Labels, ServedResource, if_permitted, kinds, labels,
};
use crate::util::json::Fields;

/// The resources that a cluster serves, and its namespaces. A field is `None` if the user may not
/// read it.
#[derive(Clone, Default)]
pub struct ResourcesAndNamespaces {
    pub discovery: Option<Discovery>,
    pub namespaces: Option<Vec<Namespace>>,
}

impl ResourcesAndNamespaces {
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let (discovery, namespaces) = tokio::join!(cluster.discovery(), cluster.list("", ""));
        Ok(Self {
            discovery: if_permitted(discovery.map(Some))?,
            namespaces: if_permitted(namespaces.map(Some))?,
        })
    }

    pub fn resources(&self) -> impl Iterator<Item = &ServedResource> {
        self.discovery
            .iter()
            .flat_map(|discovery| &discovery.resources)
    }

    /// Adds the versions of custom resources that are not served. A rule for one still matches, but
    /// discovery does not list it. So the CRD is read wherever a rule names none of the served
    /// versions.
    pub async fn read_unserved_versions(&mut self, cluster: &Cluster, webhooks: &[Registration]) {
        let crd_name =
            |resource: &ServedResource| format!("{}.{}", resource.plural, resource.group);
        let is_in_doubt = |resource: &&ServedResource| {
            let misses = |webhook: &Registration| {
                webhook.covers(resource) && !webhook.covers_a_version_of(resource)
            };
            resource.group.contains('.') && webhooks.iter().any(misses)
        };
        let names: BTreeSet<String> = self.resources().filter(is_in_doubt).map(crd_name).collect();
        for name in names {
            let versions = match cluster.get_as::<Value>(kinds::CRDS, "", &name).await {
                Ok(None) => continue,
                Ok(Some(crd)) => versions_of(&crd),
                Err(_) => Vec::new(),
            };
            let all = self
                .discovery
                .iter_mut()
                .flat_map(|discovery| &mut discovery.resources);
            for resource in all.filter(|resource| crd_name(resource) == name) {
                resource.versions.clone_from(&versions);
            }
        }
    }

    /// Adds the resources that there will be once this CRD is applied.
    pub fn define(&mut self, crd: &Value) {
        let Some(Discovery { resources, .. }) = &mut self.discovery else {
            return;
        };
        let (group, plural) = (crd.text("/spec/group"), crd.text("/spec/names/plural"));
        resources.retain(|resource| resource.group != group || resource.plural != plural);
        let served = crd
            .list("/spec/versions")
            .iter()
            .filter(|version| version["served"] == true);
        resources.extend(served.map(|version| ServedResource {
            group: group.into(),
            version: version.text("/name").into(),
            plural: plural.into(),
            kind: crd.text("/spec/names/kind").into(),
            namespaced: crd.text("/spec/scope") == "Namespaced",
            short_names: Vec::new(),
            versions: versions_of(crd),
        }));
    }

    /// The labels of a namespace. If it cannot be read, there is only the label with its name,
    /// which every namespace has.
    pub fn namespace_labels(&self, name: &str) -> Labels {
        let mut all = self.namespaces.iter().flatten();
        match all.find(|namespace| namespace.name() == name) {
            Some(namespace) => namespace.labels().clone(),
            None => Labels::from([(labels::NAMESPACE_NAME.into(), name.into())]),
        }
    }
}

fn versions_of(crd: &Value) -> Vec<String> {
    let versions = crd.list("/spec/versions").iter();
    versions
        .map(|version| version.text("/name").into())
        .collect()
}
