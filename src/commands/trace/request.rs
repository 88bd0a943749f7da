//! The request that is traced.

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::{Cluster, ServedResource, kinds};
use crate::explain::Refusal;
use crate::manifests::workload_pod::{controller_of, pod_of};
use crate::output::NotChecked;
use crate::util::json::Fields;
use crate::webhooks::dry_run::{DryRun, DryRunOptions, DryRunResult, without_bookkeeping};

/// A write whose way through admission is traced, and who sends it.
#[derive(Clone)]
pub struct TracedRequest {
    pub dry_run: DryRun,
    /// The user to impersonate.
    pub user: Option<String>,
    /// The title of the workload whose pod this is.
    pub owner: Option<String>,
}

/// The resource `pods`.
pub fn pods() -> ServedResource {
    ServedResource {
        version: "v1".into(),
        plural: "pods".into(),
        kind: "Pod".into(),
        namespaced: true,
        ..ServedResource::default()
    }
}

impl TracedRequest {
    /// A write that the user sends.
    pub fn new(dry_run: DryRun) -> Self {
        Self {
            dry_run,
            user: None,
            owner: None,
        }
    }

    /// The creation of a workload's pod, by its controller's user. If that user cannot be
    /// impersonated, it is sent as ourselves, and the note says so. `None` for other objects.
    pub async fn pod_of(cluster: &Cluster, workload: &Value) -> Option<(Self, Option<NotChecked>)> {
        let mut pod = Self::new(DryRun::new("CREATE", pods(), pod_of(workload)?));
        pod.owner = Some(workload.title());
        let what = format!(
            "{} as its controller's user, so it was sent as you",
            pod.title()
        );
        let Some(user) = controller_of(workload) else {
            let note = NotChecked::new(what, "its controller's user is not known");
            return Some((pod, Some(note)));
        };
        let note = why_not_as(cluster, &user, workload.namespace(), what).await;
        if note.is_none() {
            pod.user = Some(user);
        }
        Some((pod, note))
    }

    /// The object as it is submitted.
    pub fn object(&self) -> &Value {
        &self.dry_run.object
    }

    pub fn resource(&self) -> &ServedResource {
        &self.dry_run.resource
    }

    /// The object's name, or else its `generateName`.
    pub fn name(&self) -> &str {
        match self.object().name() {
            "" => self.object().text("/metadata/generateName"),
            name => name,
        }
    }

    /// For example `Pod shop/web-`.
    pub fn title(&self) -> String {
        let metadata = json!({"name": self.name(), "namespace": self.object().namespace()});
        json!({"kind": self.resource().kind, "metadata": metadata}).title()
    }

    /// Sends the dry run with `object` in place of its own. It is an error if the apiserver gives
    /// no answer.
    pub async fn send(
        &self,
        cluster: &Cluster,
        object: Value,
        field_manager: Option<&str>,
        managed_fields_entry: Option<&Value>,
    ) -> Result<DryRunResult> {
        let dry_run = DryRun {
            object,
            ..self.dry_run.clone()
        };
        let options = DryRunOptions {
            user: self.user.as_deref(),
            field_manager,
            managed_fields_entry,
            ..DryRunOptions::default()
        };
        let mut result = dry_run.submit(cluster, options).await;
        result.object = match result.object {
            Ok(admitted) => Ok(without_bookkeeping(admitted)),
            Err(error) if error.refusal() == Refusal::NoAnswer => return Err(error.into()),
            Err(error) => Err(error),
        };
        Ok(result)
    }

    /// Sends the dry run as it is, so that no temporary webhook matches it.
    pub async fn send_unchanged(&self, cluster: &Cluster) -> Result<DryRunResult> {
        self.send(cluster, self.object().clone(), None, None).await
    }
}

/// Why we cannot create pods as this user. A dead webhook may block these questions too, so one
/// that gets no answer is no obstacle.
async fn why_not_as(
    cluster: &Cluster,
    user: &str,
    namespace: &str,
    what: String,
) -> Option<NotChecked> {
    let (identity, may_create) = tokio::join!(
        cluster.username_as(Some(user)),
        cluster.may_as(Some(user), "create", kinds::PODS, namespace, "")
    );
    if let Err(error) = &identity
        && let Refusal::PermissionDenied {
            verb: "impersonate",
            ..
        } = error.refusal()
    {
        let reason = format!("permission denied: grant the verb impersonate on {user}");
        Some(NotChecked::refused(what, reason))
    } else if identity.is_ok_and(|seen| seen.as_deref() != Some(user)) {
        Some(NotChecked::new(
            what,
            format!("you impersonate another user than {user}"),
        ))
    } else if may_create == Some(false) {
        Some(NotChecked::new(
            what,
            format!("{user} may not create pods in this cluster"),
        ))
    } else {
        None
    }
}
