//! A trace's objects in the cluster: made when they are first needed, and removed on every way out.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::plan::Plan;
use super::temporary_webhooks::Rig;
use crate::cluster::kinds::Kind;
use crate::cluster::{ApiError, Cluster};
use crate::session::guard::Guard;
use crate::util::json::Fields;
use crate::util::text::capped;

const LONGEST: Duration = Duration::from_secs(3600);

/// A rig and when it was made, or why it could not be.
type Made = Result<(Rig, Instant), String>;

pub struct Session<'a> {
    plan: &'a Plan,
    guard: Option<Guard>,
    /// Without the label, and with it.
    rigs: [OnceCell<Made>; 2],
}

impl<'a> Session<'a> {
    pub async fn open(cluster: &Cluster, plan: &'a Plan) -> Result<Self> {
        let mut guard = None;
        if let Ok(rig) = &plan.rig {
            let undo = rig.undo(&plan.chain, cluster.whoami().await);
            guard = Some(Guard::open(cluster, &undo, Duration::ZERO).await?);
        }
        Ok(Self {
            plan,
            guard,
            rigs: Default::default(),
        })
    }

    pub async fn rig(&self, is_labelled: bool) -> Result<Made> {
        let made = self.rigs[usize::from(is_labelled)].get_or_try_init(|| self.make(is_labelled));
        made.await.cloned()
    }

    async fn make(&self, is_labelled: bool) -> Result<Made> {
        let (Ok(planned), Some(guard)) = (&self.plan.rig, &self.guard) else {
            return Ok(Err(self.plan.rig.clone().err().unwrap_or_default()));
        };
        let mut rig = if is_labelled {
            planned.clone()
        } else {
            planned.unlabelled()
        };
        if is_labelled {
            guard.begin(LONGEST).await?;
        }
        let create_all = async |objects: Vec<(Kind, Value)>| {
            for (kind, mut object) in objects {
                object["metadata"]["ownerReferences"] = json!([guard.entry.owner_reference()]);
                match guard.create(kind, &object).await {
                    Err(
                        error @ ApiError {
                            code: Some(400..500),
                            ..
                        },
                    ) => {
                        return Ok(Some(format!(
                            "cannot create {}: {}",
                            object.title(),
                            capped(&error.message, 300)
                        )));
                    }
                    created => created?,
                }
            }
            anyhow::Ok(None)
        };
        // They take longer to come into force, so they go first.
        if let Some(refusal) = create_all(rig.policy_objects(&self.plan.chain)).await? {
            tracing::warn!("{refusal}");
            rig.has_policies = false;
        }
        let created = Instant::now();
        let refusal = create_all(rig.configurations(&self.plan.chain).into()).await?;
        Ok(refusal.map_or(Ok((rig, created)), Err))
    }

    pub async fn require_active(&self) -> Result<()> {
        match &self.guard {
            Some(guard) if guard.is_ended().await => {
                bail!("the trace was ended by `detach` or its janitor")
            }
            _ => Ok(()),
        }
    }

    pub async fn close(&self) -> Result<()> {
        let Some(guard) = &self.guard else {
            return Ok(());
        };
        guard.restore().await?;
        guard.close().await
    }
}
