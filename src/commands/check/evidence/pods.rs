//! Facts about a webhook's pods that more than one step needs.

use std::fmt;

use std::collections::HashMap;

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod};
use serde_json::Value;

use crate::cluster::{ApiError, HasMetadata};
use crate::pods::PodFields;
use crate::pods::spec::CONTAINER;
use crate::util::json::Fields;
use crate::webhooks::MetricsWindow;

/// What runs a pod. It is the same across a Deployment's revisions.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum PodOwner<'a> {
    Controller {
        kind: &'a str,
        name: &'a str,
    },
    /// Bare pods count as one workload if their containers have the same names.
    Nobody {
        containers: Vec<&'a str>,
    },
}

impl<'a> PodOwner<'a> {
    pub fn of(pod: &'a Pod) -> Self {
        let Some(owner) = pod.metadata.owner_references.iter().flatten().next() else {
            let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
            let names = containers.map(|container| container.name.as_str());
            return Self::Nobody {
                containers: names.filter(|name| *name != CONTAINER).collect(),
            };
        };
        Self::of_controller(&owner.kind, &owner.name)
    }

    /// A ReplicaSet stands for its Deployment, whose name it has with a hash at the end.
    pub fn of_controller(kind: &'a str, name: &'a str) -> Self {
        match (kind, name.rsplit_once('-')) {
            ("ReplicaSet", Some((name, _))) => Self::Controller {
                kind: "Deployment",
                name,
            },
            _ => Self::Controller { kind, name },
        }
    }
}

impl fmt::Display for PodOwner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Controller { kind, name } => write!(f, "{kind} {name}"),
            Self::Nobody { containers } => write!(f, "pods that run {}", containers.join(" and ")),
        }
    }
}

/// A Deployment, StatefulSet or DaemonSet, which kubectl can restart or change.
#[derive(Clone)]
pub struct NamespacedWorkload {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl NamespacedWorkload {
    pub fn of(workload: &Value) -> Self {
        Self {
            kind: workload.kind().into(),
            namespace: workload.namespace().into(),
            name: workload.name().into(),
        }
    }

    pub fn of_pod(pod: &Pod) -> Option<Self> {
        match PodOwner::of(pod) {
            PodOwner::Controller {
                kind: kind @ ("Deployment" | "StatefulSet" | "DaemonSet"),
                name,
            } => Some(Self {
                kind: kind.into(),
                namespace: pod.namespace().into(),
                name: name.into(),
            }),
            _ => None,
        }
    }
}

/// Whether a pod will never serve again, so that only a new one can help.
pub fn has_ended(pod: &Pod) -> bool {
    pod.is_terminating() || matches!(pod.phase(), "Failed" | "Succeeded")
}

/// How often the main containers of these pods have restarted, together.
pub fn restarts(pods: &[Pod]) -> u64 {
    let statuses = pods.iter().flat_map(PodFields::main_statuses);
    statuses
        .map(|status| u64::from(status.restart_count.unsigned_abs()))
        .sum()
}

pub fn cpu_limit<'a>(pod: &'a Pod, container: &str) -> Option<&'a str> {
    let container = pod.containers().find(|found| found.name == container)?;
    Some(&container.resources.as_ref()?.limits.as_ref()?.get("cpu")?.0)
}

/// Whether calls pass the sidecars.
#[derive(Default)]
pub struct SidecarTraffic {
    /// Whether its log has a recent review from outside the pod, by the pod's title.
    pub has_recent_review: HashMap<String, Result<bool, ApiError>>,
    /// What one apiserver counted between the start of the check and the reading of those logs.
    pub counted: Option<MetricsWindow>,
}

/// What a sidecar answered to `/readyz`.
pub enum SidecarReadiness {
    Ready,
    /// With what it says is missing.
    NoCertificate(String),
    /// With the body of its answer.
    OtherwiseUnready(String),
    Unanswered(ApiError),
}

/// Our container in a pod. In a pod of its own, the proxy is no sidecar.
pub fn sidecar_container(pod: &Pod) -> Option<&Container> {
    if pod.containers().count() < 2 {
        return None;
    }
    pod.containers()
        .find(|container| container.name == CONTAINER)
}

fn sidecar_status(pod: &Pod) -> Option<&ContainerStatus> {
    pod.statuses().find(|status| status.name == CONTAINER)
}

/// The port in one of the sidecar's address flags, such as `--listen`.
pub fn sidecar_port(pod: &Pod, flag: &str) -> Option<u16> {
    let arguments = sidecar_container(pod)?.args.iter().flatten();
    let mut words = arguments.flat_map(|argument| argument.splitn(2, '='));
    words.find(|word| *word == flag)?;
    words.next()?.rsplit(':').next()?.parse().ok()
}

/// Whether the kubelet has seen `/readyz` pass. It passes only with a certificate, and a proxy
/// never gives its last one up.
pub fn sidecar_passes_readyz(pod: &Pod) -> bool {
    let probe = sidecar_container(pod).and_then(|sidecar| sidecar.readiness_probe.as_ref());
    let path = probe.and_then(|probe| probe.http_get.as_ref()?.path.as_deref());
    path == Some("/readyz") && sidecar_status(pod).is_some_and(|status| status.ready)
}

/// The kubelet's reason, if the sidecar is waiting or has terminated.
pub fn why_sidecar_is_stopped(pod: &Pod) -> Option<&str> {
    let state = sidecar_status(pod)?.state.as_ref()?;
    let waiting = state.waiting.as_ref().map(|state| &state.reason);
    let reason = waiting.or(state.terminated.as_ref().map(|state| &state.reason))?;
    Some(reason.as_deref().unwrap_or("no reason given"))
}
