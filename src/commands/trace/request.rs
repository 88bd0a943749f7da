//! The request that is traced.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::kinds::{self, Kind};
use crate::cluster::{Cluster, Polling, ServedResource};
use crate::explain::Refusal;
use crate::manifests::workload_pod::controller_of;
use crate::output::NotChecked;
use crate::util::json::Fields;
use crate::webhooks::dry_run::{DryRun, DryRunOptions, DryRunResult, without_bookkeeping};

/// How a dry run is repeated while the apiserver turns it away, which is no verdict on the object.
const WHILE_BUSY: Polling = Polling::new(Duration::from_secs(1), Duration::from_secs(30));

/// A write whose way through admission is traced, and who sends it.
#[derive(Clone)]
pub struct TracedRequest {
    pub dry_run: DryRun,
    /// The user to impersonate.
    pub user: Option<String>,
    /// The title of the workload whose child this is.
    pub owner: Option<String>,
    /// For an update that a manifest makes, the creation of that manifest.
    pub as_created: Option<DryRun>,
}

/// The resource of a kind that controllers create for a workload.
pub fn child_resource(child: &Value) -> ServedResource {
    child_kind(child).served(true)
}

pub fn child_kind(child: &Value) -> Kind {
    match child.kind() {
        "ReplicaSet" => kinds::REPLICA_SETS,
        "Job" => kinds::JOBS,
        _ => kinds::PODS,
    }
}

impl TracedRequest {
    /// A write that the user sends.
    pub fn new(dry_run: DryRun) -> Self {
        Self {
            dry_run,
            user: None,
            owner: None,
            as_created: None,
        }
    }

    /// The creation of `child` by the controller of `parent`, which is `workload` or its child. If
    /// that controller's user cannot be impersonated, it is sent as ourselves, and the note says so.
    pub async fn by_controller(
        cluster: &Cluster,
        workload: &Value,
        parent: &Value,
        child: Value,
    ) -> (Self, Option<NotChecked>) {
        let kind = child_kind(&child);
        let mut request = Self::new(DryRun::create(kind, child));
        request.owner = Some(workload.title());
        let what = format!(
            "{} as its controller's user, so it was sent as you",
            request.title()
        );
        let Some(user) = controller_of(parent) else {
            let note = NotChecked::new(what, "its controller's user is not known");
            return (request, Some(note));
        };
        let note = why_not_as(cluster, &user, kind, parent.namespace(), what).await;
        if note.is_none() {
            request.user = Some(user);
            // Setting this takes a right that the controller has, and we may lack.
            let reference = &mut request.dry_run.object["metadata"]["ownerReferences"][0];
            reference["blockOwnerDeletion"] = true.into();
        }
        (request, note)
    }

    /// The same request for another object.
    pub fn with_object(&self, object: Value) -> Self {
        let mut request = self.clone();
        request.dry_run.object = object;
        request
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
    /// no verdict on the object.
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
        let attempt = async || {
            let result = dry_run.submit(cluster, options).await;
            match (&result.object, result.refusal()) {
                (Err(error), Some(Refusal::Throttled)) => Err(error.clone()),
                (Err(error), Some(Refusal::ServerError)) if error.code == Some(503) => {
                    Err(error.clone())
                }
                _ => Ok(result),
            }
        };
        let mut result = WHILE_BUSY.until_ok(attempt).await?;
        result.object = match result.object {
            Ok(admitted) => Ok(without_bookkeeping(admitted)),
            Err(error)
                if matches!(
                    error.refusal(),
                    Refusal::NoAnswer | Refusal::Unauthenticated
                ) =>
            {
                return Err(error.into());
            }
            Err(error) => Err(error),
        };
        Ok(result)
    }

    /// Sends the dry run as it is, so that no temporary webhook matches it.
    pub async fn send_unchanged(&self, cluster: &Cluster) -> Result<DryRunResult> {
        self.send(cluster, self.object().clone(), None, None).await
    }
}

/// Why we cannot create such objects as this user. A dead webhook may block these questions too, so one
/// that gets no answer is no obstacle.
async fn why_not_as(
    cluster: &Cluster,
    user: &str,
    kind: Kind,
    namespace: &str,
    what: String,
) -> Option<NotChecked> {
    let (identity, may_create) = tokio::join!(
        cluster.username_as(Some(user)),
        cluster.may_as(Some(user), "create", kind, namespace, "")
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
            format!("{user} may not create {} in this cluster", kind.plural),
        ))
    } else {
        None
    }
}
