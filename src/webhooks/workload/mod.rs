//! A workload that serves webhooks, as its manifest shows it.

mod find;
mod index;
mod known_programs;
mod settings;

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::ContainerPort;
use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::{Registration, WebhookSelector};
use crate::cluster::{Labels, ObjectName, labels, ports};
use crate::pods::spec::CONTAINER;
use crate::util::json::{Fields, typed};

pub use find::find;
pub use index::{IndexKey, IndexedObjects, ObjectIndex};
pub use settings::{Setting, SettingLocation};

/// Which webhooks to start from. With no field, all that the objects register.
#[derive(Default)]
pub struct WorkloadQuery {
    pub webhook: Option<WebhookSelector>,
    pub service: Option<ObjectName>,
    pub service_port: Option<u16>,
    /// With the pod port that serves the webhook.
    pub workload: Option<(WorkloadName, u16)>,
    /// For objects that name none.
    pub namespace: Option<String>,
}

/// `KIND/NAME`, with the kind as kubectl takes it.
#[derive(Clone)]
pub struct WorkloadName {
    kind: String,
    name: String,
}

impl FromStr for WorkloadName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.trim().split_once('/');
        let (kind, name) = parts.ok_or("give KIND/NAME, as in Deployment/policy")?;
        let kind = kind.split('.').next().unwrap_or(kind).to_ascii_lowercase();
        let kind = match kind.as_str() {
            "deploy" => "deployment",
            "ds" => "daemonset",
            "sts" => "statefulset",
            other => other.trim_end_matches('s'),
        };
        Ok(Self {
            kind: kind.into(),
            name: name.into(),
        })
    }
}

impl WorkloadName {
    pub fn names(&self, object: &Value) -> bool {
        object.kind().eq_ignore_ascii_case(&self.kind) && object.name() == self.name
    }
}

/// A Service port that leads to the webhook's port.
pub struct ServiceRoute {
    /// The position of the Service among the objects.
    pub service: usize,
    pub port: u16,
    /// Whether its `targetPort` is the name of the pod's port, and not the number.
    pub by_name: bool,
}

/// A workload that serves webhooks.
pub struct WebhookWorkload {
    /// Its position among the objects, and the object as it was.
    pub position: usize,
    pub object: Value,
    pub namespace: String,
    /// Empty if it is not known.
    pub service_name: String,
    /// Labels that its pods give themselves once they serve.
    runtime_labels: Labels,
    /// The container that serves the webhook, and its port.
    pub container: Value,
    pub port: u16,
    pub port_name: Option<String>,
    pub routes: Vec<ServiceRoute>,
    pub webhooks: Vec<Registration>,
}

/// The pod template of anything that runs pods for good.
pub fn template(object: &Value) -> Option<&Value> {
    let template = if object.kind() == "Pod" {
        object
    } else {
        object.at("/spec/template")
    };
    let is_helm_hook = object["metadata"]["annotations"]["helm.sh/hook"].is_string();
    let ends = object.kind() == "Job" || (object.kind() == "Pod" && is_helm_hook);
    (!ends && !template.list("/spec/containers").is_empty()).then_some(template)
}

/// A pod spec's containers and init containers.
pub fn containers(pod_spec: &Value) -> impl Iterator<Item = &Value> {
    pod_spec
        .list("/containers")
        .iter()
        .chain(pod_spec.list("/initContainers"))
}

/// The Secret sources of a volume. A projected volume may have several.
pub fn secret_sources(volume: &Value) -> impl Iterator<Item = &Value> {
    let sources = std::iter::once(volume).chain(volume.list("/projected/sources"));
    sources.filter_map(|source| source.get("secret"))
}

pub fn secret_name(source: &Value) -> &str {
    source["secretName"]
        .as_str()
        .unwrap_or(source.text("/name"))
}

fn pod_labels(workload: &Value) -> Labels {
    template(workload).map_or_else(Labels::new, |template| {
        typed(template.at("/metadata/labels"))
    })
}

/// A Service with no selector selects nothing.
pub fn service_selects(service: &Value, workload: &Value) -> bool {
    selects(service, &pod_labels(workload))
}

fn selects(service: &Value, labels: &Labels) -> bool {
    let wanted: Labels = typed(service.at("/spec/selector"));
    !wanted.is_empty() && kube::core::Selector::from_iter(wanted).matches(labels)
}

fn pod_selector(policy: &Value) -> kube::core::Selector {
    labels::parse(typed(policy.at("/spec/podSelector")))
}

/// The API group of an object, which is empty for the core group.
pub fn group(object: &Value) -> &str {
    let version = object.text("/apiVersion");
    version.split_once('/').map_or("", |(group, _)| group)
}

/// Calico and Antrea each have a kind of the same name.
pub fn is_network_policy(object: &Value) -> bool {
    let prefix = || object.text("/apiVersion").split('/').next();
    object.kind() == "NetworkPolicy"
        && matches!(prefix(), Some("" | "networking.k8s.io" | "extensions"))
}

fn is_tcp(port: &Value) -> bool {
    ports::is_tcp(&typed(&port["protocol"]))
}

fn port_behind(pod_spec: &Value, service_port: &Value) -> Option<u16> {
    let declared = containers(pod_spec).flat_map(|container| container.list("/ports"));
    let declared: Vec<ContainerPort> = declared.map(typed).collect();
    ports::target_number(&typed(service_port), &declared).filter(|port| *port > 0)
}

fn declaration(container: &Value, port: u16) -> Option<&Value> {
    let mut declared = container.list("/ports").iter();
    declared.find(|declared| declared.port("/containerPort") == Some(port) && is_tcp(declared))
}

/// `helm template` leaves the namespace out, so an object without one may be in any.
pub fn is_in(object: &Value, namespace: &str) -> bool {
    let own = object.namespace();
    own.is_empty() || namespace.is_empty() || own == namespace
}

impl WebhookWorkload {
    /// With no routes and no webhooks yet.
    fn serving(
        objects: &[Value],
        position: usize,
        port: u16,
        service: &ObjectName,
    ) -> Result<Self> {
        let object = &objects[position];
        let pod = template(object).map_or(&Value::Null, |template| &template["spec"]);
        if containers(pod).any(|container| container["name"] == CONTAINER) {
            bail!(
                "{} has a container named {CONTAINER} that `inject` did not add; take it out first",
                object.title()
            );
        }
        let declaring = containers(pod).find(|container| declaration(container, port).is_some());
        let container = declaring
            .or_else(|| likely_server(pod, port))
            .with_context(|| {
                format!(
                    "no container of {} declares the port {port}; add it to the `ports` of the one \
                 that serves the webhook",
                    object.title()
                )
            })?;
        let port_name = declaration(container, port).and_then(|declared| declared["name"].as_str());
        Ok(Self {
            position,
            object: object.clone(),
            namespace: service.namespace.clone(),
            service_name: service.name.clone(),
            runtime_labels: Labels::new(),
            container: container.clone(),
            port,
            port_name: port_name.map(Into::into),
            routes: Vec::new(),
            webhooks: Vec::new(),
        })
    }

    pub fn pod_labels(&self) -> Labels {
        let mut labels = pod_labels(&self.object);
        labels.extend(self.runtime_labels.clone());
        labels
    }

    pub fn pod(&self) -> &Value {
        template(&self.object).map_or(&Value::Null, |template| &template["spec"])
    }

    /// The name for which the apiserver verifies the webhook's certificate, if it is known.
    pub fn server_name(&self) -> Option<String> {
        if self.service_name.is_empty() || self.namespace.is_empty() {
            return None;
        }
        Some(format!("{}.{}.svc", self.service_name, self.namespace))
    }

    /// The volume of the pod that has this name.
    pub fn volume(&self, name: &str) -> Option<&Value> {
        let mut volumes = self.pod().list("/volumes").iter();
        volumes.find(|volume| volume["name"] == name)
    }

    /// The names of the Secrets that a volume of the pod holds.
    pub fn secrets_in_volume(&self, name: &str) -> Vec<&str> {
        let sources = self.volume(name).into_iter().flat_map(secret_sources);
        sources.map(secret_name).collect()
    }

    pub fn service_account(&self) -> &str {
        let fields = ["serviceAccountName", "serviceAccount"];
        let named = fields.iter().find_map(|field| self.pod()[field].as_str());
        named.unwrap_or("default")
    }

    pub fn uses_host_network(&self) -> bool {
        self.pod()["hostNetwork"] == true
    }

    /// The name of the Role and RoleBinding that let the sidecar read a Secret.
    pub fn role_name(&self) -> String {
        format!("{}-{CONTAINER}", self.object.name())
    }

    /// The Services or NetworkPolicies, whichever `kind` names, that select these pods.
    pub fn selecting<'a>(
        &self,
        objects: IndexedObjects<'a>,
        kind: &str,
    ) -> Vec<(usize, &'a Value)> {
        let labels = self.pod_labels();
        let does_select = |object: &Value| match kind {
            "Service" => selects(object, &labels),
            _ => pod_selector(object).matches(&labels),
        };
        let candidates = objects.maybe_selecting(labels.clone(), &self.namespace);
        candidates
            .filter(|(_, object)| object.kind() == kind && does_select(object))
            .collect()
    }

    /// The pod port that a Service port leads to in these pods.
    pub fn port_behind(&self, service_port: &Value) -> Option<u16> {
        port_behind(self.pod(), service_port)
    }
}

/// For a port that nothing declares: the only container, or the one whose arguments name it.
fn likely_server(pod: &Value, port: u16) -> Option<&Value> {
    match pod.list("/containers") {
        [only] => Some(only),
        several => several.iter().find(|container| {
            json!([container["command"], container["args"], container["env"]])
                .to_string()
                .contains(&port.to_string())
        }),
    }
}

#[cfg(test)]
impl WebhookWorkload {
    /// The Deployment `hooks/hook`, whose one container serves the Service `hook` on port 8443.
    pub fn sample(container: Value) -> Self {
        Self::sample_with_pod(json!({"containers": [container]}), 8443)
    }

    pub fn sample_with_pod(mut pod: Value, port: u16) -> Self {
        pod["containers"][0]["name"] = "server".into();
        let object = json!({
            "kind": "Deployment",
            "metadata": {"name": "hook", "namespace": "hooks"},
            "spec": {"template": {"spec": pod}},
        });
        Self::serving(&[object], 0, port, &"hooks/hook".parse().unwrap()).unwrap()
    }
}
