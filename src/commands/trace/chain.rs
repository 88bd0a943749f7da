//! Reading a cluster's webhooks and policies, in the order in which the apiserver consults them.

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::{ApiError, Cluster, ServedResource, kinds};
use crate::output::NotChecked;
use crate::session::undo_record::SessionKind;
use crate::util::json::Fields;
use crate::webhooks::{
    AddedEntry, COPY_LABEL, Registration, ResourcesAndNamespaces, WebhookConfiguration,
};

/// A cluster's admission webhooks and policies, in the apiserver's order.
#[derive(Default)]
pub struct AdmissionChain {
    /// The mutating webhooks, and then the validating ones.
    pub webhooks: Vec<Registration>,
    pub policies: Vec<BoundPolicy>,
    /// False if the mutating configurations could not be listed.
    pub has_all_mutating: bool,
    /// What could not be listed, or cannot be traced.
    pub unread: Vec<NotChecked>,
}

/// A ValidatingAdmissionPolicy with one of its bindings.
pub struct BoundPolicy {
    pub policy: Value,
    pub binding: Value,
    /// What the policy and the binding match, each in the form of a webhook.
    pub scopes: [Registration; 2],
}

impl BoundPolicy {
    /// `None` if what either of them matches cannot be read.
    pub fn new(policy: &Value, binding: &Value) -> Option<Self> {
        let scopes = [
            scope(policy, binding, policy.at("/spec/matchConstraints"))?,
            scope(policy, binding, binding.at("/spec/matchResources"))?,
        ];
        Some(Self {
            policy: policy.clone(),
            binding: binding.clone(),
            scopes,
        })
    }

    /// The policy's name.
    pub fn name(&self) -> &str {
        self.policy.name()
    }

    /// Whether the rules of both the policy and the binding cover a resource.
    pub fn covers(&self, resource: &ServedResource) -> bool {
        self.scopes.iter().all(|scope| scope.covers(resource))
    }
}

/// What a policy or a binding matches, as a webhook's registration, which we know how to match.
fn scope(policy: &Value, binding: &Value, matching: &Value) -> Option<Registration> {
    let any = json!([{
        "operations": ["*"],
        "apiGroups": ["*"],
        "apiVersions": ["*"],
        "resources": ["*"],
    }]);
    let mut entry = matching.as_object().cloned().unwrap_or_default();
    let rules = entry.get("resourceRules").cloned().unwrap_or(any);
    entry.insert("rules".into(), rules);
    entry.insert("name".into(), policy.name().into());
    entry.insert(
        "failurePolicy".into(),
        policy.at("/spec/failurePolicy").clone(),
    );
    let configuration = json!({"metadata": {"name": binding.name()}, "webhooks": [entry]});
    WebhookConfiguration::read(&kinds::VALIDATING.with_type_meta(configuration))?
        .webhooks
        .pop()
}

impl AdmissionChain {
    pub async fn read(cluster: &Cluster, catalog: &ResourcesAndNamespaces) -> Result<Self> {
        // The copies that `attach` and `bypass` make are called like any other webhook.
        let not_traces = format!("{COPY_LABEL}!={}", SessionKind::Trace);
        let list = async |kind| cluster.list_json(kind, "", &not_traces).await;
        let (mutating, validating, policies, bindings, has_mutating_policies) = tokio::join!(
            list(kinds::MUTATING),
            list(kinds::VALIDATING),
            list(kinds::POLICIES),
            list(kinds::POLICY_BINDINGS),
            has_any(cluster, catalog, "mutatingadmissionpolicybindings"),
        );
        let mut chain = Self {
            has_all_mutating: mutating.is_ok(),
            ..Self::default()
        };
        for (what, listed) in [
            ("mutating webhooks", mutating),
            ("validating webhooks", validating),
        ] {
            let objects = chain.or_unread(what, listed)?;
            let configurations = objects.iter().filter_map(WebhookConfiguration::read);
            chain
                .webhooks
                .extend(configurations.flat_map(|one| one.webhooks));
        }
        // A session's marker matches only that session's own dry runs.
        chain.webhooks.retain(|webhook| {
            AddedEntry::of(&webhook.name).is_none_or(|added| added.original.is_some())
        });
        if bindings
            .as_ref()
            .is_err_and(|error| error.code == Some(404))
            && has_any(cluster, catalog, "validatingadmissionpolicybindings").await
        {
            chain.unread.push(NotChecked::new(
                "each ValidatingAdmissionPolicy by itself",
                "that needs their v1, from Kubernetes 1.30",
            ));
        }
        let policies = chain.or_unread("admission policies", policies)?;
        let bindings = chain.or_unread("the bindings of admission policies", bindings)?;
        for policy in &policies {
            let is_bound = |binding: &&Value| binding.text("/spec/policyName") == policy.name();
            for binding in bindings.iter().filter(is_bound) {
                chain.policies.extend(BoundPolicy::new(policy, binding));
            }
        }
        if has_mutating_policies {
            chain.unread.push(NotChecked::new(
                "each MutatingAdmissionPolicy by itself",
                "their changes are part of the built-in step",
            ));
        }
        Ok(chain)
    }

    pub fn covers(&self, resource: &ServedResource) -> bool {
        self.webhooks.iter().any(|webhook| webhook.covers(resource))
            || self.policies.iter().any(|bound| bound.covers(resource))
    }

    /// The listed objects, sorted by name. A list that is forbidden is noted and counts as empty,
    /// and so does, without a note, one that this version does not serve.
    fn or_unread(
        &mut self,
        what: &str,
        listed: Result<Vec<Value>, ApiError>,
    ) -> Result<Vec<Value>> {
        match listed {
            Ok(mut objects) => {
                objects.sort_by(|a, b| a.name().cmp(b.name()));
                return Ok(objects);
            }
            Err(error) if error.is_inconclusive() => return Err(error.into()),
            Err(error) if error.code == Some(404) => {}
            Err(error) => self.unread.push(NotChecked::refused(what, error.message)),
        }
        Ok(Vec::new())
    }
}

/// Whether objects of this resource exist, in whichever version the cluster serves it.
async fn has_any(cluster: &Cluster, catalog: &ResourcesAndNamespaces, plural: &str) -> bool {
    let mut resources = catalog.resources();
    let Some(bindings) = resources.find(|resource| resource.plural == plural) else {
        return false;
    };
    let listed = cluster
        .read::<Value>(&format!("{}?limit=1", bindings.path("", "")))
        .await;
    listed.is_ok_and(|list| !list.list("/items").is_empty())
}
