//! Reading what a trace needs, and deciding what it will create.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::baseline::BaselineDryRun;
use super::chain::AdmissionChain;
use super::error::StepsUnavailable;
use super::request::{TracedRequest, child_resource};
use super::result::WebhookSession;
use super::temporary_webhooks::TemporaryWebhooks;
use crate::cluster::kinds::{MUTATING, POLICIES, POLICY_BINDINGS, VALIDATING};
use crate::cluster::permissions::{self, Permission};
use crate::cluster::{Cluster, ServedResource, if_permitted};
use crate::explain::says_not_found;
use crate::manifests::workload_pod::{intermediate_of, makes_pods, pod_of};
use crate::output::NotChecked;
use crate::record::KubeVersion;
use crate::redact::names_credentials;
use crate::session::undo_record::{self, SessionKind, new_session_id};
use crate::util::json::Fields;
use crate::webhooks::ResourcesAndNamespaces;
use crate::webhooks::dry_run::DryRun;

/// The first version in which a new `matchCondition` may use `format`.
const FORMAT_IN_CEL: KubeVersion = KubeVersion(1, 30);

/// What the user asked to trace.
#[derive(Clone)]
pub struct TraceTarget {
    pub objects: TargetObjects,
    /// The files or the live object, as the user named them.
    pub source: String,
    /// The namespace of objects that name none, if it is not the context's.
    pub namespace: Option<String>,
}

/// Where the objects to trace come from.
#[derive(Clone)]
pub enum TargetObjects {
    Manifests(Vec<Value>),
    /// A live object, as kubectl names it: `deploy/web`.
    Live {
        kind: String,
        name: String,
    },
}

/// The requests to trace, the chain that they meet, and what will be created to observe it.
pub struct TracePlan {
    pub(super) target: TraceTarget,
    pub(super) sessions: Vec<WebhookSession>,
    pub(super) catalog: ResourcesAndNamespaces,
    pub(super) chain: AdmissionChain,
    pub(super) requests: Vec<TracedRequest>,
    /// A live workload, of which only the children are traced.
    pub(super) workload: Option<Value>,
    /// The objects that hold credentials, in the files and in the cluster. Any other may repeat those.
    pub(super) credentials: Vec<Value>,
    /// What will be created, or why nothing will.
    pub(super) temporary: Result<TemporaryWebhooks, StepsUnavailable>,
    pub(super) not_checked: Vec<NotChecked>,
}

impl TracePlan {
    /// Makes the plan. It only reads.
    pub async fn read(cluster: &Cluster, target: &TraceTarget) -> Result<Self> {
        let namespace = target
            .namespace
            .as_deref()
            .unwrap_or(cluster.default_namespace());
        let mut catalog = ResourcesAndNamespaces::read(cluster).await?;
        let chain = AdmissionChain::read(cluster, &catalog).await?;
        catalog
            .read_unserved_versions(cluster, &chain.webhooks)
            .await;
        let mut plan = Self {
            target: target.clone(),
            sessions: sessions(cluster).await?,
            not_checked: chain.unread.clone(),
            catalog,
            chain,
            requests: Vec::new(),
            workload: None,
            credentials: Vec::new(),
            temporary: Err(StepsUnavailable::NothingMatches),
        };
        match &target.objects {
            TargetObjects::Manifests(objects) => {
                plan.add_manifests(cluster, objects, namespace).await?
            }
            TargetObjects::Live { kind, name } => {
                let (resource, object) =
                    live_object(cluster, &plan.catalog, kind, name, namespace).await?;
                if makes_pods(&object) {
                    plan.workload = Some(object);
                } else {
                    plan.requests
                        .push(TracedRequest::new(DryRun::update(resource, object)));
                }
            }
        }
        plan.plan_temporary_webhooks(cluster).await?;
        Ok(plan)
    }

    async fn add_manifests(
        &mut self,
        cluster: &Cluster,
        objects: &[Value],
        namespace: &str,
    ) -> Result<()> {
        let mut left_out = Vec::new();
        for manifest in objects {
            let title = manifest.title();
            let holds_credentials = names_credentials(manifest.kind());
            if holds_credentials {
                self.credentials.push(manifest.clone());
            }
            match DryRun::resolve(&self.catalog, manifest.clone(), namespace) {
                Ok((resource, manifest)) => {
                    let creation = DryRun::creation(resource, manifest);
                    let dry_run = creation.as_applied(cluster).await?;
                    if holds_credentials {
                        self.credentials.extend(dry_run.live.clone());
                    }
                    self.requests.push(TracedRequest {
                        as_created: dry_run.live.is_some().then_some(creation),
                        ..TracedRequest::new(dry_run)
                    });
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

    /// Whether a webhook that was copied is no longer registered as it was.
    pub(super) async fn is_outdated(&self, cluster: &Cluster) -> Result<bool> {
        let Ok(temporary) = &self.temporary else {
            return Ok(false);
        };
        let now = AdmissionChain::read(cluster, &self.catalog).await?;
        let [before, now] = [&self.chain, &now].map(|chain| {
            chain
                .webhooks
                .iter()
                .filter(|webhook| temporary.concerns(webhook))
        });
        Ok(!before.eq(now))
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
        let children = self
            .objects()
            .flat_map(|object| [intermediate_of(object), pod_of(object)]);
        resources.extend(children.flatten().map(|child| child_resource(&child)));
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
            refused_policies: Default::default(),
            has_cel_format: true,
        }
    }
}

/// The attaches and bypasses that are in force.
async fn sessions(cluster: &Cluster) -> Result<Vec<WebhookSession>> {
    let mut sessions = Vec::new();
    for record in if_permitted(undo_record::list(cluster).await)?
        .into_iter()
        .flatten()
    {
        if record.undo.kind != SessionKind::Trace {
            sessions.extend(record.undo.webhooks.iter().map(|webhook| WebhookSession {
                webhook: webhook.name.clone(),
                kind: record.undo.kind,
                by: record.undo.by.clone(),
            }));
        }
    }
    Ok(sessions)
}

/// Reads the object that `KIND/NAME` names.
async fn live_object(
    cluster: &Cluster,
    catalog: &ResourcesAndNamespaces,
    kind: &str,
    name: &str,
    namespace: &str,
) -> Result<(ServedResource, Value)> {
    let resource = catalog
        .resources()
        .find(|resource| resource.is_called(kind));
    let resource = resource.with_context(|| {
        format!(
            "the cluster serves no {kind:?}; name an object such as deployment/web, or give -f FILE"
        )
    })?;
    let object: Value = cluster
        .read(&resource.path(namespace, name))
        .await
        .with_context(|| {
            format!("cannot read {kind}/{name} in the namespace {namespace}; check the name and -n")
        })?;
    Ok((resource.clone(), object))
}
