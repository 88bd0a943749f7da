//! Whether the sidecar is in the path of a webhook's calls, and has its certificate.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::handshakes::REPLICAS_TRIED;
use super::report::{Report, Severity};
use super::survey::Survey;
use crate::cluster::ports::target_name;
use crate::cluster::{ApiError, Cluster, Object};
use crate::pods::PodFields;
use crate::pods::spec::CONTAINER;
use crate::record::finding_code::Fault;
use crate::util::text::{counted, some_of};
use crate::webhooks::Registration;

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER: u64 = 4096;

/// `None` stands for what could not be seen.
#[derive(Debug, PartialEq, Serialize)]
pub struct Sidecars {
    pub pods: usize,
    pub injected: usize,
    pub in_path: Option<bool>,
    pub has_certificate: Option<bool>,
}

/// The body of each sidecar's `/readyz`, by its pod's title.
pub type Readiness = HashMap<String, Result<String, ApiError>>;

/// In a pod of its own, the proxy is no sidecar.
fn sidecar(pod: &Pod) -> Option<&Container> {
    let ours = pod
        .containers()
        .find(|container| container.name == CONTAINER);
    ours.filter(|_| pod.containers().count() > 1)
}

fn status(pod: &Pod) -> Option<&ContainerStatus> {
    pod.statuses().find(|status| status.name == CONTAINER)
}

/// The port of an address flag such as `--listen`.
fn port_of(pod: &Pod, flag: &str) -> Option<u16> {
    let arguments = sidecar(pod)?.args.iter().flatten();
    let mut words = arguments.flat_map(|argument| argument.splitn(2, '='));
    words.find(|word| *word == flag)?;
    words.next()?.rsplit(':').next()?.parse().ok()
}

fn serves(pod: &Pod, port: u16) -> bool {
    let mut declared = sidecar(pod)
        .into_iter()
        .flat_map(|sidecar| sidecar.ports.iter().flatten());
    match port_of(pod, "--listen") {
        Some(listening) => listening == port,
        None => declared.any(|declared| declared.container_port == i32::from(port)),
    }
}

/// `/readyz` passes only with a certificate, and a proxy never gives its last one up.
fn passes_readyz(pod: &Pod) -> bool {
    let path = || {
        sidecar(pod)?
            .readiness_probe
            .as_ref()?
            .http_get
            .as_ref()?
            .path
            .as_deref()
    };
    path() == Some("/readyz") && status(pod).is_some_and(|status| status.ready)
}

fn why_not_running(pod: &Pod) -> Option<&str> {
    let state = status(pod)?.state.as_ref()?;
    let waiting = state.waiting.as_ref().map(|state| &state.reason);
    let reason = waiting.or(state.terminated.as_ref().map(|state| &state.reason))?;
    Some(reason.as_deref().unwrap_or("no reason given"))
}

/// Asks the sidecars whose status does not tell. A pod that is not ready is no endpoint, so no handshake has reached it.
#[tracing::instrument(skip_all)]
pub async fn ask(cluster: &Cluster, survey: &Survey) -> Readiness {
    let mut in_doubt = HashMap::new();
    for webhook in &survey.chosen {
        let pods = survey.pods(webhook).iter();
        let pods = pods.filter(|pod| !passes_readyz(pod) && why_not_running(pod).is_none());
        let places =
            pods.filter_map(|pod| Some((pod.title(), (pod, port_of(pod, "--admin-listen")?))));
        in_doubt.extend(places.take(REPLICAS_TRIED));
    }
    let one = async |(title, (pod, port))| {
        let answer = tokio::time::timeout(TIMEOUT, get_readyz(cluster, pod, port)).await;
        (title, answer.unwrap_or_else(|_| Err(unanswered("in time"))))
    };
    stream::iter(in_doubt)
        .map(one)
        .buffer_unordered(REPLICAS_TRIED)
        .collect()
        .await
}

fn unanswered(how: &str) -> ApiError {
    ApiError {
        code: None,
        message: format!("its /readyz did not answer {how}"),
    }
}

async fn get_readyz(cluster: &Cluster, pod: &Pod, port: u16) -> Result<String, ApiError> {
    let mut stream = cluster.tunnel(pod, port).await?.stream;
    let mut answer = String::new();
    let exchange = async {
        stream.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await?;
        stream.take(MAX_ANSWER).read_to_string(&mut answer).await
    };
    let _ = exchange.await;
    let body = answer
        .split_once("\r\n\r\n")
        .map(|(_, body)| body.trim().to_owned());
    body.ok_or_else(|| unanswered("through the port-forward"))
}

/// `None` if the webhook has no pods that could be read.
pub fn check(
    survey: &Survey,
    webhook: &Registration,
    readiness: &Readiness,
    report: &mut Report,
) -> Option<Sidecars> {
    let offered = survey.service_port(webhook)?;
    let is_replica = |pod: &&Pod| {
        let has_ended = pod.is_terminating() || matches!(pod.phase(), "Succeeded" | "Failed");
        // After `inject --stage service`, a replica with no sidecar lacks the target port.
        let is_webhook =
            pod.port_behind(offered).is_some() || target_name(offered) == Some(CONTAINER);
        !has_ended && is_webhook
    };
    let pods: Vec<_> = survey
        .pods_if_read(webhook)?
        .iter()
        .filter(is_replica)
        .collect();
    let injected: Vec<_> = pods
        .iter()
        .copied()
        .filter(|pod| sidecar(pod).is_some())
        .collect();
    let mut found = Sidecars {
        pods: pods.len(),
        injected: injected.len(),
        in_path: Some(false),
        has_certificate: None,
    };
    if !injected.is_empty() {
        found.has_certificate = has_certificate(survey, webhook, &injected, readiness, report);
        found.in_path = is_in_path(survey, webhook, &pods, report);
    }
    Some(found)
}

fn names(pods: &[&Pod]) -> String {
    some_of(
        &pods
            .iter()
            .map(|pod| pod.name().to_owned())
            .collect::<Vec<_>>(),
        3,
    )
}

fn is_in_path(
    survey: &Survey,
    webhook: &Registration,
    pods: &[&Pod],
    report: &mut Report,
) -> Option<bool> {
    let (offered, service) = (
        survey.service_port(webhook)?,
        survey.service(webhook)?.title(),
    );
    let (injected, without): (Vec<&Pod>, Vec<&Pod>) =
        pods.iter().partition(|pod| sidecar(pod).is_some());
    let replicas = survey.replicas(webhook);
    let mut gaps = Vec::new();
    if !without.is_empty() {
        gaps.push((
            format!("the sidecar is missing from {} of {}: {}", without.len(), counted(pods.len(), "pod"), names(&without)),
            "wait for the rollout to end; if it is stuck or was undone, see `kubectl rollout status`",
        ));
    }
    if let Some((pod, reason)) = injected
        .iter()
        .find_map(|pod| Some((pod, why_not_running(pod)?)))
    {
        gaps.push((
            format!("the sidecar of pod {} is not running ({reason})", pod.name()),
            "see `kubectl describe pod`; for an image that cannot be pulled, give `inject` --pull-secret",
        ));
    }
    let by_service = injected
        .iter()
        .filter_map(|pod| Some((*pod, pod.port_behind(offered)?)));
    let by_endpoint = replicas
        .iter()
        .flatten()
        .filter_map(|replica| Some((replica.pod?, replica.port)));
    let mut destinations = by_service.chain(by_endpoint);
    if let Some((pod, port)) =
        destinations.find(|(pod, port)| sidecar(pod).is_some() && !serves(pod, *port))
    {
        gaps.push((
            format!(
                "{service} leads to the port {port} of pod {}, so calls go round its sidecar",
                pod.name()
            ),
            "once every pod has the sidecar, apply the output of `inject --stage service`",
        ));
    }
    let is_whole = gaps.is_empty();
    for (message, fix) in gaps {
        report.warn(Fault::SidecarNotInPath, webhook, message, fix);
    }
    match replicas {
        _ if !is_whole => Some(false),
        // `no_endpoints` says why.
        Some(replicas) if replicas.is_empty() => Some(false),
        Some(replicas) if replicas.iter().all(|replica| replica.pod.is_some()) => Some(true),
        _ => {
            let reason = "its endpoints could not be read, or are not all its pods";
            report.skip(
                format!("whether {service} leads to the sidecar"),
                reason,
                false,
            );
            None
        }
    }
}

fn has_certificate(
    survey: &Survey,
    webhook: &Registration,
    injected: &[&Pod],
    readiness: &Readiness,
    report: &mut Report,
) -> Option<bool> {
    let (mut waiting, mut cause, mut all_seen) = (Vec::new(), "", true);
    for pod in injected.iter().filter(|pod| !passes_readyz(pod)) {
        let (reason, refused) = match readiness.get(&pod.title()) {
            Some(Ok(body)) if body == "ready" => continue,
            Some(Ok(body)) => match body.strip_prefix("waiting for the serving certificate: ") {
                Some(missing) => {
                    waiting.push(*pod);
                    cause = missing;
                    continue;
                }
                None => (format!("its /readyz says: {body}"), false),
            },
            Some(Err(error)) => (error.message.clone(), error.code == Some(403)),
            None => (
                format!(
                    "it is not running, has no --admin-listen, or is past the first {REPLICAS_TRIED}"
                ),
                false,
            ),
        };
        // One entry stands for all, since a DaemonSet may have thousands.
        if std::mem::take(&mut all_seen) {
            report.skip(
                format!("the sidecar's certificate in {}", pod.title()),
                reason,
                refused,
            );
        }
    }
    if waiting.is_empty() {
        return all_seen.then_some(true);
    }
    let fails_calls = survey.replicas(webhook).is_some_and(|replicas| {
        let is_called = |pod: &&Pod| {
            let mut replicas = replicas.iter();
            replicas.any(|replica| replica.pod == Some(*pod) && serves(pod, replica.port))
        };
        replicas.is_empty() || waiting.iter().any(is_called)
    });
    report.add(
        if fails_calls { Severity::Error } else { Severity::Warning },
        Fault::SidecarNoCertificate,
        Some(webhook),
        format!("the sidecar has no certificate in {}: {cause}", names(&waiting)),
        "run `inject` again with --tls-volume and --tls-keys, or --tls-secret; or take the sidecar out with `inject --remove`",
    );
    Some(false)
}
