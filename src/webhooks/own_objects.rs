//! Building the webhook configurations and admission policies that we create ourselves.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Serialize;
use serde_json::{Value, json};

use super::Registration;
use crate::cluster::kinds::Kind;

/// The label on a configuration of ours that stands in for someone else's. Listings leave such a
/// configuration out, so that commands go by the original.
pub const COPY_LABEL: &str = "webhook-tap/copy";
/// The annotation without which AKS's admissions enforcer rewrites a configuration's selectors.
pub const AKS_ENFORCER_OFF: &str = "admissions.enforcer/disabled";

/// A builder of an admission object of ours: a webhook configuration, a policy or a binding.
pub struct OwnObject(Value);

impl OwnObject {
    pub fn new(kind: Kind, name: &str) -> Self {
        let metadata = json!({"name": name, "annotations": {AKS_ENFORCER_OFF: "true"}});
        Self(kind.with_type_meta(json!({"metadata": metadata})))
    }

    pub fn label(mut self, key: &str, value: impl Serialize) -> Self {
        self.0["metadata"]["labels"][key] = json!(value);
        self
    }

    pub fn annotation(mut self, key: &str, value: impl Serialize) -> Self {
        self.0["metadata"]["annotations"][key] = json!(value);
        self
    }

    /// Has the garbage collector delete the object with its owner.
    pub fn owned_by(mut self, owner_reference: Value) -> Self {
        self.0["metadata"]["ownerReferences"] = json!([owner_reference]);
        self
    }

    /// The entries of a webhook configuration.
    pub fn webhooks(mut self, entries: impl Serialize) -> Self {
        self.0["webhooks"] = json!(entries);
        self
    }

    /// The spec of a policy or a binding.
    pub fn spec(mut self, spec: Value) -> Self {
        self.0["spec"] = spec;
        self
    }

    pub fn build(self) -> Value {
        self.0
    }
}

/// A builder of one entry in a webhook configuration of ours.
///
/// Its `failurePolicy` is Fail, so that an error shows in the answer to our dry run. It must
/// therefore be narrowed to our own requests, by a selector or a match condition.
pub struct OwnWebhook(Value);

impl OwnWebhook {
    /// An entry that speaks v1, has no side effects, and matches nothing until it has rules.
    pub fn new(name: &str, client_config: impl Serialize) -> Self {
        Self(json!({
            "name": name,
            "clientConfig": client_config,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
        }))
    }

    /// An entry that calls the same server as `original`, in the same way.
    pub fn calling(name: &str, original: &Registration) -> Self {
        Self::new(name, &original.client_config)
            .field("admissionReviewVersions", &original.review_versions)
            .field("sideEffects", &original.side_effects)
            .field("timeoutSeconds", original.timeout_seconds)
    }

    /// Takes the `matchPolicy` and both selectors of `original`, but not its rules.
    pub fn selecting_like(self, original: &Registration) -> Self {
        let match_policy = if original.matches_exact_version {
            "Exact"
        } else {
            "Equivalent"
        };
        let namespaces = LabelSelector::from(original.namespace_selector.clone());
        let objects = LabelSelector::from(original.object_selector.clone());
        self.field("matchPolicy", match_policy)
            .field("namespaceSelector", namespaces)
            .field("objectSelector", objects)
    }

    /// Sets a field by its name in the API, such as `rules` or `matchConditions`.
    pub fn field(mut self, name: &str, value: impl Serialize) -> Self {
        self.0[name] = json!(value);
        self
    }

    pub fn build(self) -> Value {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{HasMetadata, kinds};
    use crate::record::FailurePolicy;
    use crate::webhooks::WebhookConfiguration;

    fn configuration_with(entry: Value) -> WebhookConfiguration {
        let object = OwnObject::new(kinds::MUTATING, "ours")
            .annotation("a", "b")
            .webhooks([entry]);
        WebhookConfiguration::read(&object.build()).unwrap()
    }

    #[test]
    fn our_configuration_keeps_the_aks_enforcer_off_beside_other_annotations() {
        let ours = configuration_with(json!({}));
        assert_eq!(ours.annotation(AKS_ENFORCER_OFF), Some("true"));
        assert_eq!(ours.annotation("a"), Some("b"));
    }

    #[test]
    fn a_copy_calls_and_selects_like_its_original_but_never_hides_a_failure() {
        let theirs = configuration_with(json!({
            "clientConfig": {"url": "https://a.example", "caBundle": "Cg=="},
            "admissionReviewVersions": ["v1beta1"],
            "sideEffects": "NoneOnDryRun",
            "timeoutSeconds": 3,
            "failurePolicy": "Ignore",
            "matchPolicy": "Exact",
            "objectSelector": {"matchLabels": {"app": "web"}},
        }));
        let original = &theirs.webhooks[0];
        let entry = OwnWebhook::calling("copy", original).selecting_like(original);
        let copy = &configuration_with(entry.build()).webhooks[0];
        assert_eq!(copy.client_config, original.client_config);
        assert_eq!(copy.object_selector, original.object_selector);
        assert_eq!(copy.review_version(), "v1beta1");
        assert_eq!(copy.side_effects, "NoneOnDryRun");
        assert_eq!(
            (copy.timeout_seconds, copy.matches_exact_version),
            (3, true)
        );
        assert_eq!(copy.policy, FailurePolicy::Fail);
    }
}
