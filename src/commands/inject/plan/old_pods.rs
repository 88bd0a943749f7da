//! Making sure that old pods keep serving until a pod with the sidecar is ready.
//!
//! That is what makes the change safe: a sidecar that cannot work never becomes ready, and so the
//! rollout stops with the webhook still up.

use serde_json::Value;

use super::editor::{EditPath, Editor};
use crate::util::json::Fields;
use crate::webhooks::workload::{IndexedObjects, WebhookWorkload, containers};

/// Why a new pod that does not work would take the webhook down.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DowntimeRisk {
    #[error("it has the strategy Recreate")]
    Recreate,
    #[error("its rollout may stop its last pod before a new one is ready")]
    LastPodGoesFirst,
    #[error("{0} has publishNotReadyAddresses, and so sends calls to pods that are not ready")]
    PublishesNotReady(String),
}

/// What the workload's update strategy needs.
#[derive(Debug, PartialEq)]
pub enum StrategyChange {
    None,
    /// The Deployment must start a new pod before it stops an old one.
    SurgeFirst,
}

/// `nodes` is how many pods a DaemonSet has, if that is known.
pub fn keep_serving(
    objects: IndexedObjects<'_>,
    workload: &WebhookWorkload,
    nodes: Option<u64>,
) -> Result<StrategyChange, DowntimeRisk> {
    for route in &workload.routes {
        let service = &objects[route.service];
        if service["spec"]["publishNotReadyAddresses"] == true {
            return Err(DowntimeRisk::PublishesNotReady(service.title()));
        }
    }
    let spec = &workload.object["spec"];
    if spec.at("/strategy/type") == "Recreate" {
        return Err(DowntimeRisk::Recreate);
    }
    let replicas = spec["replicas"].as_u64().unwrap_or(1);
    let rolling = spec.at("/updateStrategy/rollingUpdate");
    let stops_all = match (workload.object.kind(), nodes) {
        ("Deployment", _) => {
            let most = scaled(spec.at("/strategy/rollingUpdate/maxUnavailable"), replicas);
            // With no surge, the controller allows itself one unavailable pod.
            let has_no_surge = is_zero(spec.at("/strategy/rollingUpdate/maxSurge"));
            most.unwrap_or(0).max(has_no_surge.into()) >= replicas
        }
        ("StatefulSet", _) => {
            scaled(&rolling["maxUnavailable"], replicas)
                .unwrap_or(1)
                .max(1)
                >= replicas
        }
        ("DaemonSet", Some(nodes)) if !is_zero(&rolling["maxUnavailable"]) => {
            scaled(&rolling["maxUnavailable"], nodes)
                .unwrap_or(1)
                .max(1)
                >= nodes
        }
        _ => false,
    };
    if !stops_all || replicas == 0 {
        Ok(StrategyChange::None)
    } else if workload.object.kind() == "Deployment" && can_run_side_by_side(workload) {
        Ok(StrategyChange::SurgeFirst)
    } else {
        Err(DowntimeRisk::LastPodGoesFirst)
    }
}

/// A number, or a percentage of `total` rounded down.
fn scaled(value: &Value, total: u64) -> Option<u64> {
    match value.as_str() {
        Some(text) => Some(
            text.strip_suffix('%')?
                .parse::<u64>()
                .ok()?
                .saturating_mul(total)
                / 100,
        ),
        None => value.as_u64(),
    }
}

fn is_zero(value: &Value) -> bool {
    *value == 0 || *value == "0%"
}

/// Whether one more pod can always be scheduled. If not, surging first could stall every upgrade.
fn can_run_side_by_side(workload: &WebhookWorkload) -> bool {
    let pod = workload.pod();
    let mut ports = containers(pod).flat_map(|container| container.list("/ports"));
    let mut volumes = pod.list("/volumes").iter();
    let keeps_apart = "/affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution";
    !workload.uses_host_network()
        && ports.all(|port| port["hostPort"].is_null())
        && volumes.all(|volume| volume["persistentVolumeClaim"].is_null())
        && pod.list(keeps_apart).is_empty()
}

pub fn surge_first(editor: &mut Editor<'_>, workload: &WebhookWorkload) {
    let rolling = EditPath::of("spec.strategy.rollingUpdate");
    editor.set(&rolling.key("maxUnavailable"), 0.into());
    if is_zero(workload.object.at("/spec/strategy/rollingUpdate/maxSurge")) {
        editor.set(&rolling.key("maxSurge"), 1.into());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::webhooks::workload::ObjectIndex;

    #[test]
    fn a_rollout_that_could_stop_the_last_pod_is_changed_or_refused() {
        use DowntimeRisk::{LastPodGoesFirst, Recreate};
        use StrategyChange::SurgeFirst;
        let rolling =
            |replicas, update| json!({"replicas": replicas, "strategy": {"rollingUpdate": update}});
        let cases = [
            ("Deployment", json!({}), None, Ok(StrategyChange::None)),
            (
                "Deployment",
                rolling(1, json!({"maxUnavailable": "25%"})),
                None,
                Ok(StrategyChange::None),
            ),
            (
                "Deployment",
                rolling(2, json!({"maxUnavailable": 1})),
                None,
                Ok(StrategyChange::None),
            ),
            (
                "Deployment",
                rolling(1, json!({"maxUnavailable": 1})),
                None,
                Ok(SurgeFirst),
            ),
            (
                "Deployment",
                rolling(3, json!({"maxUnavailable": "100%"})),
                None,
                Ok(SurgeFirst),
            ),
            (
                "Deployment",
                rolling(1, json!({"maxSurge": 0})),
                None,
                Ok(SurgeFirst),
            ),
            (
                "Deployment",
                json!({"strategy": {"type": "Recreate"}}),
                None,
                Err(Recreate),
            ),
            (
                "StatefulSet",
                json!({"replicas": 1}),
                None,
                Err(LastPodGoesFirst),
            ),
            (
                "StatefulSet",
                json!({"replicas": 2}),
                None,
                Ok(StrategyChange::None),
            ),
            ("DaemonSet", json!({}), Some(1), Err(LastPodGoesFirst)),
            ("DaemonSet", json!({}), Some(2), Ok(StrategyChange::None)),
        ];
        let index = ObjectIndex::of(&[]);
        for (kind, mut spec, nodes, expected) in cases {
            let mut workload = WebhookWorkload::sample(json!({}));
            spec["template"] = workload.object["spec"]["template"].take();
            workload.object = json!({"kind": kind, "spec": spec});
            let found = keep_serving(index.over(&[]), &workload, nodes);
            assert_eq!(found, expected, "{}", workload.object);
        }
    }
}
