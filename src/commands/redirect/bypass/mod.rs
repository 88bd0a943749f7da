//! Webhooks that fail open for as long as a command runs.

mod plan;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::guard::Guard;
use super::permissions;
use super::watch::{blame, inspect_until, places};
use crate::k8s::undo_record::{Place, by_object, new_session};
use crate::k8s::{Access, Cluster, Selector, Version};
use crate::util::json::Fields;
use plan::{Plan, Request};

/// For every apiserver to see the change before the command starts.
const PROPAGATION: Duration = Duration::from_millis(500);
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
        access: &Access,
        options: &Options,
    ) -> Result<Option<Self>> {
        let plan = prepare(cluster, options).await?;
        plan.notes.iter().for_each(|note| tracing::info!("{note}"));
        let undo = &plan.undo;
        if undo.changes.is_empty() {
            return Ok(None);
        }
        let mut needs = permissions::for_changes(&undo.changes, &undo.record_name());
        for place in places(&undo.changes)
            .iter()
            .filter(|_| !undo.created.is_empty())
        {
            needs.extend(
                ["create", "patch", "delete"]
                    .map(|verb| (verb, place.kind, String::new(), String::new())),
            );
        }
        let unchecked = permissions::require(cluster, needs).await?;
        for warning in plan.warnings.iter().chain(&unchecked) {
            tracing::warn!("{warning}");
        }
        let guard = Guard::open(cluster, access, undo).await?;
        let bypass = Self {
            guard,
            plan,
            reported: BTreeSet::new(),
        };
        if let Err(error) = bypass.switch(options.ttl).await {
            bypass.guard.restore().await?;
            return bypass.guard.close().await.and(Err(error));
        }
        bypass.announce(options.ttl);
        tokio::time::sleep(PROPAGATION).await;
        Ok(Some(bypass))
    }

    /// The copies come first, so that no request goes unchecked by both.
    async fn switch(&self, ttl: Duration) -> Result<()> {
        let (cluster, undo) = (&self.guard.cluster, &self.plan.undo);
        for changes in by_object(&undo.changes).filter(|_| !undo.created.is_empty()) {
            let Place { kind, name, .. } = changes[0].place();
            let mut skipped = cluster.get_json(kind, "", name).await?;
            for change in changes {
                change.make(&mut skipped);
            }
            let copy = self.plan.copy_of(kind, name, &skipped);
            cluster
                .create(kind, &copy)
                .await
                .with_context(|| format!("cannot create {}", copy.title()))?;
        }
        self.guard.switch(ttl).await.map(drop)
    }

    fn announce(&self, ttl: Duration) {
        let names = Vec::from_iter(
            self.plan
                .undo
                .webhooks
                .iter()
                .map(|webhook| webhook.name.as_str()),
        );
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
            "if this whole machine vanishes, nothing can restore it until someone runs `webhook-tap detach`"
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
        let mut copied = HashMap::new();
        inspect_until(
            &guard.cluster,
            &places(&plan.undo.changes),
            async |place, original| {
                if guard.is_ended().await {
                    return Some("the bypass was ended by `detach` or a janitor".into());
                }
                report_damage(plan, place, &original, reported);
                if plan.undo.created.is_empty() {
                    return None;
                }
                let mut copy = plan.copy_of(place.kind, place.name, &original);
                let (name, webhooks) = (copy.name().to_owned(), copy["webhooks"].take());
                let key = place.to_string();
                let result = match copied.get(&key) == Some(&webhooks) {
                    true => guard.cluster.read(&place.kind.path("", &name)).await,
                    false => {
                        guard
                            .cluster
                            .patch(place.kind, "", &name, &json!({"webhooks": webhooks}))
                            .await
                    }
                };
                match result {
                    Ok(_) => drop(copied.insert(key, webhooks)),
                    Err(error) if error.code == Some(404) => {
                        return Some(format!("its copy {name} was deleted, so the bypass ends"));
                    }
                    Err(_) => {}
                }
                None
            },
        )
        .await
    }

    pub async fn end(mut self) -> Result<()> {
        let guard = &self.guard;
        if !guard.is_ended().await {
            for place in places(&self.plan.undo.changes) {
                if let Ok(object) = guard.cluster.get_json(place.kind, "", place.name).await {
                    report_damage(&self.plan, place, &object, &mut self.reported);
                }
            }
        }
        guard.restore().await?;
        guard.close().await?;
        tracing::info!("the bypass is over, and what it changed is restored");
        Ok(())
    }
}

fn report_damage(plan: &Plan, place: Place<'_>, object: &Value, reported: &mut BTreeSet<String>) {
    for change in plan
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
                blame(change, object, deed)
            );
        }
    }
}
