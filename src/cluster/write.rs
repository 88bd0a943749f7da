//! Changing objects.

use http::Method;
use serde_json::{Value, json};

use super::kinds::Kind;
use super::read::parsed;
use super::{ApiError, Cluster};
use crate::util::json::Fields;

/// Our field manager, as `managedFields` shows it.
pub const MANAGER: &str = "webhook-tap";
pub(super) const JSON: &str = "application/json";

impl Cluster {
    /// Creates an object. `query` holds further parameters, each after an ampersand.
    pub async fn create_with<T: serde::de::DeserializeOwned>(
        &self,
        kind: Kind,
        object: &Value,
        query: &str,
    ) -> Result<T, ApiError> {
        let path = format!(
            "{}?fieldManager={MANAGER}{query}",
            kind.path(object.namespace(), "")
        );
        parsed(&self.send(Method::POST, &path, Some((JSON, object))).await?)
    }

    pub async fn create(&self, kind: Kind, object: &Value) -> Result<Value, ApiError> {
        self.create_with(kind, object, "").await
    }

    /// Patches an object: by JSON Patch if `patch` is a list, and otherwise by merge patch.
    pub async fn patch(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
        patch: &Value,
    ) -> Result<Value, ApiError> {
        let content_type = if patch.is_array() {
            "application/json-patch+json"
        } else {
            "application/merge-patch+json"
        };
        let path = format!("{}?fieldManager={MANAGER}", kind.path(namespace, name));
        parsed(
            &self
                .send(Method::PATCH, &path, Some((content_type, patch)))
                .await?,
        )
    }

    /// Writes one field of an edited object, unless the object has changed since it was read.
    pub async fn write_field(
        &self,
        kind: Kind,
        edited: &Value,
        pointer: &str,
    ) -> Result<Value, ApiError> {
        const VERSION: &str = "/metadata/resourceVersion";
        let patch = json!([
            {"op": "replace", "path": VERSION, "value": edited.at(VERSION)},
            {"op": "add", "path": pointer, "value": edited.at(pointer)},
        ]);
        self.patch(kind, edited.namespace(), edited.name(), &patch)
            .await
    }

    /// Deletes an object. One that is gone already is no error.
    pub async fn delete(&self, path: &str) -> Result<(), ApiError> {
        match self.send(Method::DELETE, path, None).await {
            Err(error) if error.code != Some(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// Deletes the object with this UID, and not a later one of the same name.
    pub async fn delete_exactly(&self, path: &str, uid: &str) -> Result<(), ApiError> {
        let options = json!({"preconditions": {"uid": uid}});
        match self
            .send(Method::DELETE, path, Some((JSON, &options)))
            .await
        {
            Err(error) if !matches!(error.code, Some(404 | 409)) => Err(error),
            _ => Ok(()),
        }
    }

    /// As `create`, with the stored object as its type.
    pub async fn create_as<K>(&self, object: &Value) -> Result<K, ApiError>
    where
        K: k8s_openapi::Resource + serde::de::DeserializeOwned,
    {
        self.create_with(Kind::of::<K>(), object, "").await
    }
}
