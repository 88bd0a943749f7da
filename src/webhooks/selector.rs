//! The names by which users pick webhooks.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};

use super::{Registration, ServiceReference, WebhookSeries};
use crate::record::WebhookType;
use crate::util::text::some_of;

/// WEBHOOK: `[mutating/|validating/][CONFIGURATION/]NAME`, a configuration's name, or `conversion/CRD`.
#[derive(Clone, Debug)]
pub struct WebhookSelector {
    text: String,
    webhook_type: Option<WebhookType>,
    configuration: Option<String>,
    name: String,
}

impl FromStr for WebhookSelector {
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

impl fmt::Display for WebhookSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl WebhookSelector {
    /// The CRD that it names, if it names a conversion webhook.
    pub fn crd(&self) -> Option<&str> {
        (self.webhook_type == Some(WebhookType::Conversion)).then_some(&self.name)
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

    /// For a webhook whose configuration is not known.
    pub fn may_name(&self, series: &WebhookSeries) -> bool {
        self.name == series.name
            && self
                .webhook_type
                .is_none_or(|wanted| wanted == series.webhook_type)
    }

    /// For a command that changes things: a name that several configurations use is not enough.
    pub fn choose_in_one_configuration(&self, all: &[Registration]) -> Result<Vec<Registration>> {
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
