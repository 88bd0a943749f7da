//! What a pod runs and how it is doing, and waiting for one to start.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{
    Container, ContainerPort, ContainerState, ContainerStateTerminated, ContainerStatus, Pod,
    PodCondition, PodSpec, PodStatus, ServicePort,
};
use tokio::time::sleep;

use super::spec::CONTAINER;
use crate::cluster::{Cluster, Object, ports};

pub const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(200);

pub trait PodFields: Object {
    fn spec(&self) -> Option<&PodSpec>;

    fn status(&self) -> Option<&PodStatus>;

    /// The init containers come last.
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
    fn complaints(&self) -> impl Iterator<Item = &str> {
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

    fn port_behind(&self, service_port: &ServicePort) -> Option<u16> {
        ports::target_number(service_port, self.declared_ports())
    }

    fn memory_limit(&self, container: &str) -> Option<&str> {
        let container = self.containers().find(|spec| spec.name == container)?;
        Some(
            &container
                .resources
                .as_ref()?
                .limits
                .as_ref()?
                .get("memory")?
                .0,
        )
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

/// For a pod that may finish before anyone looks.
pub async fn wait_until_started(cluster: &Cluster, pod: &Pod) -> Result<Pod> {
    let has_started = |pod: &Pod| {
        first_state(pod).is_some_and(|state| state.running.is_some() || state.terminated.is_some())
    };
    wait_until(has_started, cluster, pod).await
}

async fn wait_until(is_done: fn(&Pod) -> bool, cluster: &Cluster, pod: &Pod) -> Result<Pod> {
    let start = Instant::now();
    loop {
        let found = cluster.get::<Pod>(pod.namespace(), pod.name()).await?;
        let pod = found.with_context(|| format!("{} was deleted", pod.title()))?;
        if is_done(&pod) {
            return Ok(pod);
        }
        refuse_if_stuck(&pod, start.elapsed())?;
        sleep(POLL).await;
    }
}

fn refuse_if_stuck(pod: &Pod, waited: Duration) -> Result<()> {
    let (title, state) = (pod.title(), first_state(pod).cloned().unwrap_or_default());
    if let Some(ended) = state.terminated {
        let message = ended.message.unwrap_or_default();
        bail!(
            "{title} exited with code {}: {}",
            ended.exit_code,
            message.trim()
        );
    }
    let waiting = state.waiting.unwrap_or_default();
    let (reason, message) = (
        waiting.reason.unwrap_or_default(),
        waiting.message.unwrap_or_default(),
    );
    match reason.as_str() {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            bail!(
                "{title} cannot start ({reason}): {message}; check --image or --base-image, and --pull-secret"
            )
        }
        "CreateContainerConfigError" | "RunContainerError" | "CrashLoopBackOff" => {
            bail!("{title} cannot start ({reason}): {message}")
        }
        _ if waited > START_TIMEOUT || pod.phase() == "Failed" => {
            let own = pod.status().and_then(|status| status.message.as_deref());
            let why = own.or(pod.complaints().next()).unwrap_or_default();
            bail!("{title} is not ready: {why}; see `kubectl describe`, and --toleration")
        }
        _ => Ok(()),
    }
}
