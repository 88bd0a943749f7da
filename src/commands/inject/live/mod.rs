//! What a live cluster adds to a plan: its objects in place of manifests, and what its pods show.

mod inspect;
mod objects;
pub mod route;

use anyhow::{Result, bail};
use serde_json::Value;

use super::plan::{self, FactsByWorkload, InjectionPlan, editor};
use super::{InjectOptions, InjectionStage};
use crate::cluster::{Cluster, HasMetadata};
use crate::pods::PodFields;
use crate::util::json::{Fields, typed};
use crate::webhooks::workload::{self, WorkloadQuery};
pub use inspect::pods_of;
pub use objects::{LAST_APPLIED, last_applied, without_server_fields};

/// A webhook's objects as they were read from a cluster, with what the user asked for.
pub struct LiveWebhook {
    /// Fit to apply again: nothing that the server fills in is left.
    pub objects: Vec<Value>,
    pub options: InjectOptions,
    /// The same objects as the apiserver gave them.
    pub stored: Vec<Value>,
    query: WorkloadQuery,
    facts: FactsByWorkload,
    not_checked: Vec<String>,
    /// The kinds of policy that could not be listed, which matter only for a new port.
    unread_policies: Vec<String>,
}

pub async fn read(
    cluster: &Cluster,
    mut query: WorkloadQuery,
    mut options: InjectOptions,
) -> Result<LiveWebhook> {
    let (stored, unread_policies) = objects::read(cluster, &mut query).await?;
    let objects: Vec<Value> = stored.iter().map(without_server_fields).collect();
    if options.kube_version.is_none() {
        options.kube_version = Some(cluster.version().await?);
    }
    crate::tls::follow_apiserver(options.kube_version);
    let mut facts = FactsByWorkload::new();
    let mut not_checked = Vec::new();
    if !options.remove {
        let original = InjectionPlan::original(&objects)?;
        for workload in workload::find(original.indexed(), &query)? {
            let found = inspect::inspect(
                cluster,
                original.indexed(),
                &workload,
                &options,
                &mut not_checked,
            );
            facts.insert(workload.position, found.await?);
        }
    }
    Ok(LiveWebhook {
        objects,
        options,
        stored,
        query,
        facts,
        not_checked,
        unread_policies,
    })
}

impl LiveWebhook {
    pub fn plan(&self, stage: Option<InjectionStage>) -> Result<InjectionPlan> {
        if self.options.remove {
            return plan::remove(&self.objects, &self.query, stage);
        }
        let options = InjectOptions {
            stage,
            ..self.options.clone()
        };
        let mut plan = plan::inject(&self.objects, &self.query, &options, &self.facts)?;
        plan.warnings.extend(self.not_checked.iter().cloned());
        if options.port.is_some() {
            let unread = self.unread_policies.iter();
            plan.warnings.extend(
                unread
                    .map(|why| format!("not checked for rules that may block the sidecar: {why}")),
            );
        }
        Ok(plan)
    }

    /// An object that the plan restores, and from which `kubectl apply` would not take our edits,
    /// since they are not in the manifest that it last applied.
    pub fn beyond_kubectl_apply(&self, plan: &InjectionPlan) -> Option<&Value> {
        let mut pairs = self.stored.iter().zip(&plan.objects);
        let found = pairs.find(|(stored, new)| {
            let is_restored =
                editor::is_marked(stored) && !new.is_null() && !editor::is_marked(new);
            is_restored && !last_applied(stored).is_some_and(|applied| editor::is_marked(&applied))
        });
        found.map(|(stored, _)| stored)
    }

    /// A Service that is pointed at the sidecar drops every pod that does not have one yet.
    pub async fn require_rolled_out(&self, cluster: &Cluster, plan: &InjectionPlan) -> Result<()> {
        for (old, new) in self.objects.iter().zip(&plan.objects) {
            if old.kind() != "Service" || editor::is_marked(old) || !editor::is_marked(new) {
                continue;
            }
            let pods = cluster.pods_of(&typed(old)).await?;
            let mut serving = pods
                .iter()
                .filter(|pod| !pod.is_terminating() && pod.phase() == "Running");
            if let Some(pod) = serving.find(|pod| !pod.has_sidecar()) {
                bail!(
                    "{} has no sidecar yet; apply the output of --stage pods, and wait for the \
                     rollout to end",
                    pod.title()
                );
            }
        }
        Ok(())
    }
}
