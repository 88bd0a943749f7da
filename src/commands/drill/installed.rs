//! What counts as installed: the cluster's objects, and on top of them those of the files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::Value;

use super::DrillOptions;
use crate::cluster::{ApiError, Cluster, HasMetadata, kinds};
use crate::output::NotChecked;
use crate::recovery::{BackendAddress, ClusterModel, read};
use crate::util::json::{Fields, typed};
use crate::util::text::some_of;
use crate::webhooks::{Registration, ResourcesAndNamespaces, WebhookConfiguration};

/// The objects that a drill is about.
#[derive(Default)]
pub struct Installed {
    pub configurations: Vec<WebhookConfiguration>,
    /// The titles of those that are from the files.
    pub from_files: BTreeSet<String>,
    /// Whether the files seem to install webhooks that register themselves, and so are not in them.
    pub has_unseen_webhooks: bool,
    pub catalog: ResourcesAndNamespaces,
    /// Services, workloads and pods.
    pub objects: Vec<Value>,
    pub not_checked: Vec<NotChecked>,
}

impl Installed {
    pub async fn read(cluster: Option<&Cluster>, options: &DrillOptions) -> Result<Self> {
        let mut installed = Self::default();
        installed.catalog.namespaces = Some(Vec::new());
        if let Some(cluster) = cluster {
            installed.read_configurations(cluster).await?;
        }
        installed.add_configurations(&options.objects);
        if let Some(cluster) = cluster {
            installed.read_workloads(cluster).await?;
        }
        let context = cluster.map_or("default", Cluster::default_namespace);
        let namespace = options
            .namespace
            .clone()
            .or(installed.release_namespace(&options.objects));
        installed.add_objects(&options.objects, namespace.as_deref().unwrap_or(context));
        if let Some(cluster) = cluster {
            installed.read_pods_without_workload(cluster).await?;
        }
        installed.note_absent_namespaces();
        installed.note_unseen_webhooks(&options.objects, cluster.is_some());
        Ok(installed)
    }

    /// What was read, or `None` and a note if the user may not read it.
    fn if_permitted<T>(&mut self, what: &str, read: Result<T, ApiError>) -> Result<Option<T>> {
        match read {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.is_inconclusive() => Err(error.into()),
            Err(error) => {
                self.not_checked
                    .push(NotChecked::refused(what, error.message));
                Ok(None)
            }
        }
    }

    async fn read_configurations(&mut self, cluster: &Cluster) -> Result<()> {
        let (mutating, validating, crds, namespaces, metrics) = tokio::join!(
            cluster.configurations_of(kinds::MUTATING),
            cluster.configurations_of(kinds::VALIDATING),
            cluster.configurations_of(kinds::CRDS),
            cluster.list("", ""),
            cluster.metrics_snapshot(),
        );
        let crds = self.if_permitted("conversion webhooks", crds)?;
        self.configurations = [mutating?, validating?, crds.unwrap_or_default()].concat();
        self.catalog.namespaces = self.if_permitted("the namespaces' labels", namespaces)?;
        self.not_checked.extend(
            metrics
                .ok()
                .and_then(|metrics| metrics.note_on_disk_plugins()),
        );
        Ok(())
    }

    fn add_configurations(&mut self, objects: &[Value]) {
        let given = objects.iter().filter_map(WebhookConfiguration::read);
        let given: BTreeMap<_, _> = given
            .map(|configuration| (configuration.title(), configuration))
            .collect();
        self.configurations
            .retain(|live| !given.contains_key(&live.title()));
        self.from_files = given.keys().cloned().collect();
        self.configurations.extend(given.into_values());
    }

    fn services(&self) -> impl Iterator<Item = crate::cluster::ObjectName> {
        let webhooks = self
            .configurations
            .iter()
            .flat_map(|configuration| &configuration.webhooks);
        webhooks
            .filter_map(Registration::service)
            .map(|reference| reference.service)
    }

    async fn read_workloads(&mut self, cluster: &Cluster) -> Result<()> {
        let namespaces: BTreeSet<_> = self.services().map(|service| service.namespace).collect();
        let keep = |service: Value| {
            namespaces
                .contains(service.namespace())
                .then(|| kinds::SERVICES.with_type_meta(service))
        };
        let (services, workloads) = tokio::join!(
            cluster.list_keeping(kinds::SERVICES, "", "", keep),
            read::workloads(cluster, &namespaces),
        );
        let services = self.if_permitted("the webhooks' Services", services)?;
        let workloads = self.if_permitted(
            "the workloads of the webhooks and of the network plugin",
            workloads,
        )?;
        self.objects = [services.unwrap_or_default(), workloads.unwrap_or_default()].concat();
        Ok(())
    }

    /// The namespace that a chart's output is meant for. Many charts name it only in the webhook's
    /// reference to its Service.
    fn release_namespace(&self, objects: &[Value]) -> Option<String> {
        let without_namespace = objects
            .iter()
            .filter(|object| object.kind() == "Service" && object.namespace().is_empty());
        let names: BTreeSet<_> = without_namespace.map(Fields::name).collect();
        let mut services = self.services();
        services
            .find(|service| names.contains(&*service.name))
            .map(|service| service.namespace)
    }

    fn add_objects(&mut self, objects: &[Value], namespace: &str) {
        let mut given = BTreeMap::new();
        for object in objects
            .iter()
            .filter(|object| object["metadata"].is_object())
        {
            let mut object = object.clone();
            if let ("Namespace", Some(namespaces)) = (object.kind(), &mut self.catalog.namespaces) {
                // A later one of the same name stands for it.
                namespaces.push(typed(&object));
            } else if object.namespace().is_empty() {
                object["metadata"]["namespace"] = namespace.into();
            }
            given.insert(object.title(), object);
        }
        self.objects
            .retain(|live| !given.contains_key(&live.title()));
        self.objects.extend(given.into_values());
    }

    /// An operator or another kind of controller may run a webhook's pods.
    async fn read_pods_without_workload(&mut self, cluster: &Cluster) -> Result<()> {
        let model = ClusterModel::new(
            &Registration::all_in(&self.configurations),
            &self.catalog,
            &self.objects,
        );
        let namespace_of = |address: &BackendAddress| match address {
            BackendAddress::Service(name) => Some(name.namespace.clone()),
            BackendAddress::Url(_) => None,
        };
        let in_doubt = model
            .backends
            .iter()
            .filter(|backend| backend.doubt.is_some());
        let namespaces: BTreeSet<_> = in_doubt
            .filter_map(|backend| namespace_of(&backend.address))
            .collect();
        for namespace in namespaces {
            let pods = cluster.list_json(kinds::PODS, &namespace, "").await;
            let pods = self.if_permitted(&format!("the pods in {namespace}"), pods)?;
            self.objects.extend(pods.unwrap_or_default());
        }
        Ok(())
    }

    fn note_absent_namespaces(&mut self) {
        let Some(known) = &self.catalog.namespaces else {
            return;
        };
        let known: BTreeSet<_> = known.iter().map(HasMetadata::name).collect();
        let mut absent: BTreeSet<_> = self.services().map(|service| service.namespace).collect();
        absent.retain(|name| !known.contains(&**name));
        if !absent.is_empty() {
            let what = format!(
                "the labels of the namespace {}",
                some_of(&absent.iter().collect::<Vec<_>>(), 4)
            );
            let reason = "it was not found, so it is taken to have only the label with its name";
            self.not_checked.push(NotChecked::new(what, reason));
        }
    }

    /// Kyverno's chart, for one, holds no webhook configuration, only the right to create them.
    /// Without a cluster, files that hold no webhook at all leave nothing to drill.
    fn note_unseen_webhooks(&mut self, objects: &[Value], has_cluster: bool) {
        let is_configuration = |object: &Value| {
            [kinds::MUTATING.kind, kinds::VALIDATING.kind].contains(&object.kind())
        };
        let registers_itself =
            !objects.iter().any(is_configuration) && objects.iter().any(may_create_configurations);
        let is_empty = !has_cluster && Registration::all_in(&self.configurations).is_empty();
        self.has_unseen_webhooks = registers_itself || is_empty;
        if self.has_unseen_webhooks {
            self.not_checked.push(NotChecked::new(
                "the webhooks that these files install",
                "they hold no webhook configuration. A webhook that registers itself shows only \
                 once it runs, so drill the cluster then",
            ));
        }
    }
}

/// Whether this is a ClusterRole that names the right to create webhook configurations.
fn may_create_configurations(object: &Value) -> bool {
    let allows = |rule: &Value| {
        let names = |field, wanted: &[&str]| {
            let mut listed = rule.list(field).iter().filter_map(Value::as_str);
            listed.any(|name| wanted.contains(&name))
        };
        let resources = [kinds::MUTATING.plural, kinds::VALIDATING.plural, "*"];
        names("/apiGroups", &["admissionregistration.k8s.io"])
            && names("/resources", &resources)
            && names("/verbs", &["create", "*"])
    };
    object.kind() == "ClusterRole" && object.list("/rules").iter().any(allows)
}
