//! What a webhook's pods say of themselves: why one is not ready, is ready too soon, or was killed.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Container, ContainerStateTerminated, ContainerStatus, Pod};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::handshakes::{Handshakes, Seen};
use super::report::{Report, Severity};
use super::surroundings::Surroundings;
use super::survey::Survey;
use crate::cluster::Object;
use crate::pods::PodFields;
use crate::pods::spec::CONTAINER;
use crate::pods::status::exits;
use crate::record::finding_code::Fault;
use crate::util::json::Fields;
use crate::util::text::{capped, counted};
use crate::util::units::show_duration;
use crate::webhooks::Registration;

/// Twice the kubelet's longest pause between restarts.
const RECENT: SignedDuration = SignedDuration::from_mins(10);
/// For a kill as the cause of failures that were seen, which needs less evidence.
const LATELY: SignedDuration = SignedDuration::from_mins(15);
const JUST_STARTED: SignedDuration = SignedDuration::from_mins(2);
const MANY_RESTARTS: i32 = 3;
const LONGEST_REASON: usize = 300;

/// What runs a pod, the same across a Deployment's revisions.
pub fn workload(pod: &Pod) -> String {
    let Some(owner) = pod.metadata.owner_references.iter().flatten().next() else {
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        let names = containers
            .map(|container| container.name.as_str())
            .filter(|name| *name != CONTAINER);
        return format!("pods that run {}", names.collect::<Vec<_>>().join(" and "));
    };
    match owner.name.rsplit_once('-') {
        Some((deployment, _)) if owner.kind == "ReplicaSet" => format!("Deployment {deployment}"),
        _ => format!("{} {}", owner.kind, owner.name),
    }
}

/// The command that scales whatever runs this pod.
pub fn scale_command(pod: &Pod) -> Option<String> {
    let name = kubectl_name(pod).filter(|name| !name.starts_with("daemonset/"))?;
    Some(format!(
        "kubectl -n {} scale {name} --replicas 2",
        pod.namespace()
    ))
}

/// As in `deployment/web`, for the kinds that roll their pods.
fn kubectl_name(pod: &Pod) -> Option<String> {
    let workload = workload(pod);
    let (kind, name) = workload.split_once(' ')?;
    matches!(kind, "Deployment" | "StatefulSet" | "DaemonSet")
        .then(|| format!("{}/{name}", kind.to_lowercase()))
}

pub fn restart_command(pod: &Pod) -> Option<String> {
    Some(format!(
        "kubectl -n {} rollout restart {}",
        pod.namespace(),
        kubectl_name(pod)?
    ))
}

/// Whether it will never serve again, so that only a new pod can help.
pub fn is_gone(pod: &Pod) -> bool {
    pod.is_terminating() || matches!(pod.phase(), "Failed" | "Succeeded")
}

fn waiting_reason(status: &ContainerStatus) -> Option<&str> {
    status.state.as_ref()?.waiting.as_ref()?.reason.as_deref()
}

fn unreadiness(status: &ContainerStatus) -> String {
    let last_exit = exits(status).last().map(|ended| {
        let reason = ended.reason.as_deref().unwrap_or("exited");
        format!(", last exit {reason} with code {}", ended.exit_code)
    });
    format!(
        "{}: {}, {}{}",
        status.name,
        waiting_reason(status).unwrap_or("not ready"),
        counted(status.restart_count, "restart"),
        last_exit.unwrap_or_default()
    )
}

/// As in "is Pending (main: ImagePullBackOff, 0 restarts; …)".
pub fn condition(pod: &Pod, around: Option<&Surroundings>) -> String {
    let mut statuses = pod.init_statuses().iter().chain(pod.main_statuses());
    let unready = statuses.find(|status| !status.ready);
    let own_words = unready
        .filter(|status| waiting_reason(status) != Some("CrashLoopBackOff"))
        .and_then(|status| status.state.as_ref()?.waiting.as_ref()?.message.as_deref());
    // A volume that cannot be mounted and a probe that fails show only in events.
    let reasons: &[&str] = match unready.map(waiting_reason) {
        Some(None) => &["Unhealthy"],
        None | Some(Some("ContainerCreating" | "PodInitializing")) => {
            &["FailedMount", "FailedCreatePodSandBox"]
        }
        Some(Some(_)) => &[],
    };
    let event = around.and_then(|around| {
        around.latest_warning(|event| {
            event.text("/involvedObject/name") == pod.name()
                && reasons.contains(&event.text("/reason"))
        })
    });
    let detail = own_words
        .or(event.map(|event| event.text("/message")))
        .or(pod.complaints().next().filter(|_| unready.is_none()));
    let detail = detail.map(|text| capped(text.trim(), LONGEST_REASON));
    let state = if pod.is_terminating() {
        "Terminating"
    } else {
        pod.phase()
    };
    match unready
        .map(unreadiness)
        .into_iter()
        .chain(detail)
        .collect::<Vec<_>>()
        .join("; ")
    {
        why if why.is_empty() => format!("is {state}"),
        why => format!("is {state} ({why})"),
    }
}

/// The port that its readiness probe dials, unless it runs a command.
fn probed_port(container: &Container) -> Option<i32> {
    let probe = container.readiness_probe.as_ref()?;
    let http = probe.http_get.as_ref().map(|get| &get.port);
    match http.or(probe.tcp_socket.as_ref().map(|socket| &socket.port)) {
        Some(IntOrString::Int(number)) => Some(*number),
        Some(IntOrString::String(name)) => {
            let mut declared = container.ports.iter().flatten();
            Some(
                declared
                    .find(|port| port.name.as_ref() == Some(name))?
                    .container_port,
            )
        }
        None => probe.grpc.as_ref().map(|grpc| grpc.port),
    }
}

/// Why a pod counts as ready while its port is closed, and the fix.
pub fn ready_too_soon(pod: &Pod, port: u16, now: Timestamp) -> Option<(String, String)> {
    let declares = |container: &&Container| {
        let mut declared = container.ports.iter().flatten();
        declared.any(|found| found.container_port == i32::from(port))
    };
    // With other ports declared, it is the Service that is likely to be wrong.
    let undeclared = pod
        .containers()
        .next()
        .filter(|_| pod.declared_ports().next().is_none());
    let container = pod.containers().find(declares).or(undeclared)?;
    let gap = match probed_port(container) {
        _ if container.readiness_probe.is_none() => "has no readiness probe".into(),
        Some(probed) if probed == i32::from(port) => return None,
        Some(probed) => format!("has its readiness probe on port {probed}, not {port}"),
        None => format!("has a readiness probe that does not dial port {port}"),
    };
    let status = pod.statuses().find(|status| status.name == container.name);
    let started = status
        .and_then(|status| status.state.as_ref()?.running.as_ref()?.started_at.as_ref())
        .or(pod.status().and_then(|status| status.start_time.as_ref()));
    let age = started
        .map(|time| now.duration_since(time.0))
        .filter(|age| *age < JUST_STARTED);
    let youth = age.map(|age| {
        format!(
            "; it started only {} ago, so this may pass",
            show_duration(age.unsigned_abs())
        )
    });
    Some((
        format!(
            "the pod is Ready all the same, since its container {} {gap}{}",
            container.name,
            youth.unwrap_or_default()
        ),
        format!(
            "make readiness depend on that port (readinessProbe: {{tcpSocket: {{port: {port}}}}}), and see why it is closed: kubectl -n {} logs {} -c {}",
            pod.namespace(),
            pod.name(),
            container.name
        ),
    ))
}

/// When each of a container's OOM kills was, if the kubelet says. The earlier one comes first.
fn kill_times(status: &ContainerStatus) -> impl Iterator<Item = Option<Timestamp>> {
    let is_kill = |end: &&ContainerStateTerminated| end.reason.as_deref() == Some("OOMKilled");
    let kills = exits(status).filter(is_kill);
    kills.map(|kill| kill.finished_at.as_ref().map(|time| time.0))
}

pub fn was_killed_lately(survey: &Survey, webhook: &Registration) -> bool {
    let statuses = survey.pods(webhook).iter().flat_map(|pod| pod.statuses());
    let mut times = statuses.flat_map(kill_times);
    times.any(|at| at.is_none_or(|at| survey.now.duration_since(at) < LATELY))
}

/// Whether a kill is why calls fail now, and not a fault that is over.
fn is_ongoing(status: &ContainerStatus, age: Option<SignedDuration>, is_answering: bool) -> bool {
    let is_recent = age.is_some_and(|age| age < RECENT);
    let is_stopped = status
        .state
        .as_ref()
        .is_some_and(|state| state.waiting.is_some() || state.terminated.is_some());
    let is_repeating = status.restart_count >= MANY_RESTARTS;
    if status.ready && is_answering {
        is_recent && is_repeating
    } else {
        is_recent || (is_stopped && is_repeating)
    }
}

pub fn oom_kills(
    survey: &Survey,
    webhook: &Registration,
    handshakes: &Handshakes,
    report: &mut Report,
) {
    let replicas = survey.replicas(webhook).unwrap_or_default();
    let is_answering = |pod: &Pod| {
        let mut own = replicas
            .iter()
            .filter(|replica| replica.pod.is_some_and(|found| found.name() == pod.name()));
        !own.any(|replica| {
            matches!(
                handshakes.of_replica(webhook, replica),
                Some(Seen::Failed(_))
            )
        })
    };
    let statuses = survey
        .pods(webhook)
        .iter()
        .flat_map(|pod| pod.statuses().map(move |status| (pod, status)));
    let kills = statuses.filter_map(|(pod, status)| {
        let at = kill_times(status).last()?;
        let age = at.map(|at| survey.now.duration_since(at));
        let is_replaced = is_gone(pod) && !replicas.is_empty();
        Some((
            !is_replaced && is_ongoing(status, age, is_answering(pod)),
            at,
            pod,
            status,
        ))
    });
    let Some((is_ongoing, at, pod, status)) =
        kills.max_by_key(|(is_ongoing, at, ..)| (*is_ongoing, *at))
    else {
        return;
    };
    let ago = |at| show_duration(survey.now.duration_since(at).unsigned_abs());
    let at = at.map_or("an unknown time".into(), |at| {
        format!("{at}, {} ago", ago(at))
    });
    let (container, restarts) = (&status.name, counted(status.restart_count, "restart"));
    let limit = pod.memory_limit(container).unwrap_or("none");
    let message = format!(
        "the container {container} of {} was OOM-killed at {at} (memory limit {limit}, {restarts}); calls in flight then fail with EOF",
        pod.title()
    );
    let fix = match kubectl_name(pod) {
        Some(name) => format!(
            "raise its memory limit: kubectl -n {} set resources {name} -c {container} --limits memory=SIZE",
            pod.namespace()
        ),
        None => "raise its memory limit".into(),
    };
    let severity = if is_ongoing {
        Severity::Error
    } else {
        Severity::Warning
    };
    report.add(severity, Fault::PodOomKilled, Some(webhook), message, fix);
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::util::json::typed;

    #[test]
    fn a_kill_is_ongoing_only_while_the_container_is_down_or_keeps_restarting() {
        // Ready, restarts, its state, the kill's age in minutes.
        for (ready, restarts, state, minutes, expected) in [
            (true, 1, "running", 1, false),
            (true, 4, "running", 1, true),
            (true, 9, "running", 600, false),
            (false, 1, "waiting", 1, true),
            (false, 9, "waiting", 20, true),
            (false, 9, "running", 600, false),
        ] {
            let status =
                typed(&json!({"ready": ready, "restartCount": restarts, "state": {state: {}}}));
            let age = Some(SignedDuration::from_mins(minutes));
            assert_eq!(is_ongoing(&status, age, true), expected, "{status:?}");
        }
    }

    #[test]
    fn a_closed_port_is_put_down_to_the_probe_only_if_that_looks_elsewhere() {
        let said = |probe: Value, port| {
            let container = json!({"name": "main", "readinessProbe": probe, "ports": [{"name": "https", "containerPort": 9443}]});
            let pod = typed(&json!({"spec": {"containers": [container]}}));
            ready_too_soon(&pod, port, Timestamp::UNIX_EPOCH).map(|(why, _)| why)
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
