//! Reading a cluster's webhooks and policies, in the order in which the apiserver consults them.

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::{ApiError, Cluster, ServedResource, kinds};
use crate::output::NotChecked;
use crate::record::KubeVersion;
use crate::session::undo_record::SessionKind;
use crate::util::json::Fields;
use crate::webhooks::{
    AddedEntry, COPY_LABEL, Registration, ResourcesAndNamespaces, WebhookConfiguration,
};

/// The first version that can load webhooks from disk.
const STATIC_WEBHOOKS: KubeVersion = KubeVersion(1, 36);

/// A cluster's admission webhooks and policies, in the apiserver's order.
#[derive(Default)]
pub struct AdmissionChain {
    /// The mutating webhooks, and then the validating ones.
    pub webhooks: Vec<Registration>,
    pub policies: Vec<BoundPolicy>,
    pub mutating_policies: Vec<BoundPolicy>,
    /// Whether the apiserver has mutating webhooks or policies from its disk, which no list shows.
    pub has_static_mutators: bool,
    /// False if the mutating configurations could not be listed.
    pub has_all_mutating: bool,
    /// What could not be listed, or cannot be traced.
    pub unread: Vec<NotChecked>,
}

/// An admission policy with one of its bindings.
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

    /// Each policy with each of its bindings.
    fn all(policies: &[Value], bindings: &[Value]) -> Vec<Self> {
        let mut all = Vec::new();
        for policy in policies {
            let is_bound = |binding: &&Value| binding.text("/spec/policyName") == policy.name();
            let bound = bindings.iter().filter(is_bound);
            all.extend(bound.filter_map(|binding| Self::new(policy, binding)));
        }
        all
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
        let (
            mutating,
            validating,
            policies,
            bindings,
            mutating_policies,
            mutating_bindings,
            metrics,
        ) = tokio::join!(
            list(kinds::MUTATING),
            list(kinds::VALIDATING),
            list(kinds::POLICIES),
            list(kinds::POLICY_BINDINGS),
            list_served(cluster, catalog, "mutatingadmissionpolicies"),
            list_served(cluster, catalog, "mutatingadmissionpolicybindings"),
            cluster.metrics_snapshot(),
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
            && list_served(cluster, catalog, "validatingadmissionpolicybindings")
                .await
                .is_ok_and(|all| !all.is_empty())
        {
            chain.unread.push(NotChecked::new(
                "each ValidatingAdmissionPolicy by itself",
                "that needs their v1, from Kubernetes 1.30",
            ));
        }
        let policies = chain.or_unread("admission policies", policies)?;
        let bindings = chain.or_unread("the bindings of admission policies", bindings)?;
        chain.policies = BoundPolicy::all(&policies, &bindings);
        chain.has_all_mutating &= mutating_policies.is_ok() && mutating_bindings.is_ok();
        let policies = chain.or_unread("mutating admission policies", mutating_policies)?;
        let bindings = chain.or_unread(
            "the bindings of mutating admission policies",
            mutating_bindings,
        )?;
        chain.mutating_policies = BoundPolicy::all(&policies, &bindings);
        match metrics {
            Ok(metrics) => {
                let mut plugins = metrics.plugins_from_disk.iter();
                chain.has_static_mutators = plugins.any(|plugin| plugin.starts_with("Mutating"));
                chain.unread.extend(metrics.note_on_disk_plugins());
            }
            Err(error)
                if cluster
                    .version()
                    .await
                    .is_ok_and(|version| version >= STATIC_WEBHOOKS) =>
            {
                let what = "whether the apiserver loads webhooks from its disk";
                chain.unread.push(NotChecked::refused(what, error.message));
            }
            Err(_) => {}
        }
        Ok(chain)
    }

    /// Whether something but the apiserver's own plugins may change such an object before the first
    /// of our temporary webhooks sees it.
    pub fn mutates_before_webhooks(&self, resource: &ServedResource) -> bool {
        let mut policies = self.mutating_policies.iter();
        self.has_static_mutators || policies.any(|bound| bound.covers(resource))
    }

    /// Whether a webhook or a validating policy has a rule for the resource.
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

/// The objects of an admission resource, in whichever version the cluster serves it.
async fn list_served(
    cluster: &Cluster,
    catalog: &ResourcesAndNamespaces,
    plural: &str,
) -> Result<Vec<Value>, ApiError> {
    let is_it = |resource: &&ServedResource| {
        resource.plural == plural && resource.group == kinds::POLICIES.group
    };
    let Some(resource) = catalog.resources().find(is_it) else {
        return Ok(Vec::new());
    };
    let listed: Value = cluster.read(&resource.path("", "")).await?;
    Ok(listed.list("/items").to_vec())
}
