//! Aggregated APIs that break discovery, on which webhooks such as Kyverno depend.

use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use serde_json::Value;

use super::report::{Report, Severity};
use super::survey::Survey;
use crate::k8s::{Cluster, kinds};
use crate::record::finding_code::Fault;
use crate::util::json::Fields;

const TIMEOUT: Duration = Duration::from_secs(3);

pub async fn check(cluster: &Cluster, survey: &Survey) -> Report {
    let mut report = Report::default();
    let apis = report
        .read(
            "aggregated APIs",
            cluster.list(kinds::API_SERVICES, "", "").await,
        )
        .unwrap_or_default();
    let aggregated = apis
        .iter()
        .filter(|api| api.at("/spec/service").is_object());
    let faults: Vec<_> = stream::iter(aggregated)
        .map(async |api| (api, fault(cluster, api).await))
        .buffered(32)
        .collect()
        .await;
    for (api, fault) in faults {
        let Some(Some(fault)) = report.read(&format!("the resources of {}", api.name()), fault)
        else {
            continue;
        };
        let service = format!(
            "{}/{}",
            api.text("/spec/service/namespace"),
            api.text("/spec/service/name")
        );
        let message = format!(
            "the aggregated API {}, served by {service}, {fault}; clients that need complete discovery fail, and a webhook may turn that into a denial{}",
            api.name(),
            if survey.is_narrowed {
                " (whether this one does is not known)"
            } else {
                ""
            },
        );
        let fix = format!(
            "mend or upgrade what serves {service}; or, if that was uninstalled: kubectl delete apiservice {}",
            api.name()
        );
        report.add(
            Severity::Warning,
            Fault::ApiDiscoveryBroken,
            None,
            message,
            fix,
        );
    }
    report
}

async fn fault(cluster: &Cluster, api: &Value) -> Result<Option<String>, crate::k8s::ApiError> {
    if let Some(condition) = api
        .list("/status/conditions")
        .iter()
        .find(|condition| condition["type"] == "Available" && condition["status"] != "True")
    {
        return Ok(Some(format!(
            "is unavailable ({}: {})",
            condition.text("/reason"),
            condition.text("/message")
        )));
    }
    let path = format!(
        "/apis/{}/{}",
        api.text("/spec/group"),
        api.text("/spec/version")
    );
    Ok(
        match tokio::time::timeout(TIMEOUT, cluster.read(&path)).await {
            Ok(Ok(list)) => list
                .list("/resources")
                .is_empty()
                .then(|| "is available but lists no resources".into()),
            Ok(Err(error)) if error.code == Some(403) => return Err(error),
            Ok(Err(error)) => Some(format!(
                "cannot list its resources ({})",
                error.message.trim()
            )),
            Err(_) => Some("does not answer".into()),
        },
    )
}
