//! Trying the way back before anything changes. No webhook is asked about a webhook configuration,
//! but admission policies are, and one may allow a change and forbid its undoing.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::created;
use super::undo_record::{Change, ObjectField, UndoPlan, UndoRecord, by_object};
use crate::cluster::kinds::{self, Kind};
use crate::cluster::{ApiError, Cluster, HasMetadata};
use crate::explain::Refusal;
use crate::util::json::Fields;
use crate::webhooks::dry_run::{DryRun, DryRunOptions};
use crate::webhooks::{COPY_LABEL, OwnObject};

/// A label that no object has. A webhook that selects it is never called.
const ABSENT_LABEL: &str = "webhook-tap/absent";

/// A write that the session would need, and that an admission policy denies.
#[derive(Debug, thiserror::Error)]
pub enum WriteForbidden {
    #[error("an admission policy forbids the change to {0}, so nothing was changed: {1}")]
    Change(String, ApiError),
    #[error("an admission policy would forbid restoring {0}, so nothing was changed: {1}")]
    Restore(String, ApiError),
}

/// Sends a dry run, and returns its error if that is a policy's denial.
async fn denial(cluster: &Cluster, dry_run: DryRun) -> Option<ApiError> {
    let options = DryRunOptions {
        drops_unknown_fields: true,
        may_retry: true,
        ..DryRunOptions::default()
    };
    let error = dry_run.submit(cluster, options).await.object.err()?;
    matches!(error.refusal(), Refusal::PolicyDenied(_)).then_some(error)
}

fn update(kind: Kind, from: &Value, to: &Value) -> DryRun {
    DryRun {
        operation: "UPDATE",
        live: Some(from.clone()),
        ..DryRun::create(kind, to.clone())
    }
}

fn with_changes(original: &Value, changes: &[Change]) -> Value {
    let mut changed = original.clone();
    for change in changes {
        change.make(&mut changed);
    }
    changed
}

/// The plan's changes to webhook configurations. Any other object is written through webhooks,
/// which planning has looked at.
fn configurations(undo: &UndoPlan) -> impl Iterator<Item = (ObjectField<'_>, &[Change])> {
    by_object(&undo.changes).filter(|(target, _)| target.field == "/webhooks")
}

/// Tries by dry runs to write each object as it will be, and as it is. A policy that is newer than
/// the object may forbid what it holds today.
pub async fn try_writes(cluster: &Cluster, undo: &UndoPlan) -> Result<()> {
    for (target, changes) in by_object(&undo.changes) {
        let original = target.get_object(cluster).await?;
        if original.is_null() {
            continue;
        }
        let changed = with_changes(&original, changes);
        let (there, back) = tokio::join!(
            denial(cluster, update(target.kind, &original, &changed)),
            denial(cluster, update(target.kind, &original, &original)),
        );
        if let Some(error) = there {
            bail!(WriteForbidden::Change(target.to_string(), error));
        }
        if let Some(error) = back {
            bail!(WriteForbidden::Restore(target.to_string(), error));
        }
    }
    Ok(())
}

/// The denial that deleting this object of ours would meet.
pub async fn try_deletion(cluster: &Cluster, kind: Kind, name: &str) -> Option<ApiError> {
    let deletion = DryRun {
        operation: "DELETE",
        ..DryRun::create(kind, json!({"metadata": {"name": name}}))
    };
    denial(cluster, deletion).await
}

/// Tries the very step from each changed configuration back to its original, if a policy may
/// compare the two. A dry run starts from what is stored, so the step is tried on a stand-in whose
/// webhooks match nothing.
pub(super) async fn try_transitions(cluster: &Cluster, record: &UndoRecord) -> Result<()> {
    if configurations(&record.undo).next().is_none() {
        return Ok(());
    }
    let policies = cluster.list_json(kinds::POLICIES, "", "").await;
    for (target, changes) in configurations(&record.undo) {
        let may_compare = match &policies {
            Ok(policies) => policies.iter().any(|one| compares(one, target.kind)),
            Err(error) => error.code != Some(404),
        };
        if !may_compare {
            continue;
        }
        let original = target.get_object(cluster).await?;
        let changed = stand_in(record, target.kind, &with_changes(&original, changes));
        if let Err(error) = cluster.create(target.kind, &changed).await {
            tracing::warn!("not checked whether a policy forbids restoring {target}: {error}");
            continue;
        }
        let restored = stand_in(record, target.kind, &original);
        let denied = denial(cluster, update(target.kind, &changed, &restored)).await;
        created::delete(cluster, record, &target.kind.path("", changed.name())).await?;
        if let Some(error) = denied {
            bail!(WriteForbidden::Restore(target.to_string(), error));
        }
    }
    Ok(())
}

/// Whether the policy may be asked about an update of this kind, and looks at the earlier object.
fn compares(policy: &Value, kind: Kind) -> bool {
    let lists = |rule: &Value, field: &str, wanted: &str| {
        let mut values = rule.list(field).iter().filter_map(Value::as_str);
        values.any(|value| value == wanted || value.starts_with('*'))
    };
    let mut rules = policy.list("/spec/matchConstraints/resourceRules").iter();
    rules.any(|rule| {
        lists(rule, "/operations", "UPDATE")
            && lists(rule, "/apiGroups", kind.group)
            && lists(rule, "/resources", kind.plural)
    }) && policy["spec"].to_string().contains("oldObject")
}

/// A configuration of ours with the labels and the webhooks of `configuration`, none of which is
/// ever called.
fn stand_in(record: &UndoRecord, kind: Kind, configuration: &Value) -> Value {
    let mut webhooks = configuration.list("/webhooks").to_vec();
    for entry in &mut webhooks {
        entry["objectSelector"] = json!({"matchLabels": {ABSENT_LABEL: record.uid()}});
    }
    let mut object = OwnObject::new(kind, &record.undo.name_of_stand_in())
        .owned_by(record.owner_reference())
        .webhooks(webhooks);
    let labels = configuration.at("/metadata/labels").as_object();
    for (key, value) in labels.into_iter().flatten() {
        object = object.label(key, value);
    }
    object.label(COPY_LABEL, "true").build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_policy_on_updates_that_reads_the_earlier_object_compares() {
        for (operation, resource, expression, expected) in [
            (
                "UPDATE",
                kinds::MUTATING.plural,
                "oldObject == object",
                true,
            ),
            ("*", "*", "oldObject == object", true),
            ("DELETE", "*", "oldObject == object", false),
            ("UPDATE", kinds::VALIDATING.plural, "oldObject", false),
            ("UPDATE", "*", "has(object.webhooks)", false),
        ] {
            let rule =
                json!({"operations": [operation], "apiGroups": ["*"], "resources": [resource]});
            let policy = json!({"spec": {
                "matchConstraints": {"resourceRules": [rule]},
                "validations": [{"expression": expression}],
            }});
            assert_eq!(compares(&policy, kinds::MUTATING), expected, "{policy}");
        }
    }
}
