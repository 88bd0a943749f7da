//! Reading objects: into their types, or as JSON where they are to be edited.

use anyhow::{Context, Result};
use http::Method;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;

use kube::api::ListParams;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::kinds::Kind;
use super::{ApiError, Cluster, ObjectName};

/// One page of a list.
#[derive(Deserialize)]
pub struct ListPage<T> {
    #[serde(default)]
    metadata: ListMeta,
    /// Some versions leave it out of an empty list of admission policies.
    #[serde(default = "Vec::new")]
    pub items: Vec<T>,
}

impl Cluster {
    /// Gets any path, and parses the JSON of the answer.
    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        parsed(&self.send(Method::GET, path, None).await?)
    }

    /// The object, or `None` if it does not exist.
    pub async fn get<K>(&self, namespace: &str, name: &str) -> Result<Option<K>, ApiError>
    where
        K: k8s_openapi::Resource + DeserializeOwned,
    {
        self.get_as(Kind::of::<K>(), namespace, name).await
    }

    /// As `get`, for a kind that has no type of its own, or of which only a part is read.
    pub async fn get_as<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
    ) -> Result<Option<T>, ApiError> {
        match self.read(&kind.path(namespace, name)).await {
            Ok(object) => Ok(Some(object)),
            Err(error) if error.code == Some(404) => Ok(None),
            Err(error) => Err(kind.describe_error("get", namespace, error)),
        }
    }

    /// The object as JSON, or null if it does not exist.
    pub async fn get_json(
        &self,
        kind: Kind,
        namespace: &str,
        name: &str,
    ) -> Result<Value, ApiError> {
        Ok(self
            .get_as(kind, namespace, name)
            .await?
            .unwrap_or_default())
    }

    /// Lists objects by label. An empty namespace is all of them, and an empty selector matches
    /// everything.
    pub async fn list<K>(&self, namespace: &str, selector: &str) -> Result<Vec<K>, ApiError>
    where
        K: k8s_openapi::Resource + DeserializeOwned,
    {
        self.list_keeping(Kind::of::<K>(), namespace, selector, Some)
            .await
    }

    /// As `list`, as JSON with `apiVersion` and `kind`.
    pub async fn list_json(
        &self,
        kind: Kind,
        namespace: &str,
        selector: &str,
    ) -> Result<Vec<Value>, ApiError> {
        self.list_keeping(kind, namespace, selector, |item| {
            Some(kind.with_type_meta(item))
        })
        .await
    }

    /// Lists objects, and returns what `keep` makes of each. Only one page is in memory at a time.
    pub async fn list_keeping<T: DeserializeOwned, Kept>(
        &self,
        kind: Kind,
        namespace: &str,
        selector: &str,
        keep: impl Fn(T) -> Option<Kept>,
    ) -> Result<Vec<Kept>, ApiError> {
        let mut kept = Vec::new();
        let mut params = ListParams::default()
            .labels(selector)
            .limit(kind.page_size());
        loop {
            let page = self.list_page(kind, namespace, &params).await?;
            kept.extend(page.items.into_iter().filter_map(&keep));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(kept);
            }
        }
    }

    pub async fn list_page<T: DeserializeOwned>(
        &self,
        kind: Kind,
        namespace: &str,
        params: &ListParams,
    ) -> Result<ListPage<T>, ApiError> {
        let request = kube::core::Request::new(kind.path(namespace, "")).list(params);
        let request = request.map_err(|error| ApiError::unanswered(error.to_string()))?;
        let page = self.read(&request.uri().to_string()).await;
        page.map_err(|error| kind.describe_error("list", namespace, error))
    }

    /// The Service, which must exist.
    pub async fn service(&self, name: &ObjectName) -> Result<Service> {
        self.get(&name.namespace, &name.name)
            .await?
            .with_context(|| {
                format!(
                    "the Service {name} does not exist; check the name, or install what it \
                 belongs to"
                )
            })
    }
}

/// Parses the JSON of an answer.
pub fn parsed<T: DeserializeOwned>(text: &str) -> Result<T, ApiError> {
    serde_json::from_str(text).map_err(|error| {
        ApiError::unanswered(format!("cannot read the apiserver's answer: {error}"))
    })
}
