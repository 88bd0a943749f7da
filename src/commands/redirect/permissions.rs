//! Finding every missing permission before the first write.

use anyhow::{Result, bail};
use futures_util::future::join_all;

use super::objects;
use super::plan::Plan;
use crate::k8s::Cluster;
use crate::k8s::kinds::{self, Kind};
use crate::k8s::undo_record::Change;
use crate::util::json::Fields;

/// A verb, a kind, and a namespace and name that may be empty.
pub type Need = (&'static str, Kind, String, String);

/// What any change with an undo record needs.
pub fn for_changes(changes: &[Change], record: &str) -> Vec<Need> {
    let on_record = [
        ("create", ""),
        ("get", record),
        ("patch", record),
        ("delete", record),
    ];
    let on_objects = changes
        .iter()
        .map(Change::object)
        .flat_map(|(kind, namespace, name)| {
            ["get", "patch"].map(|verb| (verb, kind, namespace.into(), name.into()))
        });
    on_record
        .into_iter()
        .map(|(verb, name)| (verb, kinds::VALIDATING, String::new(), name.into()))
        .chain(on_objects)
        .collect()
}

pub async fn check(cluster: &Cluster, plan: &Plan) -> Result<Option<String>> {
    let mut needs = for_changes(&plan.undo.changes, &plan.undo.record_name());
    let mut add = |verbs: &[&'static str], kind: Kind, namespace: &str| {
        needs.extend(
            verbs
                .iter()
                .map(|verb| (*verb, kind, namespace.into(), String::new())),
        )
    };
    add(&["create", "delete"], kinds::MUTATING, "");
    add(&["create"], kinds::CONFIG_MAPS, &plan.namespace);
    for (kind, object) in objects::all(plan, "") {
        add(&["create", "delete"], kind, object.namespace());
    }
    match (&plan.options.local, &plan.situation.reference) {
        (None, _) => {
            add(&["get", "list", "watch"], kinds::PODS, &plan.namespace);
            add(&["get"], kinds::POD_LOGS, &plan.namespace);
            add(
                if plan.options.capture.file.is_some() {
                    &["get"]
                } else {
                    &[]
                },
                kinds::PORT_FORWARDS,
                &plan.namespace,
            );
        }
        (Some(local), Some(reference))
            if local.upstream.is_none() && plan.situation.backend.external_name().is_none() =>
        {
            add(&["get"], kinds::PORT_FORWARDS, &reference.service.namespace);
        }
        _ => {}
    }
    require(cluster, needs).await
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
        "permissions not checked: the access review was itself blocked, probably by a webhook"
            .into()
    }))
}
