//! The last records of a sidecar, which show whether the apiserver's calls pass it.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;

use super::line::{LogLine, parse};
use crate::cluster::{ApiError, Cluster, HasMetadata, kinds};
use crate::pods::spec::CONTAINER;
use crate::record::Record;

/// The most lines that are read of one log.
const MAX_LINES: usize = 200;

/// What the pod's sidecar has recorded within this time, by its node's clock. Calls from inside the
/// pod are left out, since those of a port-forward come from there.
pub async fn recent_records(
    cluster: &Cluster,
    pod: &Pod,
    within: Duration,
) -> Result<Vec<Record>, ApiError> {
    let path = format!(
        "{}/log?container={CONTAINER}&timestamps=true&tailLines={MAX_LINES}&sinceSeconds={}",
        kinds::PODS.path(pod.namespace(), pod.name()),
        within.as_secs().max(1)
    );
    let log = cluster.send(http::Method::GET, &path, None).await;
    let log = log.map_err(|error| kinds::POD_LOGS.describe_error("get", pod.namespace(), error))?;
    let mut records = Vec::new();
    for line in log.split_inclusive('\n') {
        if let Some((_, LogLine::Record(record))) = parse(line)
            && !record
                .connection
                .caller
                .is_some_and(|caller| caller.ip().to_canonical().is_loopback())
        {
            records.push(*record);
        }
    }
    Ok(records)
}

/// Whether the pod's sidecar has recorded a review within this time.
pub async fn has_recent_review(
    cluster: &Cluster,
    pod: &Pod,
    within: Duration,
) -> Result<bool, ApiError> {
    let records = recent_records(cluster, pod, within).await?;
    Ok(records.iter().any(|record| record.request.uid.is_some()))
}
