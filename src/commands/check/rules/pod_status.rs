//! What a pod's status says of why it is not ready, or is ready too soon.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Container, ContainerStateWaiting, ContainerStatus, Pod};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::MessageAndFix;
use crate::cluster::HasMetadata;
use crate::commands::check::evidence::{NamespaceObjects, object_name};
use crate::commands::check::fix::Fix;
use crate::pods::PodFields;
use crate::pods::status::exits;
use crate::util::json::Fields;
use crate::util::text::{capped, counted};
use crate::util::units::show_duration;

/// A container younger than this may simply not listen yet.
const JUST_STARTED: SignedDuration = SignedDuration::from_mins(2);
/// The most that is quoted of the kubelet's message.
const LONGEST_REASON: usize = 300;

/// Why a pod is not ready, as in "is Pending (main: ImagePullBackOff, 0 restarts; …)".
pub fn why_unready(pod: &Pod, namespace: Option<&NamespaceObjects>) -> String {
    let mut statuses = pod.init_statuses().iter().chain(pod.main_statuses());
    let unready = statuses.find(|status| !status.ready);
    let mut reasons: Vec<String> = unready.map(container_state).into_iter().collect();
    if let Some(message) = kubelet_message(pod, unready, namespace) {
        reasons.push(capped(message.trim(), LONGEST_REASON));
    }
    let state = if pod.is_terminating() {
        "Terminating"
    } else {
        pod.phase()
    };
    if reasons.is_empty() {
        format!("is {state}")
    } else {
        format!("is {state} ({})", reasons.join("; "))
    }
}

fn waiting(status: &ContainerStatus) -> Option<&ContainerStateWaiting> {
    status.state.as_ref()?.waiting.as_ref()
}

fn waiting_reason(status: &ContainerStatus) -> Option<&str> {
    waiting(status)?.reason.as_deref()
}

fn container_state(status: &ContainerStatus) -> String {
    let reason = waiting_reason(status).unwrap_or("not ready");
    let restarts = counted(status.restart_count, "restart");
    let mut state = format!("{}: {reason}, {restarts}", status.name);
    if let Some(exit) = exits(status).last() {
        let reason = exit.reason.as_deref().unwrap_or("exited");
        state += &format!(", last exit {reason} with code {}", exit.exit_code);
    }
    state
}

/// The most telling message about a pod: its unready container's, an event's, or a condition's.
fn kubelet_message<'a>(
    pod: &'a Pod,
    unready: Option<&'a ContainerStatus>,
    namespace: Option<&'a NamespaceObjects>,
) -> Option<&'a str> {
    // The message of a crash loop gives only the back-off.
    if let Some(waiting) = unready.and_then(waiting)
        && waiting.reason.as_deref() != Some("CrashLoopBackOff")
        && let Some(message) = &waiting.message
    {
        return Some(message);
    }
    // A volume that cannot be mounted and a probe that fails show only in events.
    let reasons: &[&str] = match unready.map(waiting_reason) {
        Some(None) => &["Unhealthy"],
        None | Some(Some("ContainerCreating" | "PodInitializing")) => {
            &["FailedMount", "FailedCreatePodSandBox"]
        }
        Some(Some(_)) => &[],
    };
    let event = namespace.and_then(|namespace| {
        namespace.latest_warning(|event| {
            event.text("/involvedObject/name") == pod.name()
                && reasons.contains(&event.text("/reason"))
        })
    });
    match (event, unready) {
        (Some(event), _) => Some(event.text("/message")),
        (None, None) => pod.unmet_conditions().next(),
        (None, Some(_)) => None,
    }
}

/// The port that its readiness probe dials, unless it runs a command.
fn readiness_port(container: &Container) -> Option<i32> {
    let probe = container.readiness_probe.as_ref()?;
    let http = probe.http_get.as_ref().map(|get| &get.port);
    match http.or(probe.tcp_socket.as_ref().map(|socket| &socket.port)) {
        Some(IntOrString::Int(number)) => Some(*number),
        Some(IntOrString::String(name)) => {
            let mut declared = container.ports.iter().flatten();
            let named = declared.find(|port| port.name.as_ref() == Some(name))?;
            Some(named.container_port)
        }
        None => probe.grpc.as_ref().map(|grpc| grpc.port),
    }
}

/// The container that should listen on a port. If the pod declares only other ports there is none,
/// since it is then the Service that is likely to be wrong.
fn container_behind(pod: &Pod, port: u16) -> Option<&Container> {
    if pod.declared_ports().next().is_none() {
        return pod.containers().next();
    }
    pod.containers().find(|container| {
        let mut declared = container.ports.iter().flatten();
        declared.any(|found| found.container_port == i32::from(port))
    })
}

fn start_time(pod: &Pod, container: &str) -> Option<Timestamp> {
    let status = pod.statuses().find(|status| status.name == container);
    let of_container =
        status.and_then(|status| status.state.as_ref()?.running.as_ref()?.started_at.as_ref());
    let of_pod = pod.status().and_then(|status| status.start_time.as_ref());
    Some(of_container.or(of_pod)?.0)
}

/// Why a pod counts as ready while its port is closed.
pub fn ready_too_soon(pod: &Pod, port: u16, now: Timestamp) -> Option<MessageAndFix> {
    let container = container_behind(pod, port)?;
    let gap = match readiness_port(container) {
        _ if container.readiness_probe.is_none() => "has no readiness probe".into(),
        Some(probed) if probed == i32::from(port) => return None,
        Some(probed) => format!("has its readiness probe on port {probed}, not {port}"),
        None => format!("has a readiness probe that does not dial port {port}"),
    };
    let mut message = format!(
        "the pod is Ready all the same, since its container {} {gap}",
        container.name
    );
    if let Some(age) = start_time(pod, &container.name).map(|start| now.duration_since(start))
        && age < JUST_STARTED
    {
        message += &format!(
            "; it started only {} ago, so this may pass",
            show_duration(age.unsigned_abs())
        );
    }
    let fix = Fix::ProbeReadinessOnPort {
        pod: object_name(pod),
        container: container.name.clone(),
        port,
    };
    Some(MessageAndFix { message, fix })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::util::json::typed;

    #[test]
    fn a_closed_port_is_put_down_to_the_probe_only_if_that_looks_elsewhere() {
        let said = |probe: Value, port| {
            let ports = json!([{"name": "https", "containerPort": 9443}]);
            let container = json!({"name": "main", "readinessProbe": probe, "ports": ports});
            let pod = typed(&json!({"spec": {"containers": [container]}}));
            ready_too_soon(&pod, port, Timestamp::UNIX_EPOCH).map(|why| why.message)
        };
        assert!(
            said(Value::Null, 9443)
                .unwrap()
                .ends_with("has no readiness probe")
        );
        assert!(
            said(json!({"httpGet": {"port": 8081}}), 9443)
                .unwrap()
                .ends_with("on port 8081, not 9443")
        );
        assert_eq!(said(json!({"tcpSocket": {"port": "https"}}), 9443), None);
        assert_eq!(said(Value::Null, 8443), None);
    }
}
