//! Who else writes an object, and what they would do to a change of ours.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta};
use serde_json::json;

use crate::cluster::{Object, other_writers};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rewrites {
    /// The apiserver would then call the proxy and no longer trust it.
    CaBundle,
    Everything,
    /// Any drift, and in Services too, but only if told to and not at once.
    Drift,
}

pub struct Owner {
    pub name: &'static str,
    pub rewrites: Rewrites,
    /// Parts of a field manager's name, or of a label's or annotation's key.
    marks: &'static [&'static str],
    pub to_pause: &'static str,
}

const fn owner(name: &'static str, rewrites: Rewrites, marks: &'static [&'static str]) -> Owner {
    Owner {
        name,
        rewrites,
        marks,
        to_pause: "",
    }
}

// cert-manager's injector is not here: whether it keeps an appended CA depends on its version, so
// that is left to watching.
const OWNERS: [Owner; 7] = [
    owner("Kyverno", Rewrites::Everything, &["kyverno"]),
    owner("Gatekeeper", Rewrites::CaBundle, &["gatekeeper"]),
    owner("KEDA", Rewrites::CaBundle, &["keda"]),
    owner(
        "istiod",
        Rewrites::CaBundle,
        &["pilot-discovery", "istiod", "istio.io/rev"],
    ),
    owner("Knative", Rewrites::CaBundle, &["knative"]),
    Owner {
        to_pause: "argocd app set APP --sync-policy none",
        ..owner("Argo CD", Rewrites::Drift, &["argocd"])
    },
    Owner {
        to_pause: "flux suspend kustomization NAME, or flux suspend helmrelease NAME",
        ..owner(
            "Flux",
            Rewrites::Drift,
            &[
                "toolkit.fluxcd.io",
                "kustomize-controller",
                "helm-controller",
            ],
        )
    },
];

pub fn owners_of(object: &impl Object) -> Vec<&'static Owner> {
    let metadata = object.meta();
    let maps = metadata.labels.iter().chain(&metadata.annotations);
    let keys = maps.flat_map(|map| map.keys());
    let managers = metadata
        .managed_fields
        .iter()
        .flatten()
        .filter_map(|entry| entry.manager.as_ref());
    let claims = ["managed-by", "part-of", "name"]
        .map(|label| object.labels().get(&format!("app.kubernetes.io/{label}")));
    let evidence = keys.chain(managers).chain(claims.into_iter().flatten());
    let evidence: Vec<String> = evidence.map(|text| text.to_ascii_lowercase()).collect();
    let is_seen = |mark: &&str| evidence.iter().any(|found| found.contains(mark));
    OWNERS
        .iter()
        .filter(|owner| owner.marks.iter().any(is_seen))
        .collect()
}

/// The latest writer but us. Times are in seconds, so on a tie one that owns `field` is preferred.
/// An apply that only claims a field has no time, and is taken to be the latest.
pub fn last_writer<'a>(
    metadata: &'a ObjectMeta,
    field: &str,
) -> Option<(&'a str, &'a ManagedFieldsEntry)> {
    other_writers(metadata)
        .max_by_key(|(_, entry)| (entry.time.is_none(), &entry.time, owns(entry, field)))
}

pub fn owns(writer: &ManagedFieldsEntry, field: &str) -> bool {
    json!(writer.fields_v1)
        .to_string()
        .contains(&format!("\"f:{field}\""))
}
