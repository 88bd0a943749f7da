//! A dry run that a webhook will be asked about.

use http::Method;
use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::{Catalog, Registration, Write};
use crate::admission::wrap;
use crate::cluster::{ApiError, Cluster, Labels, Object, Resource, if_permitted, labels};
use crate::manifests::apply::applied;
use crate::record::Gate;
use crate::util::json::Fields;

const NAME: &str = crate::record::PROBE_NAME;
/// Kinds for which a minimal object is valid, the simplest first.
const BUILT: [&str; 10] = [
    "configmaps",
    "pods",
    "secrets",
    "serviceaccounts",
    "deployments",
    "services",
    "namespaces",
    "ingresses",
    "jobs",
    "persistentvolumeclaims",
];
const RESOURCES_TRIED: usize = 12;

pub struct DryRun {
    pub operation: &'static str,
    pub resource: Resource,
    pub object: Value,
    /// What a given object would update.
    pub live: Option<Value>,
}

impl DryRun {
    /// The resource that a manifest is of, and the manifest in the namespace that it would go to.
    pub fn place(
        catalog: &Catalog,
        mut object: Value,
        namespace: &str,
    ) -> Result<(Resource, Value), String> {
        let api_version = object.text("/apiVersion");
        let mut resources = catalog.resources();
        let resource = resources.find(|resource| {
            resource.api_version() == api_version && resource.kind == object.kind()
        });
        let resource = resource.ok_or_else(|| {
            format!(
                "the cluster does not serve {} in {api_version:?}",
                object.title()
            )
        })?;
        if !object["metadata"].is_object() {
            return Err(format!("the {} has no metadata", object.kind()));
        }
        if !resource.namespaced {
            (object["metadata"].as_object_mut())
                .and_then(|metadata| metadata.shift_remove("namespace"));
        } else if object.namespace().is_empty() {
            object["metadata"]["namespace"] = namespace.into();
        }
        Ok((resource.clone(), object))
    }

    /// As `kubectl apply` would: an update if the object exists, and otherwise a creation.
    pub async fn given(
        cluster: &Cluster,
        catalog: &Catalog,
        object: Value,
    ) -> Result<Self, String> {
        let (resource, object) = Self::place(catalog, object, cluster.client.default_namespace())?;
        let existing = if object.name().is_empty() {
            None
        } else {
            let path = resource.path(object.namespace(), object.name());
            if_permitted(cluster.read::<Option<Value>>(&path).await)
                .map_err(|error| error.message)?
        };
        Ok(Self {
            operation: if existing.is_some() {
                "UPDATE"
            } else {
                "CREATE"
            },
            resource,
            object,
            live: existing,
        })
    }

    /// Made up where the kind is simple, and otherwise borrowed from an object in the cluster.
    pub async fn for_webhook(
        cluster: &Cluster,
        catalog: &Catalog,
        webhook: &Registration,
    ) -> Result<Self, String> {
        let resources = catalog.resources();
        let mut covered: Vec<&Resource> = resources
            .filter(|resource| webhook.covers(resource))
            .collect();
        covered.sort_by_key(|resource| {
            BUILT
                .iter()
                .position(|built| *built == resource.plural)
                .unwrap_or(BUILT.len())
        });
        let home = home_for(webhook, catalog, cluster.client.default_namespace());
        let mut last_resort = None;
        for resource in covered.into_iter().take(RESOURCES_TRIED) {
            let request = |operation, object| {
                Some(Self {
                    operation,
                    resource: resource.clone(),
                    object,
                    live: None,
                })
                .filter(|request| request.exclusion(catalog, webhook).is_none())
            };
            let fresh = |body: Value| {
                let selector = match resource.plural.as_str() {
                    "namespaces" => &webhook.namespace_selector,
                    _ => &webhook.object_selector,
                };
                let metadata = json!({"name": NAME, "labels": labels::witness(selector)});
                let mut object = json!({
                    "apiVersion": resource.api_version(),
                    "kind": resource.kind,
                    "metadata": metadata,
                });
                if resource.namespaced {
                    object["metadata"]["namespace"] = home?.into();
                }
                let rest = body.as_object().into_iter().flatten().filter(|(key, _)| {
                    !matches!(key.as_str(), "metadata" | "status" | "kind" | "apiVersion")
                });
                rest.for_each(|(key, value)| object[key] = value.clone());
                request("CREATE", object)
            };
            if let Some(found) = minimal(&resource.plural).and_then(fresh) {
                return Ok(found);
            }
            let listed: Value = cluster
                .read(&format!("{}?limit=50", resource.path("", "")))
                .await
                .unwrap_or_default();
            for mut object in listed.list("/items").iter().cloned() {
                (object["apiVersion"], object["kind"]) =
                    (resource.api_version().into(), resource.kind.as_str().into());
                if let Some(found) = request("UPDATE", object.clone())
                    .or_else(|| fresh(object.clone()))
                    .or_else(|| request("DELETE", object))
                {
                    return Ok(found);
                }
            }
            last_resort = last_resort.or_else(|| fresh(Value::Null));
        }
        last_resort.ok_or_else(|| {
            "no request that it matches could be built from its rules and selectors; give one with -f FILE".into()
        })
    }

    pub fn exclusion(&self, catalog: &Catalog, webhook: &Registration) -> Option<String> {
        let merged = self.live.as_ref().map(|live| applied(live, &self.object));
        let write = Write {
            operation: self.operation,
            resource: &self.resource,
            object: merged.as_ref().unwrap_or(&self.object),
            old_object: self.live.as_ref(),
        };
        write.exclusion(catalog, webhook)
    }

    /// The review that the apiserver makes of it.
    pub fn review(&self, version: &str) -> String {
        wrap(&self.object, self.operation, &self.resource.plural, version).to_string()
    }

    /// Whether it has nothing but the metadata that was made up here, and so nothing to give away.
    pub fn is_empty_probe(&self) -> bool {
        let mut keys = self
            .object
            .as_object()
            .into_iter()
            .flat_map(|object| object.keys());
        self.object.name() == NAME
            && self.object.at("/metadata/annotations").is_null()
            && keys.all(|key| matches!(key.as_str(), "apiVersion" | "kind" | "metadata"))
    }

    pub fn title(&self) -> String {
        format!("{} of {}", self.operation, self.object.title())
    }

    /// Nothing is stored. It is sent once, since its callers time and count it.
    pub async fn send(&self, cluster: &Cluster) -> Result<(), ApiError> {
        let cluster = cluster.without_retries();
        let path = |name| {
            format!(
                "{}?dryRun=All",
                self.resource.path(self.object.namespace(), name)
            )
        };
        let object = without_bookkeeping(self.object.clone());
        let sent = match self.operation {
            "CREATE" => {
                cluster
                    .send(Method::POST, &path(""), Some(("application/json", &object)))
                    .await
            }
            "UPDATE" => {
                cluster
                    .send(
                        Method::PATCH,
                        &path(object.name()),
                        Some(("application/merge-patch+json", &object)),
                    )
                    .await
            }
            _ => {
                cluster
                    .send(Method::DELETE, &path(object.name()), None)
                    .await
            }
        };
        sent.map(drop)
    }
}

impl ApiError {
    /// The refusal of a dry run, in which the apiserver and any webhook may quote the object.
    pub fn shown(&self, gate: Gate<'_>) -> String {
        let message = gate.prose(&self.message);
        match (gate, self.code) {
            (Gate::Closed(_), Some(code)) => format!("HTTP {code} {message}"),
            _ => message,
        }
    }
}

/// `managedFields` is the apiserver's own bookkeeping, and no version is asked for.
pub fn without_bookkeeping(mut object: Value) -> Value {
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|key, _| key != "managedFields" && key != "resourceVersion");
    }
    object
}

/// A namespace that the webhook covers: the user's own if it can be, and a system one last.
fn home_for<'a>(webhook: &Registration, catalog: &'a Catalog, own: &'a str) -> Option<&'a str> {
    let covers = |labels: &Labels| webhook.namespace_selector.matches(labels);
    let Some(namespaces) = &catalog.namespaces else {
        return covers(&catalog.namespace_labels(own)).then_some(own);
    };
    let usable = namespaces
        .iter()
        .filter(|namespace| !namespace.is_terminating() && covers(namespace.labels()));
    usable
        .map(Object::name)
        .min_by_key(|name| (*name != own, name.starts_with("kube-")))
}

fn minimal(plural: &str) -> Option<Value> {
    let pod = |restart| {
        json!({
            "restartPolicy": restart,
            "containers": [{"name": "probe", "image": "probe.invalid/none:1", "securityContext": crate::pods::spec::security_context(None)}],
        })
    };
    let labels = json!({"app": NAME});
    Some(match plural {
        "pods" => json!({"spec": pod("Never")}),
        "deployments" => {
            json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod("Always")}}})
        }
        "jobs" => json!({"spec": {"template": {"spec": pod("Never")}}}),
        "services" => json!({"spec": {"ports": [{"port": 80}]}}),
        "ingresses" => {
            json!({"spec": {"defaultBackend": {"service": {"name": NAME, "port": {"number": 80}}}}})
        }
        "persistentvolumeclaims" => {
            json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}})
        }
        _ if BUILT.contains(&plural) => Value::Null,
        _ => return None,
    })
}
