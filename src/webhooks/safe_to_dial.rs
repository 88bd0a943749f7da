//! Whether a webhook's address means the same on this machine as it does to the apiserver.

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::ListParams;

use crate::cluster::{ApiError, Cluster, kinds};
use crate::net::Origin;

impl Cluster {
    /// Why this machine must not dial an address. A cluster address, or the control plane's
    /// loopback, would lead to something else from here.
    pub async fn why_not_dial(&self, target: &Origin) -> Option<String> {
        let host = target.host.trim_end_matches('.');
        if target.is_loopback() {
            let apiserver = Origin::parse_url(self.server());
            if apiserver.is_ok_and(|(apiserver, _)| apiserver.is_loopback()) {
                return None;
            }
            return Some(format!("{host} is the control plane's own loopback"));
        }
        let is_in_cluster = if host.parse::<std::net::IpAddr>().is_ok() {
            self.is_cluster_ip(host).await
        } else {
            Ok(is_cluster_name(host))
        };
        match is_in_cluster {
            Ok(false) => None,
            Ok(true) => Some(format!(
                "{host} is a cluster address, which is never dialled from here"
            )),
            Err(_) => Some(format!(
                "{host} may be a cluster address; listing pods and services in all namespaces \
                 would tell"
            )),
        }
    }

    /// Whether a pod or a Service has this IP address.
    async fn is_cluster_ip(&self, ip: &str) -> Result<bool, ApiError> {
        let with_that_ip = ListParams::default()
            .fields(&format!("status.podIP={ip}"))
            .limit(1);
        let (pods, services) = tokio::try_join!(
            self.list_page::<Pod>(kinds::PODS, "", &with_that_ip),
            self.list::<Service>("", "")
        )?;
        let specs = services.into_iter().filter_map(|service| service.spec);
        let mut service_ips = specs.filter_map(|spec| spec.cluster_ips).flatten();
        Ok(!pods.items.is_empty() || service_ips.any(|found| found == ip))
    }
}

/// Whether only the cluster's DNS resolves this name.
fn is_cluster_name(host: &str) -> bool {
    host.ends_with(".svc") || host.contains(".svc.") || host.ends_with(".cluster.local")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn service_and_pod_names_belong_to_the_cluster() {
        for host in [
            "a.b.svc",
            "a.b.svc.corp.example",
            "1-2-3-4.b.pod.cluster.local",
        ] {
            assert!(is_cluster_name(host), "{host}");
        }
        for host in ["svc.example.com", "a.mysvc", "cluster.local.example.com"] {
            assert!(!is_cluster_name(host), "{host}");
        }
    }
}
