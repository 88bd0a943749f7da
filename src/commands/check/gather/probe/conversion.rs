//! Probing a conversion webhook: a list in each version, and real ConversionReviews sent directly.

use serde_json::{Value, json};

use super::direct::DirectClient;
use crate::admission::new_uid;
use crate::cluster::{ApiError, Cluster, ServedResource};
use crate::commands::check::evidence::DirectCalls;
use crate::record::{Cause, PROBE_NAME};
use crate::util::json::Fields;
use crate::util::text::some_of;
use crate::webhooks::{Registration, ResourcesAndNamespaces};

/// The served versions of a CRD, and an object to convert between them.
pub struct ConversionProbe<'a> {
    versions: Vec<&'a ServedResource>,
    review_version: &'a str,
    /// A stored object, once a list has given one.
    stored: Option<Value>,
}

impl<'a> ConversionProbe<'a> {
    pub fn of(
        catalog: &'a ResourcesAndNamespaces,
        webhook: &'a Registration,
    ) -> Result<Self, String> {
        let is_converted = |resource: &&ServedResource| {
            format!("{}.{}", resource.plural, resource.group) == webhook.name
        };
        let versions: Vec<_> = catalog.resources().filter(is_converted).collect();
        if versions.len() < 2 {
            return Err(
                "its resource is served in one version, so there is nothing to convert to".into(),
            );
        }
        Ok(Self {
            versions,
            review_version: webhook.review_version(),
            stored: None,
        })
    }

    pub fn has_stored_object(&self) -> bool {
        self.stored.is_some()
    }

    /// Lists in every version, and gives the first error. Reading an object in a version other than
    /// the stored one converts it.
    pub async fn list(&mut self, cluster: &Cluster) -> Result<(), ApiError> {
        let once = cluster.without_retries();
        let mut result = Ok(());
        for resource in &self.versions {
            let path = format!("{}?limit=1", resource.path("", ""));
            match once.read::<Value>(&path).await {
                Ok(list) if self.stored.is_none() => {
                    self.stored = list.list("/items").first().cloned()
                }
                Err(error) if result.is_ok() => result = Err(error),
                _ => {}
            }
        }
        result
    }

    /// The stored object, or else an empty one.
    fn object(&self) -> Value {
        if let Some(stored) = &self.stored {
            return stored.clone();
        }
        let resource = self.versions[0];
        let mut metadata = json!({"name": PROBE_NAME, "uid": new_uid()});
        if resource.namespaced {
            metadata["namespace"] = "default".into();
        }
        json!({
            "apiVersion": resource.api_version(),
            "kind": resource.kind,
            "metadata": metadata,
            "spec": {},
        })
    }

    /// The ConversionReview that asks for the object in the version `wanted`.
    pub fn review(&self, wanted: &str) -> String {
        let request =
            json!({"uid": new_uid(), "desiredAPIVersion": wanted, "objects": [self.object()]});
        let version = format!("apiextensions.k8s.io/{}", self.review_version);
        json!({"kind": "ConversionReview", "apiVersion": version, "request": request}).to_string()
    }

    /// Makes one call for each other version. The detail of a refusal says which versions convert.
    pub async fn call(&self, client: &DirectClient) -> DirectCalls {
        let object = self.object();
        let from = object.text("/apiVersion");
        let mut calls = Vec::new();
        let mut converted = Vec::new();
        for resource in self
            .versions
            .iter()
            .filter(|resource| resource.api_version() != from)
        {
            let call = client.call(&self.review(&resource.api_version())).await;
            if call.verdict.cause.is_none() {
                converted.push(&resource.version);
            }
            let is_answered = call.is_answered();
            calls.push((&resource.version, call));
            if !is_answered {
                break;
            }
        }
        let contrast = if converted.is_empty() {
            String::new()
        } else {
            format!("converts to {} but ", some_of(&converted, 5))
        };
        for (version, call) in &mut calls {
            if call.verdict.cause == Some(Cause::ConversionFailed)
                && let Some(detail) = &mut call.verdict.detail
            {
                *detail = format!(
                    "TLS and the path are fine, and {from} {contrast}is refused for {version}: \
                     {detail}"
                );
            }
        }
        DirectCalls {
            server: client.server.clone(),
            calls: calls.into_iter().map(|(_, call)| call).collect(),
        }
    }
}
