//! The endpoints through which the webhook's Service leads to the proxy.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::objects::metadata;
use super::options::RedirectMethod;
use super::plan::AttachPlan;
use crate::cluster::ports::{SERVICE_NAME_LABEL, ready_endpoints};
use crate::cluster::{Cluster, HasMetadata, MANAGER, Polling, kinds};
use crate::pods::PodFields;

/// The pause between two updates of our EndpointSlice.
const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);
/// How the EndpointSlice controller is waited for.
const CONTROLLER_POLLING: Polling =
    Polling::new(Duration::from_millis(100), Duration::from_secs(10));

/// Our EndpointSlice for the added port. It has no endpoint until a proxy is ready.
pub fn slice(plan: &AttachPlan) -> Value {
    let service = plan.state.service();
    let mut metadata = metadata(&plan.name(), &plan.namespace);
    metadata["labels"][SERVICE_NAME_LABEL] = service.map(HasMetadata::name).into();
    metadata["labels"]["endpointslice.kubernetes.io/managed-by"] = MANAGER.into();
    kinds::ENDPOINT_SLICES.with_type_meta(json!({
        "metadata": metadata,
        "addressType": if is_ipv6(plan) { "IPv6" } else { "IPv4" },
        "ports": [{"name": plan.added_port_name(), "port": plan.pod_port(), "protocol": "TCP"}],
        "endpoints": [],
    }))
}

fn is_ipv6(plan: &AttachPlan) -> bool {
    let spec = plan
        .state
        .service()
        .and_then(|service| service.spec.as_ref());
    let family = spec.and_then(|spec| spec.ip_families.as_ref()?.first());
    family.is_some_and(|family| family == "IPv6")
}

fn endpoint(plan: &AttachPlan, pod: &Pod) -> Option<Value> {
    let mut addresses = pod
        .status()?
        .pod_ips
        .iter()
        .flatten()
        .map(|address| &address.ip);
    let address = addresses.find(|address| address.contains(':') == is_ipv6(plan))?;
    Some(json!({
        "addresses": [address],
        "conditions": {"ready": true},
        "nodeName": pod.spec()?.node_name,
        "targetRef": {"kind": "Pod", "namespace": pod.namespace(), "name": pod.name()},
    }))
}

/// Puts the ready proxies in our slice, unless they are the ones in `published`.
pub async fn publish(
    cluster: &Cluster,
    plan: &AttachPlan,
    published: &mut Vec<Value>,
) -> Result<()> {
    let pods: Vec<Pod> = cluster
        .list(&plan.namespace, &plan.proxy_selector())
        .await?;
    let ready = pods.iter().filter(|pod| pod.is_ready());
    let endpoints: Vec<Value> = ready.filter_map(|pod| endpoint(plan, pod)).collect();
    if endpoints != *published {
        let patch = json!({"endpoints": endpoints});
        cluster
            .patch(
                kinds::ENDPOINT_SLICES,
                &plan.namespace,
                &plan.name(),
                &patch,
            )
            .await?;
        *published = endpoints;
    }
    Ok(())
}

/// Keeps taking dead replicas out of our slice, which no controller does. It returns at once if
/// there is no slice, or no other replica to take the calls.
pub async fn keep_published(cluster: &Cluster, plan: &AttachPlan) {
    if plan.redirect.method != RedirectMethod::Port || plan.options.pods.replicas == 1 {
        return;
    }
    let mut published = Vec::new();
    loop {
        sleep(PUBLISH_INTERVAL).await;
        let _ = publish(cluster, plan, &mut published).await;
    }
}

/// Waits until the controller has given a repointed Service only our pods, or should have.
pub async fn wait_until_repointed(cluster: &Cluster, plan: &AttachPlan) {
    let (Some(service), Some(port)) = (plan.state.service(), &plan.state.backend.port) else {
        return;
    };
    let is_settled = async || {
        // If the slices cannot be read, waiting would show nothing.
        let Ok(slices) = cluster.slices_of(service).await else {
            return true;
        };
        let ready = slices.iter().flat_map(|slice| ready_endpoints(slice, port));
        let pods: Vec<_> = ready
            .filter_map(|(endpoint, _)| endpoint.target_ref.as_ref()?.name.as_ref())
            .collect();
        !pods.is_empty() && pods.iter().all(|pod| pod.starts_with(&plan.name()))
    };
    CONTROLLER_POLLING.until(is_settled).await;
}
