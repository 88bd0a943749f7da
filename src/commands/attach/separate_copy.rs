//! A copy of a validating webhook in a configuration of ours, for an owner that rewrites every
//! `caBundle` in its own.
//!
//! The copy and the condition that skips the original are two writes, and between them both are
//! called. That changes no decision of a validator. A mutator would patch twice, and is refused.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::plan::AttachPlan;
use crate::cluster::Cluster;
use crate::cluster::kinds::VALIDATING;
use crate::session::guard::SessionGuard;
use crate::session::undo_record::{Change, SESSION_LABEL};
use crate::webhooks::{COPY_LABEL, OwnObject};

/// The error for a copy that someone has deleted. Nothing checks the requests that it took.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("our copy {0} was deleted")]
pub struct CopyDeleted(String);

/// The configuration of ours that holds the copies.
pub struct SeparateCopy<'a> {
    plan: &'a AttachPlan,
    /// The webhooks that were last written to it.
    written: Value,
}

/// The name of that configuration.
pub fn name(plan: &AttachPlan) -> String {
    plan.undo.name_of_copy(&plan.state.webhook().configuration)
}

/// The chosen webhooks in `original`, pointed at the proxy and without our condition.
fn webhooks(plan: &AttachPlan, original: &Value) -> Value {
    let copy = |change: &Change| {
        let Change::MatchCondition(skip) = change else {
            return None;
        };
        let mut entry = skip.webhook.entry(original)?.clone();
        skip.remove_from(&mut entry);
        plan.copy_difference().apply_to(&mut entry);
        Some(entry)
    };
    plan.undo.changes.iter().filter_map(copy).collect()
}

impl<'a> SeparateCopy<'a> {
    /// Creates the configuration, from the original as it is now.
    pub async fn create(guard: &SessionGuard, plan: &'a AttachPlan) -> Result<Self> {
        let original = plan.undo.changes[0].target();
        let written = webhooks(plan, &original.get_object(&guard.cluster).await?);
        let copy = OwnObject::new(VALIDATING, &name(plan))
            .label(COPY_LABEL, "true")
            .label(SESSION_LABEL, &plan.undo.session)
            .webhooks(&written);
        let created = guard.create(VALIDATING, &copy.build()).await;
        created.with_context(|| format!("cannot create the copy {}", name(plan)))?;
        Ok(Self { plan, written })
    }

    /// Brings it up to date, or sees that it still exists. Call it whenever the original is read: a
    /// write that fails is tried again by the next call.
    pub async fn follow(&mut self, cluster: &Cluster, original: &Value) -> Result<(), CopyDeleted> {
        let name = name(self.plan);
        let webhooks = webhooks(self.plan, original);
        let result = if self.written == webhooks {
            cluster.read(&VALIDATING.path("", &name)).await
        } else {
            let patch = json!({"webhooks": webhooks});
            cluster.patch(VALIDATING, "", &name, &patch).await
        };
        match result {
            Ok(_) => self.written = webhooks,
            Err(error) if error.code == Some(404) => return Err(CopyDeleted(name)),
            Err(_) => {}
        }
        Ok(())
    }
}
