//! The writes that the apiserver must admit for each part of a cluster to return.

use serde_json::{Value, json};

use super::model::{Backend, BackendAddress, PodSource};
use crate::cluster::{Labels, ServedResource};
use crate::util::json::Fields;
use crate::webhooks::ObjectWrite;

const SCHEDULER: &str = "system:kube-scheduler";
const CONTROLLER_MANAGER: &str = "system:kube-controller-manager";
const KUBELET: &str = "system:node:new-node";
const ENDPOINT_CONTROLLER: &str = "system:serviceaccount:kube-system:endpointslice-controller";
const NODE_CONTROLLER: &str = "system:serviceaccount:kube-system:node-controller";
const CERTIFICATE_CONTROLLER: &str = "system:serviceaccount:kube-system:certificate-controller";
const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

/// The part of a cluster that a write is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Apiserver,
    /// The controller manager and the scheduler.
    Controllers,
    Nodes,
    /// The network plugin, kube-proxy or the tunnel's agent.
    NodeNetwork,
    WebhookPods,
}

/// One write that recovery needs.
pub(super) struct RecoveryWrite {
    /// What it is, to follow "needs".
    pub what: String,
    operation: &'static str,
    resource: ServedResource,
    object: Value,
    pub user: Option<String>,
    /// Whether the object may have labels and fields that are not known.
    pub is_partly_known: bool,
    /// The terms of a CEL expression that holds for this write and few others.
    terms: Vec<String>,
    /// The writes for which those terms hold, in words.
    pub covered: String,
}

/// A string in CEL. Names and labels hold no quote, but those in a file have not been validated.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

impl RecoveryWrite {
    /// `resource` is the group, the plural with any subresource, and the kind of what is sent.
    fn new(
        operation: &'static str,
        resource: [&str; 3],
        namespace: &str,
        name: &str,
        user: &str,
    ) -> Self {
        let [group, plural, kind] = resource.map(String::from);
        let mut terms = vec![format!("request.kind.kind == {}", quoted(&kind))];
        let mut covered = format!("{kind}s");
        if !namespace.is_empty() {
            terms.push(format!(
                "request.?namespace.orValue(\"\") == {}",
                quoted(namespace)
            ));
            covered += &format!(" in {namespace}");
        }
        Self {
            what: covered.clone(),
            operation,
            object: json!({"kind": kind, "metadata": {"name": name, "namespace": namespace}}),
            resource: ServedResource {
                group,
                version: "v1".into(),
                versions: vec!["v1".into()],
                plural,
                kind,
                namespaced: !namespace.is_empty(),
                ..ServedResource::default()
            },
            user: Some(user.into()).filter(|user: &String| !user.is_empty()),
            is_partly_known: false,
            terms,
            covered,
        }
    }

    fn called(self, what: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            ..self
        }
    }

    /// Narrows its terms to its own name.
    fn by_name(mut self) -> Self {
        let name = self.object.name();
        self.terms
            .push(format!("request.?name.orValue(\"\") == {}", quoted(name)));
        self.covered += &format!(" named {name}");
        self
    }

    /// Gives its object these labels, and narrows its terms to them.
    fn by_labels(mut self, labels: &Labels) -> Self {
        if labels.is_empty() {
            return self;
        }
        self.terms.push("object != null".into());
        for (key, value) in labels {
            self.object["metadata"]["labels"][key] = value.as_str().into();
            self.terms.push(format!(
                "object.metadata.?labels[?{}].orValue(\"\") == {}",
                quoted(key),
                quoted(value)
            ));
        }
        let pairs: Vec<_> = labels
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect();
        self.covered += &format!(" labelled {}", pairs.join(","));
        self
    }

    pub fn as_write(&self) -> ObjectWrite<'_> {
        ObjectWrite {
            operation: self.operation,
            resource: &self.resource,
            object: &self.object,
            old_object: (self.operation == "UPDATE").then_some(&self.object),
        }
    }

    /// A CEL expression that holds for this write, and that no request makes fail.
    pub fn expression(&self) -> String {
        self.terms.join(" && ")
    }
}

/// The apiserver brings its own roles up to date as it starts, and exits if it cannot.
pub(super) fn of_apiserver() -> Vec<RecoveryWrite> {
    let labels = [("kubernetes.io/bootstrapping".into(), "rbac-defaults".into())].into();
    let mut writes = Vec::new();
    for (plural, kind) in [
        ("clusterroles", "ClusterRole"),
        ("clusterrolebindings", "ClusterRoleBinding"),
    ] {
        for operation in ["CREATE", "UPDATE"] {
            let resource = ["rbac.authorization.k8s.io", plural, kind];
            let write =
                RecoveryWrite::new(operation, resource, "", "system:node", "system:apiserver");
            writes.push(write.by_labels(&labels).called(format!(
                "the {kind}s that an upgraded apiserver writes as it starts"
            )));
        }
    }
    writes
}

const LEASE: [&str; 3] = ["coordination.k8s.io", "leases", "Lease"];
const TOKEN: [&str; 3] = ["", "serviceaccounts/token", "TokenRequest"];

/// The renewals by which the controller manager and the scheduler keep their lead.
pub(super) fn leader_leases() -> Vec<RecoveryWrite> {
    let lease = |user: &str| {
        let write = RecoveryWrite::new(
            "UPDATE",
            LEASE,
            "kube-system",
            &user["system:".len()..],
            user,
        );
        write
            .by_name()
            .called("the control plane's Leases in kube-system")
    };
    vec![lease(CONTROLLER_MANAGER), lease(SCHEDULER)]
}

/// A controller manager that has just started asks for a token for each controller.
pub(super) fn controller_token() -> RecoveryWrite {
    let write = RecoveryWrite::new(
        "CREATE",
        TOKEN,
        "kube-system",
        "replicaset-controller",
        CONTROLLER_MANAGER,
    );
    write.called("the controllers' tokens in kube-system")
}

/// What it takes for a node to join and stay ready.
pub(super) fn of_new_node() -> Vec<RecoveryWrite> {
    let node = |operation, plural, user| {
        RecoveryWrite::new(operation, ["", plural, "Node"], "", "new-node", user)
            .called("new Nodes")
    };
    let request = |operation, plural, user| {
        let resource = ["certificates.k8s.io", plural, "CertificateSigningRequest"];
        RecoveryWrite::new(operation, resource, "", "csr-node", user)
            .called("new nodes' certificate requests")
    };
    let lease = |operation| {
        RecoveryWrite::new(operation, LEASE, "kube-node-lease", "new-node", KUBELET)
            .called("the nodes' Leases in kube-node-lease")
    };
    vec![
        node("CREATE", "nodes", KUBELET),
        node("UPDATE", "nodes/status", KUBELET),
        // It takes off the taint that keeps pods from a new node.
        node("UPDATE", "nodes", NODE_CONTROLLER),
        lease("CREATE"),
        lease("UPDATE"),
        request("CREATE", "certificatesigningrequests", ""),
        request(
            "UPDATE",
            "certificatesigningrequests/approval",
            CERTIFICATE_CONTROLLER,
        ),
        request(
            "UPDATE",
            "certificatesigningrequests/status",
            CERTIFICATE_CONTROLLER,
        ),
    ]
}

/// What it takes for a pod to be made, placed and started. `pods` names them, as in "its own pods".
pub(super) fn of_pod(source: &PodSource, pods: &str) -> Vec<RecoveryWrite> {
    let (pod, namespace) = (&source.pod, source.pod.namespace());
    let name = match pod.name() {
        "" => format!("{}x7k2p", pod.text("/metadata/generateName")),
        name => name.into(),
    };
    let of_the_pod = |operation, plural, user| {
        let mut write = RecoveryWrite::new(operation, ["", plural, "Pod"], namespace, &name, user)
            .by_labels(&source.selector);
        write.object = pod.clone();
        write.object["metadata"]["name"] = name.as_str().into();
        write.is_partly_known = source.is_partly_known;
        write
    };
    let binding = RecoveryWrite::new(
        "CREATE",
        ["", "pods/binding", "Binding"],
        namespace,
        &name,
        SCHEDULER,
    );
    let mut writes = vec![
        of_the_pod(
            "CREATE",
            "pods",
            source.controller.as_deref().unwrap_or_default(),
        )
        .called(pods),
        binding.called(format!("the binding of {pods} to nodes")),
        of_the_pod("UPDATE", "pods/status", KUBELET).called(format!("the status of {pods}")),
    ];
    let projects_token = pod
        .at("/spec/volumes")
        .to_string()
        .contains("serviceAccountToken");
    if pod.at("/spec/automountServiceAccountToken") != false || projects_token {
        let account = pod
            .at("/spec/serviceAccountName")
            .as_str()
            .unwrap_or("default");
        let token = RecoveryWrite::new("CREATE", TOKEN, namespace, account, KUBELET)
            .called(format!("a token for {pods}"));
        writes.push(if source.is_partly_known {
            token
        } else {
            token.by_name()
        });
    }
    writes
}

/// The update that puts a ready pod behind a backend's Service.
pub(super) fn of_endpoints(backend: &Backend) -> Option<RecoveryWrite> {
    let BackendAddress::Service(service) = &backend.address else {
        return None;
    };
    let resource = ["discovery.k8s.io", "endpointslices", "EndpointSlice"];
    let mut write = RecoveryWrite::new(
        "UPDATE",
        resource,
        &service.namespace,
        &format!("{}-x7k2p", service.name),
        ENDPOINT_CONTROLLER,
    );
    write.object["metadata"]["labels"] = json!(backend.service_labels);
    let own = [(SERVICE_NAME_LABEL.into(), service.name.clone())].into();
    Some(
        write
            .by_labels(&own)
            .called(format!("the EndpointSlices of its Service {service}")),
    )
}

/// The creation of a ConfigMap that came with a workload, and so has its pods' labels.
pub(super) fn own_config_map(source: &PodSource) -> RecoveryWrite {
    let mut write = RecoveryWrite::new(
        "CREATE",
        ["", "configmaps", "ConfigMap"],
        source.pod.namespace(),
        "config",
        "",
    );
    write.object["metadata"]["labels"] = source.pod.at("/metadata/labels").clone();
    write
}
