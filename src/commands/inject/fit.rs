//! Refusing a webhook whose TLS the sidecar could not speak or serve.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::Plan;
use crate::cluster::{Cluster, kinds};
use crate::pods::PodFields;
use crate::util::json::Fields;
use crate::webhooks::handshake::Server;
use crate::webhooks::serving_certificate::{Kept, Source};
use crate::webhooks::workload::Workload;

/// A workload that is given the sidecar.
pub struct Fronted {
    workload: Workload,
    secrets: Vec<Kept>,
}

impl Fronted {
    pub fn new(workload: Workload, source: &Source) -> Self {
        Self {
            secrets: source.secrets(&workload),
            workload,
        }
    }
}

/// With no cluster, only the Secrets among the manifests can tell.
pub async fn require_fit(cluster: Option<&Cluster>, plan: &mut Plan) -> Result<()> {
    for Fronted { workload, secrets } in &plan.fronted {
        if let Some(cluster) = cluster {
            let title = workload.object.title();
            for reason in shake_hands(cluster, workload).await? {
                plan.warnings.push(format!(
                    "not checked that the sidecar can speak TLS to {title}: {reason}"
                ));
            }
        }
        for kept in secrets {
            let (namespace, name) = (&kept.secret.namespace, &kept.secret.name);
            let unfit = match cluster {
                Some(cluster) => {
                    let secret = cluster.get_as::<Value>(kinds::SECRETS, namespace, name);
                    let secret = secret.await.ok().flatten();
                    secret.and_then(|secret| kept.unfit(&secret))
                }
                None => (plan.indexed().named("Secret", name, namespace))
                    .find_map(|(_, secret)| kept.unfit(secret)),
            };
            if let Some(unfit) = unfit {
                return Err(unfit.into());
            }
        }
    }
    Ok(())
}

/// The reasons why any pod could not be checked.
async fn shake_hands(cluster: &Cluster, workload: &Workload) -> Result<Vec<String>> {
    let Workload {
        namespace,
        service_name,
        port,
        ..
    } = workload;
    let selector = kube::core::Selector::from_iter(workload.pod_labels()).to_string();
    let pods: Vec<Pod> = match cluster.list(namespace, &selector).await {
        Ok(pods) => pods,
        Err(error) => return Ok(vec![error.message]),
    };
    let ready = pods.iter().filter(|pod| pod.is_ready());
    let servers: Vec<_> = ready.map(|pod| Server::Pod(pod, *port)).collect();
    let name = match service_name.as_str() {
        "" => "127.0.0.1".into(),
        _ => format!("{service_name}.{namespace}.svc"),
    };
    Ok(cluster.require_fit(&servers, &name, None).await?)
}
