//! What else must change when the sidecar takes a new port: the Service, NetworkPolicies and a
//! mesh's lists must all lead there.

mod mesh;
mod network_policy;
pub mod other_policies;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::editor::{self, EditPath};
use super::ports::PodPorts;
use super::{InjectionPlan, container, listener};
use crate::commands::inject::{InjectOptions, InjectionStage};
use crate::pods::spec::CONTAINER;
use crate::util::json::Fields;
use crate::webhooks::workload::{ServiceRoute, WebhookWorkload};

/// The name that the webhook's port gets when the sidecar takes its own. It keeps a name, so that a
/// patch renames it rather than delete a field.
pub const UPSTREAM_PORT_NAME: &str = "tap-upstream";
/// A pod annotation that comes with the Service's switch, and so replaces the pods. The apiserver
/// looks a Service up only when it dials, and its open connections end only with the old pods.
const SERVICE_SWITCHED: &str = "webhook-tap/service-switched";

/// The webhook's port name, if calls find the pods by it, so that the sidecar must take it.
pub fn name_to_take(workload: &WebhookWorkload) -> Option<&str> {
    let is_called_by_name =
        workload.routes.is_empty() || workload.routes.iter().any(|route| route.by_name);
    if is_called_by_name {
        workload.port_name.as_deref()
    } else {
        None
    }
}

/// The Service ports that give the webhook's port by number, and so must be switched.
pub fn numbered_routes(workload: &WebhookWorkload) -> Vec<&ServiceRoute> {
    workload
        .routes
        .iter()
        .filter(|route| !route.by_name)
        .collect()
}

/// `given` are the objects as they came, which may show that the Service was switched before.
pub fn lead_to_sidecar(
    plan: &mut InjectionPlan,
    given: &[Value],
    workload: &WebhookWorkload,
    ports: PodPorts,
    options: &InjectOptions,
) -> Result<()> {
    let taken_name = name_to_take(workload);
    let title = workload.object.title();
    match (taken_name, &workload.routes[..]) {
        (None, []) => bail!(
            "the port {} of {title} has no name and no Service here, so nothing would lead to the \
             sidecar; give the sidecar that port with --move-listener, or add the Service to the \
             input",
            workload.port,
        ),
        (Some(name), []) => plan.warnings.push(format!(
            "no Service here leads to the port {} of {title}. Calls reach the sidecar only through \
             one whose targetPort is the name {name}; if it is the number, use --move-listener",
            workload.port
        )),
        _ => {}
    }
    if taken_name.is_some() {
        plan.edit(workload.position, |editor| {
            let ports = EditPath::of_container(workload).key("ports");
            let declared = ports.item(json!({"containerPort": workload.port}));
            editor.set(&declared.key("name"), UPSTREAM_PORT_NAME.into());
            listener::pin_probes(editor, workload, workload.port);
        })?;
    }
    // Most network plugins do not resolve the port names of a native sidecar.
    let name_follows = taken_name.is_some() && !container::is_native(options);
    network_policy::admit_sidecar(plan, workload, ports, taken_name.is_some())?;
    switch_services(plan, given, workload, options.stage)?;
    mesh::extend_port_lists(plan, workload, ports)?;
    let warnings = other_policies::warnings(plan.indexed(), workload, ports, name_follows);
    plan.warnings.extend(warnings);
    Ok(())
}

fn switch_services(
    plan: &mut InjectionPlan,
    given: &[Value],
    workload: &WebhookWorkload,
    stage: Option<InjectionStage>,
) -> Result<()> {
    let routes = numbered_routes(workload);
    let Some(first) = routes.first() else {
        return Ok(());
    };
    let was_switched = routes
        .iter()
        .all(|route| editor::is_marked(&given[route.service]));
    match stage {
        None if !was_switched => bail!(
            "{} targets the pod port {} by number, so old and new pods cannot serve side by side \
             after one apply. Use --apply, or apply the output of `--stage pods`, wait for the \
             rollout, then apply that of `--stage service`. For a fresh install use `--stage all`; \
             to keep the port, see --move-listener",
            plan.objects[first.service].title(),
            workload.port,
        ),
        Some(InjectionStage::Pods) if !was_switched => {
            plan.warnings.push(
                "no call reaches the sidecar yet: once the pods have rolled out, run this again \
                 with --stage service"
                    .into(),
            );
            return Ok(());
        }
        _ => {}
    }
    let name = name_to_take(workload).unwrap_or(CONTAINER);
    for route in routes {
        let port = EditPath::of("spec.ports").item(json!({"port": route.port}));
        plan.edit(route.service, |service| {
            service.set(&port.key("targetPort"), name.into())
        })?;
        plan.steps.push(format!(
            "Point {} at the sidecar's port, and replace the pods, so that the apiserver's open \
             connections move too.",
            plan.objects[route.service].title()
        ));
    }
    let annotation = EditPath::of_pod_annotation(workload, SERVICE_SWITCHED);
    plan.edit(workload.position, |editor| {
        editor.set(&annotation, "true".into())
    })
}
