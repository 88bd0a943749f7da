//! Reading what a trace needs, and deciding what it will create.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::baseline::BaselineDryRun;
use super::chain::AdmissionChain;
use super::error::StepsUnavailable;
use super::request::{TracedRequest, pods};
use super::temporary_webhooks::TemporaryWebhooks;
use crate::cluster::Cluster;
use crate::cluster::kinds::{MUTATING, POLICIES, POLICY_BINDINGS, VALIDATING};
use crate::cluster::permissions::{self, Permission};
use crate::explain::says_not_found;
use crate::manifests::workload_pod::is_workload;
use crate::output::NotChecked;
use crate::record::KubeVersion;
use crate::redact::names_credentials;
use crate::session::undo_record::new_session_id;
use crate::util::json::Fields;
use crate::webhooks::ResourcesAndNamespaces;
use crate::webhooks::dry_run::DryRun;

/// The first version in which a new `matchCondition` may use `format`.
const FORMAT_IN_CEL: KubeVersion = KubeVersion(1, 30);

/// What the user asked to trace.
pub enum TraceTarget {
    Manifests(Vec<Value>),
    /// A live workload, as kubectl names it: `deploy/web`.
    Workload {
        kind: String,
        name: String,
    },
}

/// The requests to trace, the chain that they meet, and what will be created to observe it.
pub struct TracePlan {
    pub(super) catalog: ResourcesAndNamespaces,
    pub(super) chain: AdmissionChain,
    pub(super) requests: Vec<TracedRequest>,
    /// A live workload, of which only the pod is traced.
    pub(super) workload: Option<Value>,
    /// The objects that hold credentials, in the files and in the cluster. Any other may repeat those.
    pub(super) credentials: Vec<Value>,
    /// What will be created, or why nothing will.
    pub(super) temporary: Result<TemporaryWebhooks, StepsUnavailable>,
    pub(super) not_checked: Vec<NotChecked>,
}

impl TracePlan {
    /// Makes the plan. It only reads. `namespace` is for objects that name none.
    pub async fn read(
        cluster: &Cluster,
        target: TraceTarget,
        namespace: Option<&str>,
    ) -> Result<Self> {
        let namespace = namespace.unwrap_or(cluster.default_namespace());
        let mut catalog = ResourcesAndNamespaces::read(cluster).await?;
        let chain = AdmissionChain::read(cluster, &catalog).await?;
        catalog
            .read_unserved_versions(cluster, &chain.webhooks)
            .await;
        let mut plan = Self {
            not_checked: chain.unread.clone(),
            catalog,
            chain,
            requests: Vec::new(),
            workload: None,
            credentials: Vec::new(),
            temporary: Err(StepsUnavailable::NothingMatches),
        };
        match target {
            TraceTarget::Manifests(objects) => {
                plan.add_manifests(cluster, objects, namespace).await?
            }
            TraceTarget::Workload { kind, name } => {
                plan.workload =
                    Some(live_workload(cluster, &plan.catalog, &kind, &name, namespace).await?);
            }
        }
        plan.plan_temporary_webhooks(cluster).await?;
        Ok(plan)
    }

    async fn add_manifests(
        &mut self,
        cluster: &Cluster,
        objects: Vec<Value>,
        namespace: &str,
    ) -> Result<()> {
        let mut left_out = Vec::new();
        for manifest in objects {
            let title = manifest.title();
            let holds_credentials = names_credentials(manifest.kind());
            if holds_credentials {
                self.credentials.push(manifest.clone());
            }
            match DryRun::resolve(&self.catalog, manifest, namespace) {
                Ok((resource, manifest)) => {
                    let dry_run = DryRun::apply(cluster, resource, manifest).await?;
                    if holds_credentials {
                        self.credentials.extend(dry_run.live.clone());
                    }
                    self.requests.push(TracedRequest::new(dry_run));
                }
                Err(reason) => left_out.push(NotChecked::new(title, reason)),
            }
        }
        if self.requests.is_empty()
            && let Some(first) = left_out.first()
        {
            bail!(
                "nothing can be traced: {}; check the file and the cluster",
                first.reason
            );
        }
        self.not_checked.extend(left_out);
        Ok(())
    }

    /// The new object in the same files for whose lack the apiserver refused the baseline.
    pub(super) fn missing_dependency(&self, baseline: &BaselineDryRun) -> Option<&TracedRequest> {
        let message = baseline.built_in_step()?.message?;
        self.requests.iter().find(|request| {
            let resource = request.resource();
            request.dry_run.live.is_none()
                && says_not_found(&message, &resource.kind, &resource.plural, request.name())
        })
    }

    fn objects(&self) -> impl Iterator<Item = &Value> {
        self.requests
            .iter()
            .map(TracedRequest::object)
            .chain(&self.workload)
    }

    /// Plans what will be created, as far as the user's permissions go.
    async fn plan_temporary_webhooks(&mut self, cluster: &Cluster) -> Result<()> {
        let mut temporary = self.wanted_webhooks();
        if temporary.resources.is_empty() {
            return Ok(());
        }
        let permissions_for = |kinds: [_; 2]| -> Vec<Permission> {
            let verbs = ["create", "get", "delete"];
            let on = |kind| verbs.map(|verb| Permission::new(verb, kind, "", ""));
            kinds.into_iter().flat_map(on).collect()
        };
        let mut for_webhooks = permissions_for([MUTATING, VALIDATING]);
        for_webhooks.push(Permission::new("patch", VALIDATING, "", ""));
        let mut for_policies = Vec::new();
        if !temporary.copied_policies(&self.chain).is_empty() {
            for_policies = permissions_for([POLICIES, POLICY_BINDINGS]);
        }
        let (for_webhooks, for_policies) = tokio::join!(
            permissions::missing(cluster, for_webhooks),
            permissions::missing(cluster, for_policies),
        );
        if !for_webhooks.denied.is_empty() {
            self.temporary = Err(StepsUnavailable::PermissionDenied(for_webhooks.denied));
            return Ok(());
        }
        temporary.has_cel_format = cluster.require_supported_version().await? >= FORMAT_IN_CEL;
        if !for_policies.denied.is_empty() {
            temporary.copies_policies = false;
            let reason = StepsUnavailable::PermissionDenied(for_policies.denied);
            self.not_checked
                .push(reason.note("each admission policy by itself"));
        }
        self.temporary = Ok(temporary);
        Ok(())
    }

    /// The temporary webhooks that these objects need, if the cluster allows everything.
    fn wanted_webhooks(&self) -> TemporaryWebhooks {
        let requests = self.requests.iter();
        let mut resources: Vec<_> = requests.map(|request| request.resource().clone()).collect();
        if self.objects().any(is_workload) {
            resources.push(pods());
        }
        resources.sort_by_key(|resource| (resource.api_version(), resource.plural.clone()));
        resources.dedup_by_key(|resource| (resource.api_version(), resource.plural.clone()));
        resources.retain(|resource| self.chain.covers(resource));
        let namespaces = self.objects().map(|object| match object.kind() {
            "Namespace" => object.name().to_owned(),
            _ => object.namespace().to_owned(),
        });
        TemporaryWebhooks {
            session: new_session_id(),
            resources,
            namespaces: namespaces.filter(|name| !name.is_empty()).collect(),
            is_labelled: true,
            copies_policies: true,
            has_cel_format: true,
        }
    }
}

/// Reads the workload that `KIND/NAME` names.
async fn live_workload(
    cluster: &Cluster,
    catalog: &ResourcesAndNamespaces,
    kind: &str,
    name: &str,
    namespace: &str,
) -> Result<Value> {
    let resource = catalog
        .resources()
        .find(|resource| resource.is_called(kind));
    let resource = resource.with_context(|| {
        format!("the cluster serves no {kind:?}; name a workload such as deployment/web, or give -f FILE")
    })?;
    let object: Value = cluster
        .read(&resource.path(namespace, name))
        .await
        .with_context(|| {
            format!("cannot read {kind}/{name} in the namespace {namespace}; check the name and -n")
        })?;
    if !is_workload(&object) {
        bail!(
            "{} has no pod template; trace the object itself with -f FILE",
            object.title()
        );
    }
    Ok(object)
}
