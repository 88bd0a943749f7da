//! Asking each aggregated API for its resources, as a client's discovery does.

use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;

use crate::cluster::{ApiError, Cluster, HasMetadata};
use crate::commands::check::evidence::{AggregatedApi, ApiListing};

/// How long an API has to answer.
const TIMEOUT: Duration = Duration::from_secs(3);
/// How many are asked at a time.
const AT_ONCE: usize = 32;

pub async fn read(cluster: &Cluster) -> Result<Vec<AggregatedApi>, ApiError> {
    let apis = cluster.list::<APIService>("", "").await?;
    let aggregated = apis
        .into_iter()
        .filter_map(|api| Some((service_of(&api)?, api)));
    let ask = async |(service, api): (String, APIService)| AggregatedApi {
        name: api.name().into(),
        service,
        listing: list_resources(cluster, &api).await,
    };
    Ok(stream::iter(aggregated)
        .map(ask)
        .buffered(AT_ONCE)
        .collect()
        .await)
}

fn service_of(api: &APIService) -> Option<String> {
    let service = api.spec.as_ref()?.service.as_ref()?;
    Some(format!(
        "{}/{}",
        service.namespace.as_ref()?,
        service.name.as_ref()?
    ))
}

async fn list_resources(cluster: &Cluster, api: &APIService) -> ApiListing {
    let statuses = api.status.iter();
    for condition in statuses.flat_map(|status| status.conditions.iter().flatten()) {
        if condition.type_ == "Available" && condition.status != "True" {
            return ApiListing::Unavailable {
                reason: condition.reason.clone().unwrap_or_default(),
                message: condition.message.clone().unwrap_or_default(),
            };
        }
    }
    let spec = api.spec.clone().unwrap_or_default();
    let path = format!(
        "/apis/{}/{}",
        spec.group.unwrap_or_default(),
        spec.version.unwrap_or_default()
    );
    match tokio::time::timeout(TIMEOUT, cluster.read::<APIResourceList>(&path)).await {
        Ok(Ok(list)) => ApiListing::Resources(list.resources.len()),
        Ok(Err(error)) => ApiListing::Failed(error),
        // The time may have gone on the apiserver's own throttling.
        Err(_) => match cluster.lost_request() {
            Some(message) => ApiListing::Failed(ApiError {
                code: Some(429),
                message,
            }),
            None => ApiListing::TimedOut,
        },
    }
}
