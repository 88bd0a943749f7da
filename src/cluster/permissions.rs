//! Finding every missing permission before the first write.

use anyhow::{Result, bail};
use futures_util::future::join_all;

use super::Cluster;
use super::kinds;
use super::kinds::Kind;
use crate::session::undo_record::Undo;
use crate::session::watch::places;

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

pub struct Missing {
    /// Each as `create pods in shop`.
    pub denied: Vec<String>,
    /// Some could not be checked, as when a dead webhook blocks the question.
    pub is_in_doubt: bool,
}

pub async fn missing(cluster: &Cluster, mut needs: Vec<Need>) -> Missing {
    needs.sort_by_key(|(verb, kind, namespace, name)| {
        (kind.plural, namespace.clone(), name.clone(), *verb)
    });
    needs.dedup();
    let questions = needs
        .iter()
        .map(|(verb, kind, namespace, name)| cluster.may(verb, *kind, namespace, name));
    let answers = join_all(questions).await;
    let refused = needs
        .iter()
        .zip(&answers)
        .filter(|(_, allowed)| **allowed == Some(false));
    let denied = refused.map(|((verb, kind, namespace, _), _)| match namespace.as_str() {
        "" => format!("{verb} {}", kind.resource()),
        namespace => format!("{verb} {} in {namespace}", kind.resource()),
    });
    Missing {
        denied: denied.collect(),
        is_in_doubt: answers.contains(&None),
    }
}

/// Returns a warning if some could not be checked.
pub async fn require(cluster: &Cluster, needs: Vec<Need>) -> Result<Option<String>> {
    let Missing {
        denied,
        is_in_doubt,
    } = missing(cluster, needs).await;
    if !denied.is_empty() {
        bail!(
            "these permissions are missing, so nothing was changed; manifests/rbac has roles that grant them:\n  {}",
            denied.join("\n  ")
        );
    }
    Ok(is_in_doubt.then(|| {
        "permissions not checked: the access review failed or was slow, as when a dead webhook blocks it"
            .into()
    }))
}
