//! Reading what a trace needs, and deciding what it will create.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::chain::Chain;
use super::result::NotChecked;
use super::temporary_webhooks::Rig;
use super::redaction::echoing_annotations;
use super::request::{Subject, pods};
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::permissions;
use crate::cluster::permissions::Need;
use crate::cluster::{Cluster, Version};
use crate::manifests::workload_pod::is_workload;
use crate::session::undo_record::new_session;
use crate::util::json::Fields;
use crate::util::text::counted;
use crate::webhooks::Catalog;

const OLDEST_WITH_STEPS: Version = Version(1, 29);
/// Before it, a new `matchCondition` may not use `format`.
const FORMAT_IN_CEL: Version = Version(1, 30);

pub enum Target {
    Manifests(Vec<Value>),
    /// As kubectl names it: `deploy/web`.
    Workload {
        kind: String,
        name: String,
    },
}

pub struct Plan {
    pub(super) catalog: Catalog,
    pub(super) chain: Chain,
    pub(super) subjects: Vec<Subject>,
    /// A live one, of which only the pod is traced.
    pub(super) workload: Option<Value>,
    /// Or why there can be none.
    pub(super) rig: Result<Rig, String>,
    pub(super) not_checked: Vec<NotChecked>,
}

impl Plan {
    pub async fn read(cluster: &Cluster, target: Target, namespace: Option<&str>) -> Result<Self> {
        let namespace = namespace.unwrap_or(cluster.client.default_namespace());
        let mut catalog = Catalog::read(cluster).await?;
        let chain = Chain::read(cluster, &catalog).await?;
        catalog
            .read_unserved_versions(cluster, &chain.webhooks)
            .await;
        let mut plan = Self {
            not_checked: chain.unread.clone(),
            catalog,
            chain,
            subjects: Vec::new(),
            workload: None,
            rig: Err(String::new()),
        };
        match target {
            Target::Manifests(objects) => plan.add_manifests(cluster, objects, namespace).await?,
            Target::Workload { kind, name } => {
                plan.workload =
                    Some(live_workload(cluster, &plan.catalog, &kind, &name, namespace).await?);
            }
        }
        plan.rig = plan.possible_rig(cluster).await?;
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
            match Subject::of_manifest(cluster, &self.catalog, manifest, namespace).await? {
                Ok(subject) => self.subjects.push(subject),
                Err(reason) => left_out.push(NotChecked::new(title, reason)),
            }
        }
        if let (Some(first), true) = (left_out.first(), self.subjects.is_empty()) {
            bail!(
                "nothing can be traced: {}; check the file and the cluster",
                first.reason
            );
        }
        self.not_checked.extend(left_out);
        Ok(())
    }

    /// The object of the same files for whose lack the apiserver gave this refusal.
    pub(super) fn missing_dependency(&self, refusal: &str) -> Option<&Subject> {
        let refusal = refusal.to_lowercase();
        let mut new = self
            .subjects
            .iter()
            .filter(|subject| subject.live.is_none());
        new.find(|subject| {
            let (kind, name) = (subject.resource.kind.to_lowercase(), subject.name());
            let plural = &subject.resource.plural;
            let lacks = [
                format!("{kind} \"{name}\" not found"),
                format!("{plural} \"{name}\" not found"),
                format!("no {kind} with name {name} "),
            ];
            lacks.iter().any(|words| refusal.contains(words))
        })
    }

    fn objects(&self) -> impl Iterator<Item = &Value> {
        self.subjects
            .iter()
            .map(|subject| &subject.object)
            .chain(&self.workload)
    }

    async fn possible_rig(&mut self, cluster: &Cluster) -> Result<Result<Rig, String>> {
        let mut resources: Vec<_> = self
            .subjects
            .iter()
            .map(|subject| subject.resource.clone())
            .collect();
        resources.extend(self.objects().any(is_workload).then(pods));
        resources.sort_by_key(|resource| (resource.api_version(), resource.plural.clone()));
        resources.dedup_by_key(|resource| (resource.api_version(), resource.plural.clone()));
        resources.retain(|resource| self.chain.covers(resource));
        let home = |object: &Value| match object.kind() {
            "Namespace" => object.name().to_owned(),
            _ => object.namespace().to_owned(),
        };
        let mut rig = Rig {
            session: new_session(),
            resources,
            namespaces: self
                .objects()
                .map(home)
                .filter(|name| !name.is_empty())
                .collect(),
            echoing_keys: self.objects().flat_map(echoing_annotations).collect(),
            is_labelled: true,
            has_policies: true,
            has_format: true,
        };
        if rig.resources.is_empty() {
            return Ok(Err("no webhook or policy is for these kinds".into()));
        }
        let needs = |kinds: &[Kind], verbs: &[&'static str]| -> Vec<Need> {
            let each = |kind: &Kind| {
                verbs
                    .iter()
                    .map(|verb| (*verb, *kind, String::new(), String::new()))
                    .collect::<Vec<_>>()
            };
            kinds.iter().flat_map(each).collect()
        };
        let verbs = ["create", "get", "delete"];
        let for_webhooks = [
            needs(&[kinds::MUTATING, kinds::VALIDATING], &verbs),
            needs(&[kinds::VALIDATING], &["patch"]),
        ];
        let for_policies = if rig.copied_policies(&self.chain).is_empty() {
            Vec::new()
        } else {
            needs(&[kinds::POLICIES, kinds::POLICY_BINDINGS], &verbs)
        };
        let (version, for_webhooks, for_policies) = tokio::join!(
            cluster.version(),
            permissions::missing(cluster, for_webhooks.concat()),
            permissions::missing(cluster, for_policies),
        );
        let grant = |missing: &[String]| format!("permission denied: grant {}", missing.join(", "));
        let version = version?;
        if version < OLDEST_WITH_STEPS {
            return Ok(Err(format!(
                "seeing each step needs Kubernetes {OLDEST_WITH_STEPS} or later"
            )));
        }
        rig.has_format = version >= FORMAT_IN_CEL;
        if !for_webhooks.denied.is_empty() {
            return Ok(Err(grant(&for_webhooks.denied)));
        }
        if !for_policies.denied.is_empty() {
            rig.has_policies = false;
            (self.not_checked).push(NotChecked::new(
                "each admission policy by itself",
                grant(&for_policies.denied),
            ));
        }
        Ok(Ok(rig))
    }

    /// What it will create, if anything, for the user to agree to.
    pub fn description(&self) -> Option<String> {
        let rig = self.rig.as_ref().ok()?;
        let copied = self
            .chain
            .webhooks
            .iter()
            .filter(|webhook| rig.concerns(webhook));
        let (name, copied) = (rig.name(), counted(copied.count(), "webhook"));
        let policies = match rig.copied_policies(&self.chain).len() {
            0 => String::new(),
            count => format!(
                "\n  {} ValidatingAdmissionPolicies {name}-*, with bindings that only warn",
                count + 1
            ),
        };
        Some(format!(
            "This creates, and removes when it ends:\n  \
             MutatingWebhookConfiguration {name}, with copies of {copied}\n  \
             ValidatingWebhookConfiguration {name}, and one that is the undo record{policies}\n\
             Only our own dry runs match them, by a random label. If that label changes what the webhooks do, \
             a second set goes by the dry runs' random field manager alone. Nothing else is edited or stored.\n\
             The objects appear in the apiserver's log, without a Secret's values or env values."
        ))
    }
}

async fn live_workload(
    cluster: &Cluster,
    catalog: &Catalog,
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
    let object: Value =
        (cluster.read(&resource.path(namespace, name)).await).with_context(|| {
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
