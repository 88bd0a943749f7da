//! Who else writes an object, and what they would do to a change of ours.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta};
use serde_json::json;

use crate::cluster::{HasMetadata, other_writers};

/// How much of a webhook configuration a controller writes back when someone else changes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RewriteScope {
    /// Only `caBundle`. The apiserver would then call the proxy and no longer trust it.
    CaBundle,
    /// The whole configuration.
    Everything,
    /// Any drift from Git, in Services too, but only if it is set up to and not at once.
    Drift {
        /// The command that makes it stop.
        pause_command: &'static str,
    },
}

/// A well-known controller that keeps webhook configurations as it wants them.
#[derive(Debug)]
pub struct KnownController {
    pub name: &'static str,
    pub rewrites: RewriteScope,
    /// Parts of a field manager's name, or of a label or an annotation's key, that give it away.
    markers: &'static [&'static str],
}

/// The controllers that are recognised. cert-manager's injector is not one: whether it keeps an
/// appended CA depends on its version, so `attach` finds that out by watching.
const CONTROLLERS: [KnownController; 7] = [
    KnownController {
        name: "Kyverno",
        rewrites: RewriteScope::Everything,
        markers: &["kyverno"],
    },
    KnownController {
        name: "Gatekeeper",
        rewrites: RewriteScope::CaBundle,
        markers: &["gatekeeper"],
    },
    KnownController {
        name: "KEDA",
        rewrites: RewriteScope::CaBundle,
        markers: &["keda"],
    },
    KnownController {
        name: "istiod",
        rewrites: RewriteScope::CaBundle,
        markers: &["pilot-discovery", "istiod", "istio.io/rev"],
    },
    KnownController {
        name: "Knative",
        rewrites: RewriteScope::CaBundle,
        markers: &["knative"],
    },
    KnownController {
        name: "Argo CD",
        rewrites: RewriteScope::Drift {
            pause_command: "argocd app set APP --sync-policy none",
        },
        markers: &["argocd"],
    },
    KnownController {
        name: "Flux",
        rewrites: RewriteScope::Drift {
            pause_command: "flux suspend kustomization NAME, or flux suspend helmrelease NAME",
        },
        markers: &[
            "toolkit.fluxcd.io",
            "kustomize-controller",
            "helm-controller",
        ],
    },
];

/// The known controllers that this object's metadata shows to manage it.
pub fn owners_of(object: &impl HasMetadata) -> Vec<&'static KnownController> {
    let metadata = object.meta();
    let mut evidence: Vec<&String> = Vec::new();
    for map in metadata.labels.iter().chain(&metadata.annotations) {
        evidence.extend(map.keys());
    }
    for entry in metadata.managed_fields.iter().flatten() {
        evidence.extend(&entry.manager);
    }
    for label in ["managed-by", "part-of", "name"] {
        evidence.extend(object.labels().get(&format!("app.kubernetes.io/{label}")));
    }
    let evidence: Vec<String> = evidence
        .iter()
        .map(|text| text.to_ascii_lowercase())
        .collect();
    let is_seen = |marker: &&str| evidence.iter().any(|text| text.contains(marker));
    CONTROLLERS
        .iter()
        .filter(|controller| controller.markers.iter().any(is_seen))
        .collect()
}

/// The latest field manager other than us, with its entry. Times are in seconds, so on a tie one
/// that owns `field` is preferred. An apply that only claims a field has no time, and counts as
/// the latest.
pub fn last_writer<'a>(
    metadata: &'a ObjectMeta,
    field: &str,
) -> Option<(&'a str, &'a ManagedFieldsEntry)> {
    other_writers(metadata)
        .max_by_key(|(_, entry)| (entry.time.is_none(), &entry.time, owns(entry, field)))
}

/// Whether the latest writer of a configuration writes whole webhooks, and not only `caBundle`.
/// Every webhook has `sideEffects`, and no CA injector sets it.
pub fn last_writer_owns_whole_entry(metadata: &ObjectMeta) -> bool {
    last_writer(metadata, "caBundle").is_some_and(|(_, writer)| owns(writer, "sideEffects"))
}

/// Whether the writer owns a field of this name, at any depth.
fn owns(writer: &ManagedFieldsEntry, field: &str) -> bool {
    json!(writer.fields_v1)
        .to_string()
        .contains(&format!("\"f:{field}\""))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Service;
    use serde_json::Value;

    use super::*;
    use crate::cluster::MANAGER;
    use crate::util::json::typed;

    #[test]
    fn an_owner_is_known_by_a_key_a_field_manager_or_a_recommended_label() {
        let cases: [(Value, &[&str]); 6] = [
            (
                json!({"labels": {"gatekeeper.sh/system": "yes"}}),
                &["Gatekeeper"],
            ),
            (
                json!({"annotations": {"argocd.argoproj.io/tracking-id": "a"}}),
                &["Argo CD"],
            ),
            (
                json!({"labels": {"app.kubernetes.io/part-of": "KEDA-operator"}}),
                &["KEDA"],
            ),
            (
                json!({"managedFields": [{"manager": "helm-controller"}, {"manager": "kyverno"}]}),
                &["Kyverno", "Flux"],
            ),
            (
                json!({"name": "kyverno", "labels": {"team": "kyverno"}}),
                &[],
            ),
            (
                json!({"annotations": {"cert-manager.io/inject-ca-from": "a/b"}}),
                &[],
            ),
        ];
        for (metadata, expected) in cases {
            let object = Service {
                metadata: typed(&metadata),
                ..Service::default()
            };
            let names: Vec<_> = owners_of(&object).iter().map(|owner| owner.name).collect();
            assert_eq!(names, expected, "{metadata}");
        }
    }

    #[test]
    fn the_last_writer_is_never_us_and_on_a_tie_owns_the_field() {
        let write = |manager: &str, second: Option<u8>, field: &str| {
            let time = second.map(|second| format!("2026-01-01T00:00:{second:02}Z"));
            json!({"manager": manager, "time": time, "fieldsV1": {format!("f:{field}"): {}}})
        };
        let injector = write("injector", Some(5), "caBundle");
        for (other, expected, owns_entry) in [
            (write(MANAGER, Some(9), "sideEffects"), "injector", false),
            (write("helm", Some(5), "sideEffects"), "injector", false),
            (write("helm", Some(6), "sideEffects"), "helm", true),
            (write("helm", None, "sideEffects"), "helm", true),
        ] {
            let metadata = typed(&json!({"managedFields": [injector, other]}));
            assert_eq!(
                last_writer(&metadata, "caBundle").unwrap().0,
                expected,
                "{other}"
            );
            assert_eq!(
                last_writer_owns_whole_entry(&metadata),
                owns_entry,
                "{other}"
            );
        }
    }
}
