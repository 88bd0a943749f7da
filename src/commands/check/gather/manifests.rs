//! The writes that applying the objects of `-f` would make.

use futures_util::stream::{self, StreamExt};
use serde_json::Value;

use super::if_read;
use crate::cluster::{ApiError, Cluster, ServedResource, kinds};
use crate::commands::check::evidence::{Evidence, LiveObject, ManifestWrite};
use crate::manifests::apply::applied;
use crate::manifests::workload_pod::{makes_pods, pod_of};
use crate::output::NotChecked;
use crate::util::json::Fields;
use crate::webhooks::WebhookConfiguration;
use crate::webhooks::dry_run::DryRun;

/// How many live objects are read at a time.
const READS_AT_ONCE: usize = 16;

/// The objects, with `namespace` in those that name none.
pub fn in_namespace(objects: &[Value], namespace: Option<&str>) -> Vec<Value> {
    let mut objects = objects.to_vec();
    if let Some(namespace) = namespace {
        for object in &mut objects {
            if object["metadata"].is_object() && object.namespace().is_empty() {
                object["metadata"]["namespace"] = namespace.into();
            }
        }
    }
    objects
}

/// Adds a write for each object that the cluster would serve, and one more for a workload's pod.
pub async fn read_writes(cluster: &Cluster, objects: &[Value], evidence: &mut Evidence) {
    let mut catalog = evidence.catalog.clone();
    for object in objects {
        if object.kind() == kinds::CRDS.kind {
            catalog.define(object);
        }
    }
    let resolve = |object| DryRun::resolve(&catalog, object, cluster.default_namespace());
    let not_checked = &mut evidence.not_checked;
    let mut resolved = Vec::new();
    for object in objects {
        let title = object.title();
        if WebhookConfiguration::read(object).is_some_and(|found| found.kind != kinds::CRDS) {
            not_checked.push(NotChecked::new(
                format!("the webhooks that {title} in -f would register or change"),
                "objects are held against the cluster's present webhooks",
            ));
        }
        let what = format!("which webhooks {title} meets");
        match resolve(object.clone()) {
            Ok(found) => resolved.push(found),
            Err(why) if catalog.discovery.is_some() => not_checked.push(NotChecked::new(what, why)),
            Err(_) => not_checked.push(NotChecked::new(
                what,
                "the cluster's resources could not be listed",
            )),
        }
    }
    let reads =
        stream::iter(&resolved).map(|(resource, object)| read_live(cluster, resource, object));
    let reads: Vec<_> = reads.buffered(READS_AT_ONCE).collect().await;
    for ((resource, manifest), read) in resolved.into_iter().zip(reads) {
        let live = if_read(
            &format!("whether {} exists", manifest.title()),
            read,
            not_checked,
        );
        let live = live.unwrap_or(LiveObject::Unreadable);
        let object = match &live {
            LiveObject::Present(live) => {
                // Labels, which are what selectors look at, are merged alike without the document.
                let openapi = cluster.openapi(&resource).await.unwrap_or_default();
                applied(live, &manifest, &openapi)
            }
            _ => manifest,
        };
        let write = write_of(resource, object, live);
        let pod = Some(&write.object)
            .filter(|object| makes_pods(object))
            .and_then(pod_of)
            .and_then(|pod| resolve(pod).ok());
        let pod_write = pod.map(|(resource, pod)| ManifestWrite {
            title: format!("CREATE of a Pod of {}", write.object.title()),
            ..write_of(resource, pod, LiveObject::Absent)
        });
        evidence.manifest_writes.push(write);
        evidence.manifest_writes.extend(pod_write);
    }
}

async fn read_live(
    cluster: &Cluster,
    resource: &ServedResource,
    object: &Value,
) -> Result<LiveObject, ApiError> {
    if object.name().is_empty() {
        return Ok(LiveObject::Absent);
    }
    let path = resource.path(object.namespace(), object.name());
    match cluster.read(&path).await {
        Ok(live) => Ok(LiveObject::Present(live)),
        // A resource that is never stored has no GET.
        Err(error) if matches!(error.code, Some(404 | 405)) => Ok(LiveObject::Absent),
        Err(error) if error.code == Some(403) => Ok(LiveObject::Unreadable),
        Err(error) => Err(error),
    }
}

fn write_of(resource: ServedResource, object: Value, live: LiveObject) -> ManifestWrite {
    let operation = match &live {
        LiveObject::Absent => "CREATE",
        LiveObject::Present(_) => "UPDATE",
        LiveObject::Unreadable => "CREATE or UPDATE",
    };
    ManifestWrite {
        title: format!("{operation} of {}", object.title()),
        resource,
        object,
        live,
    }
}
