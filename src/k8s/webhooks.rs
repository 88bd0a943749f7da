//! Registered webhooks, and the names by which users pick them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Cluster, ObjectName, WebhookId, kinds};
use crate::net::target::Target;
use crate::record::{FailurePolicy, WebhookType};
use crate::util::json::Fields;
use crate::util::text::some_of;

/// One entry of a webhook configuration, or a CRD's conversion webhook.
#[derive(Clone, Debug)]
pub struct Registration {
    pub webhook_type: WebhookType,
    /// For a conversion webhook, both are the CRD's name.
    pub configuration: String,
    pub name: String,
    /// The entry itself, which holds `clientConfig`.
    pub spec: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceReference {
    pub service: ObjectName,
    pub port: u16,
}

impl Registration {
    pub fn all_in(object: &Value) -> Vec<Self> {
        let of = |webhook_type, name: &str, spec: &Value| Self {
            webhook_type,
            configuration: object.name().into(),
            name: name.into(),
            spec: spec.clone(),
        };
        let entries = |webhook_type| {
            object
                .list("/webhooks")
                .iter()
                .map(|entry| of(webhook_type, entry.text("/name"), entry))
                .collect()
        };
        match object.kind() {
            "MutatingWebhookConfiguration" => entries(WebhookType::Mutating),
            "ValidatingWebhookConfiguration" => entries(WebhookType::Validating),
            "CustomResourceDefinition" if object.text("/spec/conversion/strategy") == "Webhook" => {
                vec![of(
                    WebhookType::Conversion,
                    object.name(),
                    object.at("/spec/conversion/webhook"),
                )]
            }
            _ => Vec::new(),
        }
    }

    pub fn service(&self) -> Option<ServiceReference> {
        let service = self
            .spec
            .pointer("/clientConfig/service")
            .filter(|service| service.is_object())?;
        let name = ObjectName {
            namespace: service.text("/namespace").into(),
            name: service.text("/name").into(),
        };
        Some(ServiceReference {
            service: name,
            port: service.port("/port").unwrap_or(443),
        })
    }

    pub fn url(&self) -> Option<&str> {
        self.spec.at("/clientConfig/url").as_str()
    }

    /// The name that the apiserver verifies, and the port that it calls.
    pub fn destination(&self) -> Result<Target> {
        match self.service() {
            Some(ServiceReference { service, port }) => Ok(Target {
                tls: true,
                host: format!("{}.{}.svc", service.name, service.namespace),
                port,
            }),
            None => Target::parse_url(self.url().unwrap_or_default())
                .map(|(target, _)| target)
                .map_err(|why| anyhow::anyhow!("the URL of {self}: {why}")),
        }
    }

    /// The path as the apiserver will send it.
    pub fn path(&self) -> String {
        let url = self.url().and_then(|url| url.parse::<http::Uri>().ok());
        format!(
            "/{}",
            url.as_ref()
                .map_or(
                    self.spec.text("/clientConfig/service/path"),
                    http::Uri::path
                )
                .trim_matches('/')
        )
    }

    pub fn timeout_seconds(&self) -> u64 {
        self.spec["timeoutSeconds"].as_u64().unwrap_or(
            if self.webhook_type == WebhookType::Conversion {
                30
            } else {
                10
            },
        )
    }

    /// The version of AdmissionReview that the apiserver sends it.
    pub fn review_version(&self) -> &str {
        let listed = self
            .spec
            .list("/admissionReviewVersions")
            .iter()
            .map(|version| version.text(""));
        listed
            .into_iter()
            .find(|version| matches!(*version, "v1" | "v1beta1"))
            .unwrap_or("v1")
    }

    pub fn kind(&self) -> kinds::Kind {
        WebhookId::from(self).kind()
    }

    pub fn patch_command(&self, fields: Value) -> String {
        WebhookId::from(self).patch_command("kubectl", fields)
    }

    pub fn policy(&self) -> FailurePolicy {
        self.spec
            .text("/failurePolicy")
            .parse()
            .unwrap_or(FailurePolicy::Fail)
    }
}

pub fn bundle_in(client_config: &Value) -> Vec<u8> {
    base64::Engine::decode(
        &base64::prelude::BASE64_STANDARD,
        client_config.text("/caBundle"),
    )
    .unwrap_or_default()
}

impl From<&Registration> for crate::record::Webhook {
    fn from(webhook: &Registration) -> Self {
        Self {
            name: Some(webhook.name.clone()),
            configuration: Some(webhook.configuration.clone()),
            path: Some(webhook.path()),
            webhook_type: Some(webhook.webhook_type),
            policy: Some(webhook.policy()),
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

/// WEBHOOK: `[mutating/|validating/][CONFIGURATION/]NAME`, a configuration's name, or `conversion/CRD`.
#[derive(Clone, Debug)]
pub struct Selector {
    text: String,
    webhook_type: Option<WebhookType>,
    configuration: Option<String>,
    name: String,
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The name is often pasted from an error, with its quotes.
        let text = text.trim().trim_matches('"');
        let (webhook_type, rest) = match text
            .split_once('/')
            .map(|(first, rest)| (first.parse(), rest))
        {
            Some((Ok(webhook_type), rest)) => (Some(webhook_type), rest),
            _ => (None, text),
        };
        let (configuration, name) = rest
            .split_once('/')
            .map_or((None, rest), |(configuration, name)| {
                (Some(configuration.into()), name)
            });
        if name.is_empty() || name.contains('/') {
            return Err(
                "give [mutating/|validating/][CONFIGURATION/]NAME, a configuration's name, or conversion/CRD".into()
            );
        }
        Ok(Self {
            text: text.into(),
            webhook_type,
            configuration,
            name: name.into(),
        })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Selector {
    pub fn webhook_type(&self) -> Option<WebhookType> {
        self.webhook_type
    }

    pub fn names(&self, webhook_type: WebhookType, configuration: &str, name: &str) -> bool {
        self.webhook_type
            .is_none_or(|wanted| wanted == webhook_type)
            && self
                .configuration
                .as_ref()
                .map_or(self.name == name || self.name == configuration, |wanted| {
                    wanted == configuration && self.name == name
                })
    }

    /// For a command that changes things: a name that several configurations use is not enough.
    pub fn choose_in_one_place(&self, all: &[Registration]) -> Result<Vec<Registration>> {
        let chosen = self.choose(all)?;
        if chosen.len() > 1 && chosen[0].name == self.name {
            Err(self.ambiguous(&chosen))
        } else {
            Ok(chosen)
        }
    }

    /// At least one webhook. A webhook's own name wins over a configuration of the same name.
    pub fn choose(&self, all: &[Registration]) -> Result<Vec<Registration>> {
        let of_type = || {
            all.iter().filter(|one| {
                self.webhook_type
                    .is_none_or(|wanted| wanted == one.webhook_type)
            })
        };
        let in_configuration = |one: &&Registration| {
            self.configuration
                .as_ref()
                .is_none_or(|wanted| *wanted == one.configuration)
        };
        let mut chosen: Vec<_> = of_type()
            .filter(in_configuration)
            .filter(|one| one.name == self.name)
            .cloned()
            .collect();
        if chosen.is_empty() && self.configuration.is_none() {
            chosen = of_type()
                .filter(|one| one.configuration == self.name)
                .cloned()
                .collect();
        }
        if chosen.is_empty() {
            let mut names: Vec<String> = all.iter().map(ToString::to_string).collect();
            names.sort_by_key(|name| !name.contains(&self.name));
            let known = if names.is_empty() {
                "there are none".into()
            } else {
                format!("there are {}", some_of(&names, 12))
            };
            bail!("no webhook is called {self}; {known}");
        }
        Ok(chosen)
    }

    /// The one Service port that the chosen webhooks share.
    pub fn one_service(&self, chosen: &[Registration]) -> Result<ServiceReference> {
        let first = chosen.first().and_then(Registration::service);
        if chosen.iter().any(|other| other.service() != first) {
            return Err(self.ambiguous(chosen));
        }
        let url = chosen
            .first()
            .and_then(Registration::url)
            .unwrap_or_default();
        first.ok_or_else(|| anyhow::anyhow!("{self} is called at the URL {url}, so it has no Service to follow; if its pods are in this cluster, name their Service with --service NS/NAME"))
    }

    pub fn ambiguous(&self, chosen: &[Registration]) -> anyhow::Error {
        anyhow::anyhow!(
            "{self} fits several webhooks; name one of:{}",
            chosen
                .iter()
                .map(|one| format!("\n  {one}"))
                .collect::<String>()
        )
    }
}

impl Cluster {
    /// Every webhook configuration, and the CRD that the selector names, if it names one.
    pub async fn configurations(&self, selector: Option<&Selector>) -> Result<Vec<Value>> {
        let (mutating, validating) = tokio::try_join!(
            self.list(kinds::MUTATING, "", ""),
            self.list(kinds::VALIDATING, "", "")
        )?;
        let mut objects = [mutating, validating].concat();
        if let Some(Selector {
            webhook_type: Some(WebhookType::Conversion),
            name,
            ..
        }) = selector
        {
            objects.extend(self.get(kinds::CRDS, "", name).await?);
        }
        Ok(objects)
    }

    pub async fn webhooks(&self, selector: Option<&Selector>) -> Result<Vec<Registration>> {
        Ok(self
            .configurations(selector)
            .await?
            .iter()
            .flat_map(Registration::all_in)
            .collect())
    }
}
