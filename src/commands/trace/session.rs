//! A trace's objects in the cluster: created when first needed, and removed on every way out.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::error::StepsUnavailable;
use super::plan::TracePlan;
use super::temporary_webhooks::TemporaryWebhooks;
use crate::cluster::Cluster;
use crate::cluster::kinds::Kind;
use crate::session::guard::SessionGuard;
use crate::util::json::Fields;
use crate::util::text::capped;

/// The time after which the janitor removes a trace's objects, even if it still runs.
const LONGEST_TRACE: Duration = Duration::from_secs(3600);

/// Temporary webhooks that exist in the cluster.
pub struct CreatedWebhooks {
    pub temporary: TemporaryWebhooks,
    pub at: Instant,
}

/// Temporary webhooks, or why they could not be created.
type CreationResult = Result<CreatedWebhooks, StepsUnavailable>;

/// The owner of a trace's undo record and of the objects that it lists.
pub struct TraceSession<'a> {
    plan: &'a TracePlan,
    /// The guard of the undo record, or why nothing is to be created.
    guard: Result<SessionGuard, StepsUnavailable>,
    labelled: OnceCell<CreationResult>,
    unlabelled: OnceCell<CreationResult>,
}

impl<'a> TraceSession<'a> {
    /// Writes the undo record, if the plan creates anything.
    pub async fn open(cluster: &Cluster, plan: &'a TracePlan) -> Result<Self> {
        let guard = match &plan.temporary {
            Ok(temporary) => {
                let undo = temporary.undo_plan(&plan.chain, cluster.whoami().await);
                Ok(SessionGuard::open(cluster, &undo, Duration::ZERO).await?)
            }
            Err(reason) => Err(reason.clone()),
        };
        Ok(Self {
            plan,
            guard,
            labelled: OnceCell::new(),
            unlabelled: OnceCell::new(),
        })
    }

    /// The temporary webhooks for dry runs with our label, or without it. The first call creates
    /// them, and the labelled ones must be asked for first.
    pub async fn webhooks(&self, is_labelled: bool) -> Result<&CreationResult> {
        let cell = if is_labelled {
            &self.labelled
        } else {
            &self.unlabelled
        };
        cell.get_or_try_init(|| self.create(is_labelled)).await
    }

    async fn create(&self, is_labelled: bool) -> Result<CreationResult> {
        let (mut temporary, guard) = match (&self.plan.temporary, &self.guard) {
            (Ok(planned), Ok(guard)) => (planned.clone(), guard),
            (Err(reason), _) | (_, Err(reason)) => return Ok(Err(reason.clone())),
        };
        temporary.is_labelled = is_labelled;
        if is_labelled {
            guard.begin(LONGEST_TRACE).await?;
        }
        let chain = &self.plan.chain;
        // Policies take longer to come into force, so they go first.
        let copied = temporary.copied_policies(chain);
        for (index, bound) in &copied {
            // Creating one takes the right to read its parameters, so the others may still be made.
            if let Err(refusal) = create_all(guard, temporary.objects_for(*index, bound)).await? {
                temporary
                    .refused_policies
                    .insert(*index, refusal.to_string());
            }
        }
        if !copied.is_empty()
            && let Err(refusal) = create_all(guard, temporary.last_policy()).await?
        {
            tracing::warn!("{refusal}");
            temporary.copies_policies = false;
        }
        let at = Instant::now();
        let created = create_all(guard, temporary.configurations(chain)).await?;
        Ok(created.map(|()| CreatedWebhooks { temporary, at }))
    }

    /// Fails if someone else has removed the objects.
    pub async fn require_active(&self) -> Result<()> {
        if let Ok(guard) = &self.guard
            && guard.is_ended().await
        {
            bail!("the trace was ended by `detach` or its janitor");
        }
        Ok(())
    }

    /// Removes the objects and the undo record.
    pub async fn close(&self) -> Result<()> {
        let Ok(guard) = &self.guard else {
            return Ok(());
        };
        guard.restore().await?;
        guard.close().await
    }
}

/// Creates the objects in order. The inner error is the first that the apiserver refused.
async fn create_all(
    guard: &SessionGuard,
    objects: Vec<(Kind, Value)>,
) -> Result<Result<(), StepsUnavailable>> {
    for (kind, mut object) in objects {
        object["metadata"]["ownerReferences"] = json!([guard.record.owner_reference()]);
        match guard.create(kind, &object).await {
            Err(error) if matches!(error.code, Some(400..500)) => {
                return Ok(Err(StepsUnavailable::CreationRefused {
                    object: object.title(),
                    message: capped(&error.message, 300),
                }));
            }
            created => created?,
        }
    }
    Ok(Ok(()))
}
