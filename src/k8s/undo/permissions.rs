//! Finding every missing permission before the first write.

use anyhow::{Result, bail};
use futures_util::future::join_all;

use super::watch::places;
use crate::k8s::Cluster;
use crate::k8s::kinds::{self, Kind};
use crate::k8s::undo_record::Undo;

/// A verb, a kind, and a namespace and name that may be empty.
pub type Need = (&'static str, Kind, String, String);

/// What any change with an undo record needs.
pub fn for_undo(undo: &Undo) -> Vec<Need> {
    let mut needs = vec![("create", kinds::VALIDATING, String::new(), String::new())];
    let on_record = |verb| (verb, kinds::VALIDATING, String::new(), undo.record_name());
    needs.extend(["get", "patch", "delete"].map(on_record));
    for place in places(&undo.changes) {
        needs.extend(
            ["get", "patch"]
                .map(|verb| (verb, place.kind, place.namespace.into(), place.name.into())),
        );
        if !undo.copies.is_empty() {
            needs.extend(
                ["create", "patch", "delete"]
                    .map(|verb| (verb, place.kind, String::new(), String::new())),
            );
        }
    }
    needs
}

/// Returns a warning if some could not be checked, as when a dead webhook blocks the question.
pub async fn require(cluster: &Cluster, mut needs: Vec<Need>) -> Result<Option<String>> {
    needs.sort_by_key(|(verb, kind, namespace, name)| {
        (kind.plural, namespace.clone(), name.clone(), *verb)
    });
    needs.dedup();
    let answers = join_all(
        needs
            .iter()
            .map(|(verb, kind, namespace, name)| cluster.may(verb, *kind, namespace, name)),
    )
    .await;
    let missing: String = (needs.iter().zip(&answers))
        .filter(|(_, allowed)| **allowed == Some(false))
        .map(|((verb, kind, namespace, _), _)| {
            format!(
                "\n  {verb} {}{}",
                kind.resource(),
                if namespace.is_empty() {
                    String::new()
                } else {
                    format!(" in {namespace}")
                }
            )
        })
        .collect();
    if !missing.is_empty() {
        bail!(
            "these permissions are missing, so nothing was changed; manifests/rbac has roles that grant them:{missing}"
        );
    }
    Ok(answers.contains(&None).then(|| {
        "permissions not checked: the access review failed or was slow, as when a dead webhook blocks it"
            .into()
    }))
}
