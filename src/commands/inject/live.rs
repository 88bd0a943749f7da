//! Reading from a cluster the objects that a webhook's manifests would hold.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::{CONTAINER, Plan, Scope, undo};
use crate::k8s::serving_certificate::mounted_secrets;
use crate::k8s::workload::{service_selects, template};
use crate::k8s::{Cluster, Object, PodFields, Registration, kinds};
use crate::util::json::{Fields, typed};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub struct Live {
    /// Fit to apply again: nothing that the server fills in is left.
    pub objects: Vec<Value>,
    /// The places of those from which `kubectl apply` would not take our changes, since it deletes only what it added.
    pub beyond_apply: Vec<usize>,
}

pub async fn read_live(cluster: &Cluster, scope: &mut Scope) -> Result<Live> {
    let mut objects = cluster.configurations_json(scope.webhook.as_ref()).await?;
    let name = match (&mut scope.service, &scope.webhook) {
        (Some(name), _) => {
            if name.namespace.is_empty() {
                cluster
                    .client
                    .default_namespace()
                    .clone_into(&mut name.namespace);
            }
            name.clone()
        }
        (None, Some(selector)) => {
            selector
                .one_service(&selector.choose(&Registration::in_manifests(&objects))?)?
                .service
        }
        (None, None) => bail!("give the manifests with -f FILE, or name a live WEBHOOK"),
    };
    let service = json!(cluster.service(&name).await?);
    for kind in [
        kinds::SERVICES,
        kinds::NETWORK_POLICIES,
        kinds::DEPLOYMENTS,
        kinds::STATEFUL_SETS,
        kinds::DAEMON_SETS,
    ] {
        objects.extend(cluster.list_json(kind, &name.namespace, "").await?);
    }
    // These only sharpen the result, so a user who may not read them still gets one.
    objects.extend(
        cluster
            .list_json(kinds::API_SERVICES, "", "")
            .await
            .unwrap_or_default(),
    );
    let mut extras = Vec::new();
    for (workload, template) in objects
        .iter()
        .filter_map(|object| Some((object, template(object)?)))
    {
        if !service_selects(&service, workload) {
            continue;
        }
        extras.extend(mounted_secrets(cluster, &name.namespace, &template["spec"]).await);
        for kind in [kinds::ROLES, kinds::ROLE_BINDINGS] {
            let found = cluster
                .get_as::<Value>(
                    kind,
                    &name.namespace,
                    &format!("{}-{CONTAINER}", workload.name()),
                )
                .await;
            extras.extend(found.ok().flatten().filter(undo::is_marked));
        }
    }
    objects.extend(extras);
    let beyond_apply = (0..objects.len())
        .filter(|place| is_beyond_apply(&objects[*place]))
        .collect();
    objects.iter_mut().for_each(strip);
    Ok(Live {
        objects,
        beyond_apply,
    })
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
