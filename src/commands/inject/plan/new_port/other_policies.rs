//! IndexedObjects that may stand between the apiserver and the sidecar's port, and that `inject`
//! does not edit.

use std::collections::BTreeSet;

use kube::core::SelectorExt;
use serde_json::{Value, json};

use crate::cluster::labels;
use crate::cluster::ports::SERVICE_NAME_LABEL;
use crate::cluster::ports::list_holds;
use crate::commands::inject::plan::ports::PodPorts;
use crate::util::json::Fields;
use crate::webhooks::workload::{
    IndexKey, IndexedObjects, WebhookWorkload, group, is_in, is_network_policy,
};

/// A kind of policy of a network plugin or a mesh, which may have rules about ports.
pub struct PolicyKind {
    pub group: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
    pub is_namespaced: bool,
}

impl PolicyKind {
    /// The policies of this kind that may apply in the namespace.
    fn reaching<'a>(
        &self,
        objects: IndexedObjects<'a>,
        namespace: &str,
    ) -> Vec<(usize, &'a Value)> {
        let within = |namespace| {
            objects.under(
                [IndexKey::Kind(self.group.into(), self.kind.into())],
                namespace,
            )
        };
        let mut found: Vec<_> = within(if self.is_namespaced { namespace } else { "" }).collect();
        if self.group.ends_with("istio.io") {
            found.extend(within(ISTIO_ROOT));
        }
        found
    }
}

const fn namespaced(group: &'static str, kind: &'static str, plural: &'static str) -> PolicyKind {
    PolicyKind {
        group,
        kind,
        plural,
        is_namespaced: true,
    }
}

const fn cluster_wide(group: &'static str, kind: &'static str, plural: &'static str) -> PolicyKind {
    PolicyKind {
        group,
        kind,
        plural,
        is_namespaced: false,
    }
}

pub const POLICY_KINDS: [PolicyKind; 17] = [
    namespaced("cilium.io", "CiliumNetworkPolicy", "ciliumnetworkpolicies"),
    cluster_wide(
        "cilium.io",
        "CiliumClusterwideNetworkPolicy",
        "ciliumclusterwidenetworkpolicies",
    ),
    namespaced("projectcalico.org", "NetworkPolicy", "networkpolicies"),
    cluster_wide(
        "projectcalico.org",
        "GlobalNetworkPolicy",
        "globalnetworkpolicies",
    ),
    namespaced("crd.projectcalico.org", "NetworkPolicy", "networkpolicies"),
    cluster_wide(
        "crd.projectcalico.org",
        "GlobalNetworkPolicy",
        "globalnetworkpolicies",
    ),
    namespaced("crd.antrea.io", "NetworkPolicy", "networkpolicies"),
    cluster_wide(
        "crd.antrea.io",
        "ClusterNetworkPolicy",
        "clusternetworkpolicies",
    ),
    cluster_wide(
        "policy.networking.k8s.io",
        "AdminNetworkPolicy",
        "adminnetworkpolicies",
    ),
    cluster_wide(
        "policy.networking.k8s.io",
        "BaselineAdminNetworkPolicy",
        "baselineadminnetworkpolicies",
    ),
    cluster_wide(
        "policy.networking.k8s.io",
        "ClusterNetworkPolicy",
        "clusternetworkpolicies",
    ),
    namespaced(
        "security.istio.io",
        "PeerAuthentication",
        "peerauthentications",
    ),
    namespaced(
        "security.istio.io",
        "AuthorizationPolicy",
        "authorizationpolicies",
    ),
    namespaced("networking.istio.io", "Sidecar", "sidecars"),
    namespaced("networking.istio.io", "EnvoyFilter", "envoyfilters"),
    namespaced("policy.linkerd.io", "Server", "servers"),
    namespaced(
        "vpcresources.k8s.aws",
        "SecurityGroupPolicy",
        "securitygrouppolicies",
    ),
];

/// Istio applies the policies of this namespace to the whole mesh, unless it is told another.
pub const ISTIO_ROOT: &str = "istio-system";

/// Where those kinds keep a selector of pods.
const SELECTORS: [&str; 5] = [
    "/endpointSelector",
    "/podSelector",
    "/selector",
    "/subject/pods/podSelector",
    "/workloadSelector",
];

/// The port that calls arrive on, before and after.
#[derive(Clone, Copy)]
struct PortChange<'a> {
    from: u16,
    to: u16,
    /// The old port's name, unless it is sure to lead to the new one.
    name: Option<&'a str>,
}

/// A warning for each object that treats the sidecar's new port otherwise than the webhook's.
pub fn warnings(
    objects: IndexedObjects<'_>,
    workload: &WebhookWorkload,
    ports: PodPorts,
    name_follows: bool,
) -> BTreeSet<String> {
    let change = PortChange {
        from: workload.port,
        to: ports.sidecar,
        name: if name_follows {
            None
        } else {
            workload.port_name.as_deref()
        },
    };
    let PortChange { from, to, .. } = change;
    let warning = |object: &Value| {
        if lists_endpoints_by_hand(object, objects, workload) {
            let title = object.title();
            return Some(format!(
                "{title} lists the port {from} for a Service with no selector. If its addresses \
                 are these pods, \
                 calls through it go round the sidecar; after the rollout, change the port to {to}"
            ));
        }
        let (subject, step) = if is_security_group(object, workload) {
            (
                "gives these pods security groups of their own",
                "make them admit",
            )
        } else if limits_ingress(object, workload, change) {
            ("has rules for particular ports", "make it admit")
        } else if limits_callers(object, workload, change) {
            (
                "limits the ports on which other pods reach these",
                "if calls come through those, make it admit",
            )
        } else {
            return None;
        };
        let title = object.title();
        Some(format!(
            "{title} ({}) {subject}, and MAY BLOCK THE SIDECAR. `inject` does not edit it: before \
             the rollout, \
             {step} the port {to} by number wherever the webhook's port is admitted",
            group(object)
        ))
    };
    let nearby = objects.under(
        [IndexKey::Endpoints, IndexKey::EgressPolicy],
        &workload.namespace,
    );
    let policies = POLICY_KINDS
        .iter()
        .flat_map(|known| known.reaching(objects, &workload.namespace));
    nearby
        .chain(policies)
        .filter_map(|(_, object)| warning(object))
        .collect()
}

/// The parts of a policy of a known kind that may select the workload's pods.
fn specs_for<'a>(object: &'a Value, workload: &WebhookWorkload) -> Vec<&'a Value> {
    let kind = object.kind();
    let is_it = |known: &PolicyKind| known.kind == kind && known.group == group(object);
    if !POLICY_KINDS.iter().any(is_it) {
        return Vec::new();
    }
    let specs = object
        .get("spec")
        .filter(|spec| spec.is_object())
        .into_iter()
        .chain(object.list("/specs"));
    let selects = |spec: &&Value| SELECTORS.iter().all(|at| may_select(spec.at(at), workload));
    specs.filter(selects).collect()
}

/// A selector that cannot be judged here, such as Calico's expression, may select anything.
fn may_select(selector: &Value, workload: &WebhookWorkload) -> bool {
    let selector = match selector.get("labels") {
        Some(labels) => json!({"matchLabels": labels}),
        None => selector.clone(),
    };
    // Cilium also selects by labels that it makes up, and by a label's source.
    let text = selector
        .to_string()
        .replace("\"k8s:", "\"")
        .replace("\"any:", "\"");
    let is_made_up = ["io.kubernetes.", "io.cilium.", "reserved:"]
        .iter()
        .any(|prefix| text.contains(prefix));
    let selector = serde_json::from_str(&text).unwrap_or_default();
    is_made_up || labels::parse(selector).matches(&workload.pod_labels())
}

fn is_security_group(object: &Value, workload: &WebhookWorkload) -> bool {
    object.kind() == "SecurityGroupPolicy" && !specs_for(object, workload).is_empty()
}

fn limits_ingress(object: &Value, workload: &WebhookWorkload, change: PortChange<'_>) -> bool {
    let specs = specs_for(object, workload);
    specs.iter().any(|spec| tells_apart(spec, change))
}

/// The egress rules of a caller, such as a konnectivity agent or a hosted apiserver.
fn limits_callers(object: &Value, workload: &WebhookWorkload, change: PortChange<'_>) -> bool {
    let is_these_pods = |peer: &Value| {
        let is_near = !peer["namespaceSelector"].is_null() || is_in(object, &workload.namespace);
        is_near && peer["podSelector"].is_object() && may_select(&peer["podSelector"], workload)
    };
    let limits =
        |rule: &Value| rule.list("/to").iter().any(is_these_pods) && tells_apart(rule, change);
    is_network_policy(object) && object.list("/spec/egress").iter().any(limits)
}

fn lists_endpoints_by_hand(
    object: &Value,
    objects: IndexedObjects<'_>,
    workload: &WebhookWorkload,
) -> bool {
    let (service, sets) = match object.kind() {
        "Endpoints" => (Some(object.name()), object.list("/subsets")),
        "EndpointSlice" => (
            object["metadata"]["labels"][SERVICE_NAME_LABEL].as_str(),
            std::slice::from_ref(object),
        ),
        _ => return false,
    };
    let has_selector = service.is_some_and(|name| {
        let mut named = objects.named("Service", name, "");
        named.any(|(_, service)| service.at("/spec/selector").is_object())
    });
    let mut ports = sets.iter().flat_map(|set| set.list("/ports"));
    !has_selector && ports.any(|port| port["port"] == workload.port)
}

/// Whether any field about ports, outside the egress rules, treats the two differently.
fn tells_apart(value: &Value, change: PortChange<'_>) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| tells_apart(item, change)),
        Value::Object(members) => members.iter().any(|(key, member)| match key {
            _ if key.starts_with("egress") => false,
            // An Istio condition: `{key: destination.port, values: […]}`.
            _ if key.to_ascii_lowercase().contains("port")
                || value["key"] == "destination.port" =>
            {
                covers(member, change.from, change.name) != covers(member, change.to, None)
            }
            _ => tells_apart(member, change),
        }),
        _ => false,
    }
}

/// Whether the port is anywhere in the value: as a number, a name, a key or within a range.
fn covers(value: &Value, port: u16, name: Option<&str>) -> bool {
    let number = |key: &str| {
        value[key]
            .as_u64()
            .or_else(|| value[key].as_str()?.parse().ok())
    };
    let in_range = |(first, last)| {
        let range = number(first).zip(number(last));
        range.is_some_and(|(first, last)| (first..=last).contains(&port.into()))
    };
    match value {
        Value::String(text) => list_holds(text, port) || Some(text.as_str()) == name,
        Value::Array(items) => items.iter().any(|item| covers(item, port, name)),
        Value::Object(members) => {
            [("port", "endPort"), ("start", "end")]
                .into_iter()
                .any(in_range)
                || members
                    .iter()
                    .any(|(key, member)| list_holds(key, port) || covers(member, port, name))
        }
        other => *other == port,
    }
}
