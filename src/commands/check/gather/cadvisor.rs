//! Reading from the kubelets how often a webhook's containers are throttled.

use std::collections::{BTreeMap, BTreeSet};

use http::Method;
use k8s_openapi::api::core::v1::Pod;

use crate::cluster::{Cluster, HasMetadata, kinds};
use crate::commands::check::evidence::{CpuThrottling, Evidence, ThrottledContainer};
use crate::webhooks::samples;

/// The most kubelets that are asked about one webhook.
const NODES_ASKED: usize = 3;
/// The metric that counts a container's CPU periods.
const PERIODS: &str = "container_cpu_cfs_periods_total";
/// The metric that counts those in which it was throttled.
const THROTTLED: &str = "container_cpu_cfs_throttled_periods_total";
/// A container with fewer periods is left out, since starting up throttles most for a few.
const FEWEST_PERIODS: f64 = 100.0;

/// The page is large, so it is read only for a webhook that seems slow, or that was named and has a
/// CPU limit.
pub async fn read_where_needed(cluster: &Cluster, evidence: &mut Evidence) {
    for webhook in &evidence.chosen {
        let is_asked_about = evidence.has_selector && evidence.first_cpu_limit(webhook).is_some();
        if is_asked_about || evidence.seems_slow(webhook) {
            let throttling = read(cluster, evidence.pods(webhook)).await;
            evidence
                .cpu_throttling
                .insert(webhook.to_string(), throttling);
        }
    }
}

async fn read(cluster: &Cluster, pods: &[Pod]) -> CpuThrottling {
    let nodes: BTreeSet<_> = pods
        .iter()
        .filter_map(|pod| pod.spec.as_ref()?.node_name.as_ref())
        .collect();
    let once = cluster.without_retries();
    let mut pages = String::new();
    let mut unread = None;
    for node in nodes.into_iter().take(NODES_ASKED) {
        let path = format!("{}/proxy/metrics/cadvisor", kinds::NODES.path("", node));
        match once.send(Method::GET, &path, None).await {
            Ok(page) => pages += &page,
            Err(error) if error.code == Some(403) => {
                unread = Some("permission denied: grant the verb get on nodes/proxy".into());
            }
            Err(error) => unread = Some(error.message),
        }
    }
    CpuThrottling {
        worst: most_throttled(&pages, pods),
        unread,
    }
}

/// The CPU periods of one container.
#[derive(Default)]
struct CpuPeriods {
    all: f64,
    throttled: f64,
}

fn most_throttled(page: &str, pods: &[Pod]) -> Option<ThrottledContainer> {
    let mut containers = BTreeMap::<(usize, String), CpuPeriods>::new();
    for sample in samples(page, |line| line.starts_with("container_cpu_cfs_")) {
        let is_its_pod = |pod: &Pod| {
            pod.name() == sample.label("pod") && pod.namespace() == sample.label("namespace")
        };
        let container = sample.label("container");
        // A series with no container is the pod's total.
        if let Some(pod) = pods.iter().position(is_its_pod)
            && !container.is_empty()
        {
            let periods = containers.entry((pod, container.into())).or_default();
            match sample.name {
                PERIODS => periods.all += sample.value,
                THROTTLED => periods.throttled += sample.value,
                _ => {}
            }
        }
    }
    containers.retain(|_, periods| periods.all >= FEWEST_PERIODS);
    let shares = containers
        .into_iter()
        .map(|((pod, container), periods)| ThrottledContainer {
            pod: pods[pod].clone(),
            container,
            share: periods.throttled / periods.all,
        });
    shares.max_by(|a, b| a.share.total_cmp(&b.share))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::util::json::typed;

    #[test]
    fn only_the_webhooks_own_containers_count() {
        let pods = [typed(&json!({"metadata": {"name": "a", "namespace": "n"}}))];
        let series = |pod: &str, container: &str, periods: u32, throttled: u32| {
            let labels = format!(r#"{{container="{container}",namespace="n",pod="{pod}"}}"#);
            let line = |metric, count| format!("{metric}{labels} {count} 1700000000000\n");
            line(PERIODS, periods) + &line(THROTTLED, throttled)
        };
        let page = [
            series("a", "hook", 1000, 620),
            series("a", "", 1000, 900),
            series("a", "init", 10, 10),
            series("b", "hook", 1000, 990),
        ];
        let worst = most_throttled(&page.concat(), &pods).unwrap();
        assert_eq!((worst.container.as_str(), worst.share), ("hook", 0.62));
    }
}
