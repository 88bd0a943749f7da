//! Deleting what a session created. Whoever may edit a record can make it list any path, so each
//! object must show that it is ours.

use anyhow::{Result, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::core::{DynamicObject, PartialObjectMeta};
use serde_json::json;

use super::undo_record::{PLAN_ANNOTATION, RECORD_LABEL, SESSION_LABEL, UndoRecord};
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::{ApiError, Cluster, HasMetadata, MANAGER};

/// The kinds of object that a session creates.
const KINDS: [Kind; 14] = [
    kinds::POLICIES,
    kinds::POLICY_BINDINGS,
    kinds::MUTATING,
    kinds::VALIDATING,
    kinds::PODS,
    kinds::SERVICES,
    kinds::ENDPOINT_SLICES,
    kinds::NETWORK_POLICIES,
    kinds::SECRETS,
    kinds::SERVICE_ACCOUNTS,
    kinds::ROLES,
    kinds::ROLE_BINDINGS,
    kinds::CLUSTER_ROLES,
    kinds::CLUSTER_ROLE_BINDINGS,
];

/// Whether it is the path of one object of a kind that we create.
fn is_one_object(path: &str) -> bool {
    let segments: Vec<&str> = path.split('/').collect();
    let (namespace, name) = match segments[..] {
        [.., "namespaces", namespace, _, name] => (namespace, name),
        [.., name] => ("", name),
        [] => return false,
    };
    !name.is_empty() && KINDS.iter().any(|kind| kind.path(namespace, name) == path)
}

/// Whether the record owns the object, or it has both our label and the session's name.
fn is_ours(record: &UndoRecord, metadata: &ObjectMeta) -> bool {
    let is_record = |owner: &OwnerReference| !owner.uid.is_empty() && owner.uid == record.uid();
    let label = |key: &str| Some(metadata.labels.as_ref()?.get(key)?.as_str());
    let has_our_label = label(SESSION_LABEL) == Some(&record.undo.session)
        || label("app.kubernetes.io/managed-by") == Some(MANAGER);
    let has_our_name = metadata
        .name
        .as_ref()
        .is_some_and(|name| name.contains(&record.undo.object_name()));
    metadata.owner_references.iter().flatten().any(is_record) || (has_our_label && has_our_name)
}

/// Deletes an object of ours. If a policy forbids that and it is a webhook configuration, it is
/// emptied instead, so that it neither takes calls nor counts as an undo record.
pub async fn delete_or_empty(
    cluster: &Cluster,
    path: &str,
    metadata: &ObjectMeta,
) -> Result<(), ApiError> {
    let uid = metadata.uid.as_deref().unwrap_or_default();
    let denial = match cluster.delete_exactly(path, uid).await {
        Err(error) if error.refusal().is_denial() => error,
        other => return other,
    };
    let name = metadata.name.as_deref().unwrap_or_default();
    let mut configurations = [kinds::MUTATING, kinds::VALIDATING].into_iter();
    let Some(kind) = configurations.find(|kind| kind.path("", name) == path) else {
        return Err(denial);
    };
    let emptied = json!({
        "metadata": {
            "uid": uid,
            "labels": {RECORD_LABEL: null, SESSION_LABEL: null},
            "annotations": {PLAN_ANNOTATION: null},
        },
        "webhooks": null,
    });
    cluster.patch(kind, "", name, &emptied).await?;
    let kind = kind.kind;
    tracing::warn!("the {kind} {name} is left, empty and with no effect: {denial}");
    Ok(())
}

/// Deletes an object that the record lists, and returns whether it is on its way out. One that is
/// not ours is left, with a warning.
pub async fn delete(cluster: &Cluster, record: &UndoRecord, path: &str) -> Result<bool> {
    let left_alone = || {
        tracing::warn!(
            "the record {} lists {path}, which is not ours, so it is left alone",
            record.name()
        );
        Ok(false)
    };
    if !is_one_object(path) {
        return left_alone();
    }
    let result = match cluster.read::<PartialObjectMeta<DynamicObject>>(path).await {
        Ok(found) if !is_ours(record, &found.metadata) => return left_alone(),
        Ok(found) => delete_or_empty(cluster, path, &found.metadata).await,
        Err(error) => Err(error),
    };
    let has_owner = !record.undo.copies.iter().any(|copy| copy == path);
    match result {
        Ok(()) => Ok(true),
        Err(error) if error.code == Some(404) => Ok(false),
        Err(error) if has_owner && error.code.is_some_and(|code| code != 401 && code != 429) => {
            tracing::debug!("left to the garbage collector: {path}: {error}");
            Ok(false)
        }
        Err(error) => bail!("cannot delete {path}: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_single_objects_of_our_kinds_are_even_looked_at() {
        for (path, expected) in [
            ("/api/v1/namespaces/a/pods/b", true),
            ("/apis/rbac.authorization.k8s.io/v1/clusterroles/b", true),
            ("/api/v1/namespaces/a", false),
            ("/api/v1/namespaces/a/pods", false),
            ("/api/v1/namespaces/a/pods/", false),
            ("/api/v1/namespaces/a/pods/b/proxy", false),
            ("/api/v1/namespaces/a/pods/b?x=y", false),
            ("/api/v1/nodes/b", false),
        ] {
            assert_eq!(is_one_object(path), expected, "{path}");
        }
    }
}
