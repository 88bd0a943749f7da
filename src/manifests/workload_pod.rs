//! The pod that a workload's controller would create.

use serde_json::{Value, json};

use crate::util::json::Fields;

/// The stand-in for the hash or the time that a controller puts in a name.
const REVISION: &str = "5d4f8c7b9d";
/// The stand-in for the uid of a workload that does not exist yet.
const UID: &str = "00000000-0000-4000-8000-000000000000";

fn template_of(workload: &Value) -> Option<&Value> {
    let templates = ["/spec/template", "/spec/jobTemplate/spec/template"].map(|at| workload.at(at));
    templates
        .into_iter()
        .find(|template| template.at("/spec/containers").is_array())
}

/// Whether the object has a pod template.
pub fn is_workload(object: &Value) -> bool {
    template_of(object).is_some()
}

/// The user that creates a workload's pods, if the workload is of a built-in kind.
pub fn controller_of(workload: &Value) -> Option<String> {
    let account = match (workload.text("/apiVersion"), workload.kind()) {
        ("apps/v1", "Deployment" | "ReplicaSet") => "replicaset-controller",
        ("apps/v1", "StatefulSet") => "statefulset-controller",
        ("apps/v1", "DaemonSet") => "daemon-set-controller",
        ("batch/v1", "Job" | "CronJob") => "job-controller",
        ("v1", "ReplicationController") => "replication-controller",
        _ => return None,
    };
    Some(format!("system:serviceaccount:kube-system:{account}"))
}

/// The first pod of a workload. `None` if the object has no pod template.
pub fn pod_of(workload: &Value) -> Option<Value> {
    let template = template_of(workload)?;
    let name = match workload.name() {
        "" => workload
            .text("/metadata/generateName")
            .trim_end_matches('-'),
        name => name,
    };
    let (kind, owner) = match workload.kind() {
        "Deployment" => ("ReplicaSet", format!("{name}-{REVISION}")),
        "CronJob" => ("Job", format!("{name}-{REVISION}")),
        kind => (kind, name.into()),
    };
    let owner_reference = json!({
        "apiVersion": workload["apiVersion"],
        "kind": kind,
        "name": owner,
        "uid": workload.at("/metadata/uid").as_str().unwrap_or(UID),
        "controller": true,
    });
    let mut metadata = json!({
        "generateName": format!("{owner}-"),
        "namespace": workload.namespace(),
        "labels": {},
        "ownerReferences": [owner_reference],
    });
    for key in ["labels", "annotations"] {
        if let Some(map) = template["metadata"].get(key).filter(|map| map.is_object()) {
            metadata[key] = map.clone();
        }
    }
    let mut pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]});
    let first = format!("{name}-0");
    let labels = match workload.kind() {
        "Deployment" => vec![("pod-template-hash", REVISION)],
        "DaemonSet" => vec![("controller-revision-hash", REVISION)],
        "Job" | "CronJob" => vec![
            ("job-name", &*owner),
            ("batch.kubernetes.io/job-name", &*owner),
        ],
        "StatefulSet" => {
            give_identity(&mut pod, workload, &first);
            vec![
                ("statefulset.kubernetes.io/pod-name", &*first),
                ("apps.kubernetes.io/pod-index", "0"),
            ]
        }
        _ => Vec::new(),
    };
    for (key, value) in labels {
        pod["metadata"]["labels"][key] = value.into();
    }
    Some(pod)
}

/// Gives a StatefulSet's pod its name, its host name and a volume for each claim.
fn give_identity(pod: &mut Value, set: &Value, name: &str) {
    let claims = set.list("/spec/volumeClaimTemplates");
    let mut volumes: Vec<_> = claims
        .iter()
        .map(|claim| {
            let claim_name = format!("{}-{name}", claim.name());
            json!({"name": claim.name(), "persistentVolumeClaim": {"claimName": claim_name}})
        })
        .collect();
    let is_own = |volume: &&Value| claims.iter().all(|claim| volume["name"] != claim.name());
    volumes.extend(pod.list("/spec/volumes").iter().filter(is_own).cloned());
    pod["metadata"]["name"] = name.into();
    pod["spec"]["hostname"] = name.into();
    pod["spec"]["subdomain"] = set.at("/spec/serviceName").clone();
    if !volumes.is_empty() {
        pod["spec"]["volumes"] = volumes.into();
    }
}
