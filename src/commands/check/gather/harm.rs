//! Reading whom a webhook's fault has hit, and whether its pods' nodes are still there.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::Value;

use super::objects::summary;
use crate::cluster::{Cluster, kinds};
use crate::commands::check::evidence::{Evidence, UncheckedPods};
use crate::pods::PodFields;
use crate::util::json::Fields;
use crate::webhooks::{ConditionsResult, ObjectWrite, Registration, Requester};

/// One page of the events of controllers whose creations were refused.
const FAILED_CREATIONS: &str = "/api/v1/events?fieldSelector=reason%3DFailedCreate&limit=500";
/// How many nodes are read by name.
const MOST_NODES: usize = 20;

/// These only add detail, so a role that may not read them still gives a complete check.
pub async fn read(cluster: &Cluster, evidence: &mut Evidence) {
    let events = cluster.read::<Value>(FAILED_CREATIONS).await;
    evidence.failed_creations = events.unwrap_or_default().list("/items").to_vec();
    read_nodes(cluster, evidence).await;
    read_unchecked_pods(cluster, evidence).await;
}

/// Reads the nodes of the webhooks' pods that were not in the first page.
async fn read_nodes(cluster: &Cluster, evidence: &mut Evidence) {
    let pods = evidence
        .chosen
        .iter()
        .flat_map(|webhook| evidence.pods(webhook));
    let mut names: BTreeSet<_> = pods
        .filter_map(|pod| pod.spec()?.node_name.clone())
        .collect();
    names.retain(|name| evidence.nodes.iter().all(|node| node.name != *name));
    evidence.has_nodes_of_pods = names.len() <= MOST_NODES;
    for name in names.iter().take(MOST_NODES) {
        match cluster.get_as::<Value>(kinds::NODES, "", name).await {
            Ok(node) => evidence.nodes.extend(node.as_ref().map(summary)),
            Err(_) => {
                evidence.has_nodes_of_pods = false;
                return;
            }
        }
    }
}

async fn read_unchecked_pods(cluster: &Cluster, evidence: &mut Evidence) {
    let resource = kinds::PODS.served(true);
    let for_pods = evidence
        .chosen
        .iter()
        .filter(|webhook| webhook.covers(&resource));
    let failing: Vec<_> = for_pods
        .filter_map(|webhook| Some((webhook, evidence.failing_open_since(webhook)?)))
        .collect();
    if failing.is_empty() {
        return;
    }
    let has_missed = |(webhook, since): &(&Registration, Timestamp), pod: &Value| {
        let write = ObjectWrite {
            operation: "CREATE",
            resource: &resource,
            object: pod,
            old_object: None,
        };
        let created = pod.text("/metadata/creationTimestamp").parse::<Timestamp>();
        created.is_ok_and(|created| created >= *since)
            && write.exclusion(&evidence.catalog, webhook).is_none()
            && !matches!(
                write.conditions(webhook, Requester::default()),
                ConditionsResult::IsFalse(_)
            )
    };
    let missed_by = |pod: Value| {
        let missed: Vec<_> = failing.iter().map(|one| has_missed(one, &pod)).collect();
        missed
            .contains(&true)
            .then(|| (format!("{}/{}", pod.namespace(), pod.name()), missed))
    };
    let pods = cluster
        .list_keeping(kinds::PODS, "", "", missed_by)
        .await
        .unwrap_or_default();
    let of_webhook = |(index, (webhook, since)): (usize, &(&Registration, Timestamp))| {
        let names = pods
            .iter()
            .filter(|(_, missed)| missed[index])
            .map(|(name, _)| name.clone());
        (
            webhook.to_string(),
            UncheckedPods {
                since: *since,
                names: names.collect(),
            },
        )
    };
    evidence.unchecked_pods = failing.iter().enumerate().map(of_webhook).collect();
}
