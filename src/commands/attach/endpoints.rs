//! The endpoints through which the webhook's Service leads to the proxy.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::objects::metadata;
use super::options::Via;
use super::plan::Plan;
use crate::cluster::ports::{SERVICE_NAME_LABEL, ready_endpoints};
use crate::cluster::{Cluster, MANAGER, Object, kinds};
use crate::pods::PodFields;

const LOOK: Duration = Duration::from_secs(1);
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);

/// For the added port. It has no endpoint until a proxy is ready.
pub fn slice(plan: &Plan) -> Value {
    let service = plan.situation.backend.service.as_ref();
    let mut metadata = metadata(&plan.name(), &plan.namespace);
    metadata["labels"][SERVICE_NAME_LABEL] = service.map(Object::name).into();
    metadata["labels"]["endpointslice.kubernetes.io/managed-by"] = MANAGER.into();
    kinds::ENDPOINT_SLICES.labelled(json!({
        "metadata": metadata,
        "addressType": if is_ipv6(plan) { "IPv6" } else { "IPv4" },
        "ports": [{"name": plan.added_port_name(), "port": plan.pod_port(), "protocol": "TCP"}],
        "endpoints": [],
    }))
}

fn is_ipv6(plan: &Plan) -> bool {
    let spec = plan
        .situation
        .backend
        .service
        .as_ref()
        .and_then(|service| service.spec.as_ref());
    let family = spec.and_then(|spec| spec.ip_families.as_ref()?.first());
    family.is_some_and(|family| family == "IPv6")
}

fn endpoint(plan: &Plan, pod: &Pod) -> Option<Value> {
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
pub async fn publish(cluster: &Cluster, plan: &Plan, published: &mut Vec<Value>) -> Result<()> {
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

/// No controller takes a dead replica out of our slice, so this does. It never ends.
pub async fn keep_published<Never>(cluster: &Cluster, plan: &Plan) -> Never {
    if plan.way.via != Via::Port || plan.options.pods.replicas == 1 {
        return std::future::pending().await;
    }
    let mut published = Vec::new();
    loop {
        sleep(LOOK).await;
        let _ = publish(cluster, plan, &mut published).await;
    }
}

/// Until the controller has given a repointed Service only our pods, or should have.
pub async fn wait_until_repointed(cluster: &Cluster, plan: &Plan) {
    let backend = &plan.situation.backend;
    let Some((service, port)) = backend.service.as_ref().zip(backend.port.as_ref()) else {
        return;
    };
    let start = Instant::now();
    while start.elapsed() < CONTROLLER_TIMEOUT
        && let Ok(slices) = cluster.slices_of(service).await
    {
        let ready = slices.iter().flat_map(|slice| ready_endpoints(slice, port));
        let pods: Vec<_> = ready
            .filter_map(|(endpoint, _)| endpoint.target_ref.as_ref()?.name.as_ref())
            .collect();
        if !pods.is_empty() && pods.iter().all(|pod| pod.starts_with(&plan.name())) {
            return;
        }
        sleep(LOOK / 10).await;
    }
}
