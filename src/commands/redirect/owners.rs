//! Who else writes an object, and what they would do to a change of ours.

use serde_json::Value;

use crate::k8s::MANAGER;
use crate::util::json::Fields;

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

pub fn owners_of(object: &Value) -> impl Iterator<Item = &'static Owner> {
    let keys = ["/metadata/labels", "/metadata/annotations"]
        .into_iter()
        .filter_map(|map| object.at(map).as_object())
        .flat_map(|map| map.keys());
    let managers = object
        .list("/metadata/managedFields")
        .iter()
        .map(|entry| entry.text("/manager"));
    let claimed = ["managed-by", "part-of", "name"]
        .map(|label| object.at("/metadata/labels")[format!("app.kubernetes.io/{label}")].text(""));
    let evidence: Vec<String> = keys
        .map(String::as_str)
        .chain(managers)
        .chain(claimed)
        .map(str::to_ascii_lowercase)
        .collect();
    OWNERS.iter().filter(move |owner| {
        owner
            .marks
            .iter()
            .any(|mark| evidence.iter().any(|found| found.contains(mark)))
    })
}

/// The latest writer but us. Times are in seconds, so on a tie one that owns `field` is preferred.
/// An apply that only claims a field has no time, and is taken to be the latest.
pub fn last_writer(object: &Value, field: &str) -> String {
    let others = object
        .list("/metadata/managedFields")
        .iter()
        .filter(|entry| entry["manager"] != MANAGER && entry["subresource"].is_null());
    let owns = |entry: &Value| {
        entry["fieldsV1"]
            .to_string()
            .contains(&format!("\"f:{field}\""))
    };
    match others.max_by_key(|entry| (entry["time"].is_null(), entry.text("/time"), owns(entry))) {
        Some(entry) => format!("the writer {:?}", entry.text("/manager")),
        None => "another writer".into(),
    }
}
