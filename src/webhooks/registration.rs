//! Webhooks as their configurations register them, and listing those.

use std::fmt;

use anyhow::Result;

use k8s_openapi::api::admissionregistration::v1::{MatchCondition, RuleWithOperations};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use serde_json::Value;

use super::{AddedEntry, COPY_LABEL, ClientConfig, WebhookId, WebhookSelector};
use crate::cluster::kinds;
use crate::cluster::kinds::Kind;
use crate::cluster::{ApiError, Cluster, HasMetadata, ObjectName, if_permitted, labels};
use crate::net::Origin;
use crate::record::{FailurePolicy, WebhookType};
use crate::tls::{InvalidCaBundle, TrustRoots};
use crate::util::json::{Fields, typed};

/// The ending of the name of each webhook that `trace` creates. They stay in the apiserver's
/// metrics after they are deleted.
pub const TRACE_DOMAIN: &str = ".trace.webhook-tap.invalid";

/// A webhook configuration, or a CRD with a conversion webhook.
#[derive(Clone, Debug)]
pub struct WebhookConfiguration {
    pub kind: Kind,
    pub metadata: ObjectMeta,
    pub webhooks: Vec<Registration>,
}

/// One entry of a webhook configuration, or a CRD's conversion webhook, with the apiserver's
/// defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Registration {
    pub webhook_type: WebhookType,
    /// The configuration's name. For a conversion webhook this and `name` are the CRD's name.
    pub configuration: String,
    pub name: String,
    pub client_config: ClientConfig,
    pub policy: FailurePolicy,
    pub timeout_seconds: u64,
    pub side_effects: String,
    pub review_versions: Vec<String>,
    pub rules: Vec<RuleWithOperations>,
    /// Whether `matchPolicy` is Exact.
    pub matches_exact_version: bool,
    pub namespace_selector: kube::core::Selector,
    pub object_selector: kube::core::Selector,
    pub match_conditions: Vec<MatchCondition>,
    /// Whether `reinvocationPolicy` is IfNeeded.
    pub is_reinvoked: bool,
}

/// The Service and port at which a webhook is called.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceReference {
    pub service: ObjectName,
    pub port: u16,
}

impl WebhookConfiguration {
    /// Reads a configuration or a CRD. It is `None` for an object that cannot register a webhook.
    pub fn read(object: &Value) -> Option<Self> {
        let entries = |webhook_type| {
            let entries = object.list("/webhooks").iter();
            entries.map(move |entry| {
                Registration::read(webhook_type, object.name(), entry.text("/name"), entry)
            })
        };
        let (kind, webhooks) = match object.kind() {
            "MutatingWebhookConfiguration" => {
                (kinds::MUTATING, entries(WebhookType::Mutating).collect())
            }
            "ValidatingWebhookConfiguration" => (
                kinds::VALIDATING,
                entries(WebhookType::Validating).collect(),
            ),
            "CustomResourceDefinition" if object.text("/spec/conversion/strategy") == "Webhook" => {
                let (name, entry) = (object.name(), object.at("/spec/conversion/webhook"));
                (
                    kinds::CRDS,
                    vec![Registration::read(
                        WebhookType::Conversion,
                        name,
                        name,
                        entry,
                    )],
                )
            }
            _ => return None,
        };
        Some(Self {
            kind,
            metadata: typed(&object["metadata"]),
            webhooks,
        })
    }
}

impl HasMetadata for WebhookConfiguration {
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn kind_name(&self) -> &str {
        self.kind.kind
    }
}

impl Registration {
    fn read(webhook_type: WebhookType, configuration: &str, name: &str, entry: &Value) -> Self {
        let default_timeout = if webhook_type == WebhookType::Conversion {
            30
        } else {
            10
        };
        Self {
            webhook_type,
            configuration: configuration.into(),
            name: name.into(),
            client_config: typed(&entry["clientConfig"]),
            policy: entry
                .text("/failurePolicy")
                .parse()
                .unwrap_or(FailurePolicy::Fail),
            timeout_seconds: entry["timeoutSeconds"].as_u64().unwrap_or(default_timeout),
            side_effects: entry["sideEffects"].as_str().unwrap_or("None").into(),
            review_versions: typed(&entry["admissionReviewVersions"]),
            rules: typed(&entry["rules"]),
            matches_exact_version: entry["matchPolicy"] == "Exact",
            namespace_selector: labels::parse(typed(&entry["namespaceSelector"])),
            object_selector: labels::parse(typed(&entry["objectSelector"])),
            match_conditions: typed(&entry["matchConditions"]),
            is_reinvoked: entry["reinvocationPolicy"] == "IfNeeded",
        }
    }

    /// The webhooks of all these configurations.
    pub fn all_in(configurations: &[WebhookConfiguration]) -> Vec<Self> {
        let webhooks = configurations
            .iter()
            .flat_map(|configuration| &configuration.webhooks);
        webhooks.cloned().collect()
    }

    /// The webhooks that any of these objects register.
    pub fn in_manifests(objects: &[Value]) -> Vec<Self> {
        let configurations = objects.iter().filter_map(WebhookConfiguration::read);
        configurations
            .flat_map(|configuration| configuration.webhooks)
            .collect()
    }

    pub fn service(&self) -> Option<ServiceReference> {
        let service = self.client_config.service.as_ref()?;
        Some(ServiceReference {
            service: ObjectName {
                namespace: service.namespace.clone(),
                name: service.name.clone(),
            },
            port: service
                .port
                .and_then(|port| port.try_into().ok())
                .unwrap_or(443),
        })
    }

    pub fn url(&self) -> Option<&str> {
        self.client_config.url.as_deref()
    }

    /// The name that the apiserver verifies, and the port that it calls.
    pub fn destination(&self) -> Result<Origin> {
        match self.service() {
            Some(ServiceReference { service, port }) => Ok(Origin {
                tls: true,
                host: format!("{}.{}.svc", service.name, service.namespace),
                port,
            }),
            None => Origin::parse_url(self.url().unwrap_or_default())
                .map(|(target, _)| target)
                .map_err(|why| anyhow::anyhow!("the URL of {self}: {why}")),
        }
    }

    pub fn path(&self) -> String {
        self.client_config.path()
    }

    /// The roots against which the apiserver verifies it. See [`ClientConfig::trust_roots`].
    pub fn trust_roots(&self) -> Result<TrustRoots, InvalidCaBundle> {
        self.client_config.trust_roots()
    }

    /// The version of AdmissionReview that the apiserver sends it.
    pub fn review_version(&self) -> &str {
        let mut listed = self.review_versions.iter().map(String::as_str);
        listed
            .find(|version| matches!(*version, "v1" | "v1beta1"))
            .unwrap_or("v1")
    }

    /// Whether its `sideEffects` lets the apiserver call it for a dry run.
    pub fn takes_dry_runs(&self) -> bool {
        self.side_effects.starts_with("None")
    }

    pub fn kind(&self) -> Kind {
        WebhookId::from(self).kind()
    }
}

impl From<&Registration> for crate::record::WebhookFlag {
    fn from(webhook: &Registration) -> Self {
        Self {
            name: Some(webhook.name.clone()),
            configuration: Some(webhook.configuration.clone()),
            path: Some(webhook.path()),
            webhook_type: Some(webhook.webhook_type),
            policy: Some(webhook.policy),
        }
    }
}

/// The name that picks this webhook and no other.
impl fmt::Display for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.webhook_type {
            WebhookType::Conversion => write!(f, "conversion/{}", self.name),
            other => write!(f, "{other}/{}/{}", self.configuration, self.name),
        }
    }
}

/// The configuration without the copies and markers that a session has added to it.
fn without_added_entries(mut configuration: Value) -> Value {
    if let Some(Value::Array(entries)) = configuration.get_mut("webhooks") {
        entries.retain(|entry| AddedEntry::of(entry.text("/name")).is_none());
    }
    configuration
}

impl Cluster {
    /// The configurations of one kind, without our copies. Of CRDs, only those with a conversion
    /// webhook are kept.
    pub async fn configurations_of(
        &self,
        kind: Kind,
    ) -> Result<Vec<WebhookConfiguration>, ApiError> {
        self.list_keeping(kind, "", &format!("!{COPY_LABEL}"), |item| {
            WebhookConfiguration::read(&kind.with_type_meta(without_added_entries(item)))
        })
        .await
    }

    /// Every webhook configuration, and the CRD that the selector names, if it names one.
    pub async fn configurations_json(
        &self,
        selector: Option<&WebhookSelector>,
    ) -> Result<Vec<Value>> {
        let not_copies = format!("!{COPY_LABEL}");
        let list = |kind| self.list_json(kind, "", &not_copies);
        let (mut objects, validating) =
            tokio::try_join!(list(kinds::MUTATING), list(kinds::VALIDATING))?;
        objects.extend(validating);
        let mut objects: Vec<_> = objects.into_iter().map(without_added_entries).collect();
        if let Some(name) = selector.and_then(WebhookSelector::crd) {
            match self.get_as(kinds::CRDS, "", name).await? {
                Some(crd) => objects.push(crd),
                // It may be a Service's name, or a part of a CRD's.
                None => {
                    let if_converted = |item| {
                        let crd = kinds::CRDS.with_type_meta(item);
                        WebhookConfiguration::read(&crd).and(Some(crd))
                    };
                    let crds = self.list_keeping(kinds::CRDS, "", "", if_converted).await;
                    objects.extend(if_permitted(crds)?);
                }
            }
        }
        Ok(objects)
    }

    /// As `configurations_json`, parsed.
    pub async fn configurations(
        &self,
        selector: Option<&WebhookSelector>,
    ) -> Result<Vec<WebhookConfiguration>> {
        let objects = self.configurations_json(selector).await?;
        Ok(objects
            .iter()
            .filter_map(WebhookConfiguration::read)
            .collect())
    }

    /// The webhooks of `configurations`. The selector only adds a CRD's, and does not filter.
    pub async fn webhooks(&self, selector: Option<&WebhookSelector>) -> Result<Vec<Registration>> {
        Ok(Registration::all_in(&self.configurations(selector).await?))
    }
}
