//! The resources that the cluster serves, and the apiserver's clock.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use http::{Request, header};
use jiff::Timestamp;
use kube::Resource as _;
use kube::api::{ApiResource, DynamicObject, GetParams, GroupVersionKind};
use kube::core::discovery::v2::APIGroupDiscoveryList;
use serde_json::Value;

use super::read::parsed;
use super::{ApiError, Cluster};

/// The `Accept` header for aggregated discovery, which gives all groups in one answer and only
/// marks a failing aggregated API as stale. 1.29 serves only v2beta1.
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

/// One version of a resource that the cluster serves, as discovery lists it.
#[derive(Clone, Debug, Default)]
pub struct ServedResource {
    pub group: String,
    pub version: String,
    pub plural: String,
    pub kind: String,
    pub namespaced: bool,
    pub short_names: Vec<String>,
    /// Every version to which the apiserver would convert it for a webhook. Empty if not known.
    pub versions: Vec<String>,
}

/// Every resource that the cluster serves.
#[derive(Clone)]
pub struct Discovery {
    pub resources: Vec<ServedResource>,
    /// False if some aggregated API did not answer.
    pub is_complete: bool,
}

impl ServedResource {
    pub fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version)
            .trim_start_matches('/')
            .into()
    }

    /// Whether kubectl would take this name for it, such as `Deployment`, `deploy` or
    /// `deployments.apps`.
    pub fn is_called(&self, name: &str) -> bool {
        let (name, group) = name.split_once('.').unwrap_or((name, &self.group));
        let mut names = [&self.kind, &self.plural]
            .into_iter()
            .chain(&self.short_names);
        group == self.group && names.any(|known| known.eq_ignore_ascii_case(name))
    }

    pub fn path(&self, namespace: &str, name: &str) -> String {
        let kind = GroupVersionKind::gvk(&self.group, &self.version, &self.kind);
        let namespace = if self.namespaced { namespace } else { "" };
        api_path(
            &ApiResource::from_gvk_with_plural(&kind, &self.plural),
            namespace,
            name,
        )
    }
}

/// The path of an object, or of its collection. An empty namespace or name is left out.
pub fn api_path(resource: &ApiResource, namespace: &str, name: &str) -> String {
    let collection =
        DynamicObject::url_path(resource, Some(namespace).filter(|name| !name.is_empty()));
    let request = kube::core::Request::new(&collection).get(name, &GetParams::default());
    request.map_or(collection, |request| request.uri().path().into())
}

/// Tells each resource of one group about the other versions in which it is served.
fn note_versions(group: &mut [ServedResource]) {
    let mut served = HashMap::<String, Vec<String>>::new();
    for resource in &*group {
        let versions = served.entry(resource.plural.clone()).or_default();
        versions.push(resource.version.clone());
    }
    for resource in group {
        resource.versions.clone_from(&served[&resource.plural]);
    }
}

impl Cluster {
    pub async fn discovery(&self) -> Result<Discovery, ApiError> {
        let groups = async |path| {
            let request = Request::get(path).header(header::ACCEPT, AGGREGATED);
            parsed::<APIGroupDiscoveryList>(&self.exchange(request, Vec::new()).await?)
        };
        let (core, others) = tokio::try_join!(groups("/api"), groups("/apis"))?;
        let mut discovery = Discovery {
            resources: Vec::new(),
            is_complete: true,
        };
        for group in core.items.into_iter().chain(others.items) {
            let name = group.metadata.and_then(|metadata| metadata.name);
            let first = discovery.resources.len();
            for version in group.versions {
                discovery.is_complete &= version.freshness.as_deref() != Some("Stale");
                for resource in version.resources {
                    let kind = resource.response_kind.and_then(|kind| kind.kind);
                    discovery.resources.push(ServedResource {
                        group: name.clone().unwrap_or_default(),
                        version: version.version.clone().unwrap_or_default(),
                        plural: resource.resource.unwrap_or_default(),
                        kind: kind.unwrap_or_default(),
                        namespaced: resource.scope.as_deref() == Some("Namespaced"),
                        short_names: resource.short_names,
                        versions: Vec::new(),
                    });
                }
            }
            note_versions(&mut discovery.resources[first..]);
        }
        Ok(discovery)
    }

    /// The OpenAPI v3 document of the resource's group and version. It is null for a CRD that is too
    /// new to have one.
    pub async fn openapi(&self, resource: &ServedResource) -> Result<Arc<Value>, ApiError> {
        let api_version = resource.api_version();
        let mut documents = self.openapi_documents.lock().await;
        if let Some(document) = documents.get(&api_version) {
            return Ok(document.clone());
        }
        let root = if resource.group.is_empty() {
            "api"
        } else {
            "apis"
        };
        let document = match self
            .read(&format!("/openapi/v3/{root}/{api_version}"))
            .await
        {
            Err(error) if error.code == Some(404) => Arc::default(),
            read => Arc::<Value>::new(read?),
        };
        documents.insert(api_version, document.clone());
        Ok(document)
    }

    /// The apiserver's time, from the `Date` of an answer. It fails if the apiserver cannot be
    /// reached or refuses us.
    pub async fn clock(&self) -> Result<Timestamp> {
        let answer = self.fetch(Request::get("/version")).await?;
        if !answer.status().is_success() {
            let code = Some(answer.status().as_u16());
            let message = super::status_message(answer.body());
            return Err(ApiError { code, message }.into());
        }
        let date = answer.headers().get(header::DATE).and_then(|date| {
            jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(date.as_bytes())
                .ok()
        });
        // The header is rounded down. A certificate issued in this second must count as valid.
        Ok(date.map_or_else(Timestamp::now, |date| {
            date + jiff::SignedDuration::from_secs(1)
        }))
    }
}
