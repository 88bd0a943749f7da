//! Reading the workloads that a cluster needs in order to come back.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use serde_json::Value;

use super::model::ComponentRole;
use crate::cluster::{ApiError, Cluster, kinds};
use crate::util::json::Fields;

/// The Deployments, StatefulSets and DaemonSets in these namespaces, and those that nodes need in any.
pub async fn workloads(
    cluster: &Cluster,
    namespaces: &BTreeSet<String>,
) -> Result<Vec<Value>, ApiError> {
    let lists = [kinds::DEPLOYMENTS, kinds::STATEFUL_SETS, kinds::DAEMON_SETS].map(|kind| {
        cluster.list_keeping(kind, "", "", move |item| {
            let workload = kind.with_type_meta(item);
            let is_needed =
                namespaces.contains(workload.namespace()) || ComponentRole::of(&workload).is_some();
            is_needed.then_some(workload)
        })
    });
    Ok(try_join_all(lists).await?.concat())
}
