//! The resources that the cluster serves, and the apiserver's clock.

use std::collections::HashMap;

use anyhow::Result;
use http::{Request, header};
use jiff::Timestamp;
use kube::Resource as _;
use kube::api::{ApiResource, DynamicObject, GetParams, GroupVersionKind};
use kube::core::discovery::v2::APIGroupDiscoveryList;

use super::read::parsed;
use super::{ApiError, Cluster};

/// One request for all groups, which an unwell aggregated API only marks as stale.
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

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

#[derive(Clone)]
pub struct Discovery {
    pub resources: Vec<ServedResource>,
    pub is_complete: bool,
}

impl ServedResource {
    pub fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version)
            .trim_start_matches('/')
            .into()
    }

    /// By any name that kubectl takes: `Deployment`, `deploy` or `deployments.apps`.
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

/// An empty namespace or name is left out.
pub fn api_path(resource: &ApiResource, namespace: &str, name: &str) -> String {
    let collection =
        DynamicObject::url_path(resource, Some(namespace).filter(|name| !name.is_empty()));
    let request = kube::core::Request::new(&collection).get(name, &GetParams::default());
    request.map_or(collection, |request| request.uri().path().into())
}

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
                discovery
                    .resources
                    .extend(version.resources.into_iter().map(|resource| {
                        ServedResource {
                            group: name.clone().unwrap_or_default(),
                            version: version.version.clone().unwrap_or_default(),
                            plural: resource.resource.unwrap_or_default(),
                            kind: resource
                                .response_kind
                                .and_then(|kind| kind.kind)
                                .unwrap_or_default(),
                            namespaced: resource.scope.as_deref() == Some("Namespaced"),
                            short_names: resource.short_names,
                            versions: Vec::new(),
                        }
                    }));
            }
            note_versions(&mut discovery.resources[first..]);
        }
        Ok(discovery)
    }

    /// From the Date of an answer. This also shows that the apiserver can be reached at all.
    pub async fn clock(&self) -> Result<Timestamp> {
        self.send(http::Method::GET, "/version", None).await?;
        let answer = self
            .client
            .send(Request::get("/version").body(kube::client::Body::empty())?)
            .await?;
        let date = answer.headers().get(header::DATE).and_then(|date| {
            jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(date.as_bytes())
                .ok()
        });
        // The header drops the fraction, which must not make a certificate of this second early.
        Ok(date.map_or_else(Timestamp::now, |date| {
            date + jiff::SignedDuration::from_secs(1)
        }))
    }
}
