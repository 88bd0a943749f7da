//! Probing a conversion webhook: a list in each version, and real ConversionReviews sent directly.

use serde_json::{Value, json};

use super::direct::{Caller, Replica};
use crate::admission::new_uid;
use crate::cluster::{ApiError, Cluster, Resource};
use crate::commands::check::survey::Survey;
use crate::record::{Cause, PROBE_NAME};
use crate::util::json::Fields;
use crate::util::text::some_of;
use crate::webhooks::Registration;

pub struct Conversion<'a> {
    versions: Vec<&'a Resource>,
    review_version: &'a str,
    /// A stored object, once a list has given one.
    stored: Option<Value>,
}

impl<'a> Conversion<'a> {
    pub fn of(survey: &'a Survey, webhook: &'a Registration) -> Result<Self, String> {
        let is_converted = |resource: &&Resource| {
            format!("{}.{}", resource.plural, resource.group) == webhook.name
        };
        let versions: Vec<_> = survey.catalog.resources().filter(is_converted).collect();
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

    /// Reading an object in a version other than the stored one converts it.
    pub async fn list(&mut self, cluster: &Cluster) -> Result<(), ApiError> {
        let (cluster, mut result) = (cluster.without_retries(), Ok(()));
        for resource in &self.versions {
            match cluster
                .read::<Value>(&format!("{}?limit=1", resource.path("", "")))
                .await
            {
                Ok(list) => {
                    self.stored = self.stored.take().or(list.list("/items").first().cloned())
                }
                Err(error) => result = result.and(Err(error)),
            }
        }
        result
    }

    fn object(&self) -> Value {
        self.stored.clone().unwrap_or_else(|| {
            let resource = self.versions[0];
            let mut metadata = json!({"name": PROBE_NAME, "uid": new_uid()});
            if resource.namespaced {
                metadata["namespace"] = "default".into();
            }
            json!({"apiVersion": resource.api_version(), "kind": resource.kind, "metadata": metadata, "spec": {}})
        })
    }

    pub fn review(&self, wanted: &str) -> String {
        let request =
            json!({"uid": new_uid(), "desiredAPIVersion": wanted, "objects": [self.object()]});
        let version = format!("apiextensions.k8s.io/{}", self.review_version);
        json!({"kind": "ConversionReview", "apiVersion": version, "request": request}).to_string()
    }

    /// One call for each other version. A refusal says which versions do convert.
    pub async fn call(&self, caller: &Caller) -> Replica {
        let object = self.object();
        let others = self
            .versions
            .iter()
            .filter(|resource| resource.api_version() != object.text("/apiVersion"));
        let mut calls = Vec::new();
        for resource in others {
            let call = caller.call(&self.review(&resource.api_version())).await;
            let is_answered = call.verdict.response.http_status.is_some();
            calls.push((&resource.version, call));
            if !is_answered {
                break;
            }
        }
        let sound = calls
            .iter()
            .filter(|(_, call)| call.verdict.cause.is_none());
        let sound = match sound.map(|(version, _)| *version).collect::<Vec<_>>() {
            versions if versions.is_empty() => String::new(),
            versions => format!("converts to {} but ", some_of(&versions, 5)),
        };
        for (version, call) in &mut calls {
            if let (Some(Cause::ConversionFailed), Some(detail)) =
                (call.verdict.cause, &mut call.verdict.detail)
            {
                *detail = format!(
                    "TLS and the path are fine, and {} {sound}is refused for {version}: {detail}",
                    object.text("/apiVersion")
                );
            }
        }
        Replica {
            place: caller.place.clone(),
            calls: calls.into_iter().map(|(_, call)| call).collect(),
        }
    }
}
