//! One change to one object, as pure functions: make it, see whether it holds, take it back.

mod match_condition;
mod client_config;
mod service;
mod service_reference;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::webhooks::WebhookId;
pub use match_condition::{CONDITION_PREFIX, FailOpen, SkipCondition};
pub use client_config::Redirect;
pub use service::{AddedPort, Repoint};
pub use service_reference::ReferenceField;

pub const SESSION_LABEL: &str = "webhook-tap/session";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    ClientConfig(Redirect),
    Selector(Repoint),
    FailurePolicy(FailOpen),
    ServicePort(AddedPort),
    WebhookPort(ReferenceField),
    WebhookPath(ReferenceField),
    MatchCondition(SkipCondition),
}

pub trait Edit {
    fn place(&self) -> Place<'_>;

    /// The key by which `managedFields` tells who has written over the change.
    fn key(&self) -> &str;

    /// False if the object is no longer as it was when the change was planned.
    fn make(&self, object: &mut Value) -> bool;

    /// What someone else has done to the change, if it no longer holds in full.
    fn damage(&self, object: &Value) -> Option<&'static str>;

    /// Takes back whatever of ours is still there, and nothing of anyone else's.
    fn undo(&self, object: &mut Value);

    /// A kubectl command.
    fn undo_by_hand(&self) -> String;
}

/// When a change is made and taken back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// It moves no call. It is made first, and stays until the proxies have gone.
    Preparation,
    Switch,
    /// It only makes the apiserver dial anew after the switch, so nothing is lost if it is reverted.
    Redial,
}

/// An object, and the part of it that has to be written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place<'a> {
    pub kind: Kind,
    pub namespace: &'a str,
    pub name: &'a str,
    pub field: &'static str,
}

impl<'a> Place<'a> {
    pub fn of_webhook(webhook: &'a WebhookId) -> Self {
        let kind = webhook.kind();
        let field = if kind == kinds::CRDS {
            "/spec/conversion"
        } else {
            "/webhooks"
        };
        Self {
            kind,
            namespace: "",
            name: &webhook.configuration,
            field,
        }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace {
            "" => write!(f, "{} {}", self.kind.kind, self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kind.kind, self.name),
        }
    }
}

impl Deref for Change {
    type Target = dyn Edit + Sync;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::ClientConfig(edit) => edit,
            Self::Selector(edit) => edit,
            Self::FailurePolicy(edit) => edit,
            Self::ServicePort(edit) => edit,
            Self::WebhookPort(edit) | Self::WebhookPath(edit) => edit,
            Self::MatchCondition(edit) => edit,
        }
    }
}

impl Change {
    pub fn step(&self) -> Step {
        match self {
            Self::ServicePort(_) => Step::Preparation,
            Self::WebhookPath(_) => Step::Redial,
            _ => Step::Switch,
        }
    }

    /// The first version of the record that could hold it.
    pub(super) fn since_version(&self) -> u32 {
        match self {
            Self::ClientConfig(_) | Self::Selector(_) | Self::FailurePolicy(_) => 1,
            _ => 2,
        }
    }

    /// Whether no other session could have made the same change.
    pub fn names_its_session(&self) -> bool {
        matches!(
            self,
            Self::Selector(_) | Self::ServicePort(_) | Self::MatchCondition(_)
        )
    }

    pub fn as_redirect(&self) -> Option<&Redirect> {
        match self {
            Self::ClientConfig(redirect) => Some(redirect),
            _ => None,
        }
    }
}

/// The changes, grouped by their object, so that each object is written once.
pub fn by_object(changes: &[Change]) -> impl Iterator<Item = &[Change]> {
    changes.chunk_by(|a, b| a.place() == b.place())
}
