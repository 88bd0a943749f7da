//! Webhooks that fail open for as long as a command runs.

mod child;
mod plan;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::cluster::permissions;
use crate::cluster::{Cluster, Version, suggest};
use crate::session::copies::Copies;
use crate::session::guard::Guard;
use crate::session::undo_record::{Entry, Place, new_session};
use crate::session::watch::{blame, inspect_until, places};
use crate::webhooks::Selector;

pub use child::spawn;
use plan::{Plan, Request};

/// For every apiserver to see the change before the command starts.
const PROPAGATION: Duration = Duration::from_millis(500);
pub const INTERRUPTED: &str = "interrupted before the command was started";
const MATCH_CONDITIONS: Version = Version(1, 28);

pub struct Options {
    pub webhooks: Vec<Selector>,
    pub ttl: Duration,
    pub only_me: bool,
    pub only_users: Vec<String>,
}

pub struct Bypass {
    guard: Guard,
    plan: Plan,
    /// What other writers have done, as far as the user has been told.
    reported: BTreeSet<String>,
}

async fn prepare(cluster: &Cluster, options: &Options) -> Result<Plan> {
    let (configurations, version, by) = tokio::join!(
        cluster.configurations(None),
        cluster.version(),
        cluster.whoami()
    );
    let configurations = configurations?;
    let mut users = options.only_users.clone();
    if options.only_me {
        users.push(cluster.username().await.context(
            "--only-me: the apiserver did not say who you are, perhaps because the webhook blocks that too; give --only-user NAME",
        )?);
    }
    let request = Request {
        selectors: &options.webhooks,
        users,
        has_match_conditions: version? >= MATCH_CONDITIONS,
        session: new_session(),
        by,
    };
    Plan::new(&configurations, request)
}

impl Bypass {
    /// `None` if every webhook is at Ignore already.
    #[tracing::instrument(name = "bypass", skip_all)]
    pub async fn begin(
        cluster: &Cluster,
        options: &Options,
        interrupted: &CancellationToken,
    ) -> Result<Option<Self>> {
        let plan = interrupted
            .run_until_cancelled(prepare(cluster, options))
            .await
            .context(INTERRUPTED)??;
        plan.notes.iter().for_each(|note| tracing::info!("{note}"));
        let undo = &plan.undo;
        if undo.changes.is_empty() {
            return Ok(None);
        }
        let needs = permissions::for_undo(undo);
        let unchecked = interrupted.run_until_cancelled(permissions::require(cluster, needs));
        let unchecked = unchecked.await.context(INTERRUPTED)??;
        for warning in plan.warnings.iter().chain(&unchecked) {
            tracing::warn!("{warning}");
        }
        let guard = Guard::open(cluster, undo, options.ttl).await?;
        let bypass = Self {
            guard,
            plan,
            reported: BTreeSet::new(),
        };
        let copies = copies(&bypass.plan);
        let switched = interrupted
            .run_until_cancelled(bypass.guard.switch(options.ttl, &copies))
            .await;
        if let Err(error) = switched.context(INTERRUPTED).flatten() {
            bypass.guard.restore().await?;
            return bypass.guard.close().await.and(Err(error));
        }
        bypass.announce(options.ttl);
        tokio::time::sleep(PROPAGATION).await;
        Ok(Some(bypass))
    }

    fn announce(&self, ttl: Duration) {
        let names: Vec<_> = self
            .plan
            .undo
            .webhooks
            .iter()
            .map(|webhook| webhook.name.as_str())
            .collect();
        let whose = match &self.plan.users[..] {
            [] => "ANYONE'S OBJECTS".into(),
            users => format!(
                "the objects of {}, and not those that controllers create for them,",
                users.join(" and ")
            ),
        };
        tracing::warn!(
            "{}: failurePolicy is Ignore until the command ends, for at most {}. Meanwhile {whose} GO UNCHECKED whenever a call fails; a denial still holds",
            names.join(", "),
            humantime::format_duration(ttl),
        );
        tracing::warn!(
            "if this whole machine vanishes, nothing can restore it until someone runs `{}`",
            suggest("detach")
        );
    }

    /// Keeps each copy like its original, which the command may be mending, and names whoever
    /// undoes the bypass. It ends, with the reason, if the bypass must not go on.
    pub async fn keep_up(&mut self) -> String {
        let Self {
            guard,
            plan,
            reported,
        } = self;
        let (copies, places) = (copies(plan), places(&plan.undo.changes));
        let reporting = inspect_until(&guard.cluster, &places, async |place, original| {
            if guard.is_ended().await {
                return Some(());
            }
            report_damage(&guard.entry, place, &original, reported);
            None
        });
        let reason = tokio::select! {
            () = reporting => None,
            reason = copies.follow_originals(&guard.cluster) => Some(reason),
        };
        match reason {
            Some(reason) if !guard.is_ended().await => format!("{reason}, so the bypass ends"),
            _ => match guard.janitor.reason() {
                Some(reason) => format!("the janitor ended the bypass, since {reason}"),
                None => "the bypass was ended by `detach` or a janitor".into(),
            },
        }
    }

    pub async fn end(mut self) -> Result<()> {
        let guard = &self.guard;
        if !guard.is_ended().await {
            for place in places(&self.plan.undo.changes) {
                if let Ok(object) = guard.cluster.get_json(place.kind, "", place.name).await {
                    report_damage(&guard.entry, place, &object, &mut self.reported);
                }
            }
        }
        guard.restore().await?;
        guard.close().await?;
        tracing::info!("the bypass is over, and what it changed is restored");
        Ok(())
    }
}

fn copies(plan: &Plan) -> Copies<'_> {
    Copies {
        undo: &plan.undo,
        edit: &|entry| entry["failurePolicy"] = "Ignore".into(),
    }
}

fn report_damage(
    record: &Entry,
    place: Place<'_>,
    object: &Value,
    reported: &mut BTreeSet<String>,
) {
    for change in record
        .undo
        .changes
        .iter()
        .filter(|change| change.place() == place)
    {
        if let Some(deed) = change.damage(object)
            && reported.insert(format!("{place} {deed}"))
        {
            tracing::warn!(
                "{}, which ends the bypass there; its value is left as it is",
                blame(record, change, object, deed)
            );
        }
    }
}
