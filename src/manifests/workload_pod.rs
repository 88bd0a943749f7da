//! The objects that a workload's controller would create: a ReplicaSet or a Job, and the pod.

use serde_json::{Value, json};

use crate::redact::LAST_APPLIED;
use crate::util::json::Fields;

/// The stand-in for the hash or the time that a controller puts in a name.
const REVISION: &str = "5d4f8c7b9d";
/// The stand-in for the uid of a workload that does not exist yet.
const UID: &str = "00000000-0000-4000-8000-000000000000";

/// The label by which a Deployment tells its ReplicaSets apart.
pub const TEMPLATE_HASH: &str = "pod-template-hash";

/// The kinds that are known to make pods of their template as it is: each with its group, and its
/// controller's service account in `kube-system` if it is built in.
const WORKLOAD_KINDS: [(&str, &str, Option<&str>); 10] = [
    ("apps", "Deployment", Some("deployment-controller")),
    ("apps", "ReplicaSet", Some("replicaset-controller")),
    ("apps", "StatefulSet", Some("statefulset-controller")),
    ("apps", "DaemonSet", Some("daemon-set-controller")),
    ("batch", "CronJob", Some("cronjob-controller")),
    ("batch", "Job", Some("job-controller")),
    ("", "ReplicationController", Some("replication-controller")),
    ("argoproj.io", "Rollout", None),
    ("apps.kruise.io", "CloneSet", None),
    ("apps.openshift.io", "DeploymentConfig", None),
];

/// The taints that the controller lets every pod of a DaemonSet tolerate, with their effects.
const DAEMON_TAINTS: [(&str, &str); 6] = [
    ("not-ready", "NoExecute"),
    ("unreachable", "NoExecute"),
    ("disk-pressure", "NoSchedule"),
    ("memory-pressure", "NoSchedule"),
    ("pid-pressure", "NoSchedule"),
    ("unschedulable", "NoSchedule"),
];

/// The part of an object that looks like a pod's template.
pub fn template_of(workload: &Value) -> Option<&Value> {
    let templates = ["/spec/template", "/spec/jobTemplate/spec/template"].map(|at| workload.at(at));
    templates
        .into_iter()
        .find(|template| template.at("/spec/containers").is_array())
}

fn row_of(workload: &Value) -> Option<(&str, &str, Option<&str>)> {
    let (group, _) = workload
        .text("/apiVersion")
        .rsplit_once('/')
        .unwrap_or_default();
    let mut rows = WORKLOAD_KINDS.into_iter();
    rows.find(|row| (row.0, row.1) == (group, workload.kind()))
}

/// Whether the object is of a kind that is known to make pods of its template. Another may only look
/// so: a Knative Service has a `spec.template` that is no pod's.
pub fn makes_pods(object: &Value) -> bool {
    row_of(object).is_some() && template_of(object).is_some()
}

/// The user that creates a workload's children, if the workload is of a built-in kind.
pub fn controller_of(workload: &Value) -> Option<String> {
    let account = row_of(workload)?.2?;
    Some(format!("system:serviceaccount:kube-system:{account}"))
}

fn name_of(workload: &Value) -> &str {
    match workload.name() {
        "" => workload
            .text("/metadata/generateName")
            .trim_end_matches('-'),
        name => name,
    }
}

/// The metadata of a child of `owner`, with the labels and annotations of a template's.
fn child_metadata(owner: &Value, template: &Value) -> Value {
    let reference = json!({
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": name_of(owner),
        "uid": owner.at("/metadata/uid").as_str().unwrap_or(UID),
        "controller": true,
    });
    let mut metadata =
        json!({"namespace": owner.namespace(), "labels": {}, "ownerReferences": [reference]});
    for key in ["labels", "annotations"] {
        if let Some(map) = template["metadata"].get(key).filter(|map| map.is_object()) {
            metadata[key] = map.clone();
        }
    }
    metadata
}

/// The ReplicaSet or the Job that stands between a workload and its pods, if its kind has one.
pub fn intermediate_of(workload: &Value) -> Option<Value> {
    if !makes_pods(workload) {
        return None;
    }
    let mut child = match workload.kind() {
        "Deployment" => replica_set_of(workload, TEMPLATE_HASH),
        "Rollout" => replica_set_of(workload, "rollouts-pod-template-hash"),
        "CronJob" => {
            let template = workload.at("/spec/jobTemplate");
            let metadata = child_metadata(workload, template);
            json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": template["spec"]})
        }
        _ => return None,
    };
    child["metadata"]["name"] = format!("{}-{REVISION}", name_of(workload)).into();
    Some(child)
}

fn replica_set_of(workload: &Value, hash_label: &str) -> Value {
    let mut template = workload.at("/spec/template").clone();
    let mut metadata = child_metadata(workload, &template);
    metadata["labels"][hash_label] = REVISION.into();
    if !template["metadata"].is_object() {
        template["metadata"] = json!({});
    }
    template["metadata"]["labels"] = metadata["labels"].clone();
    let annotations = workload.at("/metadata/annotations").as_object();
    let mut annotations = annotations.cloned().unwrap_or_default();
    annotations.remove(LAST_APPLIED);
    metadata["annotations"] = annotations.into();
    let spec = json!({
        "replicas": workload.at("/spec/replicas"),
        "selector": {"matchLabels": metadata["labels"]},
        "template": template,
    });
    json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": spec})
}

/// The first pod of a workload. `None` if the object has no pod template.
pub fn pod_of(workload: &Value) -> Option<Value> {
    if let Some(intermediate) = intermediate_of(workload) {
        return pod_of(&intermediate);
    }
    let template = template_of(workload)?;
    let name = name_of(workload);
    let mut metadata = child_metadata(workload, template);
    metadata["generateName"] = format!("{name}-").into();
    let mut pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]});
    let first = format!("{name}-0");
    let revision = workload
        .at("/status/updateRevision")
        .as_str()
        .unwrap_or(REVISION);
    let labels = match workload.kind() {
        "DaemonSet" => {
            tolerate_node_problems(&mut pod);
            vec![("controller-revision-hash", revision)]
        }
        "Job" => vec![("job-name", name), ("batch.kubernetes.io/job-name", name)],
        "StatefulSet" => {
            give_identity(&mut pod, workload, &first);
            vec![
                ("controller-revision-hash", revision),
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

/// Gives a DaemonSet's pod the tolerations that its controller adds.
fn tolerate_node_problems(pod: &mut Value) {
    let mut tolerations = pod.list("/spec/tolerations").to_vec();
    for (taint, effect) in DAEMON_TAINTS {
        let key = format!("node.kubernetes.io/{taint}");
        let toleration = json!({"key": key, "operator": "Exists", "effect": effect});
        if !tolerations.contains(&toleration) {
            tolerations.push(toleration);
        }
    }
    pod["spec"]["tolerations"] = tolerations.into();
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
