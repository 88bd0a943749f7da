//! The lists by which a service mesh treats some of a pod's ports apart from the rest.

use anyhow::Result;
use serde_json::Value;

use crate::cluster::ports::list_holds;
use crate::commands::inject::plan::InjectionPlan;
use crate::commands::inject::plan::editor::EditPath;
use crate::commands::inject::plan::ports::PodPorts;
use crate::util::json::Fields;
use crate::webhooks::workload::{WebhookWorkload, template};

/// Linkerd reads its own from the pod's namespace too.
const LINKERD: &str = "config.linkerd.io/";
/// The pod annotations that list inbound ports.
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
pub fn extend_port_lists(
    plan: &mut InjectionPlan,
    workload: &WebhookWorkload,
    ports: PodPorts,
) -> Result<()> {
    let annotations = template(&workload.object).map_or(&Value::Null, |template| {
        template.at("/metadata/annotations")
    });
    let namespace = plan
        .indexed()
        .named("Namespace", &workload.namespace, "")
        .next();
    let namespace = namespace.map_or(Value::Null, |(_, namespace)| namespace.clone());
    for key in PORT_LISTS {
        let own = annotations[key].as_str();
        let inherited = namespace["metadata"]["annotations"][key].as_str();
        let list = match (own, inherited) {
            (Some(list), _) => list,
            (None, Some(list)) if key.starts_with(LINKERD) => list,
            _ => continue,
        };
        let is_named = |entry: &str| Some(entry.trim()) == workload.port_name.as_deref();
        let holds_webhook = list_holds(list, workload.port) || list.split(',').any(is_named);
        if holds_webhook == list_holds(list, ports.sidecar) {
            continue;
        }
        if holds_webhook && own.is_some() {
            let (entries, ending) = list.split_at(list.trim_end_matches([',', ' ', '\n']).len());
            let extended = format!("{entries},{}{ending}", ports.sidecar);
            let path = EditPath::of_pod_annotation(workload, key);
            plan.edit(workload.position, |editor| {
                editor.set(&path, extended.into())
            })?;
        } else {
            let owner = own.map_or(&namespace, |_| &workload.object).title();
            plan.warnings.push(format!(
                "the annotation {key} of {owner} holds only one of the webhook's port {} and the \
                 sidecar's port {}, \
                 so the mesh may refuse the apiserver's calls; make it hold both or neither, or \
                 see --port and --move-listener",
                workload.port, ports.sidecar
            ));
        }
    }
    Ok(())
}
