//! Writing one object of a plan, and remembering it for the way back.

use anyhow::{Context, Result, bail};
use http::Method;
use serde_json::{Value, json};

use super::{managed_fields, title_of};
use crate::cluster::kinds::{self, Kind};
use crate::cluster::{ApiError, Cluster, MANAGER};
use crate::commands::inject::live::{LAST_APPLIED, last_applied, without_server_fields};
use crate::commands::inject::plan::{self, editor};
use crate::util::json::Fields;

/// The kinds that a plan for a live cluster writes.
const WRITTEN_KINDS: [Kind; 7] = [
    kinds::DEPLOYMENTS,
    kinds::STATEFUL_SETS,
    kinds::DAEMON_SETS,
    kinds::SERVICES,
    kinds::NETWORK_POLICIES,
    kinds::ROLES,
    kinds::ROLE_BINDINGS,
];
/// The fields that a plan edits. The rest, such as `replicas`, stays as others have it.
const EDITED_FIELDS: [&str; 6] = [
    "/spec/template",
    "/spec/strategy",
    "/spec/ports",
    "/spec/ingress",
    "/rules",
    "/subjects",
];
/// How often a write is tried while a controller keeps updating the object's status.
const ATTEMPTS: usize = 20;

/// An object as it is and as it shall be, both without the server's fields. Null is absent.
pub struct ObjectWrite {
    pub from: Value,
    pub to: Value,
}

pub fn kind_of(object: &Value) -> Result<Kind> {
    let known = WRITTEN_KINDS
        .into_iter()
        .find(|kind| kind.kind == object.kind());
    known.with_context(|| format!("--apply cannot change {}", object.title()))
}

/// Writes objects, each only if nobody else has changed its edited fields meanwhile.
pub struct ObjectWriter<'a> {
    cluster: &'a Cluster,
    is_dry_run: bool,
    /// Each object that was written: `from` as we found it, and `to` as we last left it.
    written: Vec<ObjectWrite>,
}

impl<'a> ObjectWriter<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            is_dry_run: false,
            written: Vec::new(),
        }
    }

    pub fn dry_run(cluster: &'a Cluster) -> Self {
        Self {
            is_dry_run: true,
            ..Self::new(cluster)
        }
    }

    pub fn written_titles(&self) -> Vec<String> {
        self.written
            .iter()
            .map(|change| title_of(&change.from, &change.to))
            .collect()
    }

    /// The changes that take back all that was written.
    pub fn way_back(&self) -> Vec<ObjectWrite> {
        let reversed = |change: &ObjectWrite| ObjectWrite {
            from: change.to.clone(),
            to: change.from.clone(),
        };
        self.written.iter().rev().map(reversed).collect()
    }

    pub async fn write(&mut self, change: &ObjectWrite) -> Result<()> {
        if change.from == change.to {
            return Ok(());
        }
        let title = title_of(&change.from, &change.to);
        let earlier = self
            .written
            .iter()
            .position(|done| title_of(&done.from, &done.to) == title);
        let expected = earlier
            .map_or(&change.from, |index| &self.written[index].to)
            .clone();
        let outcome = self.write_until_no_conflict(&expected, &change.to).await;
        let now = match &outcome {
            Ok(stored) => Some(without_server_fields(stored)),
            // A write whose answer was lost may have been made.
            Err(error) if error.downcast_ref().is_some_and(ApiError::is_inconclusive) => {
                Some(change.to.clone())
            }
            Err(_) => None,
        };
        match (now, earlier) {
            (Some(now), Some(index)) if !now.is_null() => self.written[index].to = now,
            (Some(now), None) if now != change.from => {
                self.written.push(ObjectWrite {
                    from: change.from.clone(),
                    to: now,
                });
            }
            _ => {}
        }
        outcome.with_context(|| format!("cannot change {title}"))?;
        Ok(())
    }

    /// Gives the object as it is stored now, or null.
    async fn write_until_no_conflict(&self, expected: &Value, wanted: &Value) -> Result<Value> {
        let named = if wanted.is_null() { expected } else { wanted };
        let kind = kind_of(named)?;
        let path = kind.path(named.namespace(), named.name());
        let mut attempts = 0;
        loop {
            let stored = self
                .cluster
                .get_json(kind, named.namespace(), named.name())
                .await?;
            let answer = if wanted.is_null() {
                if !editor::is_marked(&stored) {
                    return Ok(Value::Null);
                }
                let precondition = json!({"preconditions": {"uid": stored.at("/metadata/uid")}});
                self.send(Method::DELETE, &path, precondition)
                    .await
                    .map(|_| Value::Null)
            } else if stored.is_null() && expected.is_null() {
                self.send(
                    Method::POST,
                    &kind.path(named.namespace(), ""),
                    wanted.clone(),
                )
                .await
            } else {
                let updated = updated(&stored, expected, wanted)?;
                self.update(&path, &stored, updated).await
            };
            attempts += 1;
            match answer {
                Err(error) if error.code == Some(409) && attempts < ATTEMPTS => {}
                // The binding's Role is not there in a dry run, and RBAC then cannot judge it.
                Err(error)
                    if self.is_dry_run
                        && kind == kinds::ROLE_BINDINGS
                        && error.code == Some(404) =>
                {
                    return Ok(Value::Null);
                }
                answer => return Ok(answer?),
            }
        }
    }

    async fn update(&self, path: &str, stored: &Value, updated: Value) -> Result<Value, ApiError> {
        let mut written = self.send(Method::PUT, path, updated).await?;
        let owner = match managed_fields::owner(stored) {
            Some(owner) if !self.is_dry_run => owner,
            _ => return Ok(written),
        };
        for _ in 0..ATTEMPTS {
            let Some(handed_over) = managed_fields::hand_over(&written, owner) else {
                break;
            };
            match self.send(Method::PUT, path, handed_over).await {
                Err(error) if error.code == Some(409) => written = self.cluster.read(path).await?,
                answer => return answer,
            }
        }
        Ok(written)
    }

    async fn send(&self, method: Method, path: &str, mut body: Value) -> Result<Value, ApiError> {
        let mut query = format!("fieldManager={MANAGER}");
        if self.is_dry_run {
            query += "&dryRun=All";
            // A DELETE that has a body takes its options from there alone.
            if method == Method::DELETE {
                body["dryRun"] = json!(["All"]);
            }
        }
        let path = format!("{path}?{query}");
        let answer = self
            .cluster
            .send(method, &path, Some(("application/json", &body)))
            .await?;
        serde_json::from_str(&answer).map_err(|error| ApiError::unanswered(error.to_string()))
    }
}

/// The stored object with the plan's edits. Taking ours out works whatever others have changed.
fn updated(stored: &Value, expected: &Value, wanted: &Value) -> Result<Value> {
    if stored.is_null() {
        bail!("it has been deleted");
    }
    let mut object = stored.clone();
    if editor::is_marked(wanted) {
        let current = without_server_fields(stored);
        if expected.is_null() && !editor::is_marked(stored) {
            bail!("it exists, and `inject` did not create it");
        }
        for field in EDITED_FIELDS {
            if !expected.is_null() && current.at(field) != expected.at(field) {
                bail!("someone else has changed it meanwhile; run this again");
            }
            if let Some(slot) = object.pointer_mut(field) {
                *slot = wanted.at(field).clone();
            }
        }
        let record = &wanted["metadata"]["annotations"][editor::ANNOTATION];
        object["metadata"]["annotations"][editor::ANNOTATION] = record.clone();
    } else {
        plan::restore(&mut object)?;
    }
    // `kubectl apply` removes only what is in this manifest. Without our edits there, applying the
    // original would move the webhook back to the port that the sidecar still holds.
    if let Some(mut applied) = last_applied(stored) {
        plan::restore(&mut applied)?;
        editor::repeat_edits(&object, &mut applied)?;
        object["metadata"]["annotations"][LAST_APPLIED] = format!("{applied}\n").into();
    }
    Ok(object)
}
