//! What the metrics of the apiservers and of the kubelets show of a webhook.

use k8s_openapi::api::core::v1::Pod;

use super::{Evidence, cpu_limit};
use crate::pods::PodFields;
use crate::webhooks::{CallCounts, MetricsWindow, Registration};

/// The calls that the apiservers counted while we watched.
pub struct WatchedCallCounts {
    pub window: MetricsWindow,
    /// How many apiservers the window sums.
    pub apiservers: usize,
}

/// What the kubelets' cAdvisor shows of a webhook's containers.
pub struct CpuThrottling {
    /// `None` if no container has had enough CPU periods to tell.
    pub worst: Option<ThrottledContainer>,
    /// Why a kubelet's figures could not be read.
    pub unread: Option<String>,
}

/// A container with a CPU limit, and how often that has held it back.
pub struct ThrottledContainer {
    pub pod: Pod,
    pub container: String,
    /// The share of its CPU periods in which it was throttled, from 0 to 1.
    pub share: f64,
}

/// Whether a call took at least half of the webhook's timeout.
pub fn is_slow(took_ms: f64, webhook: &Registration) -> bool {
    took_ms >= 500.0 * webhook.timeout_seconds as f64
}

impl Evidence {
    /// Its calls on one apiserver, since that one's start.
    pub fn total_calls(&self, webhook: &Registration) -> Option<CallCounts> {
        Some(self.metrics.as_ref()?.of(webhook))
    }

    pub fn recent_calls(&self, webhook: &Registration) -> Option<CallCounts> {
        Some(self.recent_calls.as_ref()?.window.of(&webhook.into()))
    }

    /// The mean time of its calls, if that is slow.
    pub fn slow_mean_ms(&self, webhook: &Registration) -> Option<f64> {
        let total = self.total_calls(webhook)?;
        // A call that never arrives takes its whole timeout too.
        if total.failed > 0 {
            return None;
        }
        total
            .latency
            .mean_ms()
            .filter(|mean_ms| is_slow(*mean_ms, webhook))
    }

    /// Whether there is a sign that it is slow: in a probe, or else in the apiserver's metrics.
    pub fn seems_slow(&self, webhook: &Registration) -> bool {
        match self.probe(webhook) {
            Some(probe) if probe.via_apiserver.sent() > 0 => probe.has_slow_call(webhook),
            _ => self.slow_mean_ms(webhook).is_some(),
        }
    }

    pub fn throttling(&self, webhook: &Registration) -> Option<&CpuThrottling> {
        self.cpu_throttling.get(&webhook.to_string())
    }

    pub fn first_cpu_limit(&self, webhook: &Registration) -> Option<&str> {
        self.pods(webhook).iter().find_map(|pod| {
            pod.containers()
                .find_map(|container| cpu_limit(pod, &container.name))
        })
    }
}
