//! Opening the sidecar's new port in the NetworkPolicies that admit the webhook's.

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::ports::is_admitted;
use crate::commands::inject::plan::InjectionPlan;
use crate::commands::inject::plan::editor::EditPath;
use crate::commands::inject::plan::ports::PodPorts;
use crate::util::json::{Fields, typed};
use crate::webhooks::workload::{IndexedObjects, WebhookWorkload};

/// Whoever may reach the webhook's port may reach the sidecar's.
pub fn admit_sidecar(
    plan: &mut InjectionPlan,
    workload: &WebhookWorkload,
    ports: PodPorts,
    takes_name: bool,
) -> Result<()> {
    let mut needed = vec![ports.sidecar];
    // The webhook's port loses its name, and with it the rules that admit it by name.
    if takes_name && is_targeted_by_number(plan.indexed(), workload) {
        needed.push(workload.port);
    }
    let policies = workload
        .selecting(plan.indexed(), "NetworkPolicy")
        .into_iter();
    let policies: Vec<(usize, Value)> = policies
        .map(|(position, policy)| (position, policy.clone()))
        .collect();
    for (position, policy) in policies {
        for (index, rule) in policy.list("/spec/ingress").iter().enumerate() {
            let rule = typed(rule);
            if !is_admitted(&rule, workload.port, workload.port_name.as_deref()) {
                continue;
            }
            let list = EditPath::of("spec.ingress").index(index).key("ports");
            for port in needed
                .iter()
                .filter(|port| !is_admitted(&rule, **port, None))
            {
                let entry = json!({"port": port, "protocol": "TCP"});
                plan.edit(position, |policy| {
                    policy.append(&list, entry, json!({"port": port}))
                })?;
                plan.steps
                    .push(format!("Admit port {port} in {}.", policy.title()));
            }
        }
    }
    Ok(())
}

fn is_targeted_by_number(objects: IndexedObjects<'_>, workload: &WebhookWorkload) -> bool {
    let services = workload.selecting(objects, "Service").into_iter();
    services
        .flat_map(|(_, service)| service.list("/spec/ports"))
        .any(|port| {
            !port["targetPort"].is_string() && workload.port_behind(port) == Some(workload.port)
        })
}
