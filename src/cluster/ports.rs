//! From a Service's port to a pod's, and whether a NetworkPolicy admits it.

use k8s_openapi::api::core::v1::{ContainerPort, Service, ServicePort};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use k8s_openapi::api::networking::v1::{NetworkPolicyIngressRule, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::Selector;

use super::Labels;

/// The fields of a Service's spec, without their `Option`s.
pub trait ServiceFields {
    fn ports(&self) -> &[ServicePort];

    /// The labels in its selector. `None` if it has none, and so selects no pod.
    fn pod_labels(&self) -> Option<&Labels>;

    fn cluster_ip(&self) -> Option<&str>;

    fn external_name(&self) -> Option<&str>;

    fn tcp_port(&self, number: u16) -> Option<&ServicePort> {
        let mut ports = self.ports().iter();
        ports.find(|port| port.port == i32::from(number) && is_tcp(&port.protocol))
    }

    fn pod_selector(&self) -> Option<Selector> {
        Some(self.pod_labels()?.clone().into_iter().collect())
    }
}

impl ServiceFields for Service {
    fn ports(&self) -> &[ServicePort] {
        let ports = self.spec.as_ref().and_then(|spec| spec.ports.as_deref());
        ports.unwrap_or_default()
    }

    fn pod_labels(&self) -> Option<&Labels> {
        let labels = self.spec.as_ref()?.selector.as_ref();
        labels.filter(|labels| !labels.is_empty())
    }

    fn cluster_ip(&self) -> Option<&str> {
        self.spec.as_ref()?.cluster_ip.as_deref()
    }

    fn external_name(&self) -> Option<&str> {
        let spec = self.spec.as_ref()?;
        if spec.type_.as_deref() != Some("ExternalName") {
            return None;
        }
        spec.external_name.as_deref()
    }
}

/// Whether a port's protocol is TCP, which is the default.
pub fn is_tcp(protocol: &Option<String>) -> bool {
    matches!(protocol.as_deref(), None | Some("" | "TCP"))
}

/// The name of the pod port that it targets, unless it targets a number.
pub fn target_name(port: &ServicePort) -> Option<&str> {
    match &port.target_port {
        Some(IntOrString::String(name)) if name.parse::<u16>().is_err() => Some(name),
        _ => None,
    }
}

/// The number of the pod port behind a Service port, given the ports that the pod declares.
pub fn target_number<'a>(
    port: &ServicePort,
    declared: impl IntoIterator<Item = &'a ContainerPort>,
) -> Option<u16> {
    let number = match (&port.target_port, target_name(port)) {
        _ if !is_tcp(&port.protocol) => return None,
        (_, Some(name)) => {
            let is_named = |port: &&ContainerPort| {
                port.name.as_deref() == Some(name) && is_tcp(&port.protocol)
            };
            declared.into_iter().find(is_named)?.container_port
        }
        (Some(IntOrString::Int(number @ 1..)), _) => *number,
        (Some(IntOrString::String(number)), _) => number.parse().ok()?,
        _ => port.port,
    };
    number.try_into().ok()
}

/// The label by which an EndpointSlice belongs to a Service.
pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

/// The ready endpoints of a slice, each with the port to which this Service port leads.
pub fn ready_endpoints<'a>(
    slice: &'a EndpointSlice,
    offered: &ServicePort,
) -> Vec<(&'a Endpoint, u16)> {
    let name = offered.name.as_deref().unwrap_or_default();
    let mut ports = slice.ports.iter().flatten();
    let port = ports.find(|port| port.name.as_deref().unwrap_or_default() == name);
    let Some(port) = port.and_then(|port| u16::try_from(port.port?).ok()) else {
        return Vec::new();
    };
    let is_ready = |endpoint: &&Endpoint| {
        endpoint
            .conditions
            .as_ref()
            .is_none_or(|conditions| conditions.ready != Some(false))
    };
    let ready = slice.endpoints.iter().filter(is_ready);
    ready.map(|endpoint| (endpoint, port)).collect()
}

/// Whether a rule's `ports` cover this TCP port, by number, range or name.
pub fn is_admitted(rule: &NetworkPolicyIngressRule, port: u16, name: Option<&str>) -> bool {
    let covers = |entry: &NetworkPolicyPort| match &entry.port {
        _ if !is_tcp(&entry.protocol) => false,
        Some(IntOrString::Int(first)) => {
            (*first..=entry.end_port.unwrap_or(*first)).contains(&port.into())
        }
        Some(IntOrString::String(named)) => Some(named.as_str()) == name,
        None => true,
    };
    let entries = rule.ports.as_deref().unwrap_or_default();
    entries.is_empty() || entries.iter().any(covers)
}

/// Whether a list such as `80, 9440-9449` or `*` holds the port. Calico writes a range with a colon.
pub fn list_holds(list: &str, port: u16) -> bool {
    list.split(',').any(|entry| {
        let (first, last) = entry.split_once(['-', ':']).unwrap_or((entry, entry));
        match (first.trim().parse::<u16>(), last.trim().parse()) {
            (Ok(first), Ok(last)) => (first..=last).contains(&port),
            _ => entry.trim() == "*",
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_holds_its_numbers_and_ranges() {
        for list in [
            "9443",
            "80, 9443 ",
            "1,9440-9449",
            "9443 - 9444",
            "9000:9443",
            "*",
        ] {
            assert!(list_holds(list, 9443), "{list}");
        }
        for list in ["", "19443", "944", "9444-9449", "https", "a-9443"] {
            assert!(!list_holds(list, 9443), "{list}");
        }
    }
}
