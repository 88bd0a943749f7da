//! Which webhooks the objects of `-f` meet, if they are applied in the file's order.

use std::collections::HashMap;

use futures_util::stream::{self, StreamExt};
use serde_json::Value;

use super::report::{Match, Report};
use super::survey::Survey;
use crate::cluster::{ApiError, Cluster, Labels, Object, Resource, Version, kinds, labels};
use crate::manifests::apply::applied;
use crate::manifests::workload_pod::pod_of;
use crate::record::WebhookType;
use crate::util::json::Fields;
use crate::webhooks::dry_run::DryRun;
use crate::webhooks::{Catalog, Configuration, Registration, Write};

const READS_AT_ONCE: usize = 16;
/// From Kubernetes 1.37, a feature gate that is on by default keeps their reviews from webhooks.
const REVIEW_GROUPS: [&str; 2] = ["authentication.k8s.io", "authorization.k8s.io"];

/// The object that a manifest would update.
enum Live {
    Absent,
    Present(Value),
    Unreadable,
}

/// The namespace that an object goes to.
enum Home {
    Known(Labels),
    /// With its name, which is a label of every namespace.
    Unreadable(Labels),
    Absent(Labels),
}

struct Request {
    title: String,
    resource: Resource,
    object: Value,
    live: Live,
}

enum Verdict {
    Called,
    Skipped(String),
    Undecided(String),
}

pub fn default_namespace(objects: &mut [Value], namespace: &str) {
    for object in objects {
        if object["metadata"].is_object() && object.namespace().is_empty() {
            object["metadata"]["namespace"] = namespace.into();
        }
    }
}

/// Which webhooks each object meets, in the apiserver's order, and what keeps it from the others.
pub async fn matches(
    cluster: &Cluster,
    survey: &Survey,
    objects: &[Value],
    report: &mut Report,
) -> anyhow::Result<()> {
    let mut ordered: Vec<&Registration> = survey
        .all
        .iter()
        .filter(|webhook| webhook.webhook_type != WebhookType::Conversion)
        .collect();
    ordered.sort_by_key(|webhook| (webhook.webhook_type, &webhook.configuration));
    let mut namespaces = HashMap::<String, Labels>::new();
    for request in requests(cluster, &survey.catalog, objects, report).await {
        let name = request.object.namespace();
        let home = match namespaces.get(name) {
            Some(labels) => Home::Known(labels.clone()),
            None => Home::in_cluster(&survey.catalog, name),
        };
        let is_exempt = REVIEW_GROUPS.contains(&&*request.resource.group)
            && cluster.version().await? >= Version(1, 37);
        for webhook in &ordered {
            let is_once = webhook.webhook_type == WebhookType::Mutating && !webhook.is_reinvoked;
            let (matches, reason) = match request.verdict(&home, webhook) {
                Verdict::Called if is_exempt => (None, Some("from Kubernetes 1.37 reviews meet no webhook, unless ExcludeAdmissionWebhookVirtualResources is off".into())),
                Verdict::Called => (Some(true), is_once.then(|| "not reinvoked, so it never sees what later webhooks add; if it should, and it is idempotent, set reinvocationPolicy: IfNeeded".into())),
                Verdict::Skipped(why) => (Some(false), Some(why)),
                Verdict::Undecided(why) => (None, Some(why)),
            };
            report.matches.push(Match {
                object: request.title.clone(),
                webhook: webhook.name.clone(),
                configuration: webhook.configuration.clone(),
                webhook_type: webhook.webhook_type,
                matches,
                reason,
            });
        }
        if request.resource.group.is_empty() && request.resource.plural == "namespaces" {
            namespaces.insert(request.object.name().into(), request.write().labels());
        }
    }
    Ok(())
}

/// One for each object that the cluster would serve, and one more for a workload's pod.
async fn requests(
    cluster: &Cluster,
    catalog: &Catalog,
    objects: &[Value],
    report: &mut Report,
) -> Vec<Request> {
    let mut catalog = catalog.clone();
    for crd in objects
        .iter()
        .filter(|object| object.kind() == kinds::CRDS.kind)
    {
        catalog.define(crd);
    }
    let place = |object: Value| DryRun::place(&catalog, object, cluster.client.default_namespace());
    let mut placed = Vec::new();
    for object in objects {
        if Configuration::read(object).is_some_and(|found| found.kind != kinds::CRDS) {
            let what = format!(
                "the webhooks that {} in -f would register or change",
                object.title()
            );
            report.skip(
                what,
                "objects are held against the cluster's present webhooks",
                false,
            );
        }
        match place(object.clone()) {
            Ok(found) => placed.push(found),
            Err(why) => {
                let why = if catalog.discovery.is_some() {
                    why
                } else {
                    "the cluster's resources could not be listed".into()
                };
                report.skip(
                    format!("which webhooks {} meets", object.title()),
                    why,
                    false,
                );
            }
        }
    }
    let reads =
        stream::iter(&placed).map(|(resource, object)| read_live(cluster, resource, object));
    let reads: Vec<_> = reads.buffered(READS_AT_ONCE).collect().await;
    let mut requests = Vec::new();
    for ((resource, manifest), read) in placed.into_iter().zip(reads) {
        let live = report.read(&format!("whether {} exists", manifest.title()), read);
        let request = Request::of(resource, manifest, live.unwrap_or(Live::Unreadable));
        let pod = pod_of(&request.object).and_then(|pod| place(pod).ok());
        let pod = pod.map(|(resource, pod)| Request {
            title: format!("CREATE of a Pod of {}", request.object.title()),
            ..Request::of(resource, pod, Live::Absent)
        });
        requests.push(request);
        requests.extend(pod);
    }
    requests
}

async fn read_live(
    cluster: &Cluster,
    resource: &Resource,
    object: &Value,
) -> Result<Live, ApiError> {
    if object.name().is_empty() {
        return Ok(Live::Absent);
    }
    match cluster
        .read(&resource.path(object.namespace(), object.name()))
        .await
    {
        Ok(live) => Ok(Live::Present(live)),
        // A resource that is never stored has no GET.
        Err(error) if matches!(error.code, Some(404 | 405)) => Ok(Live::Absent),
        Err(error) if error.code == Some(403) => Ok(Live::Unreadable),
        Err(error) => Err(error),
    }
}

impl Home {
    fn in_cluster(catalog: &Catalog, name: &str) -> Self {
        let labels = catalog.namespace_labels(name);
        match &catalog.namespaces {
            _ if name.is_empty() => Self::Known(labels),
            None => Self::Unreadable(labels),
            Some(all) if all.iter().any(|found| found.name() == name) => Self::Known(labels),
            Some(_) => Self::Absent(labels),
        }
    }

    /// Its labels, with whatever the webhook wants of those that are not known, and whether any is not.
    fn labels_for(&self, webhook: &Registration) -> (Labels, bool) {
        match self {
            Self::Known(labels) => (labels.clone(), false),
            Self::Unreadable(name) | Self::Absent(name) => {
                let mut hoped = labels::witness(&webhook.namespace_selector);
                hoped.extend(name.clone());
                let keys = labels::keys(&webhook.namespace_selector);
                (hoped, keys.iter().any(|key| !name.contains_key(key)))
            }
        }
    }
}

impl Request {
    fn of(resource: Resource, manifest: Value, live: Live) -> Self {
        let (operation, object) = match &live {
            Live::Absent => ("CREATE", manifest),
            Live::Present(live) => ("UPDATE", applied(live, &manifest)),
            Live::Unreadable => ("CREATE or UPDATE", manifest),
        };
        Self {
            title: format!("{operation} of {}", object.title()),
            resource,
            object,
            live,
        }
    }

    fn write(&self) -> Write<'_> {
        let old_object = match &self.live {
            Live::Present(live) => Some(live),
            _ => None,
        };
        Write {
            operation: if old_object.is_some() {
                "UPDATE"
            } else {
                "CREATE"
            },
            resource: &self.resource,
            object: &self.object,
            old_object,
        }
    }

    fn verdict(&self, home: &Home, webhook: &Registration) -> Verdict {
        let (namespace, rests_on_unknown_labels) = home.labels_for(webhook);
        let exclusion = self.write().exclusion_in(&namespace, webhook);
        if matches!(self.live, Live::Unreadable) {
            let selected = serde_json::json!({"metadata": {"labels": labels::witness(&webhook.object_selector)}});
            let update = Write {
                operation: "UPDATE",
                old_object: Some(&selected),
                ..self.write()
            };
            if update.exclusion_in(&namespace, webhook).is_some() != exclusion.is_some() {
                return Verdict::Undecided(format!(
                    "it depends on the live object, which could not be read; grant the verb get on {}",
                    self.resource.plural
                ));
            }
        }
        if let Some(why) = exclusion {
            return Verdict::Skipped(why);
        }
        let conditions = webhook.match_conditions.iter();
        let conditions: Vec<_> = conditions
            .map(|condition| condition.name.as_str())
            .collect();
        let name = self.object.namespace();
        Verdict::Undecided(match home {
            Home::Absent(_) => format!(
                "the namespace {name} does not exist, so the apiserver refuses the object before any webhook; create it, or put it earlier in the file"
            ),
            Home::Unreadable(_) if rests_on_unknown_labels => format!(
                "it depends on the labels of the namespace {name}, which could not be read; `webhook-tap trace -f` settles it"
            ),
            _ if !conditions.is_empty() => format!(
                "only if its matchConditions hold ({}), which are not evaluated; `webhook-tap trace -f` settles it",
                conditions.join(", ")
            ),
            _ => return Verdict::Called,
        })
    }
}
