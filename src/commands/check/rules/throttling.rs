//! Why a webhook is slow: its CPU limit, or its restarts.

use std::collections::{BTreeMap, BTreeSet};

use http::Method;
use k8s_openapi::api::core::v1::Pod;

use super::report::{Finding, Report, Severity};
use super::survey::Survey;
use crate::cluster::{Cluster, Object, kinds};
use crate::pods::PodFields;
use crate::record::finding_code::Fault;
use crate::util::text::counted;
use crate::webhooks::{Registration, samples};

const NODES_ASKED: usize = 3;
const PERIODS: &str = "container_cpu_cfs_periods_total";
const THROTTLED: &str = "container_cpu_cfs_throttled_periods_total";
/// Starting up throttles most containers for a few periods.
const FEWEST_PERIODS: f64 = 100.0;
const TELLING_SHARE: f64 = 0.25;

pub fn is_slow(took_ms: f64, webhook: &Registration) -> bool {
    took_ms >= 500.0 * webhook.timeout_seconds as f64
}

fn cpu_limit<'a>(pod: &'a Pod, container: &str) -> Option<&'a str> {
    let container = pod.containers().find(|found| found.name == container)?;
    Some(&container.resources.as_ref()?.limits.as_ref()?.get("cpu")?.0)
}

/// The container that the kubelet's cAdvisor shows to be held back most, and in what share of its periods.
fn most_throttled<'a>(page: &str, pods: &'a [Pod]) -> Option<(&'a Pod, String, f64)> {
    let mut counts = BTreeMap::<(usize, String), [f64; 2]>::new();
    for sample in samples(page, |line| line.starts_with("container_cpu_cfs_")) {
        let is_its = |pod: &Pod| {
            pod.name() == sample.label("pod") && pod.namespace() == sample.label("namespace")
        };
        let counter = [PERIODS, THROTTLED]
            .iter()
            .position(|name| *name == sample.name);
        if let (Some(pod), Some(counter), false) = (
            pods.iter().position(is_its),
            counter,
            sample.label("container").is_empty(),
        ) {
            counts
                .entry((pod, sample.label("container").into()))
                .or_default()[counter] += sample.value;
        }
    }
    let counted = counts
        .into_iter()
        .filter(|(_, [periods, _])| *periods >= FEWEST_PERIODS);
    let shares = counted.map(|((pod, container), [periods, throttled])| {
        (&pods[pod], container, throttled / periods)
    });
    shares.max_by(|a, b| a.2.total_cmp(&b.2))
}

/// The page is large, so it is read only for a webhook that is slow, or that was named and has a CPU limit.
pub async fn explain(
    cluster: &Cluster,
    survey: &Survey,
    webhook: &Registration,
    report: &mut Report,
) {
    let pods = survey.pods(webhook);
    let is_slowness =
        |finding: &Finding| finding.code == Fault::SlowWebhook.into() && finding.is_about(webhook);
    let slow = report.findings.iter().position(is_slowness);
    let mut limits = pods.iter().flat_map(|pod| {
        pod.containers()
            .filter_map(move |one| cpu_limit(pod, &one.name))
    });
    let limit = limits.next();
    if slow.is_none() && !(survey.is_narrowed && limit.is_some()) {
        return;
    }
    let nodes: BTreeSet<_> = pods
        .iter()
        .filter_map(|pod| pod.spec.as_ref()?.node_name.as_ref())
        .collect();
    let (mut pages, mut refusal) = (String::new(), None);
    for node in nodes.into_iter().take(NODES_ASKED) {
        let path = format!("{}/proxy/metrics/cadvisor", kinds::NODES.path("", node));
        match cluster
            .without_retries()
            .send(Method::GET, &path, None)
            .await
        {
            Ok(page) => pages += &page,
            Err(error) if error.code == Some(403) => {
                refusal = Some("permission denied: grant the verb get on nodes/proxy".into())
            }
            Err(error) => refusal = Some(error.message),
        }
    }
    let throttled = most_throttled(&pages, pods);
    if let Some(finding) = slow.map(|index| &mut report.findings[index]) {
        let restarts: i32 = pods
            .iter()
            .flat_map(PodFields::main_statuses)
            .map(|status| status.restart_count)
            .sum();
        if restarts > 0 {
            finding.message += &format!(
                "; its pods have had {}, and one that starts cold is slow",
                counted(restarts, "restart")
            );
        }
        match (&throttled, limit) {
            (None, Some(limit)) => {
                finding.message += &format!(
                    "; throttling by its CPU limit of {limit} is possible, but was not seen"
                )
            }
            (Some((.., share)), _) if *share < TELLING_SHARE => {
                finding.message += "; it is not throttled by a CPU limit"
            }
            _ => {}
        }
        if let Some(why) = refusal.filter(|_| limit.is_some()) {
            report.skip(format!("CPU throttling of {webhook}"), why, false);
        }
    }
    if let Some((pod, container, share)) = throttled.filter(|(.., share)| *share >= TELLING_SHARE) {
        let message = format!(
            "the container {container} of {} was throttled in {:.0}% of its CPU periods since it started (limit {})",
            pod.title(),
            100.0 * share,
            cpu_limit(pod, &container).unwrap_or("not known")
        );
        let severity = slow.map_or(Severity::Warning, |index| report.findings[index].severity);
        let fix =
            "raise or remove its CPU limit; for a Go program, also make GOMAXPROCS fit the limit";
        report.add(severity, Fault::CpuThrottled, Some(webhook), message, fix);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_webhooks_own_containers_count() {
        let pods = [
            serde_json::from_value(json!({"metadata": {"name": "a", "namespace": "n"}})).unwrap(),
        ];
        let series = |pod: &str, container: &str, periods: u32, throttled: u32| {
            let labels = format!(r#"{{container="{container}",namespace="n",pod="{pod}"}}"#);
            format!(
                "{PERIODS}{labels} {periods} 1700000000000\n{THROTTLED}{labels} {throttled} 1700000000000\n"
            )
        };
        let page = [
            series("a", "hook", 1000, 620),
            series("a", "", 1000, 900),
            series("a", "init", 10, 10),
            series("b", "hook", 1000, 990),
        ];
        let (_, container, share) = most_throttled(&page.concat(), &pods).unwrap();
        assert_eq!((container.as_str(), share), ("hook", 0.62));
    }
}
