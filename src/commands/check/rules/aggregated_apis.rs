//! Aggregated APIs that break discovery, on which webhooks such as Kyverno depend.

use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;

use super::report::{Report, Severity};
use crate::cluster::{ApiError, Cluster, Object};
use crate::record::finding_code::Fault;

const TIMEOUT: Duration = Duration::from_secs(3);

pub struct AggregatedApi {
    pub api: APIService,
    /// What it said when it was asked for its resources, if it said anything in time.
    pub listing: Option<Result<APIResourceList, ApiError>>,
}

pub async fn read(cluster: &Cluster) -> Result<Vec<AggregatedApi>, ApiError> {
    let mut apis = cluster.list::<APIService>("", "").await?;
    apis.retain(|api| service_of(api).is_some());
    let ask = async |api: APIService| {
        let spec = api.spec.clone().unwrap_or_default();
        let path = format!(
            "/apis/{}/{}",
            spec.group.unwrap_or_default(),
            spec.version.unwrap_or_default()
        );
        let listing = match unavailability(&api) {
            Some(_) => None,
            None => {
                let listing = tokio::time::timeout(TIMEOUT, cluster.read(&path)).await;
                // The time may have gone on the apiserver's own throttling.
                let lost = |message| {
                    Err(ApiError {
                        code: Some(429),
                        message,
                    })
                };
                listing.ok().or_else(|| cluster.lost_request().map(lost))
            }
        };
        AggregatedApi { api, listing }
    };
    Ok(stream::iter(apis).map(ask).buffered(32).collect().await)
}

fn service_of(api: &APIService) -> Option<String> {
    let service = api.spec.as_ref()?.service.as_ref()?;
    Some(format!(
        "{}/{}",
        service.namespace.as_ref()?,
        service.name.as_ref()?
    ))
}

fn unavailability(api: &APIService) -> Option<String> {
    let mut conditions = api.status.as_ref()?.conditions.iter().flatten();
    let unmet = conditions
        .find(|condition| condition.type_ == "Available" && condition.status != "True")?;
    let [reason, message] =
        [&unmet.reason, &unmet.message].map(|text| text.as_deref().unwrap_or_default());
    Some(format!("is unavailable ({reason}: {message})"))
}

pub fn check(apis: Vec<AggregatedApi>, is_narrowed: bool, report: &mut Report) {
    for AggregatedApi { api, listing } in apis {
        let (name, service) = (api.name(), service_of(&api).unwrap_or_default());
        let fault = match (unavailability(&api), listing) {
            (Some(why), _) => why,
            (_, None) => "does not answer".into(),
            (_, Some(Ok(list))) if list.resources.is_empty() => {
                "is available but lists no resources".into()
            }
            (_, Some(Ok(_))) => continue,
            (_, Some(Err(error))) if matches!(error.code, Some(401 | 403 | 429)) => {
                report.read::<()>(&format!("the resources of {name}"), Err(error));
                continue;
            }
            (_, Some(Err(error))) => {
                format!("cannot list its resources ({})", error.message.trim())
            }
        };
        let doubt = if is_narrowed {
            " (whether this one does is not known)"
        } else {
            ""
        };
        let message = format!(
            "the aggregated API {name}, served by {service}, {fault}; clients that need complete discovery fail, and a webhook may turn that into a denial{doubt}",
        );
        let fix = format!(
            "mend or upgrade what serves {service}; or, if that was uninstalled: kubectl delete apiservice {name}"
        );
        report.add(
            Severity::Warning,
            Fault::ApiDiscoveryBroken,
            None,
            message,
            fix,
        );
    }
}
