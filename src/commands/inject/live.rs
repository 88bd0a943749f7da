//! Reading from a cluster the objects that a webhook's manifests would hold.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};

use super::obstacles::{ISTIO_ROOT, POLICY_KINDS, PolicyKind};
use super::{CONTAINER, Plan, Scope, undo};
use crate::cluster::kinds::Kind;
use crate::cluster::ports::SERVICE_NAME_LABEL;
use crate::cluster::{Cluster, Object, if_permitted, kinds};
use crate::pods::PodFields;
use crate::util::json::{Fields, typed};
use crate::webhooks::Registration;
use crate::webhooks::serving_certificate::mounted_secrets;
use crate::webhooks::workload::{service_selects, template};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub struct Live {
    /// Fit to apply again: nothing that the server fills in is left.
    pub objects: Vec<Value>,
    /// The places of those from which `kubectl apply` would not take our changes, since it deletes only what it added.
    pub beyond_apply: Vec<usize>,
    /// What may stand in the sidecar's way, and could not be read.
    pub not_checked: Vec<String>,
}

pub async fn read_live(cluster: &Cluster, scope: &mut Scope) -> Result<Live> {
    let mut objects = cluster.configurations_json(scope.webhook.as_ref()).await?;
    let default_namespace = cluster.client.default_namespace();
    let mut namespace = scope.namespace.clone().unwrap_or(default_namespace.into());
    let name = match (&mut scope.service, &scope.webhook) {
        _ if scope.workload.is_some() => None,
        (Some(name), _) => {
            if name.namespace.is_empty() {
                name.namespace.clone_from(&namespace);
            }
            Some(name.clone())
        }
        (None, Some(selector)) => {
            let chosen = selector.choose(&Registration::in_manifests(&objects))?;
            Some(selector.one_service(&chosen)?.service)
        }
        (None, None) => bail!("give the manifests with -f FILE, or name a live WEBHOOK"),
    };
    let mut service = Value::Null;
    if let Some(name) = name {
        service = json!(cluster.service(&name).await?);
        namespace = name.namespace;
    }
    for kind in [
        kinds::SERVICES,
        kinds::NETWORK_POLICIES,
        kinds::DEPLOYMENTS,
        kinds::STATEFUL_SETS,
        kinds::DAEMON_SETS,
    ] {
        objects.extend(cluster.list_json(kind, &namespace, "").await?);
    }
    // These only sharpen the result, so a user who may not read them still gets one.
    objects.extend(if_permitted(
        cluster.list_json(kinds::API_SERVICES, "", "").await,
    )?);
    let mut extras = Vec::new();
    for (workload, template) in objects
        .iter()
        .filter_map(|object| Some((object, template(object)?)))
    {
        let is_named = scope.workload.iter().any(|(name, _)| name.names(workload));
        if !is_named && !service_selects(&service, workload) {
            continue;
        }
        extras.extend(mounted_secrets(cluster, &namespace, &template["spec"]).await?);
        for kind in [kinds::ROLES, kinds::ROLE_BINDINGS] {
            let found = cluster
                .get_as::<Value>(
                    kind,
                    &namespace,
                    &format!("{}-{CONTAINER}", workload.name()),
                )
                .await;
            extras.extend(if_permitted(found)?.filter(undo::is_marked));
        }
    }
    extras.extend(read_surroundings(cluster, &namespace, &objects).await?);
    let (policies, not_checked) = read_policies(cluster, &namespace).await;
    objects.extend(extras.into_iter().chain(policies));
    let beyond_apply = (0..objects.len())
        .filter(|place| is_beyond_apply(&objects[*place]))
        .collect();
    objects.iter_mut().for_each(strip);
    Ok(Live {
        objects,
        beyond_apply,
        not_checked,
    })
}

/// The namespace, for a mesh's annotations, and the endpoints of Services that have no selector.
async fn read_surroundings(
    cluster: &Cluster,
    namespace: &str,
    objects: &[Value],
) -> Result<Vec<Value>> {
    let own = cluster
        .get_json(Kind::of::<Namespace>(), "", namespace)
        .await;
    let mut found = Vec::from_iter(Some(if_permitted(own)?).filter(Value::is_object));
    let is_by_hand =
        |object: &&Value| object.kind() == "Service" && object.at("/spec/selector").is_null();
    let names: Vec<_> = objects
        .iter()
        .filter(is_by_hand)
        .map(Fields::name)
        .collect();
    if !names.is_empty() {
        // Endpoints that are written by hand are mirrored into slices.
        let selector = format!("{SERVICE_NAME_LABEL} in ({})", names.join(","));
        let slices = cluster.list_json(Kind::of::<EndpointSlice>(), namespace, &selector);
        found.extend(if_permitted(slices.await)?);
    }
    Ok(found)
}

/// The policies of the network plugins and meshes that are installed, and the kinds that could not be listed.
async fn read_policies(cluster: &Cluster, namespace: &str) -> (Vec<Value>, Vec<String>) {
    let served: Value = match cluster.read("/apis").await {
        Ok(served) => served,
        Err(error) => {
            return (
                Vec::new(),
                vec![format!(
                    "the policies of network plugins and meshes: {error}"
                )],
            );
        }
    };
    let mut lists = Vec::new();
    for kind in &POLICY_KINDS {
        let Some(group) = served
            .list("/groups")
            .iter()
            .find(|group| group["name"] == kind.group)
        else {
            continue;
        };
        let scope = if kind.is_namespaced { namespace } else { "" };
        lists.push(list_policies(cluster, kind, group, scope));
        if kind.group.ends_with("istio.io") && namespace != ISTIO_ROOT {
            lists.push(list_policies(cluster, kind, group, ISTIO_ROOT));
        }
    }
    let (mut policies, mut not_checked) = (Vec::new(), Vec::new());
    for list in futures_util::future::join_all(lists).await {
        match list {
            Ok(items) => policies.extend(items),
            Err(reason) => not_checked.push(reason),
        }
    }
    (policies, not_checked)
}

async fn list_policies(
    cluster: &Cluster,
    kind: &PolicyKind,
    group: &Value,
    namespace: &str,
) -> Result<Vec<Value>, String> {
    let scope = match namespace {
        "" => String::new(),
        _ => format!("namespaces/{namespace}/"),
    };
    // Not every version of a group serves each of its kinds.
    for version in group.list("/versions") {
        let version = version.text("/groupVersion");
        let path = format!("/apis/{version}/{scope}{}", kind.plural);
        let labelled = |item: &Value| json!({"apiVersion": version, "kind": kind.kind, "metadata": item["metadata"], "spec": item["spec"], "specs": item["specs"]});
        match cluster.read::<Value>(&path).await {
            Ok(list) => return Ok(list.list("/items").iter().map(labelled).collect()),
            Err(error) if error.code == Some(404) => {}
            Err(error) => return Err(format!("{}.{}: {error}", kind.plural, kind.group)),
        }
    }
    Ok(Vec::new())
}

fn is_beyond_apply(object: &Value) -> bool {
    let applied = object["metadata"]["annotations"][LAST_APPLIED]
        .as_str()
        .unwrap_or_default();
    undo::is_marked(object) && !undo::is_marked(&serde_json::from_str(applied).unwrap_or_default())
}

fn strip(object: &mut Value) {
    let mut remove = |parent: &str, keys: &[&str]| {
        if let Some(Value::Object(members)) = object.pointer_mut(parent) {
            members.retain(|key, _| !keys.contains(&key.as_str()));
        }
    };
    remove("", &["status"]);
    remove(
        "/metadata",
        &[
            "uid",
            "resourceVersion",
            "generation",
            "creationTimestamp",
            "managedFields",
        ],
    );
    remove(
        "/metadata/annotations",
        &[LAST_APPLIED, "deployment.kubernetes.io/revision"],
    );
    remove("/spec/template/metadata", &["creationTimestamp"]);
    if object.at("/metadata/annotations") == &json!({})
        && let Some(metadata) = object["metadata"].as_object_mut()
    {
        metadata.shift_remove("annotations");
    }
}

/// A Service that is pointed at the sidecar drops every pod that does not have one yet.
pub async fn require_rolled_out(cluster: &Cluster, given: &[Value], plan: &Plan) -> Result<()> {
    let repointed = given.iter().zip(&plan.objects).filter(|(old, new)| {
        old.kind() == "Service" && !undo::is_marked(old) && undo::is_marked(new)
    });
    for (service, _) in repointed {
        let pods = cluster.pods_of(&typed(service)).await?;
        let mut serving = pods
            .iter()
            .filter(|pod| !pod.is_terminating() && pod.phase() == "Running");
        if let Some(pod) = serving.find(|pod| !pod.has_sidecar()) {
            bail!(
                "{} has no sidecar yet; apply the output of --stage pods, and wait for the rollout to end",
                pod.title()
            );
        }
    }
    Ok(())
}
