//! What a session changes and creates, and the names and permissions that follow from that.

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Change, ChangePhase, EXPIRES_ANNOTATION, HEARTBEAT_ANNOTATION, PLAN_ANNOTATION, RECORD_LABEL,
    STATE_ANNOTATION, SessionKind, SessionState, format, targets,
};
use crate::cluster::Cluster;
use crate::cluster::kinds::VALIDATING;
use crate::cluster::permissions::Permission;
use crate::record::WebhookType;
use crate::util::text::shell_word;
use crate::webhooks::{OwnObject, WebhookId};

/// A configuration's name that sorts before every one that anyone uses.
const FIRST_NAME: &str = "0";

/// All that a session changes and creates, and so all that has to be undone.
///
/// The names of the fields are stored in clusters, and must stay as they are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UndoPlan {
    pub kind: SessionKind,
    /// The id that tells this run from an earlier or later one with a record of the same name.
    pub session: String,
    /// Who began the session.
    pub by: String,
    /// The webhooks that the user chose.
    pub webhooks: Vec<WebhookId>,
    /// The Service that the webhooks are called at, as `NS/NAME`.
    pub service: Option<String>,
    /// The changes to objects that are not ours. Those to one object are next to each other.
    pub changes: Vec<Change>,
    /// The API paths of the proxy pods.
    pub proxies: Vec<String>,
    /// The API paths of the other objects that the record owns.
    pub created: Vec<String>,
    /// The API paths of the separate configurations that take calls. They have no owner: if the
    /// record were deleted by hand, a condition that skips the original must not outlive them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<String>,
}

/// A random id for a session.
pub fn new_session_id() -> String {
    format!("{:08x}", fastrand::u32(..))
}

impl UndoPlan {
    /// A plan that changes and creates nothing yet.
    pub fn new(kind: SessionKind, session: &str, by: &str) -> Self {
        Self {
            kind,
            session: session.into(),
            by: by.into(),
            webhooks: Vec::new(),
            service: None,
            changes: Vec::new(),
            proxies: Vec::new(),
            created: Vec::new(),
            copies: Vec::new(),
        }
    }

    /// The plan of a trace, which changes nothing. All that it creates is to be listed in `copies`.
    pub fn of_trace(session: &str, by: String) -> Self {
        let mut undo = Self::new(SessionKind::Trace, session, &by);
        let name = undo.name_of_copy(FIRST_NAME);
        undo.webhooks.push(WebhookId {
            webhook_type: WebhookType::Mutating,
            configuration: name.clone(),
            name,
        });
        undo
    }

    /// The name of the undo record. It is the same for the same Service or webhook, so that of two
    /// commands at once only one can create it.
    pub fn record_name(&self) -> String {
        let target = match &self.service {
            Some(service) => service.clone(),
            None => json!(self.webhooks.first()).to_string(),
        };
        let hash = digest(&SHA256, target.as_bytes());
        let suffix: String = hash.as_ref()[..5]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        format!("webhook-tap-{}-{suffix}", self.kind)
    }

    /// The text that is part of the name of every object that this session creates.
    pub fn object_name(&self) -> String {
        format!("webhook-tap-{}", self.session)
    }

    /// The name of our copy of a configuration. No character of a name sorts before the dash, so
    /// the apiserver calls the copy right after the original.
    pub fn name_of_copy(&self, original: &str) -> String {
        format!("{original}--{}", self.object_name())
    }

    /// The name of the short-lived configuration on which the way back is tried.
    pub fn name_of_stand_in(&self) -> String {
        format!("{}-way-back", self.object_name())
    }

    /// The undo record to create for this plan.
    pub fn record(&self, now: Timestamp, expires: Timestamp) -> Value {
        OwnObject::new(VALIDATING, &self.record_name())
            .label(RECORD_LABEL, self.kind)
            .annotation(PLAN_ANNOTATION, format::encode(self))
            .annotation(STATE_ANNOTATION, SessionState::Preparing)
            .annotation(EXPIRES_ANNOTATION, expires)
            .annotation(HEARTBEAT_ANNOTATION, now)
            .build()
    }

    /// The changes of these phases, in the order of the phases.
    pub fn changes_in(&self, phases: &[ChangePhase]) -> Vec<Change> {
        let of_phase = |phase| {
            self.changes
                .iter()
                .filter(move |change| change.phase() == phase)
        };
        phases.iter().copied().flat_map(of_phase).cloned().collect()
    }

    /// The permissions that it takes to keep the record, make the changes and undo them.
    pub fn permissions(&self) -> Vec<Permission> {
        let mut needed = vec![Permission::new("create", VALIDATING, "", "")];
        for verb in ["get", "patch", "delete"] {
            needed.push(Permission::new(verb, VALIDATING, "", &self.record_name()));
        }
        for target in targets(&self.changes) {
            for verb in ["get", "patch"] {
                needed.push(Permission::new(
                    verb,
                    target.kind,
                    target.namespace,
                    target.name,
                ));
            }
            if !self.copies.is_empty() {
                for verb in ["create", "patch", "delete"] {
                    needed.push(Permission::new(verb, target.kind, "", ""));
                }
            }
        }
        needed
    }

    /// The kubectl commands that undo the session by hand, in the order in which to run them.
    pub fn kubectl_commands(&self, cluster: &Cluster) -> Vec<String> {
        let mut commands: Vec<_> = self.changes.iter().map(Change::undo_by_hand).collect();
        for path in &self.copies {
            commands.push(format!("kubectl delete --raw {}", shell_word(path)));
        }
        let record = self.record_name();
        commands.push(format!(
            "kubectl delete validatingwebhookconfiguration {record}"
        ));
        commands
            .iter()
            .map(|command| cluster.with_cluster_flags(command))
            .collect()
    }
}
