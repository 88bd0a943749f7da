//! Which fields of a custom resource reach a webhook. The apiserver first prunes all that the CRD's
//! schema lacks, so a webhook that would drop those does no harm.

use std::collections::HashMap;

use serde_json::Value;

use crate::admission::is_built_in;
use crate::cluster::{Cluster, kinds};
use crate::util::json::Fields;
use crate::util::json_pointer::JsonPointer;

/// The CRDs of the kinds that are tested, by name.
#[derive(Default)]
pub struct CustomSchemas(HashMap<String, Value>);

/// The name of the CRD that a review is about, if it is about a custom resource.
fn crd_name(review: &Value) -> Option<String> {
    let (group, plural) = (
        review.text("/request/kind/group"),
        review.text("/request/resource/resource"),
    );
    (!is_built_in(group, review.text("/request/kind/kind"))).then(|| format!("{plural}.{group}"))
}

impl CustomSchemas {
    /// A CRD that cannot be read stays unknown.
    pub async fn read(cluster: &Cluster, reviews: &[Value]) -> Self {
        let mut schemas = Self::default();
        for name in reviews.iter().filter_map(crd_name) {
            if let Ok(Some(crd)) = cluster.get_as::<Value>(kinds::CRDS, "", &name).await {
                schemas.0.insert(name, crd);
            }
        }
        schemas
    }

    /// Whether this field of the review's object is known to reach the webhook.
    pub fn keeps(&self, review: &Value, field: &JsonPointer) -> bool {
        let Some(name) = crd_name(review) else {
            return true;
        };
        let mut versions = self
            .0
            .get(&name)
            .into_iter()
            .flat_map(|crd| crd.list("/spec/versions"));
        let version =
            versions.find(|version| version["name"] == review.text("/request/kind/version"));
        !field.is_within("/metadata")
            && version.is_some_and(|version| {
                is_kept(version.at("/schema/openAPIV3Schema"), &field.keys())
            })
    }
}

fn is_kept(schema: &Value, keys: &[String]) -> bool {
    let Some((key, rest)) = keys.split_first() else {
        return true;
    };
    let inner = [
        &schema["properties"][key],
        &schema["items"],
        &schema["additionalProperties"],
    ];
    match inner.into_iter().find(|inner| inner.is_object()) {
        Some(inner) => is_kept(inner, rest),
        None => schema["x-kubernetes-preserve-unknown-fields"] == true,
    }
}
