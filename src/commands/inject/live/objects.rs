//! Reading from a cluster the objects that a webhook's manifests would hold.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};

use crate::cluster::kinds::Kind;
use crate::cluster::ports::SERVICE_NAME_LABEL;
use crate::cluster::{Cluster, if_permitted, kinds};
use crate::commands::inject::plan::new_port::other_policies::{
    ISTIO_ROOT, POLICY_KINDS, PolicyKind,
};
use crate::commands::inject::plan::{container, editor};
use crate::pods::spec::CONTAINER;
use crate::util::json::Fields;
use crate::webhooks::Registration;
use crate::webhooks::workload::{
    WorkloadQuery, secret_name, secret_sources, service_selects, template,
};

/// The annotation in which a client-side `kubectl apply` keeps its last manifest.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The objects, and the kinds of policy that could not be listed. It fills in the namespace of the
/// query's Service.
pub async fn read(
    cluster: &Cluster,
    query: &mut WorkloadQuery,
) -> Result<(Vec<Value>, Vec<String>)> {
    let mut objects = cluster.configurations_json(query.webhook.as_ref()).await?;
    let mut namespace = query
        .namespace
        .clone()
        .unwrap_or(cluster.default_namespace().into());
    let name = match (&mut query.service, &query.webhook) {
        _ if query.workload.is_some() => None,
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
    // The rest only sharpens the result, so a user who may not read it still gets one.
    objects.extend(if_permitted(
        cluster.list_json(kinds::API_SERVICES, "", "").await,
    )?);
    let mut related = Vec::new();
    for workload in objects.iter().filter(|object| template(object).is_some()) {
        let is_named = query.workload.iter().any(|(name, _)| name.names(workload));
        if is_named || service_selects(&service, workload) {
            related.extend(read_mounted_secrets(cluster, workload).await?);
            related.extend(read_our_roles(cluster, workload).await?);
        }
    }
    related.extend(read_surroundings(cluster, &namespace, &objects).await?);
    let (policies, unread) = read_policies(cluster, &namespace).await;
    objects.extend(related.into_iter().chain(policies));
    Ok((objects, unread))
}

/// The optional Secrets that the workload mounts and that exist, each as its name alone.
async fn read_mounted_secrets(cluster: &Cluster, workload: &Value) -> Result<Vec<Value>> {
    let sources = workload
        .list("/spec/template/spec/volumes")
        .iter()
        .flat_map(secret_sources);
    let namespace = workload.namespace();
    let mut found = Vec::new();
    for name in sources
        .filter(|source| source["optional"] == true)
        .map(secret_name)
    {
        if !if_permitted(cluster.get_json(kinds::SECRETS, namespace, name).await)?.is_null() {
            found.push(
                json!({"kind": "Secret", "metadata": {"name": name, "namespace": namespace}}),
            );
        }
    }
    Ok(found)
}

async fn read_our_roles(cluster: &Cluster, workload: &Value) -> Result<Vec<Value>> {
    let mut namespaces = container::role_namespaces(workload);
    namespaces.push(workload.namespace().into());
    namespaces.sort_unstable();
    namespaces.dedup();
    let name = format!("{}-{CONTAINER}", workload.name());
    let mut found = Vec::new();
    for namespace in &namespaces {
        for kind in [kinds::ROLES, kinds::ROLE_BINDINGS] {
            found.push(if_permitted(
                cluster.get_json(kind, namespace, &name).await,
            )?);
        }
    }
    found.retain(editor::is_marked);
    Ok(found)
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
    let mut found = vec![if_permitted(own)?];
    found.retain(Value::is_object);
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

/// The policies of the network plugins and meshes that are installed, and the kinds that could not
/// be listed.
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
        let within = if kind.is_namespaced { namespace } else { "" };
        lists.push(list_policies(cluster, kind, group, within));
        if kind.group.ends_with("istio.io") && namespace != ISTIO_ROOT {
            lists.push(list_policies(cluster, kind, group, ISTIO_ROOT));
        }
    }
    let mut policies = Vec::new();
    let mut not_checked = Vec::new();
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
    let within = match namespace {
        "" => String::new(),
        _ => format!("namespaces/{namespace}/"),
    };
    // Not every version of a group serves each of its kinds.
    for version in group.list("/versions") {
        let version = version.text("/groupVersion");
        let path = format!("/apis/{version}/{within}{}", kind.plural);
        let labelled = |item: &Value| {
            json!({
                "apiVersion": version,
                "kind": kind.kind,
                "metadata": item["metadata"],
                "spec": item["spec"],
                "specs": item["specs"],
            })
        };
        match cluster.read::<Value>(&path).await {
            Ok(list) => return Ok(list.list("/items").iter().map(labelled).collect()),
            Err(error) if error.code == Some(404) => {}
            Err(error) => return Err(format!("{}.{}: {error}", kind.plural, kind.group)),
        }
    }
    Ok(Vec::new())
}

/// The manifest that a client-side `kubectl apply` last applied to this object.
pub fn last_applied(object: &Value) -> Option<Value> {
    serde_json::from_str(object["metadata"]["annotations"][LAST_APPLIED].as_str()?).ok()
}

/// The object without what the apiserver and the controllers fill in.
pub fn without_server_fields(stored: &Value) -> Value {
    let mut object = stored.clone();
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
        &[
            LAST_APPLIED,
            "deployment.kubernetes.io/revision",
            "deprecated.daemonset.template.generation",
        ],
    );
    remove("/spec/template/metadata", &["creationTimestamp"]);
    if object.at("/metadata/annotations") == &json!({})
        && let Some(metadata) = object["metadata"].as_object_mut()
    {
        metadata.shift_remove("annotations");
    }
    object
}
