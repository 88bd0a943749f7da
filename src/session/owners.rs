//! Who else writes an object, and what they would do to a change of ours.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta};
use serde_json::json;

use crate::cluster::{HasMetadata, other_writers};

/// How much of a webhook configuration a controller writes back when someone else changes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RewriteScope {
    /// Only `caBundle`. The apiserver would then call the proxy and no longer trust it.
    CaBundle,
    /// Only `caBundle`, and only in older versions. Newer ones keep a CA that was appended.
    CaBundleIfOld,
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
    /// The keys of its labels and annotations. One without a slash is a domain, and stands for
    /// every key in it or below it.
    keys: &'static [&'static str],
    /// The names of its field managers and components. Each also stands for itself followed by a
    /// dash and more.
    programs: &'static [&'static str],
}

/// The controllers that are recognised.
const CONTROLLERS: [KnownController; 8] = [
    KnownController {
        name: "Kyverno",
        rewrites: RewriteScope::Everything,
        keys: &["webhook.kyverno.io"],
        programs: &["kyverno"],
    },
    KnownController {
        name: "Gatekeeper",
        rewrites: RewriteScope::CaBundle,
        keys: &["gatekeeper.sh/system"],
        programs: &["gatekeeper"],
    },
    KnownController {
        name: "KEDA",
        rewrites: RewriteScope::CaBundle,
        keys: &["keda.sh"],
        programs: &["keda"],
    },
    KnownController {
        name: "istiod",
        rewrites: RewriteScope::CaBundle,
        keys: &["istio.io/rev"],
        programs: &["pilot-discovery", "istiod"],
    },
    KnownController {
        name: "Knative",
        rewrites: RewriteScope::CaBundle,
        keys: &["knative.dev"],
        programs: &["knative"],
    },
    KnownController {
        name: "cert-manager's injector",
        rewrites: RewriteScope::CaBundleIfOld,
        keys: &[
            "cert-manager.io/inject-ca-from",
            "cert-manager.io/inject-ca-from-secret",
            "cert-manager.io/inject-apiserver-ca",
        ],
        programs: &[],
    },
    KnownController {
        name: "Argo CD",
        rewrites: RewriteScope::Drift {
            pause_command: "argocd app set APP --sync-policy none",
        },
        keys: &["argocd.argoproj.io"],
        programs: &["argocd"],
    },
    KnownController {
        name: "Flux",
        rewrites: RewriteScope::Drift {
            pause_command: "flux suspend kustomization NAME, or flux suspend helmrelease NAME",
        },
        keys: &["toolkit.fluxcd.io"],
        programs: &["kustomize-controller", "helm-controller"],
    },
];

impl KnownController {
    fn has_key(&self, key: &str) -> bool {
        let domain = key.split_once('/').map_or("", |(domain, _)| domain);
        self.keys.iter().any(|known| {
            key == *known || domain == *known || domain.ends_with(&format!(".{known}"))
        })
    }

    fn has_program(&self, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        let mut known = self.programs.iter();
        known.any(|known| name == *known || name.starts_with(&format!("{known}-")))
    }
}

/// The known controllers that this object's metadata shows to manage it.
pub fn owners_of(object: &impl HasMetadata) -> Vec<&'static KnownController> {
    let metadata = object.meta();
    let maps = metadata.labels.iter().chain(&metadata.annotations);
    let keys: Vec<&String> = maps.flat_map(|map| map.keys()).collect();
    let mut programs: Vec<&String> = Vec::new();
    for entry in metadata.managed_fields.iter().flatten() {
        programs.extend(&entry.manager);
    }
    for label in ["managed-by", "part-of", "name"] {
        programs.extend(object.labels().get(&format!("app.kubernetes.io/{label}")));
    }
    let is_seen = |controller: &&KnownController| {
        keys.iter().any(|key| controller.has_key(key))
            || programs.iter().any(|name| controller.has_program(name))
    };
    CONTROLLERS.iter().filter(is_seen).collect()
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
        let cases: [(Value, &[&str]); 7] = [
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
                &["cert-manager's injector"],
            ),
            (
                json!({
                    "labels": {"takeda.com/team": "a", "takeda.sh/a": "b", "app.kubernetes.io/name": "takeda"},
                    "annotations": {"policies.kyverno.io/last-applied-patches": "a"},
                    "managedFields": [{"manager": "kedacore"}],
                }),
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
