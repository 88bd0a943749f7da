//! Taking the sidecar out of a list of objects.

use anyhow::Result;
use serde_json::Value;

use super::new_port::UPSTREAM_PORT_NAME;
use super::{InjectionPlan, editor, positions_around};
use crate::commands::inject::InjectionStage;
use crate::util::json::Fields;
use crate::webhooks::workload::{self, ObjectIndex, WorkloadQuery};

/// With a stage, only the Services are restored, or all but a NetworkPolicy that is still needed.
pub fn remove(
    given: &[Value],
    query: &WorkloadQuery,
    stage: Option<InjectionStage>,
) -> Result<InjectionPlan> {
    let mut plan = InjectionPlan::original(given)?;
    if query.webhook.is_none() && query.service.is_none() && query.workload.is_none() {
        let is_marked = |position: &usize| editor::is_marked(&given[*position]);
        plan.concerned = (0..given.len()).filter(is_marked).collect();
    } else {
        let index = ObjectIndex::of(given);
        for workload in workload::find(plan.indexed(), query)? {
            plan.concerned
                .extend(positions_around(&workload, index.over(given)));
        }
    }
    let kind_at = |position: &usize| given[*position].kind();
    match stage {
        Some(InjectionStage::Service) => plan
            .concerned
            .retain(|position| kind_at(position) == "Service"),
        Some(InjectionStage::Pods) if plan.closes_port_in_use(given) => {
            plan.concerned
                .retain(|position| kind_at(position) != "NetworkPolicy");
            plan.warnings.push(
                "the NetworkPolicy still admits the sidecar's port: after the rollout, run \
                 --remove again"
                    .into(),
            );
        }
        _ => {}
    }
    let mut plan = plan.keep_the_rest(given);
    for (old, new) in given.iter().zip(&plan.objects) {
        if old != new {
            let verb = if new.is_null() { "Delete" } else { "Restore" };
            plan.steps.push(format!("{verb} {}.", old.title()));
        }
    }
    if plan.steps.is_empty() {
        plan.warnings
            .push("no sidecar of ours is there, so nothing is changed".into());
    }
    Ok(plan)
}

/// Gives one object back as it was before any injection.
pub fn restore(object: &mut Value) -> Result<()> {
    if !editor::is_marked(object) {
        return Ok(());
    }
    editor::undo(object)?;
    if let Some(Value::Array(containers)) = object.pointer_mut("/spec/template/spec/containers") {
        containers.iter_mut().for_each(drop_repeated_port);
    }
    Ok(())
}

/// Some annotations record a change of the webhook's `containerPort`. `kubectl apply` merges ports
/// by that number, so it may have kept the old entry beside the new, and undoing then leaves two.
fn drop_repeated_port(container: &mut Value) {
    let Some(Value::Array(ports)) = container.get_mut("ports") else {
        return;
    };
    let all = ports.clone();
    ports.retain(|port| {
        let is_twin = |other: &&Value| other["containerPort"] == port["containerPort"];
        port["name"] != UPSTREAM_PORT_NAME || all.iter().filter(is_twin).count() == 1
    });
    ports.dedup();
}
