//! Whose a certificate is, when it is not the webhook's.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::core::SelectorExt;

use super::pods::workload;
use super::survey::Survey;
use crate::cluster::{Object, ObjectName, ServiceFields};
use crate::pods::PodFields;
use crate::util::text::some_of;
use crate::webhooks::Registration;

const KUBELET_PORT: u16 = 10250;
const NO_REISSUE: &str = "a new certificate will not help";
/// Parts of the names in the certificates that ingress controllers serve when no route fits.
const INGRESS_DEFAULTS: [&str; 4] = [
    "ingress.local",
    "Ingress Controller Fake Certificate",
    "TRAEFIK DEFAULT CERT",
    ".traefik.default",
];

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
    names
        .iter()
        .map(|name| format!("{name}."))
        .any(|name| host.starts_with(&name) || name.starts_with(&host))
}

fn node_in(
    survey: &Survey,
    webhook: &Registration,
    names: &[String],
    port: Option<u16>,
) -> Option<String> {
    let pods = survey.pods(webhook);
    let is_kubelets_port = port == Some(KUBELET_PORT);
    let known = |name: &str| {
        let mut hosts = pods
            .iter()
            .filter_map(|pod| pod.spec()?.node_name.as_deref());
        // A webhook on the host's network has its node's address too.
        let is_telling = is_kubelets_port || name.parse::<std::net::IpAddr>().is_err();
        let mut nodes = survey.neighbours.nodes.iter();
        let node = nodes.find(|node| {
            node.name == name
                || (is_telling && node.addresses.iter().any(|address| address == name))
        });
        node.map(|node| node.name.as_str())
            .or(hosts.find(|host| *host == name))
            .map(str::to_owned)
    };
    // A kubelet's Common Name is `system:node:NAME`, or `NAME@SECONDS` if it signed it itself.
    let by_form = |name: &str| {
        let self_signed = name
            .split_once('@')
            .filter(|(_, time)| time.parse::<u64>().is_ok());
        let is_clouds =
            name.starts_with("ip-") || name.starts_with("fargate-") || name.ends_with(".internal");
        let node = name
            .strip_prefix("system:node:")
            .or(self_signed.map(|(node, _)| node));
        node.or((is_kubelets_port && is_clouds).then_some(name))
            .map(str::to_owned)
    };
    let mut all = names.iter();
    all.clone()
        .find_map(|name| known(name))
        .or_else(|| all.find_map(|name| by_form(name)))
}

/// Another Service that exists, and that does not simply stand before the same workload.
fn rival_in(survey: &Survey, webhook: &Registration, names: &[String]) -> Option<ObjectName> {
    // A URL or an ExternalName may well lead to a Service on purpose.
    webhook.service()?;
    let alias = survey
        .service(webhook)
        .and_then(ServiceFields::external_name)
        .and_then(service_in);
    let pods = survey.pods(webhook);
    let is_one_workload = pods.iter().map(workload).collect::<BTreeSet<_>>().len() == 1;
    let is_rival = |name: &ObjectName| match survey.neighbours.service(&name.namespace, &name.name)
    {
        Some(other) => {
            let selector = other.pod_selector();
            let selects = |pod: &Pod| {
                pod.namespace() == name.namespace
                    && selector
                        .as_ref()
                        .is_some_and(|selector| selector.matches(pod.labels()))
            };
            !(is_one_workload && pods.iter().all(selects))
        }
        None => name.name == "kubernetes" && name.namespace == "default",
    };
    names
        .iter()
        .filter_map(|name| service_in(name))
        .filter(|name| alias.as_ref() != Some(name))
        .find(is_rival)
}

fn follow_the_way(webhook: &Registration) -> String {
    match webhook.service() {
        Some(found) => format!(
            "see where its Service's selector and targetPort lead: kubectl -n {} describe service {}; {NO_REISSUE}",
            found.service.namespace, found.service.name
        ),
        None => format!("see where its URL leads; {NO_REISSUE}"),
    }
}

/// The message and the fix of `wrong_server`, if a certificate with these names is another server's.
pub(super) fn whose(
    survey: &Survey,
    webhook: &Registration,
    names: &[String],
    pod_port: Option<u16>,
) -> Option<(String, String)> {
    if is_meant_for(webhook, names) {
        return None;
    }
    let named = |is_wanted: fn(&str) -> bool| names.iter().find(|name| is_wanted(name));
    if let Some(identity) =
        named(|name| name.starts_with("spiffe://") || name.contains(".identity.linkerd."))
    {
        let port = pod_port.map_or("the webhook's port".into(), |port| format!("port {port}"));
        return Some((
            format!(
                "the certificate is the mesh identity {identity}: a mesh proxy answered, not the webhook"
            ),
            format!(
                "the apiserver is outside the mesh, so exclude {port} from it (traffic.sidecar.istio.io/excludeInboundPorts, or config.linkerd.io/skip-inbound-ports); {NO_REISSUE}"
            ),
        ));
    }
    if let Some(name) = named(|name| INGRESS_DEFAULTS.iter().any(|part| name.contains(part))) {
        return Some((
            format!(
                "the certificate is an ingress controller's default ({name}): its public port answered, not the webhook"
            ),
            follow_the_way(webhook),
        ));
    }
    // Ahead of nodes, since a control plane's certificate has its node's name too.
    if let Some(rival) = rival_in(survey, webhook, names) {
        return Some((
            format!(
                "the certificate is for the Service {rival}: that one's server answered, not the webhook"
            ),
            follow_the_way(webhook),
        ));
    }
    let node = node_in(survey, webhook, names, pod_port)?;
    let shown = some_of(names, 3);
    Some(match pod_port {
        Some(KUBELET_PORT) => (
            format!(
                "the certificate is for the node {node} ({shown}) and the pod port is {KUBELET_PORT}: the kubelet answered, not the webhook"
            ),
            format!("move the webhook to another port, such as 10260; {NO_REISSUE}"),
        ),
        _ => (
            format!(
                "the certificate is for the node {node} ({shown}): the kubelet or another server on that node answered, not the webhook"
            ),
            follow_the_way(webhook),
        ),
    })
}

/// As `whose`, for a certificate that `caBundle` did not sign either, where less evidence will do.
pub(super) fn whose_if_untrusted(
    webhook: &Registration,
    names: &[String],
) -> Option<(String, String)> {
    let own = webhook.service()?.service;
    let services: Vec<_> = names.iter().filter_map(|name| service_in(name)).collect();
    let is_unlike = |other: &ObjectName| other.name != own.name && other.namespace != own.namespace;
    let other = services
        .first()
        .filter(|_| services.iter().all(is_unlike) && !is_meant_for(webhook, names))?;
    let message = format!(
        "the certificate is for the Service {other} and from another CA: some other server seems to answer, not the webhook"
    );
    Some((message, follow_the_way(webhook)))
}
