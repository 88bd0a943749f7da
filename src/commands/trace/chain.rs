//! The webhooks and policies of a cluster, in the apiserver's order, and which of them can concern a request.

use anyhow::Result;
use serde_json::{Value, json};

use super::result::{NotChecked, Step};
use super::request::Subject;
use crate::cluster::{ApiError, Cluster, Resource, kinds};
use crate::session::undo_record::Kind as UndoKind;
use crate::util::json::Fields;
use crate::webhooks::{COPY_LABEL, Catalog, Configuration, Registration};

#[derive(Default)]
pub struct Chain {
    /// Mutating ones first.
    pub webhooks: Vec<Registration>,
    pub policies: Vec<BoundPolicy>,
    pub has_all_mutating: bool,
    pub unread: Vec<NotChecked>,
}

/// A ValidatingAdmissionPolicy with one of its bindings.
pub struct BoundPolicy {
    pub policy: Value,
    pub binding: Value,
    /// What the policy and the binding match, each in the form of a webhook.
    pub scopes: [Registration; 2],
}

fn scope(policy: &Value, binding: &Value, matching: &Value) -> Option<Registration> {
    let any = json!([{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*"]}]);
    let mut entry = matching.as_object().cloned().unwrap_or_default();
    let rules = entry.get("resourceRules").cloned().unwrap_or(any);
    entry.insert("rules".into(), rules);
    entry.insert("name".into(), policy.name().into());
    entry.insert(
        "failurePolicy".into(),
        policy.at("/spec/failurePolicy").clone(),
    );
    let configuration = json!({"metadata": {"name": binding.name()}, "webhooks": [entry]});
    Configuration::read(&kinds::VALIDATING.labelled(configuration))?
        .webhooks
        .pop()
}

impl Chain {
    pub async fn read(cluster: &Cluster, catalog: &Catalog) -> Result<Self> {
        // The copies that `attach` and `bypass` make are called like any other webhook.
        let not_traces = format!("{COPY_LABEL}!={}", UndoKind::Trace);
        let list = async |kind| cluster.list_json(kind, "", &not_traces).await;
        let (mutating, validating, policies, bindings, mutates) = tokio::join!(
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
            let configurations = objects.iter().filter_map(Configuration::read);
            (chain.webhooks)
                .extend(configurations.flat_map(|configuration| configuration.webhooks));
        }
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
                let own = scope(policy, binding, policy.at("/spec/matchConstraints"));
                let bound = scope(policy, binding, binding.at("/spec/matchResources"));
                chain
                    .policies
                    .extend(own.zip(bound).map(|scopes| BoundPolicy {
                        policy: policy.clone(),
                        binding: binding.clone(),
                        scopes: scopes.into(),
                    }));
            }
        }
        if mutates {
            chain.unread.push(NotChecked::new(
                "each MutatingAdmissionPolicy by itself",
                "their changes are part of the built-in step",
            ));
        }
        Ok(chain)
    }

    pub fn covers(&self, resource: &Resource) -> bool {
        self.webhooks.iter().any(|webhook| webhook.covers(resource))
            || self.policies.iter().any(|bound| bound.covers(resource))
    }

    /// Sorted by name. A kind that this version does not serve has none.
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
            Err(error) => self.unread.push(NotChecked::new(what, error.message)),
        }
        Ok(Vec::new())
    }
}

/// In whichever version the cluster serves them.
async fn has_any(cluster: &Cluster, catalog: &Catalog, plural: &str) -> bool {
    let mut resources = catalog.resources();
    let Some(bindings) = resources.find(|resource| resource.plural == plural) else {
        return false;
    };
    let listed = cluster
        .read::<Value>(&format!("{}?limit=1", bindings.path("", "")))
        .await;
    listed.is_ok_and(|list| !list.list("/items").is_empty())
}

pub fn for_other_kinds(step: Step, subject: &Subject) -> Step {
    Step {
        for_other_kinds: true,
        ..step.skipped(format!("no rule covers {}", subject.resource.plural))
    }
}
