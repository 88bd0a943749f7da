//! The lists by which a service mesh treats some of a pod's ports apart from the rest.

use anyhow::Result;
use serde_json::Value;

use super::Plan;
use super::listener::Ports;
use super::undo::Path;
use crate::cluster::ports::list_holds;
use crate::util::json::Fields;
use crate::webhooks::workload::{Workload, template};

/// Linkerd reads its own from the pod's namespace too.
const LINKERD: &str = "config.linkerd.io/";
const PORT_LISTS: [&str; 7] = [
    "traffic.sidecar.istio.io/excludeInboundPorts",
    "traffic.sidecar.istio.io/includeInboundPorts",
    "config.linkerd.io/skip-inbound-ports",
    "config.linkerd.io/opaque-ports",
    "traffic.kuma.io/exclude-inbound-ports",
    "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
    "openservicemesh.io/inbound-port-exclusion-list",
];

/// The mesh treats the sidecar's port as it does the webhook's.
pub fn extend_port_lists(plan: &mut Plan, target: &Workload, ports: Ports) -> Result<()> {
    let annotations = template(&target.object).map_or(&Value::Null, |template| {
        template.at("/metadata/annotations")
    });
    let namespace = plan
        .indexed()
        .named("Namespace", &target.namespace, "")
        .next();
    let namespace = namespace.map_or(Value::Null, |(_, namespace)| namespace.clone());
    for key in PORT_LISTS {
        let own = annotations[key].as_str();
        let inherited = namespace["metadata"]["annotations"][key].as_str();
        let Some(list) = own.or(inherited.filter(|_| key.starts_with(LINKERD))) else {
            continue;
        };
        let is_named = |entry: &str| Some(entry.trim()) == target.port_name.as_deref();
        let holds_webhook = list_holds(list, target.port) || list.split(',').any(is_named);
        if holds_webhook == list_holds(list, ports.sidecar) {
            continue;
        }
        if holds_webhook && own.is_some() {
            let (entries, ending) = list.split_at(list.trim_end_matches([',', ' ', '\n']).len());
            let extended = format!("{entries},{}{ending}", ports.sidecar);
            let path = Path::of_pod_annotation(target, key);
            plan.edit(target.place, |workload| {
                workload.set(&path, extended.into())
            })?;
        } else {
            let owner = own.map_or(&namespace, |_| &target.object).title();
            plan.warnings.push(format!(
                "the annotation {key} of {owner} holds only one of the webhook's port {} and the sidecar's port {}, \
                 so the mesh may refuse the apiserver's calls; make it hold both or neither, or see --port and --move-listener",
                target.port, ports.sidecar
            ));
        }
    }
    Ok(())
}
