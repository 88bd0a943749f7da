//! A cluster as far as its recovery goes: the webhooks, what serves them, and what nodes need.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde_json::{Value, json};

use crate::cluster::{HasMetadata, Labels, ObjectName, labels};
use crate::manifests::workload_pod::{controller_of, intermediate_of, pod_of};
use crate::net::Origin;
use crate::session::undo_record::CONDITION_PREFIX;
use crate::util::json::{Fields, typed};
use crate::webhooks::workload::{service_selects, template};
use crate::webhooks::{Registration, ResourcesAndNamespaces};

/// Parts of the names of network plugins' DaemonSets.
const NETWORK_PLUGINS: [&str; 13] = [
    "cilium",
    "calico-node",
    "canal",
    "flannel",
    "weave-net",
    "aws-node",
    "antrea-agent",
    "kindnet",
    "kube-router",
    "ovnkube-node",
    "kube-ovn-cni",
    "azure-cns",
    "network-plugin",
];
/// DaemonSets that add to a network plugin's configuration, and without which a node still starts pods.
const CHAINED_PLUGINS: [&str; 3] = ["istio-cni", "linkerd-cni", "kuma-cni"];

/// Where a webhook is called. Webhooks with one address go down together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BackendAddress {
    Service(ObjectName),
    /// A URL's host and port.
    Url(String),
}

impl BackendAddress {
    pub fn of(webhook: &Registration) -> Self {
        match webhook.service() {
            Some(reference) => Self::Service(reference.service),
            None => Self::Url(
                webhook
                    .destination()
                    .as_ref()
                    .map(Origin::authority)
                    .unwrap_or_default(),
            ),
        }
    }
}

impl fmt::Display for BackendAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(name) => name.fmt(f),
            Self::Url(authority) => f.write_str(authority),
        }
    }
}

/// A Service or a URL, with the webhooks that it serves.
pub struct Backend {
    pub address: BackendAddress,
    /// Indices into the model's webhooks.
    pub webhooks: Vec<usize>,
    /// Why it is not known whether anything would make its pods again.
    pub doubt: Option<String>,
    /// The labels of its Service, which its EndpointSlices get too.
    pub(super) service_labels: Labels,
    /// What runs its pods, any one of which is enough. There is none if it is outside the cluster.
    pub(super) workloads: Vec<PodSource>,
}

impl Backend {
    pub fn is_outside_cluster(&self) -> bool {
        self.workloads.is_empty()
    }
}

/// Something that makes pods, with the pod that it makes.
pub(super) struct PodSource {
    /// As in `Deployment shop/web`.
    pub title: String,
    pub pod: Value,
    /// The user that creates the pod.
    pub controller: Option<String>,
    /// The labels that tell its pods from others.
    pub selector: Labels,
    /// Whether only the pod's namespace is known, and that it has those labels among others.
    pub is_partly_known: bool,
}

/// What a node needs a workload for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ComponentRole {
    NetworkPlugin,
    /// A DaemonSet that runs as a network plugin does, and is not known to be one.
    PossibleNetworkPlugin,
    KubeProxy,
    /// The agent of the tunnel through which the control plane reaches pods.
    Tunnel,
}

impl ComponentRole {
    pub fn of(workload: &Value) -> Option<Self> {
        let (name, pod) = (workload.name(), workload.at("/spec/template/spec"));
        let is_named = |names: &[&str]| names.iter().any(|part| name.contains(part));
        if is_named(&["konnectivity-agent"]) && !is_named(&["autoscaler"]) {
            return Some(Self::Tunnel);
        }
        // A cloud keeps DaemonSets for kinds of node that the cluster may not have.
        let has_no_node = workload.at("/status/desiredNumberScheduled") == 0
            && !workload.at("/status/observedGeneration").is_null();
        if workload.kind() != "DaemonSet"
            || has_no_node
            || is_named(&CHAINED_PLUGINS)
            || is_named(&["termination-handler"])
        {
            return None;
        }
        let mut volumes = pod.list("/volumes").iter();
        let installs_cni = volumes.any(|volume| volume.text("/hostPath/path").contains("/cni"));
        if is_named(&["kube-proxy"]) {
            Some(Self::KubeProxy)
        } else if installs_cni
            || is_named(&NETWORK_PLUGINS)
            || name.split('-').any(|word| word == "cni")
        {
            Some(Self::NetworkPlugin)
        } else if pod["hostNetwork"] == true && workload.namespace() == "kube-system" {
            Some(Self::PossibleNetworkPlugin)
        } else {
            None
        }
    }
}

/// All that is known of a cluster's recovery.
pub struct ClusterModel {
    pub webhooks: Vec<Registration>,
    pub backends: Vec<Backend>,
    /// For each webhook, the index of its backend.
    pub(super) backend_of: Vec<usize>,
    pub(super) components: Vec<(ComponentRole, PodSource)>,
    /// The labels of each namespace. `None` if they could not be read.
    namespaces: Option<HashMap<String, Labels>>,
}

impl ClusterModel {
    /// `objects` are Services, workloads and pods. Pods stand in where no workload is known.
    pub fn new(
        webhooks: &[Registration],
        catalog: &ResourcesAndNamespaces,
        objects: &[Value],
    ) -> Self {
        let mut webhooks = webhooks.to_vec();
        let mut by_address = BTreeMap::<_, Vec<usize>>::new();
        for (index, webhook) in webhooks.iter_mut().enumerate() {
            // A bypass ends, so what counts is the webhook as it is without one.
            webhook
                .match_conditions
                .retain(|condition| !condition.name.starts_with(CONDITION_PREFIX));
            by_address
                .entry(BackendAddress::of(webhook))
                .or_default()
                .push(index);
        }
        let index = ObjectIndex::new(objects);
        let backends: Vec<_> = by_address
            .into_iter()
            .map(|(address, served)| index.backend(address, served))
            .collect();
        let mut backend_of = vec![0; webhooks.len()];
        for (position, backend) in backends.iter().enumerate() {
            for webhook in &backend.webhooks {
                backend_of[*webhook] = position;
            }
        }
        let component = |workload: &Value| {
            let selector = typed(workload.at("/spec/selector/matchLabels"));
            Some((
                ComponentRole::of(workload)?,
                PodSource::of(workload, selector)?,
            ))
        };
        let namespaces = catalog.namespaces.as_ref().map(|all| {
            all.iter()
                .map(|namespace| (namespace.name().to_owned(), namespace.labels().clone()))
                .collect()
        });
        let mut model = Self {
            webhooks,
            backends,
            backend_of,
            components: objects.iter().filter_map(component).collect(),
            namespaces,
        };
        if model.has_network_plugin() {
            model
                .components
                .retain(|(role, _)| *role != ComponentRole::PossibleNetworkPlugin);
        }
        model
    }

    /// Whether a DaemonSet is known to be the network plugin.
    pub fn has_network_plugin(&self) -> bool {
        self.components
            .iter()
            .any(|(role, _)| *role == ComponentRole::NetworkPlugin)
    }

    /// Takes it that the network plugin's pods are in `kube-system`, as they nearly always are.
    pub fn assume_network_plugin(&mut self) {
        let mut source = PodSource::partly_known("kube-system", Labels::new());
        source.title = "a DaemonSet in kube-system".into();
        source.pod["spec"]["hostNetwork"] = true.into();
        source.controller = controller_of(&json!({"apiVersion": "apps/v1", "kind": "DaemonSet"}));
        source.is_partly_known = false;
        self.components.push((ComponentRole::NetworkPlugin, source));
    }

    /// Whether nodes need the pods of this workload, which is given by its title.
    pub fn is_needed_by_nodes(&self, title: &str) -> bool {
        self.components
            .iter()
            .any(|(_, source)| source.title == title)
    }

    pub fn backend_of(&self, webhook: usize) -> &Backend {
        &self.backends[self.backend_of[webhook]]
    }

    pub(super) fn are_namespaces_known(&self) -> bool {
        self.namespaces.is_some()
    }

    /// The labels of a namespace, which has at least the one with its name.
    pub(super) fn namespace_labels(&self, name: &str) -> Labels {
        let known = self.namespaces.as_ref().and_then(|all| all.get(name));
        let mut labels = known.cloned().unwrap_or_default();
        labels.insert(labels::NAMESPACE_NAME.into(), name.into());
        labels
    }
}

impl PodSource {
    fn of(workload: &Value, selector: Labels) -> Option<Self> {
        let parent = intermediate_of(workload).unwrap_or_else(|| workload.clone());
        let (pod, controller) = match workload.kind() {
            "Pod" => (
                workload.clone(),
                controller_of(workload.at("/metadata/ownerReferences/0")),
            ),
            _ => (pod_of(workload)?, controller_of(&parent)),
        };
        Some(Self {
            title: workload.title(),
            pod,
            controller,
            selector,
            is_partly_known: false,
        })
    }

    fn partly_known(namespace: &str, selector: Labels) -> Self {
        Self {
            title: format!("its workload in {namespace}"),
            pod: json!({"kind": "Pod", "metadata": {"namespace": namespace, "labels": selector}, "spec": {}}),
            controller: None,
            selector,
            is_partly_known: true,
        }
    }
}

/// Services by name, and whatever has a pod template by its namespace and each label of that.
struct ObjectIndex<'a> {
    services: HashMap<(&'a str, &'a str), &'a Value>,
    by_label: HashMap<(&'a str, &'a str, &'a str), Vec<&'a Value>>,
}

impl<'a> ObjectIndex<'a> {
    fn new(objects: &'a [Value]) -> Self {
        let mut index = Self {
            services: HashMap::new(),
            by_label: HashMap::new(),
        };
        for object in objects {
            if object.kind() == "Service" && object["apiVersion"] == "v1" {
                index
                    .services
                    .insert((object.namespace(), object.name()), object);
            } else if let Some(template) = template(object) {
                for (key, value) in template
                    .at("/metadata/labels")
                    .as_object()
                    .into_iter()
                    .flatten()
                {
                    index
                        .by_label
                        .entry((object.namespace(), key, value.text("")))
                        .or_default()
                        .push(object);
                }
            }
        }
        index
    }

    fn backend(&self, address: BackendAddress, webhooks: Vec<usize>) -> Backend {
        let mut backend = Backend {
            address,
            webhooks,
            doubt: None,
            service_labels: Labels::new(),
            workloads: Vec::new(),
        };
        let BackendAddress::Service(name) = &backend.address else {
            return backend;
        };
        let Some(service) = self.services.get(&(&*name.namespace, &*name.name)) else {
            backend.doubt = Some("its Service was not found".into());
            backend
                .workloads
                .push(PodSource::partly_known(&name.namespace, Labels::new()));
            return backend;
        };
        let selector: Labels = typed(service.at("/spec/selector"));
        if selector.is_empty() || service.at("/spec/type") == "ExternalName" {
            return backend;
        }
        backend.service_labels = typed(service.at("/metadata/labels"));
        let with_label = |(key, value): (&String, &String)| {
            let found = self.by_label.get(&(&*name.namespace, key, value));
            found.cloned().unwrap_or_default()
        };
        let count = |(key, value): &(&String, &String)| {
            self.by_label
                .get(&(&*name.namespace, key, value))
                .map(Vec::len)
        };
        let mut selected = selector
            .iter()
            .min_by_key(count)
            .map(with_label)
            .unwrap_or_default();
        selected.retain(|object| service_selects(service, object));
        let (pods, mut workloads): (Vec<_>, Vec<_>) = selected
            .into_iter()
            .partition(|object| object.kind() == "Pod");
        if workloads.is_empty() {
            workloads.extend(pods.first());
            if pods
                .iter()
                .all(|pod| pod.list("/metadata/ownerReferences").is_empty())
            {
                backend.doubt = Some("no workload was found that would make its pods".into());
            }
        }
        backend.workloads = workloads
            .into_iter()
            .filter_map(|workload| PodSource::of(workload, selector.clone()))
            .collect();
        if backend.workloads.is_empty() {
            backend
                .workloads
                .push(PodSource::partly_known(&name.namespace, selector));
        }
        backend
    }
}
