//! Whose a certificate is, when it is not the webhook's.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Pod;
use kube::core::SelectorExt;

use super::MessageAndFix;
use crate::cluster::{HasMetadata, ObjectName, ServiceFields};
use crate::commands::check::evidence::{Evidence, PodOwner};
use crate::commands::check::fix::Fix;
use crate::pods::PodFields;
use crate::util::text::some_of;
use crate::webhooks::Registration;

/// The port of every kubelet, which some webhooks take because firewalls leave it open.
const KUBELET_PORT: u16 = 10250;
/// Parts of the names in the certificates that ingress controllers serve when no route fits.
const INGRESS_DEFAULTS: [&str; 4] = [
    "ingress.local",
    "Ingress Controller Fake Certificate",
    "TRAEFIK DEFAULT CERT",
    ".traefik.default",
];

/// Which other server answered, if a certificate with these names is another server's.
pub fn identify(
    evidence: &Evidence,
    webhook: &Registration,
    names: &[String],
    pod_port: Option<u16>,
) -> Option<MessageAndFix> {
    if is_meant_for(webhook, names) {
        return None;
    }
    if let Some(identity) = names.iter().find(|name| is_mesh_identity(name)) {
        return Some(MessageAndFix {
            message: format!(
                "the certificate is the mesh identity {identity}: a mesh proxy answered, not the \
                 webhook"
            ),
            fix: Fix::ExcludeFromMesh { port: pod_port },
        });
    }
    if let Some(name) = names.iter().find(|name| is_ingress_default(name)) {
        return Some(MessageAndFix {
            message: format!(
                "the certificate is an ingress controller's default ({name}): its public port \
                 answered, not the webhook"
            ),
            fix: follow_target(webhook),
        });
    }
    // Ahead of nodes, since a control plane's certificate has its node's name too.
    if let Some(other) = other_service(evidence, webhook, names) {
        return Some(MessageAndFix {
            message: format!(
                "the certificate is for the Service {other}: that one's server answered, not the \
                 webhook"
            ),
            fix: follow_target(webhook),
        });
    }
    let is_kubelet_port = pod_port == Some(KUBELET_PORT);
    let known = names
        .iter()
        .find_map(|name| known_node(evidence, webhook, name, is_kubelet_port));
    let node = known.or_else(|| {
        names
            .iter()
            .find_map(|name| node_by_form(name, is_kubelet_port))
    })?;
    let whose = format!(
        "the certificate is for the node {node} ({})",
        some_of(names, 3)
    );
    if is_kubelet_port {
        return Some(MessageAndFix {
            message: format!(
                "{whose} and the pod port is {KUBELET_PORT}: the kubelet answered, not the webhook"
            ),
            fix: Fix::LeaveKubeletPort,
        });
    }
    Some(MessageAndFix {
        message: format!(
            "{whose}: the kubelet or another server on that node answered, not the webhook"
        ),
        fix: follow_target(webhook),
    })
}

/// For a certificate that `caBundle` did not sign: whether the pod is that of another Service that
/// exists, as when two operators in one namespace have the same labels.
pub fn another_programs_pod(
    evidence: &Evidence,
    webhook: &Registration,
    names: &[String],
    pod: &Pod,
) -> Option<MessageAndFix> {
    let own = webhook.service()?.service;
    let mut services = names.iter().filter_map(|name| service_in(name));
    let other = services.find(|name| *name != own && evidence.any_service(name).is_some())?;
    let message = format!(
        "the Service {own} selects a pod of {}, whose certificate is for the Service {other} and from \
         another CA: another program answers, not the webhook",
        PodOwner::of(pod)
    );
    (!is_meant_for(webhook, names)).then_some(MessageAndFix {
        message,
        fix: Fix::NarrowServiceSelector(own),
    })
}

/// As `identify`, for a certificate that `caBundle` did not sign either, where less evidence will
/// do.
pub fn identify_untrusted(webhook: &Registration, names: &[String]) -> Option<MessageAndFix> {
    let own = webhook.service()?.service;
    let services: Vec<_> = names.iter().filter_map(|name| service_in(name)).collect();
    let is_alike = |other: &ObjectName| other.name == own.name || other.namespace == own.namespace;
    if services.iter().any(is_alike) || is_meant_for(webhook, names) {
        return None;
    }
    let other = services.first()?;
    Some(MessageAndFix {
        message: format!(
            "the certificate is for the Service {other} and from another CA: some other server \
             seems to answer, not the webhook"
        ),
        fix: follow_target(webhook),
    })
}

fn follow_target(webhook: &Registration) -> Fix {
    Fix::FollowTarget(webhook.service().map(|reference| reference.service))
}

fn is_mesh_identity(name: &str) -> bool {
    name.starts_with("spiffe://") || name.contains(".identity.linkerd.")
}

fn is_ingress_default(name: &str) -> bool {
    INGRESS_DEFAULTS.iter().any(|part| name.contains(part))
}

/// The Service in `NAME.NAMESPACE.svc`, with or without the cluster's domain.
fn service_in(name: &str) -> Option<ObjectName> {
    match name.split('.').collect::<Vec<_>>()[..] {
        [name, namespace, "svc", ..] => Some(ObjectName {
            namespace: namespace.into(),
            name: name.into(),
        }),
        _ => None,
    }
}

/// Whether one of the names is the webhook's, if only in a form that the apiserver does not dial.
fn is_meant_for(webhook: &Registration, names: &[String]) -> bool {
    let host = webhook
        .destination()
        .map(|target| format!("{}.", target.host))
        .unwrap_or_default();
    let mut names = names.iter().map(|name| format!("{name}."));
    names.any(|name| host.starts_with(&name) || name.starts_with(&host))
}

/// The node of this cluster that has this name or address.
fn known_node<'a>(
    evidence: &'a Evidence,
    webhook: &Registration,
    name: &str,
    is_kubelet_port: bool,
) -> Option<&'a str> {
    // A webhook on the host's network has its node's IP address too.
    let may_be_own_address = !is_kubelet_port && name.parse::<IpAddr>().is_ok();
    for node in &evidence.nodes {
        let has_address = node.addresses.iter().any(|address| address == name);
        if node.name == name || (has_address && !may_be_own_address) {
            return Some(&node.name);
        }
    }
    let pods = evidence.pods(webhook).iter();
    pods.filter_map(|pod| pod.spec()?.node_name.as_deref())
        .find(|node| *node == name)
}

/// The node in a name that has the form of a kubelet's: `system:node:NAME`, `NAME@SECONDS` if the
/// kubelet signed it itself, or a cloud's host name.
fn node_by_form(name: &str, is_kubelet_port: bool) -> Option<&str> {
    if let Some(node) = name.strip_prefix("system:node:") {
        return Some(node);
    }
    if let Some((node, seconds)) = name.split_once('@')
        && seconds.parse::<u64>().is_ok()
    {
        return Some(node);
    }
    let is_cloud_host =
        name.starts_with("ip-") || name.starts_with("fargate-") || name.ends_with(".internal");
    if is_kubelet_port && is_cloud_host {
        Some(name)
    } else {
        None
    }
}

/// Another Service that exists, and that does not simply stand before the same workload.
fn other_service(
    evidence: &Evidence,
    webhook: &Registration,
    names: &[String],
) -> Option<ObjectName> {
    // A URL or an ExternalName may well lead to a Service on purpose.
    webhook.service()?;
    let external_name = evidence
        .service(webhook)
        .and_then(ServiceFields::external_name);
    let alias = external_name.and_then(service_in);
    let pods = evidence.pods(webhook);
    let is_one_workload = pods.iter().map(PodOwner::of).collect::<BTreeSet<_>>().len() == 1;
    let is_other = |name: &ObjectName| {
        let Some(service) = evidence.any_service(name) else {
            return name.name == "kubernetes" && name.namespace == "default";
        };
        let selector = service.pod_selector();
        let selects = |pod: &Pod| {
            pod.namespace() == name.namespace
                && selector
                    .as_ref()
                    .is_some_and(|selector| selector.matches(pod.labels()))
        };
        !(is_one_workload && pods.iter().all(selects))
    };
    let mut services = names.iter().filter_map(|name| service_in(name));
    services.find(|name| alias.as_ref() != Some(name) && is_other(name))
}
