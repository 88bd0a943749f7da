//! What a pod runs and how it is doing, and waiting for one to start.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::{
    Container, ContainerPort, ContainerState, ContainerStateTerminated, ContainerStatus, Pod,
    PodCondition, PodSpec, PodStatus, ServicePort,
};

use super::spec::CONTAINER;
use crate::cluster::{Cluster, HasMetadata, Polling, ports};

/// How long a pod of ours may take to start.
pub const START_TIMEOUT: Duration = Duration::from_secs(120);
const START_POLLING: Polling = Polling::new(Duration::from_millis(200), START_TIMEOUT);

/// The parts of a pod that we read, without the nested options of its type.
pub trait PodFields: HasMetadata {
    fn spec(&self) -> Option<&PodSpec>;

    fn status(&self) -> Option<&PodStatus>;

    /// All its containers, with the init containers last.
    fn containers(&self) -> impl Iterator<Item = &Container> {
        let spec = self.spec().into_iter();
        spec.flat_map(|spec| {
            spec.containers
                .iter()
                .chain(spec.init_containers.iter().flatten())
        })
    }

    fn main_statuses(&self) -> &[ContainerStatus] {
        let statuses = self
            .status()
            .and_then(|status| status.container_statuses.as_deref());
        statuses.unwrap_or_default()
    }

    fn init_statuses(&self) -> &[ContainerStatus] {
        let statuses = self
            .status()
            .and_then(|status| status.init_container_statuses.as_deref());
        statuses.unwrap_or_default()
    }

    fn statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.main_statuses().iter().chain(self.init_statuses())
    }

    fn conditions(&self) -> &[PodCondition] {
        let conditions = self
            .status()
            .and_then(|status| status.conditions.as_deref());
        conditions.unwrap_or_default()
    }

    /// The messages of the conditions that are false.
    fn unmet_conditions(&self) -> impl Iterator<Item = &str> {
        let unmet = self
            .conditions()
            .iter()
            .filter(|condition| condition.status == "False");
        unmet.filter_map(|condition| condition.message.as_deref())
    }

    fn declared_ports(&self) -> impl Iterator<Item = &ContainerPort> {
        self.containers()
            .flat_map(|container| container.ports.iter().flatten())
    }

    fn declared_port(&self, number: u16) -> Option<&ContainerPort> {
        self.declared_ports()
            .find(|port| port.container_port == i32::from(number) && ports::is_tcp(&port.protocol))
    }

    /// The pod's port that this port of a Service targets.
    fn port_behind(&self, service_port: &ServicePort) -> Option<u16> {
        ports::target_number(service_port, self.declared_ports())
    }

    fn memory_limit(&self, container: &str) -> Option<&str> {
        let container = self.containers().find(|spec| spec.name == container)?;
        let limits = container.resources.as_ref()?.limits.as_ref()?;
        Some(&limits.get("memory")?.0)
    }

    fn ip(&self) -> Option<&str> {
        self.status()?.pod_ip.as_deref()
    }

    fn phase(&self) -> &str {
        self.status()
            .and_then(|status| status.phase.as_deref())
            .unwrap_or_default()
    }

    fn is_ready(&self) -> bool {
        let says_ready =
            |condition: &PodCondition| condition.type_ == "Ready" && condition.status == "True";
        !self.is_terminating() && self.conditions().iter().any(says_ready)
    }

    fn is_on_host_network(&self) -> bool {
        self.spec()
            .is_some_and(|spec| spec.host_network == Some(true))
    }

    fn has_sidecar(&self) -> bool {
        self.containers()
            .any(|container| container.name == CONTAINER)
    }
}

impl PodFields for Pod {
    fn spec(&self) -> Option<&PodSpec> {
        self.spec.as_ref()
    }

    fn status(&self) -> Option<&PodStatus> {
        self.status.as_ref()
    }
}

/// The ends of a container's runs that the kubelet still reports, the earlier one first.
pub fn exits(status: &ContainerStatus) -> impl Iterator<Item = &ContainerStateTerminated> {
    let states = status.last_state.iter().chain(&status.state);
    states.filter_map(|state| state.terminated.as_ref())
}

fn first_state(pod: &Pod) -> Option<&ContainerState> {
    pod.main_statuses().first()?.state.as_ref()
}

pub async fn wait_until_ready(cluster: &Cluster, pod: &Pod) -> Result<Pod> {
    wait_until(PodFields::is_ready, cluster, pod).await
}

pub async fn wait_until_running(cluster: &Cluster, pod: &Pod) -> Result<Pod> {
    let is_running = |pod: &Pod| first_state(pod).is_some_and(|state| state.running.is_some());
    wait_until(is_running, cluster, pod).await
}

/// Waits until the pod runs or has run, for one that may finish before anyone looks.
pub async fn wait_until_started(cluster: &Cluster, pod: &Pod) -> Result<Pod> {
    let has_started = |pod: &Pod| {
        first_state(pod).is_some_and(|state| state.running.is_some() || state.terminated.is_some())
    };
    wait_until(has_started, cluster, pod).await
}

async fn wait_until(is_done: fn(&Pod) -> bool, cluster: &Cluster, pod: &Pod) -> Result<Pod> {
    let title = pod.title();
    let mut latest = pod.clone();
    let check = async || {
        let found = cluster.get::<Pod>(pod.namespace(), pod.name()).await?;
        latest = found.with_context(|| format!("{title} was deleted"))?;
        if is_done(&latest) {
            return Ok(Some(()));
        }
        refuse_if_stuck(&latest).map(|()| None)
    };
    match START_POLLING.until_some(check).await? {
        Some(()) => Ok(latest),
        None => Err(not_ready(&latest)),
    }
}

fn not_ready(pod: &Pod) -> anyhow::Error {
    let own = pod.status().and_then(|status| status.message.as_deref());
    let why = own.or(pod.unmet_conditions().next()).unwrap_or_default();
    let title = pod.title();
    anyhow!("{title} is not ready: {why}; see `kubectl describe`, and --toleration")
}

/// Fails if the pod will not start by being waited for, and says why.
fn refuse_if_stuck(pod: &Pod) -> Result<()> {
    let title = pod.title();
    let state = first_state(pod).cloned().unwrap_or_default();
    if let Some(ended) = state.terminated {
        let message = ended.message.unwrap_or_default();
        bail!(
            "{title} exited with code {}: {}",
            ended.exit_code,
            message.trim()
        );
    }
    let waiting = state.waiting.unwrap_or_default();
    let reason = waiting.reason.unwrap_or_default();
    let message = waiting.message.unwrap_or_default();
    match reason.as_str() {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            bail!(
                "{title} cannot start ({reason}): {message}; \
                 check --image or --base-image, and --pull-secret"
            )
        }
        "CreateContainerConfigError" | "RunContainerError" | "CrashLoopBackOff" => {
            bail!("{title} cannot start ({reason}): {message}")
        }
        _ if pod.phase() == "Failed" => Err(not_ready(pod)),
        _ => Ok(()),
    }
}
