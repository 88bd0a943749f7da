//! Configuration → Service → port → EndpointSlices → pods.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ContainerPort, Pod, Service, ServicePort};
use serde_json::json;

use super::handshakes::{Handshakes, Seen};
use super::pods::{self, workload};
use super::report::{Report, Severity};
use super::survey::{Replica, Survey};
use super::{leftovers, no_pods};
use crate::cluster::ports::is_tcp;
use crate::cluster::{Object, ServiceFields};
use crate::pods::PodFields;
use crate::record::finding_code::Fault;
use crate::util::text::{shell_word, some_of};
use crate::webhooks::{Registration, ServiceReference};

pub fn check(
    survey: &Survey,
    webhook: &Registration,
    handshakes: &Handshakes,
    report: &mut Report,
) {
    let (Some(reference), Some(wiring)) = (webhook.service(), survey.wiring(webhook)) else {
        return;
    };
    let ServiceReference {
        service: name,
        port,
    } = &reference;
    if wiring.is_missing {
        return leftovers::missing_service(survey, webhook, name, report);
    }
    let Some(service) = wiring
        .service
        .as_ref()
        .filter(|service| service.external_name().is_none())
    else {
        return;
    };
    let Some(offered) = survey.service_port(webhook) else {
        let ports: Vec<String> = service
            .ports()
            .iter()
            .map(|port| {
                format!(
                    "{}/{}",
                    port.port,
                    port.protocol.as_deref().unwrap_or("TCP")
                )
            })
            .collect();
        let message = format!(
            "it is called on port {port} of the Service {name}, which offers only {}; retries and longer timeouts will not help",
            some_of(&ports, 8)
        );
        let fix = match service.ports() {
            [only] if is_tcp(&only.protocol) => format!(
                "add port {port} to the Service (in a chart, this often means turning TLS on); or, if port {} serves the webhook over TLS: {}",
                only.port,
                webhook.patch_command(json!({"clientConfig": {"service": {"port": only.port}}})),
            ),
            _ => format!(
                "add port {port} to the Service, or call one that it has: kubectl -n {} edit service {}",
                name.namespace, name.name
            ),
        };
        return report.error(Fault::ServicePortMissing, webhook, message, fix);
    };
    if service.cluster_ip() == Some("None") {
        let message = format!(
            "the Service {name} is headless, so the apiserver has no address to call unless it runs with --enable-aggregator-routing"
        );
        report.error(
            Fault::NoEndpoints,
            webhook,
            message,
            "create the Service again without `clusterIP: None`",
        );
    }
    pods::oom_kills(survey, webhook, handshakes, report);
    match survey.replicas(webhook).as_deref() {
        None => {}
        Some([]) => no_endpoints(survey, webhook, service, offered, report),
        Some(replicas) => {
            let seen = |replica: &Replica<'_>| handshakes.of_replica(webhook, replica);
            ports(webhook, service, offered, replicas, &seen, report);
            mixed(webhook, service, replicas, &seen, report);
        }
    }
}

fn declared_ports(pod: &Pod) -> String {
    let described = |port: &ContainerPort| match &port.name {
        Some(name) => format!("{} {name}", port.container_port),
        None => port.container_port.to_string(),
    };
    let ports: Vec<String> = pod.declared_ports().map(described).collect();
    if ports.is_empty() {
        "no ports".into()
    } else {
        some_of(&ports, 8)
    }
}

fn retarget(service: &Service, offered: &ServicePort, pod: &Pod) -> String {
    let is_only = pod.declared_ports().count() == 1;
    let serves_webhook = |port: &&ContainerPort| {
        let name = port.name.as_deref().unwrap_or_default();
        is_only
            || ["webhook", "https", "admission"]
                .iter()
                .any(|word| name.contains(word))
    };
    let found = pod.declared_ports().find(serves_webhook);
    let target = found.map_or(json!("PORT"), |port| port.container_port.into());
    let patch =
        json!({"spec": {"ports": [{"port": offered.port, "targetPort": target}]}}).to_string();
    format!(
        "point the Service at the port that the webhook listens on: kubectl -n {} patch service {} -p {}",
        service.namespace(),
        service.name(),
        shell_word(&patch)
    )
}

fn no_endpoints(
    survey: &Survey,
    webhook: &Registration,
    service: &Service,
    offered: &ServicePort,
    report: &mut Report,
) {
    let (name, pods) = (service.title(), survey.pods_if_read(webhook));
    if let Some(pods @ [pod, ..]) = pods
        && pods.iter().all(|pod| pod.port_behind(offered).is_none())
    {
        let message = format!(
            "{name} targets the port named {}, but its pods declare {}",
            json!(offered.target_port),
            declared_ports(pod)
        );
        return report.error(
            Fault::TargetPortMismatch,
            webhook,
            message,
            retarget(service, offered, pod),
        );
    }
    let around = survey.surroundings_of(webhook);
    let describe = |selector: String| {
        format!(
            "kubectl -n {} describe pods -l {}",
            service.namespace(),
            shell_word(&selector)
        )
    };
    let (why, fix) = match (
        pods,
        service.pod_selector().map(|selector| selector.to_string()),
    ) {
        (_, None) => (
            "it has no selector, and no EndpointSlice gives it a ready address on this port".into(),
            "give the Service a selector, or start whatever writes its endpoints".into(),
        ),
        (None, Some(selector)) => ("its pods could not be read".into(), describe(selector)),
        (Some(pods), Some(_)) if pods.iter().all(pods::is_gone) => {
            no_pods::explain(survey, webhook, service, report)
        }
        (Some(pods), Some(selector)) => {
            let states = pods
                .iter()
                .map(|pod| format!("{} {}", pod.name(), pods::condition(pod, around)));
            (some_of(&states.collect::<Vec<_>>(), 3), describe(selector))
        }
    };
    report.error(
        Fault::NoEndpoints,
        webhook,
        format!("{name} has no ready endpoint: {why}"),
        fix,
    );
}

fn declares(replica: &Replica<'_>) -> Option<bool> {
    Some(replica.pod?.declared_port(replica.port).is_some())
}

/// A pod may listen on a port that it does not declare, so only a refusal makes this an error.
fn ports<'a>(
    webhook: &Registration,
    service: &Service,
    offered: &ServicePort,
    replicas: &[Replica<'_>],
    seen: &dyn Fn(&Replica<'_>) -> Option<&'a Seen>,
    report: &mut Report,
) {
    let Some(pod) = replicas[0].pod.filter(|_| {
        replicas
            .iter()
            .all(|replica| declares(replica) == Some(false))
    }) else {
        return;
    };
    let severity = match seen(&replicas[0]) {
        Some(Seen::Served(_) | Seen::BeyondUs(..)) => return,
        Some(Seen::Failed(_)) => Severity::Error,
        _ if declared_ports(pod) == "no ports" => return,
        _ => Severity::Warning,
    };
    let proof = if severity == Severity::Error {
        "and no webhook answers there"
    } else {
        "and whether they listen there could not be tried"
    };
    let message = format!(
        "{} targets pod port {}, but its pods declare {}, {proof}",
        service.title(),
        replicas[0].port,
        declared_ports(pod)
    );
    report.add(
        severity,
        Fault::TargetPortMismatch,
        Some(webhook),
        message,
        retarget(service, offered, pod),
    );
}

fn mixed<'a>(
    webhook: &Registration,
    service: &Service,
    replicas: &[Replica<'_>],
    seen: &dyn Fn(&Replica<'_>) -> Option<&'a Seen>,
    report: &mut Report,
) {
    let described = |replica: &Replica<'_>| {
        Some(format!(
            "{}{}",
            workload(replica.pod?),
            if declares(replica)? {
                ""
            } else {
                " (without the port)"
            }
        ))
    };
    let workloads: BTreeSet<String> = replicas.iter().filter_map(described).collect();
    if workloads.len() > 1 {
        let fails = replicas
            .iter()
            .any(|replica| matches!(seen(replica), Some(Seen::Failed(_))));
        let pods: Vec<&str> = replicas
            .iter()
            .filter_map(|replica| replica.pod)
            .map(Object::name)
            .collect();
        let message = format!(
            "{} selects pods of different workloads, so some calls may go to the wrong one: {} (pods {})",
            service.title(),
            some_of(&Vec::from_iter(workloads), 4),
            some_of(&pods, 6)
        );
        let fix = format!(
            "add a label that only the webhook's pods have to its selector: kubectl -n {} edit service {}",
            service.namespace(),
            service.name()
        );
        report.add(
            if fails {
                Severity::Error
            } else {
                Severity::Warning
            },
            Fault::MixedEndpoints,
            Some(webhook),
            message,
            fix,
        );
    }
}
