//! The path from a webhook's Service through its port and EndpointSlices to its pods.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ContainerPort, Pod, Service, ServicePort};
use serde_json::json;

use super::{MessageAndFix, no_pods, orphaned, pod_status};
use crate::cluster::ports::is_tcp;
use crate::cluster::{HasMetadata, ServiceFields};
use crate::commands::check::evidence::{Evidence, PodOwner, ReadyEndpoint, has_ended, object_name};
use crate::commands::check::finding::{Finding, Findings, Severity};
use crate::commands::check::fix::Fix;
use crate::pods::PodFields;
use crate::record::finding_code::Fault;
use crate::util::text::some_of;
use crate::webhooks::Registration;
use crate::webhooks::handshake::HandshakeResult;

/// Parts of the names that charts give to a webhook's port.
const WEBHOOK_PORT_NAMES: [&str; 3] = ["webhook", "https", "admission"];

/// A webhook with the Service that it is called at, and the port of that Service.
struct CalledService<'a> {
    evidence: &'a Evidence,
    webhook: &'a Registration,
    service: &'a Service,
    port: &'a ServicePort,
}

pub fn check(evidence: &Evidence, webhook: &Registration) -> Findings {
    let Some(reference) = webhook.service() else {
        return Findings::default();
    };
    if evidence.is_service_missing(webhook) {
        return orphaned::missing_service(evidence, webhook, &reference.service).into();
    }
    let service = evidence.service(webhook);
    let Some(service) = service.filter(|service| service.external_name().is_none()) else {
        return Findings::default();
    };
    let Some(port) = evidence.service_port(webhook) else {
        return missing_port(webhook, service, reference.port).into();
    };
    let called = CalledService {
        evidence,
        webhook,
        service,
        port,
    };
    let mut found = Vec::new();
    found.extend(called.headless());
    match evidence.endpoints(webhook).as_deref() {
        None => {}
        Some([]) => found.extend(called.no_endpoints()),
        Some(endpoints) => {
            found.extend(called.lost_node(endpoints));
            found.extend(called.undeclared_target_port(endpoints));
            found.extend(called.mixed_endpoints(endpoints));
        }
    }
    found.into()
}

fn missing_port(webhook: &Registration, service: &Service, port: u16) -> Finding {
    let name = object_name(service);
    let with_protocol = |offered: &ServicePort| {
        let protocol = offered.protocol.as_deref().unwrap_or("TCP");
        format!("{}/{protocol}", offered.port)
    };
    let offered: Vec<String> = service.ports().iter().map(with_protocol).collect();
    let message = format!(
        "it is called on port {port} of the Service {name}, which offers only {}; retries and \
         longer timeouts will not help",
        some_of(&offered, 8)
    );
    let fix = match service.ports() {
        [only] if is_tcp(&only.protocol) => Fix::AddPortOrCallOffered {
            webhook: webhook.into(),
            port,
            offered: only.port,
        },
        _ => Fix::AddServicePort {
            service: name,
            port,
        },
    };
    Finding::error(Fault::ServicePortMissing, webhook, message, fix)
}

fn list_of_ports(pod: &Pod) -> String {
    let with_name = |port: &ContainerPort| match &port.name {
        Some(name) => format!("{} {name}", port.container_port),
        None => port.container_port.to_string(),
    };
    let ports: Vec<String> = pod.declared_ports().map(with_name).collect();
    if ports.is_empty() {
        "no ports".into()
    } else {
        some_of(&ports, 8)
    }
}

/// Whether the endpoint's pod is known, and does not declare the endpoint's port.
fn lacks_port(endpoint: &ReadyEndpoint<'_>) -> bool {
    endpoint
        .pod
        .is_some_and(|pod| pod.declared_port(endpoint.port).is_none())
}

impl CalledService<'_> {
    fn headless(&self) -> Option<Finding> {
        if self.service.cluster_ip() != Some("None") {
            return None;
        }
        let message = format!(
            "the Service {} is headless, so the apiserver has no address to call unless it runs \
             with --enable-aggregator-routing",
            object_name(self.service)
        );
        Some(Finding::error(
            Fault::NoEndpoints,
            self.webhook,
            message,
            Fix::GiveClusterIp,
        ))
    }

    fn set_target_port(&self, pod: &Pod) -> Fix {
        let has_one_port = pod.declared_ports().count() == 1;
        let likeliest = pod.declared_ports().find(|port| {
            let name = port.name.as_deref().unwrap_or_default();
            has_one_port || WEBHOOK_PORT_NAMES.iter().any(|word| name.contains(word))
        });
        Fix::SetTargetPort {
            service: object_name(self.service),
            port: self.port.port,
            target: likeliest.map(|port| port.container_port),
        }
    }

    fn no_endpoints(&self) -> Vec<Finding> {
        let Self {
            evidence,
            webhook,
            service,
            port,
        } = *self;
        let title = service.title();
        let pods = evidence.pods_if_read(webhook);
        if let Some(pods @ [pod, ..]) = pods
            && pods.iter().all(|pod| pod.port_behind(port).is_none())
        {
            let message = format!(
                "{title} targets the port named {}, but its pods declare {}",
                json!(port.target_port),
                list_of_ports(pod)
            );
            let fix = self.set_target_port(pod);
            return vec![Finding::error(
                Fault::TargetPortMismatch,
                webhook,
                message,
                fix,
            )];
        }
        let describe_pods = |selector: kube::core::Selector| Fix::DescribePods {
            namespace: service.namespace().into(),
            selector: selector.to_string(),
        };
        let mut found = Vec::new();
        let why = match (pods, service.pod_selector()) {
            (_, None) => MessageAndFix {
                message:
                    "it has no selector, and no EndpointSlice gives it a ready address on this \
                     port"
                        .into(),
                fix: Fix::AddServiceSelector,
            },
            (None, Some(selector)) => MessageAndFix {
                message: "its pods could not be read".into(),
                fix: describe_pods(selector),
            },
            (Some(pods), Some(_)) if pods.iter().all(has_ended) => {
                found.extend(orphaned::lost_namespace(
                    evidence,
                    webhook,
                    service.namespace(),
                ));
                no_pods::explain(evidence, webhook, service)
            }
            (Some(pods), Some(selector)) => {
                let namespace = evidence.namespace_objects(webhook);
                let state = |pod: &Pod| {
                    let state =
                        format!("{} {}", pod.name(), pod_status::why_unready(pod, namespace));
                    match evidence.node_loss(pod) {
                        Some((node, loss)) => format!("{state}, on the node {node}, which {loss}"),
                        None => state,
                    }
                };
                let states: Vec<_> = pods.iter().map(state).collect();
                let stranded = pods.iter().find(|pod| evidence.node_loss(pod).is_some());
                MessageAndFix {
                    message: some_of(&states, 3),
                    fix: stranded.map_or_else(
                        || describe_pods(selector),
                        |pod| Fix::ReplacePod(object_name(pod)),
                    ),
                }
            }
        };
        let message = format!("{title} has no ready endpoint: {}", why.message);
        found.push(Finding::error(
            Fault::NoEndpoints,
            webhook,
            message,
            why.fix,
        ));
        found
    }

    /// An endpoint stays ready for a while after its node has stopped, and calls to it time out.
    fn lost_node(&self, endpoints: &[ReadyEndpoint<'_>]) -> Option<Finding> {
        endpoints.iter().find_map(|endpoint| {
            let pod = endpoint.pod?;
            let name = pod.spec()?.node_name.as_deref()?;
            let node = self.evidence.nodes.iter().find(|node| node.name == name)?;
            let answers = matches!(
                self.evidence.handshake(self.webhook, endpoint),
                Some(HandshakeResult::Completed(_))
            );
            let message = format!(
                "{} still sends calls to the pod {}, whose node {name} is not ready",
                self.service.title(),
                pod.name()
            );
            let fix = Fix::ReplacePod(object_name(pod));
            (node.is_unready && !answers)
                .then(|| Finding::error(Fault::NoEndpoints, self.webhook, message, fix))
        })
    }

    /// A pod may listen on a port that it does not declare, so only a failed handshake makes this
    /// an error.
    fn undeclared_target_port(&self, endpoints: &[ReadyEndpoint<'_>]) -> Option<Finding> {
        if !endpoints.iter().all(lacks_port) {
            return None;
        }
        let first = endpoints.first()?;
        let pod = first.pod?;
        let (severity, proof) = match self.evidence.handshake(self.webhook, first) {
            Some(HandshakeResult::Completed(_) | HandshakeResult::UnsupportedByUs(..)) => {
                return None;
            }
            Some(HandshakeResult::Failed(_)) => (Severity::Error, "no webhook answers there"),
            _ if pod.declared_ports().next().is_none() => return None,
            _ => (
                Severity::Warning,
                "whether they listen there could not be tried",
            ),
        };
        let message = format!(
            "{} targets pod port {}, but its pods declare {}, and {proof}",
            self.service.title(),
            first.port,
            list_of_ports(pod)
        );
        let fix = self.set_target_port(pod);
        Some(Finding::new(
            severity,
            Fault::TargetPortMismatch,
            self.webhook,
            message,
            fix,
        ))
    }

    fn mixed_endpoints(&self, endpoints: &[ReadyEndpoint<'_>]) -> Option<Finding> {
        let mut owners = BTreeSet::new();
        for endpoint in endpoints {
            if let Some(pod) = endpoint.pod {
                owners.insert((PodOwner::of(pod), lacks_port(endpoint)));
            }
        }
        if owners.len() < 2 {
            return None;
        }
        let mut workloads = Vec::new();
        for (owner, lacks_port) in owners {
            let note = if lacks_port {
                " (without the port)"
            } else {
                ""
            };
            workloads.push(format!("{owner}{note}"));
        }
        let pods = endpoints.iter().filter_map(|endpoint| endpoint.pod);
        let pods: Vec<&str> = pods.map(HasMetadata::name).collect();
        let message = format!(
            "{} selects pods of different workloads, so some calls may go to the wrong one: {} \
             (pods {})",
            self.service.title(),
            some_of(&workloads, 4),
            some_of(&pods, 6)
        );
        let has_failure = endpoints.iter().any(|endpoint| {
            matches!(
                self.evidence.handshake(self.webhook, endpoint),
                Some(HandshakeResult::Failed(_))
            )
        });
        let severity = if has_failure {
            Severity::Error
        } else {
            Severity::Warning
        };
        let fix = Fix::NarrowServiceSelector(object_name(self.service));
        Some(Finding {
            is_suspected_cause: true,
            ..Finding::new(severity, Fault::MixedEndpoints, self.webhook, message, fix)
        })
    }
}
