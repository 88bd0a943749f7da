//! The resources that the cluster serves, and the apiserver's clock.

use anyhow::Result;
use http::{Request, header};
use jiff::Timestamp;
use serde_json::Value;

use super::{ApiError, Cluster, escaped};
use crate::util::json::Fields;

/// One request for all groups, which an unwell aggregated API only marks as stale.
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

#[derive(Clone, Debug)]
pub struct Resource {
    pub group: String,
    pub version: String,
    pub plural: String,
    pub kind: String,
    pub namespaced: bool,
}

pub struct Discovery {
    pub resources: Vec<Resource>,
    pub is_complete: bool,
}

impl Resource {
    pub fn api_version(&self) -> String {
        format!("{}/{}", self.group, self.version)
            .trim_start_matches('/')
            .into()
    }

    pub fn path(&self, namespace: &str, name: &str) -> String {
        api_path(
            &self.api_version(),
            &self.plural,
            if self.namespaced { namespace } else { "" },
            name,
        )
    }
}

/// An empty namespace or name is left out.
pub(super) fn api_path(api_version: &str, plural: &str, namespace: &str, name: &str) -> String {
    let root = if api_version.contains('/') {
        "apis"
    } else {
        "api"
    };
    let scope = if namespace.is_empty() {
        String::new()
    } else {
        format!("/namespaces/{}", escaped(namespace))
    };
    format!("/{root}/{api_version}{scope}/{plural}/{}", escaped(name))
        .trim_end_matches('/')
        .to_owned()
}

impl Cluster {
    pub async fn discovery(&self) -> Result<Discovery, ApiError> {
        let groups = async |path| {
            super::parsed(
                &self
                    .exchange(
                        Request::get(path).header(header::ACCEPT, AGGREGATED),
                        Vec::new(),
                    )
                    .await?,
            )
        };
        let (core, others): (Value, Value) = tokio::try_join!(groups("/api"), groups("/apis"))?;
        let mut discovery = Discovery {
            resources: Vec::new(),
            is_complete: true,
        };
        for group in core.list("/items").iter().chain(others.list("/items")) {
            for version in group.list("/versions") {
                discovery.is_complete &= version["freshness"] != "Stale";
                discovery
                    .resources
                    .extend(version.list("/resources").iter().map(|resource| Resource {
                        group: group.name().into(),
                        version: version.text("/version").into(),
                        plural: resource.text("/resource").into(),
                        kind: resource.text("/responseKind/kind").into(),
                        namespaced: resource["scope"] == "Namespaced",
                    }));
            }
        }
        Ok(discovery)
    }

    /// From the Date of an answer. This also shows that the apiserver can be reached at all.
    pub async fn clock(&self) -> Result<Timestamp> {
        self.read("/version").await?;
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
