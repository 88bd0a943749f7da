//! The undo record. It is an annotated ValidatingWebhookConfiguration with no webhooks, because a
//! dead catch-all webhook can block a write to anything else. It owns all that we create.

mod change;
mod orphans;

use anyhow::{Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::kinds::{MUTATING, VALIDATING};
use crate::cluster::{ApiError, Cluster, Object, suggest};
use crate::webhooks::WebhookId;
use crate::webhooks::{AKS_ENFORCER_OFF, Configuration};

use crate::record::WebhookType;
use crate::util::string_enum;
use crate::util::text::shell_word;
pub use change::*;

const NEWEST_VERSION: u32 = 2;
/// A copy named after this sorts before every configuration that anyone uses.
const BEFORE_ALL: &str = "0";
const LABEL: &str = "webhook-tap/undo";
const RECORD: &str = "webhook-tap/undo";
pub const STATE: &str = "webhook-tap/state";
pub const EXPIRES: &str = "webhook-tap/expires";
pub const HEARTBEAT: &str = "webhook-tap/heartbeat";
/// Set by the janitor in the cluster, to show that it runs and has its rights.
pub const JANITOR: &str = "webhook-tap/janitor";

string_enum! {
    Kind {
        Attach = "attach",
        Bypass = "bypass",
        Trace = "trace",
    }
}

string_enum! {
    State {
        Preparing = "preparing",
        Switched = "switched",
        /// Someone has begun to restore, so nobody may switch any more.
        Ending = "ending",
        /// Only the cleaning up is left.
        Restored = "restored",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Undo {
    pub version: u32,
    pub kind: Kind,
    /// Tells this run from an earlier or later one with a record of the same name.
    pub session: String,
    pub by: String,
    pub webhooks: Vec<WebhookId>,
    /// The Service that the webhooks are called at, as `NS/NAME`.
    pub service: Option<String>,
    pub changes: Vec<Change>,
    /// The API paths of the proxy pods, and of everything else that is created.
    pub proxies: Vec<String>,
    pub created: Vec<String>,
    /// Those of the configurations that take the calls which our conditions skip. They have no
    /// owner: if the record were deleted by hand, the conditions must not outlive them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<String>,
}

impl Undo {
    pub fn new(
        kind: Kind,
        session: String,
        by: String,
        webhooks: Vec<WebhookId>,
        changes: Vec<Change>,
    ) -> Self {
        Self {
            version: NEWEST_VERSION,
            kind,
            session,
            by,
            webhooks,
            service: None,
            changes,
            proxies: Vec::new(),
            created: Vec::new(),
            copies: Vec::new(),
        }
    }

    /// A trace changes nothing. All that it creates is listed in `copies`.
    pub fn of_trace(session: &str, by: String) -> Self {
        let mut undo = Self::new(Kind::Trace, session.into(), by, Vec::new(), Vec::new());
        let name = undo.name_of_copy(BEFORE_ALL);
        undo.webhooks.push(WebhookId {
            webhook_type: WebhookType::Mutating,
            configuration: name.clone(),
            name,
        });
        undo
    }

    /// The same for the same target, so that of two commands at once only one can create it.
    pub fn record_name(&self) -> String {
        let target = self
            .service
            .clone()
            .unwrap_or_else(|| json!(self.webhooks.first()).to_string());
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, target.as_bytes());
        format!(
            "webhook-tap-{}-{}",
            self.kind,
            digest.as_ref()[..5]
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<String>()
        )
    }

    /// What the names of the objects that this session creates are made from.
    pub fn object_name(&self) -> String {
        format!("webhook-tap-{}", self.session)
    }

    /// No character of a name sorts before the dash, so the copy is called right after the original.
    pub fn name_of_copy(&self, original: &str) -> String {
        format!("{original}--{}", self.object_name())
    }

    pub fn record(&self, expires: Timestamp) -> Value {
        // The oldest version that holds it, so that an older `detach` or janitor can undo it too.
        let version = self
            .changes
            .iter()
            .map(Change::since_version)
            .chain((self.kind == Kind::Trace).then_some(2))
            .max()
            .unwrap_or(1);
        let undo = Self {
            version,
            ..self.clone()
        };
        let annotations = json!({
            RECORD: json!(undo).to_string(),
            AKS_ENFORCER_OFF: "true",
            STATE: State::Preparing,
            EXPIRES: expires,
            HEARTBEAT: Timestamp::now(),
        });
        VALIDATING.labelled(
            json!({"metadata": {"name": self.record_name(), "labels": {LABEL: self.kind}, "annotations": annotations}}),
        )
    }

    pub fn changes_of(&self, step: Step) -> Vec<Change> {
        let changes = self.changes.iter().filter(|change| change.step() == step);
        changes.cloned().collect()
    }

    pub fn by_hand(&self, cluster: &Cluster) -> Vec<String> {
        let mut commands: Vec<_> = self
            .changes
            .iter()
            .map(|change| change.undo_by_hand())
            .collect();
        for path in &self.copies {
            commands.push(format!("kubectl delete --raw {}", shell_word(path)));
        }
        commands.push(format!(
            "kubectl delete validatingwebhookconfiguration {}",
            self.record_name()
        ));
        commands
            .iter()
            .map(|command| cluster.aim(command))
            .collect()
    }
}

pub fn new_session() -> String {
    format!("{:08x}", fastrand::u32(..))
}

/// A record as it stands in the cluster.
#[derive(Clone, Debug)]
pub struct Entry {
    pub undo: Undo,
    pub state: State,
    pub expires: Timestamp,
    pub metadata: ObjectMeta,
}

impl Object for Entry {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn kind_name(&self) -> &str {
        VALIDATING.kind
    }
}

impl Entry {
    /// `None` for a configuration that is no record of ours.
    pub fn read(object: &impl Object) -> Option<Result<Self>> {
        let annotation = |key: &str| object.annotation(key);
        Some(match serde_json::from_str::<Undo>(annotation(RECORD)?) {
            Ok(undo) if (1..=NEWEST_VERSION).contains(&undo.version) => Ok(Self {
                undo,
                state: annotation(STATE)
                    .and_then(|state| state.parse().ok())
                    .unwrap_or(State::Switched),
                expires: annotation(EXPIRES)
                    .and_then(|time| time.parse().ok())
                    .unwrap_or_default(),
                metadata: object.meta().clone(),
            }),
            _ => Err(anyhow::anyhow!(
                "the undo record {} is damaged or from a newer webhook-tap; upgrade, or read its annotation {RECORD} and undo it by hand",
                object.name()
            )),
        })
    }

    /// `None` once this session's record has gone.
    pub async fn fetch(
        cluster: &Cluster,
        name: &str,
        session: &str,
    ) -> Result<Option<Self>, ApiError> {
        let object = cluster
            .get::<ValidatingWebhookConfiguration>("", name)
            .await?;
        Ok(object
            .as_ref()
            .and_then(Self::read)
            .and_then(Result::ok)
            .filter(|entry| entry.undo.session == session))
    }

    pub fn is_overdue(&self) -> bool {
        self.state != State::Restored && self.expires < Timestamp::now()
    }

    /// False if the record has gone or is another session's by now, or is not in the state `only_in`.
    pub async fn annotate(
        &self,
        cluster: &Cluster,
        only_in: Option<State>,
        annotations: &[(&str, Value)],
    ) -> Result<bool, ApiError> {
        let step = |op: &str, key: &str, value: Value| {
            let path = format!("/metadata/annotations/{}", key.replace('/', "~1"));
            json!({"op": op, "path": path, "value": value})
        };
        // Not by uid, which `kubectl replace --force` changes.
        let mut patch = vec![step("test", RECORD, self.annotation(RECORD).into())];
        patch.extend(only_in.map(|state| step("test", STATE, json!(state))));
        patch.extend(
            annotations
                .iter()
                .map(|(key, value)| step("add", key, value.clone())),
        );
        match cluster
            .patch(VALIDATING, "", self.name(), &patch.into())
            .await
        {
            Ok(_) => Ok(true),
            Err(error) if matches!(error.code, Some(404 | 422)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub async fn set_state(&self, cluster: &Cluster, state: State) -> Result<bool, ApiError> {
        self.annotate(cluster, None, &[(STATE, json!(state))]).await
    }

    pub fn owner_reference(&self) -> Value {
        json!({
            "apiVersion": VALIDATING.api_version,
            "kind": VALIDATING.kind,
            "name": self.name(),
            "uid": self.uid(),
        })
    }
}

/// Every record or why it cannot be read, and a stand-in for each that was lost.
pub async fn entries(cluster: &Cluster) -> Result<Vec<Result<Entry>>> {
    // The records come last, so that one which was written meanwhile is not missed.
    let mut objects = match cluster.list_json(MUTATING, "", "").await {
        Err(error) if error.code == Some(403) => Vec::new(),
        listed => listed?,
    };
    objects.extend(cluster.list_json(VALIDATING, "", "").await?);
    let configurations: Vec<_> = objects.iter().filter_map(Configuration::read).collect();
    Ok(entries_in(&configurations))
}

pub fn entries_in(configurations: &[Configuration]) -> Vec<Result<Entry>> {
    let is_record =
        |found: &&Configuration| found.kind == VALIDATING && found.labels().contains_key(LABEL);
    let mut entries: Vec<_> = configurations
        .iter()
        .filter(is_record)
        .filter_map(Entry::read)
        .collect();
    // One that cannot be read may be the one that they belong to.
    if entries.iter().all(Result::is_ok) {
        let sessions: Vec<&str> = entries
            .iter()
            .flatten()
            .map(|entry| entry.undo.session.as_str())
            .collect();
        let orphans = orphans::find(configurations, &sessions);
        entries.extend(orphans.into_iter().map(Ok));
    }
    entries
}

/// Two changes of one kind to one webhook would each take the other's for the original.
pub fn refuse_overlap(
    others: &[Entry],
    kind: Kind,
    webhooks: &[WebhookId],
    service: Option<&str>,
) -> Result<()> {
    for other in others.iter().filter(|other| other.undo.kind == kind) {
        let shares_service = service.is_some() && other.undo.service.as_deref() == service;
        if let Some(WebhookId { name, .. }) = other
            .undo
            .webhooks
            .iter()
            .find(|webhook| shares_service || webhooks.contains(webhook))
        {
            let through = if shares_service {
                " on the same Service"
            } else {
                ""
            };
            let detach = suggest(&format!("detach {}", shell_word(name)));
            if other.state == State::Restored {
                bail!(
                    "{}'s {kind} of {name}{through} is restored but still cleaning up; wait, or finish it with `{detach}`",
                    other.undo.by
                );
            }
            bail!(
                "{} already has a {kind} of {name}{through} active, until {:.0}; wait, or end it with `{detach}`",
                other.undo.by,
                other.expires
            );
        }
    }
    Ok(())
}
