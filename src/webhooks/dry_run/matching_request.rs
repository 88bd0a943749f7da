//! Building a dry run that a webhook's rules and selectors match, when the user gives no object.

use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::DryRun;
use crate::admission::is_built_in;
use crate::cluster::{Cluster, HasMetadata, Labels, ServedResource, labels};
use crate::pods::spec::security_context;
use crate::record::PROBE_NAME;
use crate::util::json::Fields;
use crate::webhooks::{Registration, ResourcesAndNamespaces};

/// The resources for which a minimal object is valid, the simplest first.
const SIMPLE_RESOURCES: [&str; 10] = [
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
/// How many of a webhook's resources are tried. Each may cost a list request.
const RESOURCES_TRIED: usize = 12;

impl DryRun {
    /// A write that the webhook matches. Its object is made up where the kind is simple, and is
    /// otherwise borrowed from the cluster.
    pub async fn for_webhook(
        cluster: &Cluster,
        catalog: &ResourcesAndNamespaces,
        webhook: &Registration,
    ) -> Result<Self, String> {
        let resources = catalog.resources();
        let mut covered: Vec<_> = resources
            .filter(|resource| webhook.covers(resource))
            .collect();
        covered.sort_by_key(|resource| {
            let rank = SIMPLE_RESOURCES
                .iter()
                .position(|plural| *plural == built_in_plural(resource));
            rank.unwrap_or(SIMPLE_RESOURCES.len())
        });
        let namespace = covered_namespace(webhook, catalog, cluster.default_namespace());
        let mut last_resort = None;
        for resource in covered.into_iter().take(RESOURCES_TRIED) {
            let if_matching = |operation, object| {
                let mut dry_run = Self::new(operation, resource.clone(), object);
                if operation == "UPDATE" {
                    dry_run.live = Some(dry_run.object.clone());
                }
                dry_run
                    .exclusion(catalog, webhook)
                    .is_none()
                    .then_some(dry_run)
            };
            let creation = |body: &Value| {
                if_matching("CREATE", probe_object(webhook, resource, namespace, body)?)
            };
            if let Some(found) = minimal_body(built_in_plural(resource))
                .as_ref()
                .and_then(creation)
            {
                return Ok(found);
            }
            let path = format!("{}?limit=50", resource.path("", ""));
            let listed: Value = cluster.read(&path).await.unwrap_or_default();
            for mut object in listed.list("/items").iter().cloned() {
                object["apiVersion"] = resource.api_version().into();
                object["kind"] = resource.kind.as_str().into();
                let found = if_matching("UPDATE", object.clone())
                    .or_else(|| creation(&object))
                    .or_else(|| if_matching("DELETE", object));
                if let Some(found) = found {
                    return Ok(found);
                }
            }
            last_resort = last_resort.or_else(|| creation(&Value::Null));
        }
        last_resort.ok_or_else(|| {
            "no request that it matches could be built from its rules and selectors; \
             give one with -f FILE"
                .into()
        })
    }

    /// Whether it has nothing but the metadata that was made up here, and so nothing to give away.
    pub fn is_empty_probe(&self) -> bool {
        let mut members = self.object.as_object().into_iter().flatten();
        self.object.name() == PROBE_NAME
            && self.object.at("/metadata/annotations").is_null()
            && members.all(|(key, _)| matches!(key.as_str(), "apiVersion" | "kind" | "metadata"))
    }

    /// Whether it is such an object of a kind that needs more, so that no real one is like it.
    pub fn is_incomplete_probe(&self) -> bool {
        self.is_empty_probe() && !SIMPLE_RESOURCES.contains(&built_in_plural(&self.resource))
    }
}

/// An object with the content of `body`, under our name and with labels that the webhook selects.
/// `None` if it needs a namespace, and the webhook covers none.
fn probe_object(
    webhook: &Registration,
    resource: &ServedResource,
    namespace: Option<&str>,
    body: &Value,
) -> Option<Value> {
    let selector = match built_in_plural(resource) {
        "namespaces" => &webhook.namespace_selector,
        _ => &webhook.object_selector,
    };
    let mut object = json!({
        "apiVersion": resource.api_version(),
        "kind": resource.kind,
        "metadata": {"name": PROBE_NAME, "labels": labels::satisfying(selector)},
    });
    if resource.namespaced {
        object["metadata"]["namespace"] = namespace?.into();
    }
    for (key, value) in body.as_object().into_iter().flatten() {
        if !matches!(key.as_str(), "metadata" | "status" | "kind" | "apiVersion") {
            object[key] = value.clone();
        }
    }
    Some(object)
}

/// A namespace that the webhook covers: the user's own if it can be, and a system one last.
fn covered_namespace<'a>(
    webhook: &Registration,
    catalog: &'a ResourcesAndNamespaces,
    own: &'a str,
) -> Option<&'a str> {
    let covers = |labels: &Labels| webhook.namespace_selector.matches(labels);
    let Some(namespaces) = &catalog.namespaces else {
        return covers(&catalog.namespace_labels(own)).then_some(own);
    };
    namespaces
        .iter()
        .filter(|namespace| !namespace.is_terminating() && covers(namespace.labels()))
        .map(HasMetadata::name)
        .min_by_key(|name| (*name != own, name.starts_with("kube-")))
}

/// The plural of a built-in resource. A custom one has none here, since it may share it, as Knative's `services` do.
fn built_in_plural(resource: &ServedResource) -> &str {
    if is_built_in(&resource.group, &resource.kind) {
        &resource.plural
    } else {
        ""
    }
}

/// The least that an object of a simple resource needs beside its metadata.
fn minimal_body(plural: &str) -> Option<Value> {
    let pod = |restart_policy| {
        let container = json!({
            "name": "probe",
            "image": "probe.invalid/none:1",
            "securityContext": security_context(None),
        });
        json!({"restartPolicy": restart_policy, "containers": [container]})
    };
    let labels = json!({"app": PROBE_NAME});
    let spec = match plural {
        "pods" => pod("Never"),
        "deployments" => json!({
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod("Always")},
        }),
        "jobs" => json!({"template": {"spec": pod("Never")}}),
        "services" => json!({"ports": [{"port": 80}]}),
        "ingresses" => json!({
            "defaultBackend": {"service": {"name": PROBE_NAME, "port": {"number": 80}}},
        }),
        "persistentvolumeclaims" => json!({
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Mi"}},
        }),
        _ if SIMPLE_RESOURCES.contains(&plural) => return Some(Value::Null),
        _ => return None,
    };
    Some(json!({"spec": spec}))
}
