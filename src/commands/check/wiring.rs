//! Configuration → Service → port → EndpointSlices → pods.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::report::{Report, Severity};
use super::survey::{Replica, Survey};
use super::tls::{Handshakes, Seen};
use crate::k8s::pod_spec::CONTAINER;
use crate::k8s::{Registration, ServiceReference, containers, labels, resolve_port};
use crate::record::WebhookType;
use crate::record::finding_code::Fault;
use crate::util::json::Fields;
use crate::util::text::{counted, shell_word, some_of};

pub fn check(
    survey: &Survey,
    webhook: &Registration,
    handshakes: &Handshakes,
    report: &mut Report,
) {
    let (Some(reference), Some(service)) = (
        webhook.service(),
        survey
            .wiring(webhook)
            .and_then(|wiring| wiring.service.as_ref()),
    ) else {
        return;
    };
    let ServiceReference {
        service: name,
        port,
    } = &reference;
    if service.is_null() {
        return report.error(
            Fault::ServiceNotFound,
            webhook,
            format!("it is called at the Service {name}, which does not exist"),
            removal(survey, webhook),
        );
    }
    if service.at("/spec/type") == "ExternalName" {
        return;
    }
    let Some(offered) = survey.service_port(webhook) else {
        let ports: Vec<String> = service
            .list("/spec/ports")
            .iter()
            .map(|port| format!("{}/{}", port["port"], port.text("/protocol")))
            .collect();
        let message = format!(
            "it is called on port {port} of the Service {name}, which offers only {}; retries and longer timeouts will not help",
            some_of(&ports, 8)
        );
        let fix = match service.list("/spec/ports") {
            [only] if only["protocol"] == "TCP" => format!(
                "add port {port} to the Service (in a chart, this often means turning TLS on); or, if port {} serves the webhook over TLS: {}",
                only["port"],
                webhook.patch_command(json!({"clientConfig": {"service": {"port": only["port"]}}})),
            ),
            _ => format!(
                "add port {port} to the Service, or call one that it has: kubectl -n {} edit service {}",
                name.namespace, name.name
            ),
        };
        return report.error(Fault::ServicePortMissing, webhook, message, fix);
    };
    if service.at("/spec/clusterIP") == "None" {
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
    oom_kills(survey.pods(webhook), webhook, report);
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

/// The narrowest removal: the whole configuration only if all its webhooks share the Service.
fn removal(survey: &Survey, webhook: &Registration) -> String {
    if webhook.webhook_type == WebhookType::Conversion {
        return "install the operator that serves it again; deleting the CRD would delete all its objects".into();
    }
    let object = format!(
        "{} {}",
        webhook.kind().kind.to_lowercase(),
        shell_word(&webhook.configuration)
    );
    let mut siblings = survey.all.iter().filter(|other| {
        other.configuration == webhook.configuration && other.webhook_type == webhook.webhook_type
    });
    let remove = match siblings.all(|other| other.service() == webhook.service()) {
        true => format!("kubectl delete {object}"),
        false => webhook.patch_command(json!({"$patch": "delete"})),
    };
    format!(
        "install its Service again; or, if it is left over from an uninstall, back it up and remove it: kubectl get {object} -o yaml > webhook-backup.yaml && {remove}"
    )
}

fn declared_ports(pod: &Value) -> String {
    let ports = containers(&pod["spec"]).flat_map(|container| container.list("/ports"));
    let ports: Vec<String> = ports
        .map(|port| {
            format!("{} {}", port["containerPort"], port.text("/name"))
                .trim_end()
                .to_owned()
        })
        .collect();
    if ports.is_empty() {
        "no ports".into()
    } else {
        some_of(&ports, 8)
    }
}

fn retarget(service: &Value, offered: &Value, pod: &Value) -> String {
    let ports: Vec<&Value> = containers(&pod["spec"])
        .flat_map(|container| container.list("/ports"))
        .collect();
    let serves_webhook = |port: &&&Value| {
        ports.len() == 1
            || ["webhook", "https", "admission"]
                .iter()
                .any(|word| port.text("/name").contains(word))
    };
    let target = ports
        .iter()
        .find(serves_webhook)
        .map_or("PORT".into(), |port| port["containerPort"].clone());
    let patch =
        json!({"spec": {"ports": [{"port": offered["port"], "targetPort": target}]}}).to_string();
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
    service: &Value,
    offered: &Value,
    report: &mut Report,
) {
    let (name, pods) = (
        service.title(),
        survey
            .wiring(webhook)
            .and_then(|wiring| wiring.pods.as_deref()),
    );
    if let Some(pods @ [pod, ..]) = pods
        && pods
            .iter()
            .all(|pod| resolve_port(&pod["spec"], offered).is_none())
    {
        let message = format!(
            "{name} targets the port named {}, but its pods declare {}",
            offered["targetPort"],
            declared_ports(pod)
        );
        return report.error(
            Fault::TargetPortMismatch,
            webhook,
            message,
            retarget(service, offered, pod),
        );
    }
    let selector = labels::service_query(service);
    let why = match (pods, &selector) {
        (_, None) => {
            "it has no selector, and no EndpointSlice gives it a ready address on this port".into()
        }
        (Some([]), Some(selector)) => format!("no pod has the labels {selector}"),
        (Some(pods), _) => some_of(
            &pods
                .iter()
                .map(|pod| format!("{} {}", pod.name(), condition(pod)))
                .collect::<Vec<_>>(),
            4,
        ),
        (None, _) => "its pods could not be read".into(),
    };
    let fix = match (pods, selector) {
        (Some([_, ..]), Some(selector)) => {
            format!(
                "kubectl -n {} describe pods -l {}",
                service.namespace(),
                shell_word(&selector)
            )
        }
        _ => format!(
            "start the webhook's workload, or mend the selector: kubectl -n {} get deployments,pods --show-labels",
            service.namespace()
        ),
    };
    report.error(
        Fault::NoEndpoints,
        webhook,
        format!("{name} has no ready endpoint: {why}"),
        fix,
    );
}

fn condition(pod: &Value) -> String {
    let statuses = pod
        .list("/status/initContainerStatuses")
        .iter()
        .chain(pod.list("/status/containerStatuses"));
    let unready = statuses
        .filter(|status| status["ready"] != true)
        .map(|status| {
            let reason = ["/state/waiting/reason", "/state/terminated/reason"]
                .iter()
                .find_map(|at| status.at(at).as_str())
                .unwrap_or("not ready");
            format!(
                "{}: {reason}, {}",
                status.text("/name"),
                counted(status["restartCount"].as_u64().unwrap_or(0), "restart")
            )
        });
    let unmet = pod
        .list("/status/conditions")
        .iter()
        .filter(|condition| condition["status"] == "False")
        .map(|condition| condition.text("/message").to_owned());
    let state = if pod.at("/metadata/deletionTimestamp").is_null() {
        pod.text("/status/phase")
    } else {
        "Terminating"
    };
    unready
        .chain(unmet)
        .find(|why| !why.is_empty())
        .map_or(format!("is {state}"), |why| format!("is {state} ({why})"))
}

fn declares(replica: &Replica<'_>) -> Option<bool> {
    resolve_port(&replica.pod?["spec"], &json!({"targetPort": replica.port}))
        .map(|(container, _)| container.is_some())
}

/// A pod may listen on a port that it does not declare, so only a refusal makes this an error.
fn ports<'a>(
    webhook: &Registration,
    service: &Value,
    offered: &Value,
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
        Some(Seen::Served(_)) => return,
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

/// What runs a pod, the same across a Deployment's revisions.
fn workload(pod: &Value) -> String {
    let owner = pod.at("/metadata/ownerReferences/0");
    match owner.text("/name").rsplit_once('-') {
        Some((deployment, _)) if owner["kind"] == "ReplicaSet" => {
            format!("Deployment {deployment}")
        }
        _ if owner.is_object() => format!("{} {}", owner.kind(), owner.text("/name")),
        _ => {
            let names = pod
                .list("/spec/containers")
                .iter()
                .map(|container| container.text("/name"))
                .filter(|name| *name != CONTAINER);
            format!("pods that run {}", names.collect::<Vec<_>>().join(" and "))
        }
    }
}

fn mixed<'a>(
    webhook: &Registration,
    service: &Value,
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
            .map(Fields::name)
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

fn oom_kills(pods: &[Value], webhook: &Registration, report: &mut Report) {
    let statuses = pods
        .iter()
        .flat_map(|pod| crate::k8s::pod_status::statuses(pod).map(move |status| (pod, status)));
    let kills = statuses.filter_map(|(pod, status)| {
        let kill = ["/state/terminated", "/lastState/terminated"]
            .iter()
            .map(|at| status.at(at))
            .find(|ended| ended["reason"] == "OOMKilled")?;
        Some((pod, status, kill.text("/finishedAt")))
    });
    let Some((pod, status, at)) = kills.max_by_key(|(.., at)| *at) else {
        return;
    };
    let container = status.text("/name");
    let limit = containers(&pod["spec"])
        .find(|spec| spec["name"] == container)
        .and_then(|spec| spec.at("/resources/limits/memory").as_str())
        .unwrap_or("none");
    let restarts = counted(status["restartCount"].as_u64().unwrap_or(0), "restart");
    let message = format!(
        "the container {container} of {} was OOM-killed at {at} (memory limit {limit}, {restarts}); calls in flight then fail with EOF",
        pod.title()
    );
    let fix = match workload(pod).split_once(' ') {
        Some((kind @ ("Deployment" | "StatefulSet" | "DaemonSet"), name)) => {
            format!(
                "raise its memory limit: kubectl -n {} set resources {}/{name} -c {container} --limits memory=SIZE",
                pod.namespace(),
                kind.to_lowercase()
            )
        }
        _ => "raise its memory limit".into(),
    };
    report.warn(Fault::PodOomKilled, webhook, message, fix);
}

/// The command that scales whatever runs this pod.
pub fn scale_command(pod: &Value) -> Option<String> {
    let workload = workload(pod);
    let (kind, name) = workload
        .split_once(' ')
        .filter(|(kind, _)| matches!(*kind, "Deployment" | "StatefulSet"))?;
    Some(format!(
        "kubectl -n {} scale {}/{name} --replicas 2",
        pod.namespace(),
        kind.to_lowercase()
    ))
}
